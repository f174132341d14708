/* The exponential on vectors, for any build of the vector layer. */
#ifndef OW_SIMD_EXP_H
#define OW_SIMD_EXP_H

#include "simd/simd.h"

/* e^x within 2 ULP. Below x = -87.3, where the result would be subnormal and slow, it is 0; above
 * 88.72 it is infinity; NaN stays NaN.
 *
 * e^x = 2^n * e^r with n = round(x / ln 2) and |r| <= ln 2 / 2, where the Taylor series to r^7 is
 * within 2^-27. ln 2 comes in two parts, so that n times the first is exact. */
OW_INLINE vf vf_exp(vf x) {
    const vf lowest = vf_splat(-87.3f), highest = vf_splat(88.8f);
    const vmask underflows = vf_greater(lowest, x);
    x = vf_select(underflows, vf_splat(0), vf_select(vf_greater(x, highest), highest, x));
    const vi power = vf_round(x * 0x1.715476p0f);
    const vf n = vi_to_float(power);
    const vf r = vf_fma(n, vf_splat(-0x1.7f7d1cp-20f), vf_fma(n, vf_splat(-0x1.62e4p-1f), x));

    vf series = vf_splat(1.0f / 5040);
    series = vf_fma(series, r, vf_splat(1.0f / 720));
    series = vf_fma(series, r, vf_splat(1.0f / 120));
    series = vf_fma(series, r, vf_splat(1.0f / 24));
    series = vf_fma(series, r, vf_splat(1.0f / 6));
    series = vf_fma(series, r, vf_splat(0.5f));
    series = vf_fma(series, r, vf_splat(1));
    series = vf_fma(series, r, vf_splat(1));

    /* 2^128 is no float, so the scale comes in two halves. */
    const vu half = (vu)(power >> 1);
    const vf scaled = series * (vf)((half + 127) << 23) * (vf)(((vu)power - half + 127) << 23);
    return vf_select(underflows, vf_splat(0), scaled);
}

#endif
