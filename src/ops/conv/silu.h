/* The convolution's activation, for a *.simd.c file. It is most of the arithmetic, so it has a
 * sigmoid of its own, with six multiply-adds where vf_sigmoid has ten. */
#ifndef OW_OPS_CONV_SILU_H
#define OW_OPS_CONV_SILU_H

#include "simd/math.h"

/* 1 / (1 + e^-z) within 1e-6 of itself for z > -10, and within 2e-6 down to z = -85. Below that it
 * drops to 0.
 *
 * e^-z = 2^n * 2^r with |r| <= 1/2, and 2^r is P(r) / P(-r) within 4.4e-7 for P(r) = (r + a)^2 + b,
 * a minimax form of Pade's approximant. Its division merges with the sigmoid's own. The sum that
 * rounds n has the biased exponent of 2^n in its last bits; at the lower clamp that is infinity. */
OW_INLINE void sigmoid_each(vf *sigmoid, const vf *z, int count) {
    const float a = 0x1.15b0dcp2f, b = 0x1.8d9fe4p2f, rounder = 0x1.8p23f + 127;
    const vf minus_log2_e = vf_splat(-0x1.715476p0f);
    vf sum[VF_CHAINS], r[VF_CHAINS];
    OW_UNROLL
    for (int i = 0; i < count; i++) {
        r[i] = vf_max(vf_splat(-88.7f), vf_min(vf_splat(80), z[i]));
        sum[i] = vf_fma(r[i], minus_log2_e, vf_splat(rounder));
    }
    OW_UNROLL
    for (int i = 0; i < count; i++)
        r[i] = vf_fma(r[i], minus_log2_e, rounder - sum[i]);
    OW_UNROLL
    for (int i = 0; i < count; i++) {
        const vf above = vf_fma(r[i] + a, r[i] + a, vf_splat(b)),
                 below = vf_fma(r[i] - a, r[i] - a, vf_splat(b));
        sigmoid[i] = below / vf_fma((vf)((vu)sum[i] << 23), above, below);
    }
}

#endif
