#include "base/half.h"
#include "harness/testing.h"
#include "harness/vector_math.h"

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double softplus(double x) {
    return fmax(x, 0) + log1p(exp(-fabs(x)));
}

static double sin_of_turns(double x) {
    return sin(2 * M_PI * remainder(x, 1));
}

static double cos_of_turns(double x) {
    return cos(2 * M_PI * remainder(x, 1));
}

static void apply(const ow_tier *tier, math_function function, float *y, const float *x,
                  int count) {
    OW_SIMD_SELECT(math_on, &(ow_cpu){.features = tier->isa})->apply(function, y, x, count);
}

/* Half of the points are evenly spaced near 0, and half go through all exponents. */
static void check_bound(math_function function, double (*exact)(double), float low, float high,
                        double ulps, double absolute) {
    enum { COUNT = 1 << 20 };
    static float x[COUNT], y[COUNT];
    const float near_low = fmaxf(low, -90), near_high = fminf(high, 90);
    for (int i = 0; i < COUNT; i++) {
        x[i] = ow_f32_from_bits((uint32_t)i * 2039 | (uint32_t)(i & 2) << 30);
        if (i % 2 || x[i] < low || x[i] > high)
            x[i] = near_low + (near_high - near_low) * (float)i / COUNT;
    }
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        if (!has_own_kernels(tier, OPW_FLOAT32))
            continue;
        apply(tier, function, y, x, COUNT);
        for (int i = 0; i < COUNT; i++) {
            const double want = exact(x[i]);
            const double ulp = want ? fmax(ldexp(1, ilogb(want) - 23), 0x1p-149) : 0;
            if (!(fabs(y[i] - want) <= ulps * ulp + absolute))
                fail_msg("function %d of %a on %s: %a, not %a", function, x[i], tier->name, y[i],
                         want);
        }
    }
}

TEST(each_function_is_within_its_bound) {
    check_bound(EXP, exp, -86.9f, 88.7f, 2, 0);
    check_bound(LOG, log, 0x1p-149f, INFINITY, 3, 0);
    check_bound(SIGMOID, sigmoid, -87.3f, INFINITY, 3, 0);
    check_bound(SOFTPLUS, softplus, -86.9f, INFINITY, 4, 0);
    check_bound(TANH, tanh, -INFINITY, INFINITY, 2, 0);
    check_bound(SIN, sin_of_turns, -0x1p20f, 0x1p20f, 0, 0x1p-23);
    check_bound(COS, cos_of_turns, -0x1p20f, 0x1p20f, 0, 0x1p-23);
}

TEST(each_function_has_the_right_ends) {
    static const struct {
        math_function function;
        float x, want;
    } ends[] = {
        {EXP, 0, 1},
        {EXP, -INFINITY, 0},
        {EXP, -87.0f, 0},
        {EXP, -1e30f, 0},
        {EXP, 88.73f, INFINITY},
        {EXP, 1e30f, INFINITY},
        {EXP, INFINITY, INFINITY},
        {LOG, 1, 0},
        {LOG, 0, -INFINITY},
        {LOG, -0.0f, -INFINITY},
        {LOG, -1, NAN},
        {LOG, INFINITY, INFINITY},
        {SIGMOID, -INFINITY, 0},
        {SIGMOID, INFINITY, 1},
        {SOFTPLUS, -INFINITY, 0},
        {SOFTPLUS, 21, 21},
        {SOFTPLUS, INFINITY, INFINITY},
        {TANH, INFINITY, 1},
        {TANH, -1e30f, -1},
        {SIN, 0.25f, 1},
        {COS, -0.5f, -1},
        {FRACTION, 2.75f, -0.25f},
        {FRACTION, -1e30f, 0},
        {FRACTION, INFINITY, NAN},
    };
    float y;
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        for (int i = 0; i < OW_COUNT(ends); i++) {
            apply(tier, ends[i].function, &y, &ends[i].x, 1);
            assert_true(isnan(ends[i].want) ? isnan(y) : y == ends[i].want);
        }
        for (math_function function = EXP; function <= FRACTION; function++) {
            apply(tier, function, &y, &(float){NAN}, 1);
            assert_true(isnan(y));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_function_is_within_its_bound),
        cmocka_unit_test(each_function_has_the_right_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
