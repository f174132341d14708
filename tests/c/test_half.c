/* The conversions of every ISA against the definition of the formats. */
#include "base/element.h"
#include "base/half.h"
#include "harness/testing.h"
#include "simd/convert.h"

enum { HALVES = 1 << 16 };
static const opw_dtype half_types[] = {OPW_FLOAT16, OPW_BFLOAT16};

static const ow_converter *converter(void) {
    ow_cpu cpu;
    assert_ok(ow_cpu_get(&cpu, "test"));
    return OW_SIMD_SELECT(ow_convert, &cpu);
}

TEST(known_values_round_to_nearest_even) {
    static const struct {
        float value;
        uint16_t f16, bf16;
    } known[] = {
        {1.0f, 0x3c00, 0x3f80},        {-0.0f, 0x8000, 0x8000},      {0x1.002p0f, 0x3c00, 0x3f80},
        {0x1.006p0f, 0x3c02, 0x3f80},  {0x1.01p0f, 0x3c04, 0x3f80},  {0x1.03p0f, 0x3c0c, 0x3f82},
        {65519.0f, 0x7bff, 0x4780},    {65520.0f, 0x7c00, 0x4780},   {0x1p-24f, 0x0001, 0x3380},
        {0x1p-25f, 0x0000, 0x3300},    {0x1.8p-24f, 0x0002, 0x33c0}, {0x1p-133f, 0x0000, 0x0001},
        {0x1.ffp127f, 0x7c00, 0x7f80}, {-INFINITY, 0xfc00, 0xff80},  {-NAN, 0x7e00, 0x7fc0},
    };
    for (int i = 0; i < OW_COUNT(known); i++) {
        assert_int_equal(ow_f32_to_f16(known[i].value), known[i].f16);
        assert_int_equal(ow_f32_to_bf16(known[i].value), known[i].bf16);
    }
}

TEST(every_half_widens_exactly_and_alike) {
    static uint16_t halves[HALVES];
    static float wide[HALVES];
    for (int i = 0; i < HALVES; i++)
        halves[i] = (uint16_t)i;
    for (const ow_tier *tier = NULL; next_tier(&tier);)
        for (int t = 0; t < OW_COUNT(half_types); t++) {
            converter()->widen(wide, (const char *)halves, 2, half_types[t], HALVES);
            for (int i = 0; i < HALVES; i++) {
                const double want = ow_read(&halves[i], half_types[t]);
                assert_true(isnan(want) ? isnan(wide[i]) : wide[i] == want);
                assert_int_equal(ow_f32_bits(wide[i]),
                                 ow_f32_bits(ow_load_f32(&halves[i], half_types[t])));
            }
        }
}

/* Every sign, exponent and leading fraction, with each kind of remainder: none, least, around a
 * tie of either format, most. */
TEST(floats_narrow_to_the_same_bits_on_every_isa) {
    static const uint16_t tails[] = {0,      1,      0x0fff, 0x1000, 0x1001, 0x2000,
                                     0x3000, 0x4000, 0x4001, 0x6000, 0x7fff, 0x8000,
                                     0x8001, 0xc000, 0xf000, 0xffff};
    static float wide[HALVES];
    static uint16_t got[HALVES], want[HALVES];
    for (int t = 0; t < OW_COUNT(half_types); t++)
        for (int tail = 0; tail < OW_COUNT(tails); tail++) {
            for (uint32_t i = 0; i < HALVES; i++) {
                wide[i] = ow_f32_from_bits(i << 16 | tails[tail]);
                ow_write(&want[i], half_types[t], wide[i]);
            }
            for (const ow_tier *tier = NULL; next_tier(&tier);) {
                converter()->narrow((char *)got, 2, half_types[t], wide, HALVES);
                assert_memory_equal(got, want, sizeof got);
            }
        }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(known_values_round_to_nearest_even),
        cmocka_unit_test(every_half_widens_exactly_and_alike),
        cmocka_unit_test(floats_narrow_to_the_same_bits_on_every_isa),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
