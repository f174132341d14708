#include "harness/differential.h"
#include "harness/testing.h"

enum { MOST_VALUES = 64 };

typedef struct sizes {
    int b, dim, L, N;
} sizes;

/* Any of the three forms, with 1, 2, 3 or 6 groups where those divide the channels. */
static void add_keys(ow_text *line, const char *name, sizes s, rng *source) {
    static const int groups[] = {1, 2, 3, 6};
    const int G = groups[rng_int(source, 0, OW_COUNT(groups) - 1)];
    if (one_in(5, source))
        ow_text_add(line, " %s=[%d,%d]", name, s.dim, s.N);
    else if (s.dim % G || one_in(3, source))
        ow_text_add(line, " %s=[%d,%d,%d]", name, s.b, s.N, s.L);
    else
        ow_text_add(line, " %s=[%d,%d,%d,%d]", name, s.b, G, s.N, s.L);
}

static void draw_scan_grad(ow_text *line, rng *source) {
    /* The most channels, tokens and N. Over 1,024 channels, a backward block has several strips. */
    static const int most[][3] = {{40, 200, 9}, {150, 70, 6}, {20, 70, 40}, {2400, 5, 3}};
    const int *limit = most[rng_int(source, 0, OW_COUNT(most) - 1)];
    const int ids = (int)rng_int(source, 0, 4);
    sizes s = {.b = one_in(2, source) ? 1 : draw_size(source, 3)};
    s.dim = one_in(2, source) ? draw_size(source, limit[0]) : 6 * draw_size(source, limit[0] / 6);
    s.L = draw_size(source, ids == 0 ? MOST_VALUES / (s.b + 1) : limit[1]);
    s.N = draw_size(source, limit[2]);
    ow_text_add(line, "%d %d %d %d", s.b, s.dim, s.L, s.N);
    add_keys(line, "B", s, source);
    add_keys(line, "C", s, source);
    ow_text_add(line, " delta_softplus=%s", one_in(2, source) ? "true" : "false");
    ow_text_add(line, " seq_idx=%s", ids < 2 ? "auto" : "none");
    if (ids == 0) {
        int values[MOST_VALUES];
        for (int i = 0; i < s.b * s.L; i++)
            values[i] = (i % s.L ? values[i - 1] : 0) + 2 * one_in(8, source);
        ow_text_add(line, " seq_idx=[%d,%d]", s.b, s.L);
        add_values(line, values, s.b * s.L);
    }
}

static void draw_scan(ow_text *line, rng *source) {
    draw_scan_grad(line, source);
    if (one_in(2, source))
        ow_text_add(line, " last_state=auto");
}

TEST(the_scan_matches_the_reference) {
    check_against_reference("selective_scan_fn", draw_scan, 100);
    check_against_reference("selective_scan_fn_grad", draw_scan_grad, 100);
}

static size_t workspace_of(const char *op, int tokens) {
    char line[256];
    snprintf(line, sizeof line, "%s 1 8192 %d 16 B=[1,16,%d] C=[1,16,%d] threads=2", op, tokens,
             tokens, tokens);
    const opw_plan plan = plan_of(line);
    return opw_plan_workspace_size(&plan);
}

TEST(the_forward_workspace_does_not_grow_with_the_sequence) {
    assert_int_equal(workspace_of("selective_scan_fn", 20480),
                     workspace_of("selective_scan_fn", 2048));
}

TEST(backward_keeps_less_than_half_of_its_input) {
    const size_t u_bytes = (size_t)8192 * 20480 * sizeof(float);
    assert_true(workspace_of("selective_scan_fn_grad", 20480) <= u_bytes / 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_scan_matches_the_reference),
        cmocka_unit_test(the_forward_workspace_does_not_grow_with_the_sequence),
        cmocka_unit_test(backward_keeps_less_than_half_of_its_input),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
