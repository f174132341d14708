/* quantize_groups. Its results are exact, so every tier must have the reference's bits. */
#include "harness/differential.h"
#include "harness/testing.h"

static void draw_search(ow_text *line, rng *source) {
    const int n = draw_size(source, 40), k = draw_size(source, 300);
    const int group_size = k && one_in(4, source) ? k : 16 * (int)rng_int(source, 1, 8);
    ow_text_add(line, "%d %d group_size=%d", n, k, group_size);
    ow_text_add(line, "%s", one_in(3, source) ? " bits=8" : "");
    ow_text_add(line, "%s", one_in(3, source) ? " symmetric=true" : "");
}

TEST(the_search_matches_the_reference) {
    check_against_reference("quantize_groups", draw_search, 100);
}

TEST(weights_on_a_grid_get_its_scale_and_zero) {
    float weight[] = {-1.5f, 1, 2, 2.5f, 3, 3.5f, 6}, scale[1];
    uint8_t codes[4], zero[1];
    const uint8_t want[] = {0x50, 0x87, 0xa9, 0x0f};
    opw_quantize_groups_args args = opw_quantize_groups_defaults();
    args.weight = TENSOR(weight, OPW_FLOAT32, 1, 7);
    args.codes = TENSOR(codes, OPW_UINT8, 1, 4);
    args.scale = TENSOR(scale, OPW_FLOAT32, 1, 1);
    args.zero = TENSOR(zero, OPW_UINT8, 1, 1);
    assert_ok(opw_quantize_groups(&args));
    assert_memory_equal(codes, want, sizeof want);
    assert_true(scale[0] == 0.5f);
    assert_int_equal(zero[0], 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_search_matches_the_reference),
        cmocka_unit_test(weights_on_a_grid_get_its_scale_and_zero),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
