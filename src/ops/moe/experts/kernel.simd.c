#include "ops/moe/experts/kernel.h"

#include "simd/gating.h"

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
                  vf_gate_factor(&activation->gating, in.gate).value *
                      vf_up_factor(&activation->gating, in.up).value,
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
    const vf_point gate = vf_gate_factor(&activation->gating, in.gate);
    const vf_point up = vf_up_factor(&activation->gating, in.up);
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
