/* The gradients of what scan_chunk.h does: from the output's to dy, and from dq, dk and dv to those
 * of the tensors. For a *.simd.c file. */
#ifndef OW_OPS_MAMBA_SCAN_GRADIENTS_H
#define OW_OPS_MAMBA_SCAN_GRADIENTS_H

#include "ops/mamba/scan/chunk.h"

static inline bool gradients_need_y(const ow_scan *scan) {
    return scan->has_norm || ow_scan_has_grad(scan, OW_Z) || ow_scan_has_grad(scan, OW_MIMO_Z) ||
           ow_scan_has_grad(scan, OW_MIMO_OUT);
}

/* One vector of a row: through MIMO_Out and the gate. `value` is what the gate multiplies, and
 * the first row of `scaled` has the gate's sigmoids. */
OW_INLINE vf through_gate(const ow_scan_work *work, finish with, int64_t t, int64_t r, int64_t i,
                          vf grad, vf value) {
    const vf raw = with.has_gate ? vf_row(work->Z, t)[i] : vf_splat(0);
    const vf spread = with.mimo_z.data ? vf_row(with.mimo_z, r)[i] : vf_splat(1);
    const vf z = raw * spread, sigmoid = with.has_gate ? vf_row(work->scaled, 0)[i] : z;
    const vf gate = with.has_gate ? z * sigmoid : vf_splat(1);
    if (with.mimo_out.data) {
        vf_row(work->dparameter[OW_MIMO_OUT], r)[i] += grad * value * gate;
        grad *= vf_row(with.mimo_out, r)[i];
    }
    if (with.has_gate) {
        const vf dz = grad * value * vf_silu_slope(z, sigmoid);
        vf *dZ = vf_row(work->dZ, t) + i;
        *dZ = vf_fma(dz, spread, r ? *dZ : vf_splat(0));
        if (with.mimo_z.data)
            vf_row(work->dparameter[OW_MIMO_Z], r)[i] += dz * raw;
    }
    return grad * gate;
}

/* With n = u * factor and dn = grad * gain: du = factor * (dn - n * mean(dn * n)). */
static inline void through_norm(const ow_scan_work *work, finish with, vf *grad, const vf *n,
                                double factor) {
    if (with.gain) {
        vf_add_product(vf_row(work->dparameter[OW_GAIN], 0), grad, n, with.vectors);
        vf_multiply_rows(grad, grad, with.gain, with.vectors);
    }
    const float along = vf_dot(grad, n, with.vectors) / (float)work->scan->P;
    for (int64_t i = 0; i < with.vectors; i++)
        grad[i] -= n[i] * along;
    scale_by_norm(work->scan, grad, factor);
}

/* Uses up y. Without that, dy is right unless there is a norm. */
static inline void make_dy(const ow_scan_work *work, const ow_scan_head *head, bool has_y) {
    const ow_scan *scan = work->scan;
    const finish with = finish_of(work, head);
    const bool is_summed = with.mimo_out.data;
    const int64_t tokens = work->tokens, R = scan->R;
    load_rows(work, is_summed ? work->dout : work->dy, &scan->grad[OW_OUT], head->index,
              is_summed ? 1 : R, scan->P);
    for (int64_t t = 0, row = 0; t < tokens; t++)
        for (int64_t r = 0; r < R; r++, row++) {
            vf *dy = vf_row(work->dy, row), *y = vf_row(work->y, row), *v = vf_row(work->v, row);
            const vf *grad = is_summed ? vf_row(work->dout, t) : dy;
            const double factor = has_y ? skip_and_normalise(scan, with, y, v) : 1;
            if (with.has_gate)
                vf_sigmoid_row(vf_row(work->scaled, 0), gate_of(work, with, t, r), with.vectors);
            for (int64_t i = 0; (with.has_gate || is_summed) && i < with.vectors; i++) {
                const vf value = !has_y ? vf_splat(0) : with.gain ? y[i] * with.gain[i] : y[i];
                dy[i] = through_gate(work, with, t, r, i, grad[i], value);
            }
            if (with.has_norm)
                through_norm(work, with, dy, y, factor);
            if (with.skip)
                vf_add_product(vf_row(work->dparameter[OW_SKIP], 0), dy, v, with.vectors);
        }
}

/* From dv to V's gradient, a row for each token in the same place. */
static inline void gather_values(const ow_scan_work *work, const ow_scan_head *head) {
    const int64_t R = work->scan->R, vectors = vf_count(work->scan->P);
    for (int64_t t = 0; work->scan->is_mimo && t < work->tokens; t++)
        for (int64_t i = 0; i < vectors; i++) {
            vf sum = vf_splat(0);
            for (int64_t r = 0; r < R; r++) {
                const vf dv = vf_row(work->dv, t * R + r)[i];
                vf_row(work->dparameter[OW_MIMO_V], r)[i] += dv * vf_row(work->V, t)[i];
                sum = vf_fma(dv, vf_row(head->parameter[OW_MIMO_V], r)[i], sum);
            }
            vf_row(work->dv, t)[i] = sum;
        }
}

/* Adds to dtheta, turns the gradient back, and adds it to that of the bias and to `total`. */
static inline void turn_back(const ow_scan_work *work, ow_floats total, ow_floats grads,
                             ow_floats values, ow_floats dbias) {
    const pairing of = pairing_of(work->scan);
    const ow_floats cos = work->cos, sin = work->sin, dtheta = work->dtheta;
    const int64_t tokens = work->tokens, R = work->scan->R, vectors = vf_count(work->scan->N);
    for (int64_t t = 0, row = 0; t < tokens; t++)
        for (int64_t r = 0; r < R; r++, row++) {
            float *at = ow_floats_row(grads, row);
            for (int64_t n = 0, i = 0; n < of.count; n += VF_LANES, i++) {
                const vf_pair value = load_pairs(of, ow_floats_row(values, row), n);
                const vf_pair grad = load_pairs(of, at, n);
                vf_row(dtheta, t)[i] += vf_fma(value.x, grad.y, -(value.y * grad.x));
                store_pairs(of, at, n, turned(grad, vf_row(cos, t)[i], -vf_row(sin, t)[i]));
            }
            for (int64_t i = 0; i < vectors; i++) {
                const vf grad = vf_row(grads, row)[i];
                vf_row(dbias, r)[i] += grad;
                vf_row(total, row)[i] += grad;
            }
        }
}

/* A token's angle moves its own theta and all later ones. Leaves the share of DT in head->ddt. */
static inline void store_angle_gradients(const ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const int64_t vectors = vf_count(scan->pairs);
    vf *later = vf_row(head->dtheta, 0);
    for (int64_t t = work->tokens - 1; t >= 0; t--) {
        const vf *rate = vf_row(work->rates, t);
        vf *grad = vf_row(work->dtheta, t);
        const float half_turn = (float)OW_PI * work->number.dt[t];
        for (int64_t i = 0; i < vectors; i++) {
            later[i] += grad[i];
            grad[i] = half_turn * (1 - rate[i]) * (1 + rate[i]) * later[i];
        }
        head->ddt[work->first - work->span.first + t] = (float)OW_PI * vf_dot(rate, later, vectors);
    }
    store_rows(work, &scan->grad[OW_ANGLES], work->dtheta, head->index, 1, scan->pairs);
}

#endif
