/* Elementary functions on vectors, for any build of the vector layer. The polynomials are minimax
 * fits; tests/c/test_vector_math.c holds each function to its bound. NaN gives NaN. */
#ifndef OW_SIMD_MATH_H
#define OW_SIMD_MATH_H

#include <math.h>

#include "simd/simd.h"

/* ln 2 in two parts, so that the first times an exponent is exact. */
#define OW_LN2_HIGH 0x1.62e4p-1f
#define OW_LN2_LOW 0x1.7f7d1cp-20f

/* Horner's rule. The highest power comes first. */
OW_INLINE vf vf_polynomial(vf x, const float *coefficients, int count) {
    vf sum = vf_splat(coefficients[0]);
    OW_UNROLL
    for (int i = 1; i < count; i++)
        sum = vf_fma(sum, x, vf_splat(coefficients[i]));
    return sum;
}

OW_INLINE vf vf_abs(vf x) {
    return (vf)((vi)x & OW_F32_MAGNITUDE);
}

/* The whole number nearest to x * scale, for a product below 2^22. */
OW_INLINE vf vf_nearest(vf x, float scale) {
    return vf_fma(x, vf_splat(scale), vf_splat(0x1.8p23f)) - 0x1.8p23f;
}

/* An exponential is a long dependency chain, and out-of-order execution overlaps few of them. So
 * hot loops interleave up to this many. */
enum { VF_CHAINS = 4 };

/* e^x within 2 ULP. Below x = -86.9, just before the result would be subnormal and slow, it drops
 * to 0; above 88.72 it is infinity.
 *
 * e^x = 2^(n-1) * 2 e^r with n = round(x / ln 2) and |r| <= ln 2 / 2. The sum that rounds n has the
 * biased exponent of 2^(n-1) in its last bits; at the lower clamp that is 0. */
OW_INLINE void vf_exp_each(vf *x, int count) {
    static const float twice_exp_r[] = {
        0x1.6a244cp-9f, 0x1.1239d4p-6f, 0x1.5558f2p-4f, 0x1.555492p-2f, 0x1.fffffcp-1f, 2, 2};
    const float rounder = 0x1.8p23f + 126;
    vf sum[VF_CHAINS], r[VF_CHAINS];
    OW_UNROLL
    for (int i = 0; i < count; i++) {
        r[i] = vf_max(vf_splat(-87.4f), vf_min(vf_splat(88.8f), x[i]));
        sum[i] = vf_fma(r[i], vf_splat(0x1.715476p0f), vf_splat(rounder));
    }
    OW_UNROLL
    for (int i = 0; i < count; i++) {
        const vf n = sum[i] - rounder;
        r[i] = vf_fma(n, vf_splat(-OW_LN2_LOW), vf_fma(n, vf_splat(-OW_LN2_HIGH), r[i]));
        x[i] = vf_splat(twice_exp_r[0]);
    }
    OW_UNROLL
    for (int i = count; i < count * OW_COUNT(twice_exp_r); i++)
        x[i % count] = vf_fma(x[i % count], r[i % count], vf_splat(twice_exp_r[i / count]));
    OW_UNROLL
    for (int i = 0; i < count; i++)
        x[i] *= (vf)((vu)sum[i] << 23);
}

OW_INLINE vf vf_exp(vf x) {
    vf_exp_each(&x, 1);
    return x;
}

/* ln x within 3 ULP, subnormals included. It is -infinity at 0 and NaN below.
 *
 * x = 2^n * m with m in [sqrt(1/2), sqrt(2)), and ln m = 2 atanh(s) with s = (m - 1) / (m + 1). */
OW_INLINE vf vf_log(vf x) {
    static const float odd_terms[] = {0x1.31e40ep-2f, 0x1.995eb0p-2f, 0x1.55557ap-1f, 2};
    const vmask is_tiny = vf_greater(vf_splat(0x1p-126f), x);
    const vu bits = (vu)vf_select(is_tiny, x * 0x1p23f, x);
    const vi power = (vi)(bits - ow_f32_bits(0x1.6a09e6p-1f)) >> 23;
    const vf m = (vf)(bits - ((vu)power << 23)), s = (m - 1) / (m + 1);
    const vf n = vi_to_float(power) - vf_select(is_tiny, vf_splat(23), vf_splat(0));
    const vf rest = vf_fma(s, vf_polynomial(s * s, odd_terms, OW_COUNT(odd_terms)), n * OW_LN2_LOW);
    const vf of_positive =
        vf_select(vf_greater(vf_splat(INFINITY), x), vf_fma(n, vf_splat(OW_LN2_HIGH), rest), x);
    const vf of_others =
        vf_select(vf_greater(vf_splat(0), x), vf_splat(NAN), x - vf_splat(INFINITY));
    return vf_select(vf_greater(x, vf_splat(0)), of_positive, of_others);
}

/* 1 / (1 + e^-x) within 3 ULP, down to x = -87.3. */
OW_INLINE vf vf_sigmoid(vf x) {
    return 1 / (1 + vf_exp(-x));
}

OW_INLINE vf vf_silu(vf x) {
    return x / (1 + vf_exp(-x));
}

/* The derivative of silu at x, from s = sigmoid(x). */
OW_INLINE vf vf_silu_slope(vf x, vf s) {
    return s * vf_fma(x, 1 - s, vf_splat(1));
}

/* ln(1 + e^x) within 4 ULP, down to x = -86.9. The last term restores what 1 + u rounded off. */
OW_INLINE vf vf_softplus(vf x) {
    const vf u = vf_exp(-vf_abs(x)), sum = 1 + u;
    return vf_max(vf_splat(0), x) + (vf_log(sum) + (u - (sum - 1)) / sum);
}

/* tanh x within 2 ULP. */
OW_INLINE vf vf_tanh(vf x) {
    static const float odd_terms[] = {-0x1.76ac1ap-8f, 0x1.5256d8p-6f, -0x1.b84448p-5f,
                                      0x1.110768p-3f, -0x1.555534p-2f};
    const vf size = vf_abs(x), square = x * x;
    const vf near =
        vf_fma(size * square, vf_polynomial(square, odd_terms, OW_COUNT(odd_terms)), size);
    const vf far = 1 - 2 / (vf_exp(size + size) + 1);
    const vf result = vf_select(vf_greater(size, vf_splat(0.625f)), far, near);
    return (vf)((vi)result | ((vi)x ^ (vi)size));
}

/* x less the nearest whole number, exactly. From 2^22 on it is 0. */
OW_INLINE vf vf_fraction(vf x) {
    return x - vf_select(vf_greater(vf_splat(0x1p22f), vf_abs(x)), vf_nearest(x, 1), x);
}

typedef struct vf_angle {
    vf cos, sin;
} vf_angle;

/* Of the angle 2 pi * turns, each within 2^-23, for |turns| < 2^20. In turns, the reduction to
 * r in [-1/8, 1/8] and a number of quarters is exact. */
OW_INLINE vf_angle vf_angle_of(vf turns) {
    static const float odd_terms[] = {-0x1.2d9302p+6f, 0x1.465e92p+6f, -0x1.4abbbap+5f,
                                      0x1.921fb6p+2f};
    static const float even_terms[] = {0x1.d9f7bcp+5f, -0x1.55c664p+6f, 0x1.03c1dep+6f,
                                       -0x1.3bd3ccp+4f, 1};
    const vf whole = vf_nearest(turns, 4), r = vf_fma(whole, vf_splat(-0.25f), turns);
    const vf sin = r * vf_polynomial(r * r, odd_terms, OW_COUNT(odd_terms));
    const vf cos = vf_polynomial(r * r, even_terms, OW_COUNT(even_terms));
    const vu quarters = (vu)vf_round(whole);
    const vmask swaps = vf_greater(vi_to_float((vi)(quarters & 1)), vf_splat(0));
    return (vf_angle){(vf)((vu)vf_select(swaps, sin, cos) ^ (quarters + 1) >> 1 << 31),
                      (vf)((vu)vf_select(swaps, cos, sin) ^ quarters >> 1 << 31)};
}

#endif
