#include "harness/differential.h"
#include "harness/testing.h"

enum { MOST_SEQUENCES = 5 };

static void maybe(ow_text *line, const char *words, rng *source) {
    if (one_in(2, source))
        ow_text_add(line, " %s", words);
}

static int draw_taps(rng *source) {
    return one_in(2, source)   ? 4
           : one_in(8, source) ? (int)rng_int(source, 60, 64)
                               : (int)rng_int(source, 1, 6);
}

static void draw_conv_grad(ow_text *line, rng *source) {
    const bool is_long = one_in(3, source);
    const int w = draw_taps(source), b = draw_size(source, 3);
    const int dim = draw_size(source, is_long ? 40 : 300),
              S = draw_size(source, is_long ? 600 : 40);
    ow_text_add(line, "%d %d %d %d past=%d", b, dim, S, w, w - 1);
    maybe(line, "activation=silu", source);
    maybe(line, "seq_idx=none", source);
}

static void draw_conv(ow_text *line, rng *source) {
    draw_conv_grad(line, source);
    maybe(line, "final_states=auto", source);
}

static void draw_conv_update(ow_text *line, rng *source) {
    const int w = draw_taps(source), b = draw_size(source, 3), dim = draw_size(source, 1100 / w);
    const bool has_pool = one_in(2, source);
    ow_text_add(line, "%d %d", b + has_pool, dim);
    ow_text_add(line, " %d %d b=%d", one_in(2, source) ? w : w - 1 + draw_size(source, 20), w, b);
    ow_text_add(line, one_in(2, source) ? " x=[%d,%d]" : " x=[%d,%d,%d]", b, dim,
                draw_size(source, one_in(8, source) ? 300 : 20));
    maybe(line, "activation=swish", source);
    maybe(line, "cache_seqlens=none", source);
    int rows[MOST_SEQUENCES];
    for (int i = 0; i < b; i++)
        rows[i] = one_in(4, source) ? -1 - i : b - i;
    if (has_pool)
        add_indices(line, "conv_state_indices", rows, b, source);
    else
        ow_text_add(line, " conv_state_indices=none");
}

static void draw_conv_states(ow_text *line, rng *source) {
    const int count = (int)rng_int(source, 0, MOST_SEQUENCES);
    int edges[MOST_SEQUENCES + 1] = {0};
    for (int i = 0; i < count; i++)
        edges[i + 1] = edges[i] + draw_size(source, 40);
    ow_text_add(line, "%d %d", edges[count], draw_size(source, 600));
    ow_text_add(line, " %d", one_in(2, source) ? 4 : draw_size(source, 40));
    add_indices(line, "cu_seqlens", edges, count + 1, source);
}

TEST(the_convolutions_match_the_reference) {
    check_against_reference("causal_conv1d_fn", draw_conv, 120);
    check_against_reference("causal_conv1d_fn_grad", draw_conv_grad, 120);
    check_against_reference("causal_conv1d_update", draw_conv_update, 120);
    check_against_reference("causal_conv1d_varlen_states", draw_conv_states, 40);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_convolutions_match_the_reference),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
