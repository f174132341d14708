#include "core/half.h"
#include "harness/testing.h"
#include "harness/vector_math.h"

TEST(exp_is_within_two_ulp) {
    enum { COUNT = 1 << 20 };
    static float x[COUNT], y[COUNT];
    for (int i = 0; i < COUNT; i++)
        x[i] = i % 2 ? -87.3f + 176.0f * (float)i / COUNT
                     : ow_f32_from_bits((uint32_t)i * 1060 | (uint32_t)(i & 2) << 30);
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        OW_SIMD_SELECT(math_on, &(ow_cpu){.features = tier->isa})->exp(y, x, COUNT);
        for (int i = 0; i < COUNT; i++) {
            const double want = exp((double)x[i]);
            assert_true(fabs(y[i] - want) <= ldexp(2, ilogb(want) - 23));
        }
    }
}

TEST(exp_has_the_right_ends) {
    const float x[] = {0, -INFINITY, -87.4f, -1e30f, 88.73f, 1e30f, INFINITY, NAN};
    const float want[] = {1, 0, 0, 0, INFINITY, INFINITY, INFINITY};
    float y[OW_COUNT(x)];
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        OW_SIMD_SELECT(math_on, &(ow_cpu){.features = tier->isa})->exp(y, x, OW_COUNT(x));
        assert_memory_equal(y, want, sizeof want);
        assert_true(isnan(y[OW_COUNT(want)]));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(exp_is_within_two_ulp),
        cmocka_unit_test(exp_has_the_right_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
