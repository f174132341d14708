/* Hyper-connections. */
#include "harness/differential.h"
#include "harness/testing.h"

typedef struct streams {
    int n, C;
} streams;

/* Several blocks and chunks of tokens, several slices of channels, many streams, or a bit of each.
 */
static streams draw_streams(ow_text *line, int least, rng *source) {
    static const int most[][3] = {{200, 4, 30}, {5, 4, 2200}, {20, 16, 20}, {35, 6, 140}};
    const int *limit = most[rng_int(source, 0, OW_COUNT(most) - 1)];
    const int tokens = draw_size(source, limit[0]);
    const int n = one_in(3, source) ? 4 : (int)rng_int(source, least, limit[1]);
    const int C = (int)ow_max(draw_size(source, limit[2]), least);
    if (tokens == 1)
        ow_text_add(line, "[]");
    else if (tokens % 2 == 0)
        ow_text_add(line, "[2,%d]", tokens / 2);
    else
        ow_text_add(line, "[%d]", tokens);
    ow_text_add(line, " %d %d", n, C);
    return (streams){n, C};
}

static void draw_post(ow_text *line, rng *source) {
    draw_streams(line, 0, source);
}

static void draw_pre(ow_text *line, rng *source) {
    const streams x = draw_streams(line, 1, source);
    ow_text_add(line, " %d %d", (2 + x.n) * x.n, x.n * x.C);
    if (one_in(2, source))
        ow_text_add(line, " hc_eps=0.03 num_iters=%d", (int)rng_int(source, 1, 4));
}

static void draw_pre_and_norm(ow_text *line, rng *source) {
    draw_pre(line, source);
    ow_text_add(line, "%s", one_in(3, source) ? " norm_eps=0.3" : "");
}

static void draw_head(ow_text *line, rng *source) {
    const streams x = draw_streams(line, 1, source);
    ow_text_add(line, " %d%s", x.n * x.C, one_in(2, source) ? " hc_eps=0.03" : "");
}

TEST(the_start_matches_the_reference) {
    check_against_reference("mhc_pre_sinkhorn", draw_pre_and_norm, 80);
    check_against_reference("mhc_pre_sinkhorn_grad", draw_pre, 60);
}

TEST(the_end_matches_the_reference) {
    check_against_reference("mhc_post", draw_post, 60);
    check_against_reference("mhc_post_grad", draw_post, 60);
}

TEST(the_head_matches_the_reference) {
    check_against_reference("mhc_head", draw_head, 30);
    check_against_reference("mhc_head_grad", draw_head, 30);
}

TEST(a_row_of_h_res_is_a_source) {
    float x[2][2] = {{1, 2}, {10, 20}}, h_res[2][2] = {{1, 2}, {0, 3}}, out[2][2];
    float h_out[] = {100, 200}, h_post[] = {0, 1};
    const float want[2][2] = {{1, 2}, {132, 264}};
    opw_mhc_post_args args = opw_mhc_post_defaults();
    args.x = TENSOR(x, OPW_FLOAT32, 2, 2);
    args.h_res = TENSOR(h_res, OPW_FLOAT32, 2, 2);
    args.h_out = TENSOR(h_out, OPW_FLOAT32, 2);
    args.h_post = TENSOR(h_post, OPW_FLOAT32, 2);
    args.out = TENSOR(out, OPW_FLOAT32, 2, 2);
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        memset(out, 0, sizeof out);
        assert_ok(opw_mhc_post(&args));
        assert_memory_equal(out, want, sizeof out);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_start_matches_the_reference),
        cmocka_unit_test(the_end_matches_the_reference),
        cmocka_unit_test(the_head_matches_the_reference),
        cmocka_unit_test(a_row_of_h_res_is_a_source),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
