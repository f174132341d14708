/* Mamba-1's step sizes and decays. Each element of its state takes an exponential for each token,
 * so these are cheaper than their kin in simd/math.h. For a *.simd.c file. */
#ifndef OW_OPS_MAMBA_DISCRETIZE_H
#define OW_OPS_MAMBA_DISCRETIZE_H

#include "simd/rows.h"

#define OW_LOG2_E 0x1.715476p0f

/* 2^x within 3 ULP, and exactly 1 at 0. Below x = -125.5 it drops to 0. The method is that of
 * vf_exp_each, but in base 2 the reduction is one exact subtraction. */
OW_INLINE void vf_exp2_each(vf *x, int count) {
    static const float twice_exp2_r[] = {0x1.5bba2ep-9f, 0x1.3cea92p-6f, 0x1.c6b752p-4f,
                                         0x1.ebf9bcp-2f, 0x1.62e42ap0f,  2};
    const float rounder = 0x1.8p23f + 126;
    vf sum[VF_CHAINS], r[VF_CHAINS];
    OW_UNROLL
    for (int i = 0; i < count; i++) {
        r[i] = vf_max(vf_splat(-126), vf_min(vf_splat(129), x[i]));
        sum[i] = r[i] + rounder;
        r[i] -= sum[i] - rounder;
        x[i] = vf_splat(twice_exp2_r[0]);
    }
    OW_UNROLL
    for (int i = count; i < count * OW_COUNT(twice_exp2_r); i++)
        x[i % count] = vf_fma(x[i % count], r[i % count], vf_splat(twice_exp2_r[i / count]));
    OW_UNROLL
    for (int i = 0; i < count; i++)
        x[i] *= (vf)((vu)sum[i] << 23);
}

/* softplus(x) = max(x, 0) + ln(1 + u) with u = e^-|x|, and ln(1 + u) = 2 atanh(s) with
 * s = u / (2 + u), which is at most 1/3. */
OW_INLINE void vf_softplus_chains(vf *to, const vf *x, int count) {
    static const float odd_terms[] = {0x1.1ed852p-2f, 0x1.1ebcf2p-2f, 0x1.99d20ap-2f,
                                      0x1.555502p-1f, 2};
    vf u[VF_CHAINS];
    OW_UNROLL
    for (int i = 0; i < count; i++)
        u[i] = -vf_abs(x[i]);
    vf_exp_each(u, count);
    OW_UNROLL
    for (int i = 0; i < count; i++) {
        const vf s = u[i] / (2 + u[i]);
        to[i] = vf_fma(s, vf_polynomial(s * s, odd_terms, OW_COUNT(odd_terms)),
                       vf_max(vf_splat(0), x[i]));
    }
}

/* `to` may be `x`. */
OW_INLINE void vf_softplus_row(vf *to, const vf *x, int64_t vectors) {
    int64_t i = 0;
    for (; i + VF_CHAINS <= vectors; i += VF_CHAINS)
        vf_softplus_chains(to + i, x + i, VF_CHAINS);
    for (; i < vectors; i++)
        vf_softplus_chains(to + i, x + i, 1);
}

#endif
