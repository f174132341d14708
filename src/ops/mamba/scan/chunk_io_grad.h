/* The gradients of what ../chunk_io.h does: from the output's to dy, and from dq, dk and dv to
 * those of the tensors. For a *.simd.c file. */
#ifndef OW_OPS_MAMBA_SCAN_CHUNK_IO_GRAD_H
#define OW_OPS_MAMBA_SCAN_CHUNK_IO_GRAD_H

#include "ops/mamba/chunk_io.h"

static inline bool gradients_need_y(const ow_scan *scan) {
    return scan->has_norm || ow_scan_has_grad(scan, OW_Z) || ow_scan_has_grad(scan, OW_MIMO_Z) ||
           ow_scan_has_grad(scan, OW_MIMO_OUT);
}

/* Takes vector i of a row's gradient back through MIMO_Out and the gate. `value` is what the gate
 * multiplies, and the first row of `scaled` has the gate's sigmoids. */
OW_INLINE vf through_gate(const ow_chunk *chunk, epilogue e, int64_t t, int64_t r, int64_t i,
                          vf grad, vf value) {
    const vf raw = e.has_gate ? vf_row(chunk->Z, t)[i] : vf_splat(0);
    const vf mimo_z = e.mimo_z.data ? vf_row(e.mimo_z, r)[i] : vf_splat(1);
    const vf z = raw * mimo_z, sigmoid = e.has_gate ? vf_row(chunk->scaled, 0)[i] : z;
    const vf gate = e.has_gate ? z * sigmoid : vf_splat(1);
    if (e.mimo_out.data) {
        vf_row(chunk->dparameter[OW_MIMO_OUT], r)[i] += grad * value * gate;
        grad *= vf_row(e.mimo_out, r)[i];
    }
    if (e.has_gate) {
        const vf dz = grad * value * vf_silu_slope(z, sigmoid);
        vf *dZ = vf_row(chunk->dZ, t) + i;
        *dZ = vf_fma(dz, mimo_z, r ? *dZ : vf_splat(0));
        if (e.mimo_z.data)
            vf_row(chunk->dparameter[OW_MIMO_Z], r)[i] += dz * raw;
    }
    return grad * gate;
}

/* With n = u * factor and dn = grad * gain: du = factor * (dn - n * mean(dn * n)). */
static inline void through_norm(const ow_chunk *chunk, epilogue e, vf *grad, const vf *n,
                                double factor) {
    if (e.gain) {
        vf_add_product(vf_row(chunk->dparameter[OW_GAIN], 0), grad, n, e.vectors);
        vf_multiply_rows(grad, grad, e.gain, e.vectors);
    }
    const float projection = vf_dot(grad, n, e.vectors) / (float)chunk->scan->P;
    for (int64_t i = 0; i < e.vectors; i++)
        grad[i] -= n[i] * projection;
    scale_by_norm(chunk->scan, grad, factor);
}

/* Takes the gradient back through the epilogue, and overwrites y. Without y, only dy is right, and
 * only if there is no norm. */
static inline void make_dy(const ow_chunk *chunk, const ow_head *head, bool has_y) {
    const ow_scan *scan = chunk->scan;
    const epilogue e = load_epilogue(chunk, head);
    const bool is_summed = e.mimo_out.data;
    const int64_t tokens = chunk->tokens, R = scan->R;
    load_rows(chunk, is_summed ? chunk->dout : chunk->dy, &scan->grad[OW_OUT], head->index,
              is_summed ? 1 : R, scan->P);
    for (int64_t t = 0, row = 0; t < tokens; t++)
        for (int64_t r = 0; r < R; r++, row++) {
            vf *dy = vf_row(chunk->dy, row), *y = vf_row(chunk->y, row), *v = vf_row(chunk->v, row);
            const vf *grad = is_summed ? vf_row(chunk->dout, t) : dy;
            const double factor = has_y ? skip_and_normalise(scan, e, y, v) : 1;
            if (e.has_gate)
                vf_sigmoid_row(vf_row(chunk->scaled, 0), gate_of(chunk, e, t, r), e.vectors);
            for (int64_t i = 0; (e.has_gate || is_summed) && i < e.vectors; i++) {
                const vf value = !has_y ? vf_splat(0) : e.gain ? y[i] * e.gain[i] : y[i];
                dy[i] = through_gate(chunk, e, t, r, i, grad[i], value);
            }
            if (e.has_norm)
                through_norm(chunk, e, dy, y, factor);
            if (e.skip)
                vf_add_product(vf_row(chunk->dparameter[OW_SKIP], 0), dy, v, e.vectors);
        }
}

/* dV[t] = the sum over r of dv[t, r] * MIMO_V[r], in row t of dv. */
static inline void contract_values(const ow_chunk *chunk, const ow_head *head) {
    const int64_t R = chunk->scan->R, vectors = vf_count(chunk->scan->P);
    for (int64_t t = 0; chunk->scan->is_mimo && t < chunk->tokens; t++)
        for (int64_t i = 0; i < vectors; i++) {
            vf sum = vf_splat(0);
            for (int64_t r = 0; r < R; r++) {
                const vf dv = vf_row(chunk->dv, t * R + r)[i];
                vf_row(chunk->dparameter[OW_MIMO_V], r)[i] += dv * vf_row(chunk->V, t)[i];
                sum = vf_fma(dv, vf_row(head->parameter[OW_MIMO_V], r)[i], sum);
            }
            vf_row(chunk->dv, t)[i] = sum;
        }
}

/* The gradient of rotate_rows, whose results were `values`. Adds to dtheta, and adds the gradient
 * before the rotation to `dbias` and to `total`. */
static inline void rotate_back(const ow_chunk *chunk, ow_floats total, ow_floats grads,
                               ow_floats values, ow_floats dbias) {
    const pairing pairs = pairing_of(chunk->scan);
    const ow_floats cos = chunk->cos, sin = chunk->sin, dtheta = chunk->dtheta;
    const int64_t tokens = chunk->tokens, R = chunk->scan->R, vectors = vf_count(chunk->scan->N);
    for (int64_t t = 0, row = 0; t < tokens; t++)
        for (int64_t r = 0; r < R; r++, row++) {
            float *at = ow_floats_row(grads, row);
            for (int64_t n = 0, i = 0; n < pairs.count; n += VF_LANES, i++) {
                const vf_pair value = load_pairs(pairs, ow_floats_row(values, row), n);
                const vf_pair grad = load_pairs(pairs, at, n);
                vf_row(dtheta, t)[i] += vf_fma(value.x, grad.y, -(value.y * grad.x));
                store_pairs(pairs, at, n, rotated(grad, vf_row(cos, t)[i], -vf_row(sin, t)[i]));
            }
            for (int64_t i = 0; i < vectors; i++) {
                const vf grad = vf_row(grads, row)[i];
                vf_row(dbias, r)[i] += grad;
                vf_row(total, row)[i] += grad;
            }
        }
}

/* A token's rate moves its own theta and all later ones, so its gradient takes the sum of dtheta
 * from the end. The same sum gives a term of DT's gradient, which is left in head->ddt. */
static inline void store_angle_gradients(const ow_chunk *chunk, const ow_head *head) {
    const ow_scan *scan = chunk->scan;
    const int64_t vectors = vf_count(scan->pairs);
    vf *later = vf_row(head->dtheta, 0);
    for (int64_t t = chunk->tokens - 1; t >= 0; t--) {
        const vf *rate = vf_row(chunk->rates, t);
        vf *grad = vf_row(chunk->dtheta, t);
        const float half_turn = (float)OW_PI * chunk->scalar.dt[t];
        for (int64_t i = 0; i < vectors; i++) {
            later[i] += grad[i];
            grad[i] = half_turn * (1 - rate[i]) * (1 + rate[i]) * later[i];
        }
        head->ddt[chunk->first - chunk->segment.first + t] =
            (float)OW_PI * vf_dot(rate, later, vectors);
    }
    store_rows(chunk, &scan->grad[OW_ANGLES], chunk->dtheta, head->index, 1, scan->pairs);
}

#endif
