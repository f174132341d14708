/* The two factors of an ow_gating, with their derivatives. For a *.simd.c file. */
#ifndef OW_SIMD_GATING_H
#define OW_SIMD_GATING_H

#include "base/gating.h"
#include "simd/math.h"

/* A function's value and derivative. The compiler drops the one that is not used. */
typedef struct vf_point {
    vf value, slope;
} vf_point;

/* silu and GELU's tanh form are z * sigmoid(u). This is u. */
OW_INLINE vf_point vf_sigmoid_argument(ow_nonlinearity function, float alpha, vf z) {
    const float root = 1.5957691f, cubic = 0.044715f; /* 2 * sqrt(2 / pi) */
    if (function == OW_SILU)
        return (vf_point){alpha * z, vf_splat(alpha)};
    return (vf_point){root * z * (1 + cubic * z * z), root * (1 + 3 * cubic * z * z)};
}

/* Given s = sigmoid(u). */
OW_INLINE vf_point vf_times_sigmoid(vf z, vf_point u, vf s) {
    return (vf_point){z * s, s + z * s * (1 - s) * u.slope};
}

OW_INLINE vf vf_bell_exponent(vf z) {
    return -0.5f * z * z;
}

/* z * Phi(z), given bell = e^(-z^2 / 2). The tail of Phi is formula 26.2.17 of Abramowitz and
 * Stegun, within 7.5e-8. */
OW_INLINE vf_point vf_gelu(vf z, vf bell) {
    const vf density = 0.39894228f * bell;
    const vf t = 1 / vf_fma((vf)((vi)z & OW_F32_MAGNITUDE), vf_splat(0.2316419f), vf_splat(1));
    vf series = vf_fma(t, vf_splat(1.330274429f), vf_splat(-1.821255978f));
    series = vf_fma(series, t, vf_splat(1.781477937f));
    series = vf_fma(series, t, vf_splat(-0.356563782f));
    series = vf_fma(series, t, vf_splat(0.319381530f));
    const vf tail = density * series * t;
    const vf phi = vf_select(vf_greater(z, vf_splat(0)), 1 - tail, tail);
    return (vf_point){z * phi, phi + z * density};
}

OW_INLINE vf_point vf_sigmoid_of(vf_point u) {
    const vf s = vf_sigmoid(u.value);
    return (vf_point){s, s * (1 - s) * u.slope};
}

/* sign(z) * sqrt(max(|z|, 1e-6)) */
OW_INLINE vf_point vf_signed_root(vf z) {
    const vf zero = vf_splat(0), least = vf_splat(1e-6f);
    const vmask is_flat = vf_greater(least, vf_abs(z));
    vf root = vf_select(is_flat, least, vf_abs(z));
    for (int lane = 0; lane < VF_LANES; lane++)
        root[lane] = __builtin_sqrtf(root[lane]);
    const vf value = vf_select(vf_greater(z, zero), root, vf_select(vf_greater(zero, z), -root, z));
    return (vf_point){value, vf_select(is_flat, zero, 0.5f / root)};
}

OW_INLINE vf_point vf_activate(const ow_gating *gating, vf z) {
    const vf zero = vf_splat(0), positive = vf_select(vf_greater(zero, z), zero, z);
    switch (gating->function) {
    case OW_SILU:
    case OW_GELU_TANH: {
        const vf_point u = vf_sigmoid_argument(gating->function, gating->alpha, z);
        return vf_times_sigmoid(z, u, vf_sigmoid(u.value));
    }
    case OW_GELU: return vf_gelu(z, vf_exp(vf_bell_exponent(z)));
    case OW_RELU: return (vf_point){positive, vf_select(vf_greater(z, zero), vf_splat(1), zero)};
    case OW_SIGMOID: return vf_sigmoid_of((vf_point){z, vf_splat(1)});
    case OW_SIGMOID_SQRT: return vf_sigmoid_of(vf_signed_root(z));
    default: return (vf_point){positive * positive, 2 * positive};
    }
}

/* min(z, limit), where a NaN stays NaN. */
OW_INLINE vf_point vf_at_most(vf_point z, vf limit) {
    const vmask is_over = vf_greater(z.value, limit);
    return (vf_point){vf_select(is_over, limit, z.value), vf_select(is_over, vf_splat(0), z.slope)};
}

OW_INLINE vf_point vf_gate_factor(const ow_gating *gating, vf gate) {
    const vf limit = vf_splat(gating->limit);
    if (gating->limit_after_activation)
        return vf_at_most(vf_activate(gating, gate), limit);
    const vmask is_over = vf_greater(gate, limit);
    const vf_point result = vf_activate(gating, vf_select(is_over, limit, gate));
    return (vf_point){result.value, vf_select(is_over, vf_splat(0), result.slope)};
}

OW_INLINE vf_point vf_up_factor(const ow_gating *gating, vf up) {
    const vf limit = vf_splat(gating->limit);
    if (!gating->has_up)
        return (vf_point){vf_splat(1), vf_splat(0)};
    const vf_point negated = vf_at_most((vf_point){-up, vf_splat(1)}, limit);
    const vf_point result = vf_at_most((vf_point){-negated.value, negated.slope}, limit);
    return (vf_point){result.value + gating->up_offset, result.slope};
}

#endif
