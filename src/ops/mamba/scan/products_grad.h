/* From a chunk's dy and dM to the gradients of its q, k, v and scalars. For a *.simd.c file. */
#ifndef OW_OPS_MAMBA_SCAN_PRODUCTS_GRAD_H
#define OW_OPS_MAMBA_SCAN_PRODUCTS_GRAD_H

#include "ops/mamba/scan/chunk_io_grad.h"
#include "ops/mamba/scan/products.h"

/* Whether any gradient is wanted that goes through q, k or the decays. */
static bool wants_keys(const ow_scan *scan) {
    static const ow_role roles[] = {OW_Q,    OW_K,       OW_DT,         OW_ADT,
                                    OW_TRAP, OW_ANGLES,  OW_Q_BIAS,     OW_K_BIAS,
                                    OW_RATE, OW_DT_BIAS, OW_FIRST_ANGLE};
    bool wants = false;
    for (int i = 0; i < OW_COUNT(roles); i++)
        wants |= ow_scan_has_grad(scan, roles[i]);
    return wants;
}

static int64_t chunk_index(const ow_chunk *chunk, int64_t first) {
    return (first - chunk->segment.first) / chunk->max_tokens;
}

static int64_t chunk_count(const ow_chunk *chunk) {
    return ow_ceil_div(chunk->segment.end - chunk->segment.first, chunk->max_tokens);
}

static void go_to_chunk(ow_chunk *chunk, int64_t index) {
    const int64_t first = chunk->segment.first + index * chunk->max_tokens;
    set_chunk(chunk, first, ow_min(chunk->max_tokens, chunk->segment.end - first));
}

static void store_scalars(const ow_chunk *chunk, ow_role role, const ow_head *head,
                          float *scalars) {
    const ow_field *field = &chunk->scan->grad[role];
    if (field->view)
        vf_store_block(ow_field_scalars(field, chunk->segment.b, chunk->first, head->index),
                       as_row(scalars), 1, chunk->tokens);
}

/* ---- The products of one chunk ---- */

/* dscores = W * (dy v^T). With dW = (dy v^T) * scores, also the sums down its columns that make
 * dfactor and dgamma, and da_terms = dW * W where W has a decay. */
static void make_dscores(ow_chunk *chunk) {
    const ow_floats scores = chunk->scores, dscores = chunk->dscores, terms = chunk->da_terms;
    const ow_chunk_scalars s = chunk->scalar;
    const int64_t rows = chunk->rows, R = chunk->scan->R;
    vf_transpose_block(chunk->transposed, chunk->v, rows, chunk->scan->P);
    multiply(chunk, (ow_small_product){rows, rows, chunk->scan->P, chunk->dy, chunk->transposed,
                                       dscores, .triangle = OW_LOWER_SUMS});
    for (int64_t i = 0; i < vf_count(rows); i++) {
        const vf factor = ((vf *)s.factor)[i], gamma = ((vf *)s.gamma)[i], zero = vf_splat(0);
        weights w = {.decay = vf_splat(1)};
        vf dfactor = zero, dgamma = zero;
        for (int64_t first = 0; first < rows; first += R) {
            w = weights_at(w.decay, s.row_decay[first], first, R, i, factor, gamma);
            for (int64_t row = first; row < first + R; row++) {
                const vf plain = vf_row(dscores, row)[i];
                const vf dweight = vf_select(w.is_seen, plain * vf_row(scores, row)[i], zero);
                const vf earlier = vf_select(w.is_earlier, dweight * w.decay, zero);
                dfactor += earlier;
                dgamma += vf_select(w.is_earlier, zero, dweight);
                vf_row(terms, row)[i] = earlier * factor;
                vf_row(dscores, row)[i] = vf_select(w.is_seen, plain * w.weight, zero);
            }
        }
        ((vf *)s.dfactor)[i] = dfactor;
        ((vf *)s.dgamma)[i] = dgamma;
    }
}

/* grads = from state, where `state` may be NULL for zeros; dots[i] = grads[i] . values[i]. */
static void through_state(ow_chunk *chunk, ow_floats grads, float *dots, ow_floats from,
                          ow_floats state, ow_floats values) {
    const int64_t rows = chunk->rows, vectors = vf_count(chunk->scan->N);
    if (state.data)
        multiply(chunk, (ow_small_product){rows, chunk->scan->N, chunk->scan->P, from, state,
                                           .sums = grads});
    else
        vf_clear_rows(grads, rows);
    for (int64_t row = 0; row < rows; row++)
        dots[row] = vf_dot(vf_row(grads, row), vf_row(values, row), vectors);
}

/* dq = diag(from_start) dq + dscores k, or dk = diag(state_weight) dk + dscores^T q. */
static void add_within_chunk(ow_chunk *chunk, ow_role role, ow_floats grads, const float *factors,
                             ow_floats dscores) {
    const bool is_k = role == OW_K;
    multiply(chunk, (ow_small_product){chunk->rows, chunk->scan->N, chunk->rows, dscores,
                                       is_k ? chunk->q : chunk->k, grads, .a_is_transposed = is_k,
                                       .start = grads.data, .factors = factors,
                                       .triangle = is_k ? OW_UPPER_A : OW_LOWER_A});
}

/* Mamba-2's heads share q and k, so they add up their dscores for end_bundle to multiply once. No
 * multiply-add is fused here, because spread heads store each product before it is added. */
static void add_shared_keys(const ow_chunk *chunk) {
    const int64_t rows = chunk->rows, vectors = vf_count(chunk->scan->N);
    for (int64_t row = 0; row < rows; row++) {
        const float from_start = chunk->scalar.from_start[row],
                    state_weight = chunk->scalar.state_weight[row];
        for (int64_t i = 0; i < vectors; i++) {
            vf_row(chunk->dQ, row)[i] += vf_row(chunk->dq, row)[i] * from_start;
            vf_row(chunk->dK, row)[i] += vf_row(chunk->dk, row)[i] * state_weight;
        }
        vf_add_row(vf_row(chunk->dscores_sum, row), vf_row(chunk->dscores, row), vf_count(row + 1));
    }
}

static ow_floats deferred_dtheta(const ow_chunk *chunk, const ow_head *head) {
    return ow_floats_from(head->deferred_dtheta, chunk->first - chunk->segment.first);
}

/* In Mamba-3 each head has its own q and k, whose gradients go back through its rotation. */
static void add_own_keys(ow_chunk *chunk, const ow_head *head) {
    const ow_scan *scan = chunk->scan;
    add_within_chunk(chunk, OW_Q, chunk->dq, chunk->scalar.from_start, chunk->dscores);
    add_within_chunk(chunk, OW_K, chunk->dk, chunk->scalar.state_weight, chunk->dscores);
    for (int64_t r = 0; ends_segment(chunk) && r < scan->R; r++)
        vf_add_row(vf_row(chunk->dk, chunk->rows - scan->R + r), vf_row(head->dstate_k, r),
                   vf_count(scan->N));
    vf_clear_rows(chunk->dtheta, chunk->tokens);
    rotate_back(chunk, chunk->dQ, chunk->dq, chunk->q, chunk->dparameter[OW_Q_BIAS]);
    rotate_back(chunk, chunk->dK, chunk->dk, chunk->k, chunk->dparameter[OW_K_BIAS]);
    if (head->deferred_dtheta.data)
        vf_load_block(deferred_dtheta(chunk, head), ow_block_of(chunk->dtheta), chunk->tokens,
                      scan->pairs);
    else
        store_angle_gradients(chunk, head);
}

/* dv = k dM^T */
static void values_through_state(ow_chunk *chunk, const ow_head *head) {
    const int64_t P = chunk->scan->P, N = chunk->scan->N;
    vf_transpose_block(chunk->transposed, head->dstate, P, N);
    multiply(chunk,
             (ow_small_product){chunk->rows, P, N, chunk->k, chunk->transposed, .sums = chunk->dv});
}

/* dv = diag(state_weight) k dM^T + weighted^T dy + D * dy */
static void store_value_gradients(ow_chunk *chunk, const ow_head *head, bool has_dstate) {
    const ow_scan *scan = chunk->scan;
    const int64_t vectors = vf_count(scan->P);
    if (has_dstate)
        values_through_state(chunk, head);
    multiply(chunk, (ow_small_product){chunk->rows, scan->P, chunk->rows, chunk->weighted,
                                       chunk->dy, chunk->dv, .a_is_transposed = true,
                                       .start = has_dstate ? chunk->dv.data : NULL,
                                       .factors = has_dstate ? chunk->scalar.state_weight : NULL,
                                       .triangle = OW_UPPER_A});
    for (int64_t row = 0; ow_scan_has(scan, OW_SKIP) && row < chunk->rows; row++)
        vf_add_product(vf_row(chunk->dv, row), vf_row(chunk->dy, row),
                       vf_row(head->parameter[OW_SKIP], 0), vectors);
    contract_values(chunk, head);
    if (scan->is_mamba3 && ends_segment(chunk))
        vf_add_row(vf_row(chunk->dv, chunk->tokens - 1), vf_row(head->dstate_v, 0), vectors);
    store_rows(chunk, &scan->grad[OW_V], chunk->dv, head->index, 1, scan->P);
}

/* ---- The gradients of the scalars ---- */

static float dot_of_states(const ow_scan *scan, ow_floats a, ow_floats b) {
    vf sum = vf_splat(0);
    for (int64_t p = 0; p < scan->P; p++)
        sum += vf_dot_lanes(vf_row(a, p), vf_row(b, p), vf_count(scan->N));
    return vf_reduce_add(sum);
}

/* Leaves da, dfactor and dgamma for each token. On entry `dto_end` holds the gradient of
 * state_weight, and `ddecay` is that of exp(c_e). */
static void make_scalar_gradients(const ow_chunk *chunk, float ddecay) {
    const ow_chunk_scalars *s = &chunk->scalar;
    const int64_t rows = chunk->rows, R = chunk->scan->R;
    for (int64_t i = 0; i < vf_count(rows); i++) {
        ((vf *)s->dfactor)[i] += ((vf *)s->to_end)[i] * ((vf *)s->dto_end)[i];
        ((vf *)s->dto_end)[i] *= ((vf *)s->factor)[i];
    }
    s->dfrom_start[rows - 1] += ddecay;
    const ow_cumsum_terms terms = {s->dfrom_start, s->dto_end, s->up_to, s->after};
    OW_SIMD_NAME(ow_decay).cumsum_backward(s->da, terms, rows, rows);
    OW_SIMD_NAME(ow_decay).segsum_backward(s->da, chunk->da_terms, rows, rows);
    for (int64_t t = 0; R > 1 && t < chunk->tokens; t++) {
        float dfactor = 0, dgamma = 0;
        for (int64_t row = t * R; row < (t + 1) * R; row++) {
            dfactor += s->dfactor[row];
            dgamma += s->dgamma[row];
        }
        s->da[t] = s->da[t * R];
        s->dfactor[t] = dfactor;
        s->dgamma[t] = dgamma;
    }
}

static void store_delta_gradients(const ow_chunk *chunk, const ow_head *head) {
    const ow_scan *scan = chunk->scan;
    const ow_chunk_scalars *s = &chunk->scalar;
    const vf zero = vf_splat(0), rate = *vf_row(head->parameter[OW_RATE], 0);
    for (int64_t i = 0; i < vf_count(chunk->tokens); i++) {
        const vmask is_real = vmask_below(chunk->tokens - i * VF_LANES);
        const vf raw = ((vf *)s->raw_dt)[i], delta = unclamped(scan, raw), da = ((vf *)s->da)[i];
        vf grad = vf_fma(rate, da, ((vf *)s->dfactor)[i] + ((vf *)s->dgamma)[i]);
        grad = scan->has_softplus ? grad * vf_sigmoid(raw) : grad;
        grad = vf_select(vf_greater(vf_splat(scan->dt_min), delta), zero, grad);
        grad = vf_select(vf_greater(delta, vf_splat(scan->dt_max)), zero, grad);
        ((vf *)s->dt)[i] = grad;
        *vf_row(chunk->dparameter[OW_RATE], 0) +=
            vf_select(is_real, ((vf *)s->factor)[i] * da, zero);
        if (ow_scan_has(scan, OW_DT_BIAS))
            *vf_row(chunk->dparameter[OW_DT_BIAS], 0) += vf_select(is_real, grad, zero);
    }
    store_scalars(chunk, OW_DT, head, s->dt);
}

/* The gradients of a token's DT and Trap need dfactor of the token before, which may be in a chunk
 * yet to come. So store_trapezoid_gradients makes them when the whole segment is done. */
static void keep_trapezoid_terms(const ow_chunk *chunk, const ow_head *head) {
    const int64_t at = chunk->first - chunk->segment.first;
    store_scalars(chunk, OW_ADT, head, chunk->scalar.da);
    memcpy(head->dfactor + at, chunk->scalar.dfactor, (size_t)chunk->tokens * sizeof(float));
    memcpy(head->dgamma + at, chunk->scalar.dgamma, (size_t)chunk->tokens * sizeof(float));
}

static void store_trapezoid_gradients(ow_chunk *chunk, const ow_head *head, float dfactor_before) {
    const ow_chunk_scalars *s = &chunk->scalar;
    for (int64_t c = 0, at = 0; c < chunk_count(chunk); c++, at += chunk->tokens) {
        go_to_chunk(chunk, c);
        load_scalars(chunk, s->dt, OW_DT, head->index, chunk->tokens);
        load_scalars(chunk, s->trap, OW_TRAP, head->index, chunk->tokens);
        const ow_trap_terms terms = {s->trap, s->dt, head->dfactor + at, head->dgamma + at,
                                     at ? head->dfactor[at - 1] : dfactor_before};
        OW_SIMD_NAME(ow_decay).trap_backward(s->dfactor, s->dgamma, terms, chunk->tokens);
        for (int64_t t = 0; t < chunk->tokens; t++)
            s->dfactor[t] += head->ddt[at + t];
        store_scalars(chunk, OW_DT, head, s->dfactor);
        store_scalars(chunk, OW_TRAP, head, s->dgamma);
    }
}

#endif
