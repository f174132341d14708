#include "base/element.h"

#include <math.h>

typedef union element {
    int8_t i8;
    uint8_t u8;
    uint16_t u16;
    int32_t i32;
    int64_t i64;
    float f32;
    double f64;
} element;

/* A 16-bit float is a sign, 15 - digits bits of exponent and `digits` bits of fraction. */
enum { F16_DIGITS = 10, BF16_DIGITS = 7 };

static double power_of_two(int exponent) {
    return (element){.i64 = (int64_t)(exponent + 1023) << 52}.f64;
}

static double decode_half(unsigned bits, int digits) {
    const unsigned top = 0x7fffu >> digits, one = 1u << digits;
    const unsigned exponent = (bits & 0x7fff) >> digits, fraction = bits % one;
    const int bias = (int)top / 2;
    double magnitude;
    if (exponent == top)
        magnitude = fraction ? NAN : INFINITY;
    else if (exponent == 0)
        magnitude = fraction * power_of_two(1 - bias - digits);
    else
        magnitude = (one + fraction) * power_of_two((int)exponent - bias - digits);
    return bits >> 15 ? -magnitude : magnitude;
}

static uint16_t encode_half(double value, int digits) {
    const int top = 0x7fff >> digits, bias = top / 2, infinity = top << digits;
    if (isnan(value))
        return (uint16_t)(infinity | 1 << (digits - 1));
    const int sign = signbit(value) ? 0x8000 : 0;
    const double magnitude = fabs(value);
    if (magnitude >= power_of_two(bias + 1))
        return (uint16_t)(sign | infinity);
    const int exponent = magnitude < power_of_two(1 - bias) ? 1 - bias : ilogb(magnitude);
    /* The leading one, and any carry from rounding, add to the exponent field. */
    const int steps = (int)nearbyint(magnitude * power_of_two(digits - exponent));
    return (uint16_t)(sign | (((exponent + bias - 1) << digits) + steps));
}

/* A constant size makes each copy one move. */
static inline void copy_element(void *to, const void *from, opw_dtype dtype) {
    switch (opw_dtype_size(dtype)) {
    case 1: memcpy(to, from, 1); break;
    case 2: memcpy(to, from, 2); break;
    case 4: memcpy(to, from, 4); break;
    default: memcpy(to, from, 8); break;
    }
}

double ow_read(const void *from, opw_dtype dtype) {
    element e = {.i64 = 0};
    copy_element(&e, from, dtype);
    switch (dtype) {
    case OPW_INT8: return e.i8;
    case OPW_UINT8: return e.u8;
    case OPW_INT32: return e.i32;
    case OPW_INT64: return (double)e.i64;
    case OPW_FLOAT16: return decode_half(e.u16, F16_DIGITS);
    case OPW_BFLOAT16: return decode_half(e.u16, BF16_DIGITS);
    case OPW_FLOAT32: return e.f32;
    default: return e.f64;
    }
}

void ow_write(void *to, opw_dtype dtype, double value) {
    element e;
    switch (dtype) {
    case OPW_FLOAT16: e.u16 = encode_half(value, F16_DIGITS); break;
    case OPW_BFLOAT16: e.u16 = encode_half(value, BF16_DIGITS); break;
    case OPW_FLOAT32: e.f32 = isnan(value) ? NAN : (float)value; break;
    case OPW_FLOAT64: e.f64 = isnan(value) ? NAN : value; break;
    default: e.i64 = (int64_t)nearbyint(value); break; /* the low bytes come first */
    }
    copy_element(to, &e, dtype);
}

double ow_round_to(opw_dtype dtype, double value) {
    element e;
    ow_write(&e, dtype, value);
    return ow_read(&e, dtype);
}
