#include "ops/moe/experts/kernel.h"

#include "simd/math.h"

/* ---- The functions ---- */

/* A function's value and derivative. The compiler drops the one that is not used. */
typedef struct point {
    vf value, slope;
} point;

/* z * sigmoid(u), where u has the derivative du. */
OW_INLINE point times_sigmoid(vf z, vf u, vf du) {
    const vf s = vf_sigmoid(u);
    return (point){z * s, s + z * s * (1 - s) * du};
}

/* z * Phi(z). The tail of Phi is formula 26.2.17 of Abramowitz and Stegun, within 7.5e-8. */
OW_INLINE point gelu(vf z) {
    const vf density = 0.39894228f * vf_exp(-0.5f * z * z);
    const vf t = 1 / vf_fma((vf)((vi)z & OW_F32_MAGNITUDE), vf_splat(0.2316419f), vf_splat(1));
    vf series = vf_fma(t, vf_splat(1.330274429f), vf_splat(-1.821255978f));
    series = vf_fma(series, t, vf_splat(1.781477937f));
    series = vf_fma(series, t, vf_splat(-0.356563782f));
    series = vf_fma(series, t, vf_splat(0.319381530f));
    const vf tail = density * series * t;
    const vf phi = vf_select(vf_greater(z, vf_splat(0)), 1 - tail, tail);
    return (point){z * phi, phi + z * density};
}

OW_INLINE point activate(const ow_activation *activation, vf z) {
    const float root = 1.5957691f, cubic = 0.044715f; /* 2 * sqrt(2 / pi) */
    const vf zero = vf_splat(0), positive = vf_select(vf_greater(zero, z), zero, z);
    switch (activation->function) {
    case OW_MOE_ACTIVATION_SILU:
        return times_sigmoid(z, activation->alpha * z, vf_splat(activation->alpha));
    case OW_MOE_ACTIVATION_GELU: return gelu(z);
    case OW_MOE_ACTIVATION_GELU_TANH:
        return times_sigmoid(z, root * z * (1 + cubic * z * z), root * (1 + 3 * cubic * z * z));
    case OW_MOE_ACTIVATION_RELU:
        return (point){positive, vf_select(vf_greater(z, zero), vf_splat(1), zero)};
    default: return (point){positive * positive, 2 * positive};
    }
}

/* min(z, limit), where a NaN stays NaN. */
OW_INLINE point at_most(point z, vf limit) {
    const vmask is_over = vf_greater(z.value, limit);
    return (point){vf_select(is_over, limit, z.value), vf_select(is_over, vf_splat(0), z.slope)};
}

OW_INLINE point gate_factor(const ow_activation *activation, vf gate) {
    const vf limit = vf_splat(activation->limit);
    if (activation->limit_after_activation)
        return at_most(activate(activation, gate), limit);
    const vmask is_over = vf_greater(gate, limit);
    const point result = activate(activation, vf_select(is_over, limit, gate));
    return (point){result.value, vf_select(is_over, vf_splat(0), result.slope)};
}

OW_INLINE point up_factor(const ow_activation *activation, vf up) {
    const vf limit = vf_splat(activation->limit);
    if (activation->layout == OW_MOE_GATE_LAYOUT_NONE)
        return (point){vf_splat(1), vf_splat(0)};
    const point negated = at_most((point){-up, vf_splat(1)}, limit);
    const point result = at_most((point){-negated.value, negated.slope}, limit);
    return (point){result.value + activation->up_offset, result.slope};
}

/* ---- The layouts ---- */

typedef struct pair {
    vf gate, up;
} pair;

/* Channels [i, i + count), or a vector of them if count is larger. */
OW_INLINE pair load_pair(const ow_activation *activation, const float *row, int64_t i,
                         int64_t count) {
    if (activation->layout == OW_MOE_GATE_LAYOUT_NONE)
        return (pair){vf_load_upto(row + i, OPW_FLOAT32, count), vf_splat(0)};
    if (activation->layout == OW_MOE_GATE_LAYOUT_CONCATENATED)
        return (pair){vf_load_upto(row + i, OPW_FLOAT32, count),
                      vf_load_upto(row + activation->width + i, OPW_FLOAT32, count)};
    float gate[VF_LANES] = {0}, up[VF_LANES] = {0};
    for (int64_t lane = 0; lane < ow_min(count, VF_LANES); lane++) {
        gate[lane] = row[2 * (i + lane)];
        up[lane] = row[2 * (i + lane) + 1];
    }
    return (pair){vf_load(gate, OPW_FLOAT32), vf_load(up, OPW_FLOAT32)};
}

OW_INLINE void store_pair(const ow_activation *activation, float *row, int64_t i, int64_t count,
                          pair values) {
    if (activation->layout != OW_MOE_GATE_LAYOUT_INTERLEAVED) {
        vf_store_upto(row + i, OPW_FLOAT32, values.gate, count);
        if (activation->layout == OW_MOE_GATE_LAYOUT_CONCATENATED)
            vf_store_upto(row + activation->width + i, OPW_FLOAT32, values.up, count);
        return;
    }
    float gate[VF_LANES], up[VF_LANES];
    vf_store(gate, OPW_FLOAT32, values.gate);
    vf_store(up, OPW_FLOAT32, values.up);
    for (int64_t lane = 0; lane < ow_min(count, VF_LANES); lane++) {
        row[2 * (i + lane)] = gate[lane];
        row[2 * (i + lane) + 1] = up[lane];
    }
}

/* ---- Rows ---- */

OW_INLINE void forward_vector(const ow_activation *activation, float *hidden, const float *gate_up,
                              int64_t i, int64_t count) {
    const pair in = load_pair(activation, gate_up, i, count);
    vf_store_upto(hidden + i, OPW_FLOAT32,
                  gate_factor(activation, in.gate).value * up_factor(activation, in.up).value,
                  count);
}

static void forward(const ow_activation *given, float *hidden, const float *gate_up) {
    const ow_activation activation = *given;
    int64_t i = 0;
    for (; i + VF_LANES <= activation.width; i += VF_LANES)
        forward_vector(&activation, hidden, gate_up, i, VF_LANES);
    if (i < activation.width)
        forward_vector(&activation, hidden, gate_up, i, activation.width - i);
}

OW_INLINE void backward_vector(const ow_activation *activation, float *hidden, float *gate_up_grad,
                               const float *gate_up, vf grad, int64_t i, int64_t count) {
    const pair in = load_pair(activation, gate_up, i, count);
    const point gate = gate_factor(activation, in.gate), up = up_factor(activation, in.up);
    vf_store_upto(hidden + i, OPW_FLOAT32, gate.value * up.value, count);
    store_pair(activation, gate_up_grad, i, count,
               (pair){grad * gate.slope * up.value, grad * gate.value * up.slope});
}

static void backward(const ow_activation *given, float *hidden, float *gate_up_grad,
                     const float *gate_up, float factor, const float *hidden_grad) {
    const ow_activation activation = *given;
    int64_t i = 0;
    for (; i + VF_LANES <= activation.width; i += VF_LANES)
        backward_vector(&activation, hidden, gate_up_grad, gate_up,
                        factor * vf_load(hidden_grad + i, OPW_FLOAT32), i, VF_LANES);
    if (i < activation.width)
        backward_vector(&activation, hidden, gate_up_grad, gate_up,
                        factor * vf_load_part(hidden_grad + i, OPW_FLOAT32, activation.width - i),
                        i, activation.width - i);
}

const ow_activator OW_SIMD_NAME(ow_moe_activate) = {forward, backward};
