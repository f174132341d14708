#include "harness/differential.h"
#include "harness/testing.h"

/* One, two or three leading axes, or none. */
static void draw_layer(ow_text *line, rng *source) {
    /* The longest m, n and k: GEMV, several blocks of rows, wide, deep, and a bit of each. */
    static const int most[][3] = {
        {14, 200, 300}, {700, 20, 40}, {8, 4500, 12}, {20, 12, 2500}, {70, 150, 150}};
    const int *limit = most[rng_int(source, 0, OW_COUNT(most) - 1)];
    const int m = draw_size(source, limit[0]), n = draw_size(source, limit[1]);
    if (m == 1)
        ow_text_add(line, "[]");
    else if (m % 6 == 0)
        ow_text_add(line, "[2,%d,3]", m / 6);
    else if (m % 2 == 0)
        ow_text_add(line, "[2,%d]", m / 2);
    else
        ow_text_add(line, "[%d]", m);
    ow_text_add(line, " %d %d", n, draw_size(source, limit[2]));
}

TEST(linear_matches_the_reference) {
    check_against_reference("linear", draw_layer, 150);
    check_against_reference("linear_grad", draw_layer, 100);
}

static void draw_blocks(ow_text *line, rng *source) {
    static const int most[][3] = {{14, 100, 200}, {300, 20, 40}, {40, 70, 70}};
    const int *limit = most[rng_int(source, 0, OW_COUNT(most) - 1)];
    const int m = draw_size(source, limit[0]), blocks = draw_size(source, 4);
    const int n = draw_size(source, limit[1]), k = draw_size(source, limit[2]);
    if (m == 1)
        ow_text_add(line, "[]");
    else if (m % 2 == 0)
        ow_text_add(line, "[2,%d]", m / 2);
    else
        ow_text_add(line, "[%d]", m);
    ow_text_add(line, " %d %d %d", blocks, n, k);
}

TEST(block_diagonal_linear_matches_the_reference) {
    check_against_reference("block_diagonal_linear", draw_blocks, 60);
    check_against_reference("block_diagonal_linear_grad", draw_blocks, 40);
}

/* The rows of `input` are not one stride apart, and `weight` is a transposed view. */
TEST(known_values) {
    float x[2][3][2] = {{{1, 0}, {0, 1}, {NAN, NAN}}, {{1, 1}, {2, -1}, {NAN, NAN}}};
    float weight[2][3] = {{1, 2, 3}, {10, 20, 30}}, bias[] = {0.5f, 0, -1}, out[2][2][3];
    const float want[4][3] = {{1.5f, 2, 2}, {10.5f, 20, 29}, {11.5f, 22, 32}, {-7.5f, -16, -25}};
    opw_linear_args args = opw_linear_defaults();
    args.input = with_strides(TENSOR(x, OPW_FLOAT32, 2, 2, 2), DIMS(6, 2, 1));
    args.weight = with_strides(TENSOR(weight, OPW_FLOAT32, 3, 2), DIMS(1, 3));
    args.bias = TENSOR(bias, OPW_FLOAT32, 3);
    args.out = TENSOR(out, OPW_FLOAT32, 2, 2, 3);
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        memset(out, 0, sizeof out);
        assert_ok(opw_linear(&args));
        assert_memory_equal(out, want, sizeof out);
    }
}

TEST(the_rows_choose_the_kernel) {
    assert_non_null(strstr(plan_of("linear 1 512 512").kernel, "float_few_rows"));
    assert_string_equal(plan_of("linear 64 512 512").kernel, "float_blocked");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(linear_matches_the_reference),
        cmocka_unit_test(block_diagonal_linear_matches_the_reference),
        cmocka_unit_test(known_values),
        cmocka_unit_test(the_rows_choose_the_kernel),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
