/* From a chunk's dy and dM to the gradients of its q, k, v and numbers. For a *.simd.c file. */
#ifndef OW_OPS_MAMBA_SCAN_BACKWARD_CHUNK_H
#define OW_OPS_MAMBA_SCAN_BACKWARD_CHUNK_H

#include "ops/mamba/scan/core.h"
#include "ops/mamba/scan/gradients.h"

static int64_t chunk_index(const ow_scan_work *work, int64_t first) {
    return (first - work->span.first) / work->tiling->chunk;
}

static int64_t chunk_count(const ow_scan_work *work) {
    return ow_ceil_div(work->span.end - work->span.first, work->tiling->chunk);
}

static void go_to_chunk(ow_scan_work *work, int64_t index) {
    const int64_t first = work->span.first + index * work->tiling->chunk;
    set_chunk(work, first, ow_min(work->tiling->chunk, work->span.end - first));
}

static void store_numbers(const ow_scan_work *work, ow_role role, const ow_scan_head *head,
                          float *numbers) {
    const ow_field *field = &work->scan->grad[role];
    if (field->view)
        vf_store_block(ow_field_numbers(field, work->span.b, work->first, head->index),
                       as_row(numbers), 1, work->tokens);
}

/* ---- The products of one chunk ---- */

/* dscores = W * (dy v^T); the sums over it for factor and gamma; and the terms for the decays. */
static void make_dscores(ow_scan_work *work) {
    const ow_floats scores = work->scores, dscores = work->dscores, terms = work->terms;
    const ow_chunk_numbers n = work->number;
    const int64_t rows = work->rows, R = work->scan->R;
    vf_transpose_block(work->transposed, work->v, rows, work->scan->P);
    multiply(work, (ow_small_product){rows, rows, work->scan->P, work->dy, work->transposed,
                                      dscores, .triangle = OW_LOWER_SUMS});
    for (int64_t i = 0; i < vf_count(rows); i++) {
        const vf factor = ((vf *)n.factor)[i], gamma = ((vf *)n.gamma)[i], zero = vf_splat(0);
        weights w = {.decay = vf_splat(1)};
        vf dfactor = zero, dgamma = zero;
        for (int64_t first = 0; first < rows; first += R) {
            w = weights_at(w.decay, n.step[first], first, R, i, factor, gamma);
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
        ((vf *)n.dfactor)[i] = dfactor;
        ((vf *)n.dgamma)[i] = dgamma;
    }
}

/* grads = from . state, where `state` may be NULL for zeros, and each row's dot with `values`. */
static void through_state(ow_scan_work *work, ow_floats grads, float *dots, ow_floats from,
                          ow_floats state, ow_floats values) {
    const int64_t rows = work->rows, vectors = vf_count(work->scan->N);
    if (state.data)
        multiply(work, (ow_small_product){rows, work->scan->N, work->scan->P, from, state,
                                          .sums = grads});
    else
        vf_clear_rows(grads, rows);
    for (int64_t row = 0; row < rows; row++)
        dots[row] = vf_dot(vf_row(grads, row), vf_row(values, row), vectors);
}

/* dq = diag(from_start) dq + dscores k, or dk = diag(carried) dk + dscores^T q. */
static void add_within(ow_scan_work *work, ow_role role, ow_floats grads, const float *factors,
                       ow_floats dscores) {
    const bool is_k = role == OW_K;
    multiply(work, (ow_small_product){work->rows, work->scan->N, work->rows, dscores,
                                      is_k ? work->q : work->k, grads, .a_is_transposed = is_k,
                                      .start = grads.data, .factors = factors,
                                      .triangle = is_k ? OW_UPPER_A : OW_LOWER_A});
}

/* Heads that share q and k add up their dscores, and multiply once. The products are rounded on
 * their own, as those of spread heads are. */
static void add_shared_keys(const ow_scan_work *work) {
    const int64_t rows = work->rows, vectors = vf_count(work->scan->N);
    for (int64_t row = 0; row < rows; row++) {
        const float from_start = work->number.from_start[row], carried = work->number.carried[row];
        for (int64_t i = 0; i < vectors; i++) {
            vf_row(work->dQ, row)[i] += vf_row(work->dq, row)[i] * from_start;
            vf_row(work->dK, row)[i] += vf_row(work->dk, row)[i] * carried;
        }
        vf_add_row(vf_row(work->dscores_sum, row), vf_row(work->dscores, row), vf_count(row + 1));
    }
}

static ow_floats waiting_dtheta(const ow_scan_work *work, const ow_scan_head *head) {
    return ow_floats_from(ow_scan_waiting_of(work, head->index).dtheta,
                          work->first - work->span.first);
}

static void add_own_keys(ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    add_within(work, OW_Q, work->dq, work->number.from_start, work->dscores);
    add_within(work, OW_K, work->dk, work->number.carried, work->dscores);
    for (int64_t r = 0; work->first + work->tokens == work->span.end && r < scan->R; r++)
        vf_add_row(vf_row(work->dk, work->rows - scan->R + r), vf_row(head->last_k, r),
                   vf_count(scan->N));
    vf_clear_rows(work->dtheta, work->tokens);
    turn_back(work, work->dQ, work->dq, work->q, work->dparameter[OW_Q_BIAS]);
    turn_back(work, work->dK, work->dk, work->k, work->dparameter[OW_K_BIAS]);
    if (ow_scan_waits(scan, work->tiling))
        vf_load_block(waiting_dtheta(work, head), ow_block_of(work->dtheta), work->tokens,
                      scan->pairs);
    else
        store_angle_gradients(work, head);
}

/* dv = k dM^T */
static void values_through_state(ow_scan_work *work, const ow_scan_head *head) {
    const int64_t P = work->scan->P, N = work->scan->N;
    vf_transpose_block(work->transposed, head->state, P, N);
    multiply(work,
             (ow_small_product){work->rows, P, N, work->k, work->transposed, .sums = work->dv});
}

static void store_value_gradients(ow_scan_work *work, const ow_scan_head *head, bool has_dstate) {
    const ow_scan *scan = work->scan;
    const int64_t vectors = vf_count(scan->P);
    if (has_dstate)
        values_through_state(work, head);
    multiply(work,
             (ow_small_product){work->rows, scan->P, work->rows, work->weighted, work->dy, work->dv,
                                .a_is_transposed = true, .start = has_dstate ? work->dv.data : NULL,
                                .factors = has_dstate ? work->number.carried : NULL,
                                .triangle = OW_UPPER_A});
    for (int64_t row = 0; ow_scan_has(scan, OW_SKIP) && row < work->rows; row++)
        vf_add_product(vf_row(work->dv, row), vf_row(work->dy, row),
                       vf_row(head->parameter[OW_SKIP], 0), vectors);
    gather_values(work, head);
    if (scan->is_mamba3 && work->first + work->tokens == work->span.end)
        vf_add_row(vf_row(work->dv, work->tokens - 1), vf_row(head->last_v, 0), vectors);
    store_rows(work, &scan->grad[OW_V], work->dv, head->index, 1, scan->P);
}

/* ---- The gradients of the numbers ---- */

static float dot_of_states(const ow_scan *scan, ow_floats a, ow_floats b) {
    vf sum = vf_splat(0);
    for (int64_t p = 0; p < scan->P; p++)
        sum += vf_dot_lanes(vf_row(a, p), vf_row(b, p), vf_count(scan->N));
    return vf_reduce_add(sum);
}

/* Leaves da, dfactor and dgamma for each token. dto_end comes in without its factor. */
static void make_number_gradients(const ow_scan_work *work, float ddecay) {
    const ow_chunk_numbers *n = &work->number;
    const int64_t rows = work->rows, R = work->scan->R;
    for (int64_t i = 0; i < vf_count(rows); i++) {
        ((vf *)n->dfactor)[i] += ((vf *)n->to_end)[i] * ((vf *)n->dto_end)[i];
        ((vf *)n->dto_end)[i] *= ((vf *)n->factor)[i];
    }
    n->dfrom_start[rows - 1] += ddecay;
    const ow_cumsum_terms terms = {n->dfrom_start, n->dto_end, n->up_to, n->after};
    OW_SIMD_NAME(ow_decay).cumsum_backward(n->da, terms, rows, rows);
    OW_SIMD_NAME(ow_decay).segsum_backward(n->da, work->terms, rows, rows);
    for (int64_t t = 0; R > 1 && t < work->tokens; t++) {
        float dfactor = 0, dgamma = 0;
        for (int64_t row = t * R; row < (t + 1) * R; row++) {
            dfactor += n->dfactor[row];
            dgamma += n->dgamma[row];
        }
        n->da[t] = n->da[t * R];
        n->dfactor[t] = dfactor;
        n->dgamma[t] = dgamma;
    }
}

static void store_step_gradients(const ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const ow_chunk_numbers *n = &work->number;
    const vf zero = vf_splat(0), rate = *vf_row(head->parameter[OW_RATE], 0);
    for (int64_t i = 0; i < vf_count(work->tokens); i++) {
        const vmask is_real = vmask_below(work->tokens - i * VF_LANES);
        const vf raw = ((vf *)n->raw_dt)[i], step = unclamped(scan, raw), da = ((vf *)n->da)[i];
        vf grad = vf_fma(rate, da, ((vf *)n->dfactor)[i] + ((vf *)n->dgamma)[i]);
        grad = scan->has_softplus ? grad * vf_sigmoid(raw) : grad;
        grad = vf_select(vf_greater(vf_splat(scan->dt_min), step), zero, grad);
        grad = vf_select(vf_greater(step, vf_splat(scan->dt_max)), zero, grad);
        ((vf *)n->dt)[i] = grad;
        *vf_row(work->dparameter[OW_RATE], 0) +=
            vf_select(is_real, ((vf *)n->factor)[i] * da, zero);
        if (ow_scan_has(scan, OW_DT_BIAS))
            *vf_row(work->dparameter[OW_DT_BIAS], 0) += vf_select(is_real, grad, zero);
    }
    store_numbers(work, OW_DT, head, n->dt);
}

/* A token's trapezoid needs dfactor of the token before, so these wait for the span's start. */
static void keep_trapezoid_terms(const ow_scan_work *work, const ow_scan_head *head) {
    const int64_t at = work->first - work->span.first;
    store_numbers(work, OW_ADT, head, work->number.da);
    memcpy(head->dfactor + at, work->number.dfactor, (size_t)work->tokens * sizeof(float));
    memcpy(head->dgamma + at, work->number.dgamma, (size_t)work->tokens * sizeof(float));
}

static void store_trapezoid_gradients(ow_scan_work *work, const ow_scan_head *head,
                                      float dfactor_before) {
    const ow_chunk_numbers *n = &work->number;
    for (int64_t c = 0, at = 0; c < chunk_count(work); c++, at += work->tokens) {
        go_to_chunk(work, c);
        load_numbers(work, n->dt, OW_DT, head->index, work->tokens);
        load_numbers(work, n->trap, OW_TRAP, head->index, work->tokens);
        const ow_trap_terms terms = {n->trap, n->dt, head->dfactor + at, head->dgamma + at,
                                     at ? head->dfactor[at - 1] : dfactor_before};
        OW_SIMD_NAME(ow_decay).trap_backward(n->dfactor, n->dgamma, terms, work->tokens);
        for (int64_t t = 0; t < work->tokens; t++)
            n->dfactor[t] += head->ddt[at + t];
        store_numbers(work, OW_DT, head, n->dfactor);
        store_numbers(work, OW_TRAP, head, n->dgamma);
    }
}

#endif
