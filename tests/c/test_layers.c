/* The small ops of a decoder layer. */
#include "harness/differential.h"
#include "harness/testing.h"

/* No leading axes, or up to three. Returns the last one's size. */
static int draw_batch(ow_text *line, int most, rng *source) {
    const int size = draw_size(source, most);
    switch (rng_bits(source) % 6) {
    case 0: ow_text_add(line, "[]"); return 1;
    case 1: ow_text_add(line, "[2,%d,3]", size / 4); return 3;
    case 2: ow_text_add(line, "[2,%d]", size / 2); return size / 2;
    default: ow_text_add(line, "[%d]", size); return size;
    }
}

/* Many short rows, a few long ones, or a bit of each. */
static void draw_rows(ow_text *line, rng *source) {
    static const int most[][2] = {{9, 140}, {9, 140}, {20, 70}, {300, 130}, {5, 5000}};
    const int *limit = most[rng_int(source, 0, OW_COUNT(most) - 1)];
    draw_batch(line, limit[0], source);
    ow_text_add(line, " %d", draw_size(source, limit[1]));
}

static void draw_norm(ow_text *line, rng *source) {
    draw_rows(line, source);
    ow_text_add(line, "%s", one_in(3, source) ? " input_scale=0.22" : "");
    ow_text_add(line, "%s", one_in(3, source) ? " weight=auto weight_offset=1" : "");
    ow_text_add(line, "%s", one_in(4, source) ? " eps=0.3" : "");
}

static void draw_norm_and_sum(ow_text *line, rng *source) {
    draw_norm(line, source);
    ow_text_add(line, "%s", one_in(2, source) ? " sum=auto" : "");
}

TEST(the_norms_match_the_reference) {
    check_against_reference("rmsnorm", draw_norm_and_sum, 120);
    check_against_reference("layer_norm", draw_norm_and_sum, 120);
    check_against_reference("rmsnorm_grad", draw_norm, 90);
    check_against_reference("layer_norm_grad", draw_norm, 90);
}

static void draw_gating(ow_text *line, rng *source) {
    static const char *const functions[] = {
        "silu",  "silu alpha=1.702", "gelu",        "gelu_tanh", "relu",
        "relu2", "sigmoid",          "sigmoid_sqrt"};
    if (one_in(20, source))
        ow_text_add(line, "2 %d", 16380 + draw_size(source, 100)); /* a row of two tasks */
    else
        draw_rows(line, source);
    ow_text_add(line, " activation=%s", functions[rng_int(source, 0, OW_COUNT(functions) - 1)]);
    ow_text_add(line, "%s", one_in(4, source) ? " up=auto up_offset=1" : "");
    if (one_in(3, source))
        ow_text_add(line, " limit=0.75 limit_after_activation=%d", one_in(2, source));
}

TEST(gated_activation_matches_the_reference) {
    check_against_reference("gated_activation", draw_gating, 150);
    check_against_reference("gated_activation_grad", draw_gating, 100);
}

static void draw_product(ow_text *line, rng *source) {
    draw_rows(line, source);
    ow_text_add(line, "%s", one_in(2, source) ? " scale=-0.3" : "");
}

TEST(multiply_add_matches_the_reference) {
    check_against_reference("multiply_add", draw_product, 60);
    check_against_reference("multiply_add_grad", draw_product, 40);
}

static void draw_rotation(ow_text *line, rng *source) {
    const int length = draw_batch(line, one_in(6, source) ? 60 : 8, source);
    const int heads = draw_size(source, 5), D = draw_size(source, 140);
    const int pairs = one_in(2, source) ? D / 2 : (int)rng_int(source, 0, D / 2);
    const int positions = length + 1 + draw_size(source, 9);
    ow_text_add(line, " %d %d %d %d", heads, D, positions, pairs);
    ow_text_add(line, " interleaved=%d", one_in(2, source));
}

TEST(rope_matches_the_reference) {
    check_against_reference("rope", draw_rotation, 150);
    check_against_reference("rope_grad", draw_rotation, 60);
}

static void draw_table(ow_text *line, rng *source) {
    const bool is_large = one_in(6, source);
    const int V = 1 + draw_size(source, is_large ? 300 : 12);
    draw_batch(line, is_large ? 300 : 30, source);
    ow_text_add(line, " %d %d", V, draw_size(source, 140));
    ow_text_add(line, "%s", one_in(2, source) ? " scale=33.94" : "");
    if (one_in(2, source))
        ow_text_add(line, " padding_idx=%d", (int)rng_int(source, -V, V - 1));
}

TEST(embedding_matches_the_reference) {
    check_against_reference("embedding", draw_table, 80);
    check_against_reference("embedding_grad", draw_table, 80);
}

/* As a decoder calls it: the sum replaces the residual, and the result the input. */
TEST(a_norm_in_place) {
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        float x[] = {2, 4, -6, 0}, stream[] = {1, -4, 5, -2}, weight[] = {0, 1, 2, 3};
        const float sum[] = {2, -2, 2, -2}, out[] = {1, -2, 3, -4};
        opw_rmsnorm_args args = opw_rmsnorm_defaults();
        args.input = args.out = TENSOR(x, OPW_FLOAT32, 4);
        args.residual = args.sum = TENSOR(stream, OPW_FLOAT32, 4);
        args.weight = TENSOR(weight, OPW_FLOAT32, 4);
        args.eps = 0;
        args.input_scale = 0.5;
        args.weight_offset = 1;
        assert_ok(opw_rmsnorm(&args));
        assert_memory_equal(stream, sum, sizeof sum);
        assert_memory_equal(x, out, sizeof out);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_norms_match_the_reference),
        cmocka_unit_test(gated_activation_matches_the_reference),
        cmocka_unit_test(multiply_add_matches_the_reference),
        cmocka_unit_test(rope_matches_the_reference),
        cmocka_unit_test(embedding_matches_the_reference),
        cmocka_unit_test(a_norm_in_place),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
