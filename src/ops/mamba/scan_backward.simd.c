/* The scan's backward pass: a sweep forward that keeps each chunk's M, then one from the end that
 * carries dM. Both are [P, N]. */
#include "ops/mamba/scan_core.h"
#include "ops/mamba/scan_gradients.h"
#include "simd/convert.h"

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

static int64_t chunk_index(const ow_scan_work *work, int64_t first) {
    return (first - work->span.first) / work->tiling->chunk;
}

static ow_floats kept_state(const ow_scan_work *work, const ow_scan_head *head, int64_t first) {
    return ow_floats_from(head->states, chunk_index(work, first) * work->scan->P);
}

static vf *kept_turns(const ow_scan_work *work, const ow_scan_head *head, int64_t later_by) {
    return vf_row(head->turns, chunk_index(work, work->first) + later_by);
}

static void store_numbers(const ow_scan_work *work, ow_role role, const ow_scan_head *head,
                          float *numbers) {
    const ow_field *field = &work->scan->grad[role];
    if (field->view)
        vf_store_block(ow_field_numbers(field, work->span.b, work->first, head->index),
                       as_row(numbers), 1, work->tokens);
}

/* A chunk's sums for the parameters are floats; they join the head's doubles and start anew. */
static void flush_sums(const ow_scan_work *work, const ow_scan_head *head) {
    float *sums = work->dparameter[0].data;
    OW_SIMD_NAME(ow_convert).add_wide(head->sums, sums, work->tiling->sums_per_head);
    memset(sums, 0, (size_t)work->tiling->sums_per_head * sizeof *sums);
}

/* ---- The sweep forward ---- */

static void load_state(const ow_scan_work *work, ow_floats to, const ow_field *field, bool applies,
                       const ow_scan_head *head) {
    vf_clear_rows(to, work->scan->P);
    if (applies && field->view)
        vf_load_block(to, state_of(field, work->span.sequence, head), work->scan->P, work->scan->N);
}

static void keep_next_state(ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const next_up next = look_ahead(work, head, work->tokens, 1);
    aim(work, next, scan->value, OW_V);
    aim(work, next, scan->value, OW_ANGLES);
    aim(work, next, scan->value, OW_K);
    if (next.first + next.tokens < work->span.end)
        ow_walks_add(&work->ahead,
                     ow_block_of(kept_state(work, next.head, next.first + next.tokens)), scan->P,
                     scan->N);

    make_numbers(work, head);
    load_values(work, head);
    if (scan->is_mamba3) {
        make_angles(work, head, kept_turns(work, head, 0), kept_turns(work, head, 1));
        turn_rows(work, work->k, work->K, head->parameter[OW_K_BIAS]);
    }
    advance(work, kept_state(work, head, work->first + work->tokens),
            kept_state(work, head, work->first).data, false);
}

static void keep_states(ow_scan_work *work) {
    const ow_scan *scan = work->scan;
    const ow_span *span = &work->span;
    for (ow_scan_head *head = work->head; head < work->head + work->head_count; head++) {
        load_state(work, head->states, &scan->value[OW_FIRST_STATE], span->is_first, head);
        load_turns(scan, head, span->sequence);
        if (prepare_token_before(work, head))
            advance(work, head->states, head->states.data, false);
    }
    for (set_chunk(work, span->first, work->tiling->chunk); work->first + work->tokens < span->end;
         work->first += work->tokens) {
        load_rows(work, work->K, &scan->value[OW_K], work->group, scan->R, scan->N);
        for (ow_scan_head *head = work->head; head < work->head + work->head_count; head++)
            keep_next_state(work, head);
    }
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
    const ow_span *span = &work->span;
    for (int64_t at = 0; span->first + at < span->end; at += work->tokens) {
        set_chunk(work, span->first + at,
                  ow_min(work->tiling->chunk, span->end - span->first - at));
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

/* ---- The sweep back ---- */

static void aim_back(ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const next_up next = look_ahead(work, head, -work->tiling->chunk, 4);
    if (next.tokens > 0)
        ow_walks_add(&work->ahead, ow_block_of(kept_state(work, next.head, next.first)), scan->P,
                     scan->N);
    aim(work, next, scan->grad, OW_OUT);
    static const ow_role of_head[] = {OW_V, OW_Z, OW_ANGLES};
    for (int i = 0; i < OW_COUNT(of_head); i++) {
        aim(work, next, scan->value, of_head[i]);
        aim(work, next, scan->grad, of_head[i]);
    }
    aim(work, next, scan->value, OW_Q);
    aim(work, next, scan->value, OW_K);
    if (work->tiling->partial_rows && head == work->head)
        ow_walks_add(&work->ahead, ow_block_of(ow_scan_partial_of(work, work->block).dQ),
                     work->rows, work->tiling->partial_stride);
}

static void run_chunk(ow_scan_work *work, const ow_scan_head *head, bool with_keys) {
    const ow_scan *scan = work->scan;
    const ow_chunk_numbers *n = &work->number;
    const ow_floats none = {NULL, 0};
    const bool has_state = work->first > work->span.first || starts_with_state(work);
    const bool has_dstate = work->first + work->tokens < work->span.end ||
                            (work->span.is_last && ow_scan_has_grad(scan, OW_LAST_STATE));
    const ow_floats state = has_state ? kept_state(work, head, work->first) : none;
    aim_back(work, head);
    prepare(work, head, kept_turns(work, head, 0), kept_turns(work, head, 1));
    if (gradients_need_y(scan)) {
        if (has_state)
            vf_transpose_block(work->transposed, state, scan->P, scan->N);
        make_y(work, has_state ? work->transposed : none);
    }
    make_dy(work, head);

    if (with_keys) {
        make_dscores(work);
        through_state(work, work->dq, n->dfrom_start, work->dy, state, work->q);
        const float ddecay = has_state && has_dstate ? dot_of_states(scan, state, head->state) : 0;
        through_state(work, work->dk, n->dto_end, work->v, has_dstate ? head->state : none,
                      work->k);
        make_number_gradients(work, ddecay);
        if (scan->is_mamba3) {
            add_own_keys(work, head);
            keep_trapezoid_terms(work, head);
        } else {
            add_shared_keys(work);
            store_step_gradients(work, head);
        }
    }
    if (ow_scan_has_grad(scan, OW_V) || ow_scan_has_grad(scan, OW_MIMO_V))
        store_value_gradients(work, head, has_dstate);
    if (has_state) {
        scale_rows(work, work->dy, n->from_start);
        multiply(work, (ow_small_product){scan->P, scan->N, work->rows, work->scaled, work->q,
                                          head->state, .a_is_transposed = true,
                                          .start = head->state.data, .factors = n->decay});
    }
    flush_sums(work, head);
}

/* With -0, to which adding changes no bit. */
static void begin_sums(ow_floats sums, int64_t rows) {
    vf_fill(vf_row(sums, 0), -0.0f, rows * sums.stride / VF_LANES);
}

static void begin_bundle(const ow_scan_work *work) {
    begin_sums(work->dQ, work->rows);
    begin_sums(work->dK, work->rows);
    begin_sums(work->dscores_sum, work->rows);
}

static void end_bundle(ow_scan_work *work) {
    if (!work->scan->is_mamba3 && ow_scan_has_grad(work->scan, OW_Q))
        add_within(work, OW_Q, work->dQ, NULL, work->dscores_sum);
    if (!work->scan->is_mamba3 && ow_scan_has_grad(work->scan, OW_K))
        add_within(work, OW_K, work->dK, NULL, work->dscores_sum);
}

/* Which of two NaNs a sum keeps depends on the instruction, and so on who summed. */
static void store_keys(const ow_scan_work *work, ow_floats dQ, ow_floats dK) {
    const ow_scan *scan = work->scan;
    for (int64_t row = 0; row < work->rows; row++)
        for (int64_t i = 0; i < vf_count(scan->N); i++) {
            vf_row(dQ, row)[i] = vf_unify_nan(vf_row(dQ, row)[i]);
            vf_row(dK, row)[i] = vf_unify_nan(vf_row(dK, row)[i]);
        }
    store_rows(work, &scan->grad[OW_Q], dQ, work->group, scan->R, scan->N);
    store_rows(work, &scan->grad[OW_K], dK, work->group, scan->R, scan->N);
}

static void run_heads(ow_scan_work *work, bool with_keys) {
    const ow_scan *scan = work->scan;
    const bool is_spread = ow_scan_is_spread(work->tiling);
    load_keys(work);
    begin_bundle(work);
    for (ow_scan_head *head = work->head; head < work->head + work->head_count; head++)
        run_chunk(work, head, with_keys);
    if (!is_spread)
        end_bundle(work);
    if (work->tiling->partial_rows == 0) {
        store_keys(work, work->dQ, work->dK);
        return;
    }
    const ow_scan_partial share = ow_scan_partial_of(work, work->block);
    vf_load_block(share.dQ, ow_block_of(work->dQ), work->rows, scan->N);
    vf_load_block(share.dK, ow_block_of(work->dK), work->rows, scan->N);
    if (is_spread && !scan->is_mamba3)
        vf_load_block(share.dscores, ow_block_of(work->dscores_sum), work->rows, work->rows);
}

static void begin_span(const ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const int64_t sequence = work->span.sequence;
    load_state(work, head->state, &scan->grad[OW_LAST_STATE], work->span.is_last, head);
    load_small_state(head->dtheta, &scan->grad[OW_LAST_ANGLE], sequence, head->index, 1,
                     scan->pairs);
    load_small_state(head->last_k, &scan->grad[OW_LAST_K], sequence, head->index, scan->R, scan->N);
    load_small_state(head->last_v, &scan->grad[OW_LAST_V], sequence, head->index, 1, scan->P);
}

/* The gradients of the initial k and v, into last_k and last_v. Returns that of their factor. */
static float run_token_before(ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const ow_chunk_numbers *n = &work->number;
    vf_clear_rows(head->last_k, scan->R);
    vf_clear_rows(head->last_v, 1);
    if (!prepare_token_before(work, head))
        return 0;
    through_state(work, work->dk, n->dto_end, work->v, head->state, work->k);
    values_through_state(work, head);
    float dfactor = 0;
    for (int64_t r = 0; r < scan->R; r++) {
        dfactor += n->dto_end[r];
        vf_scale_row(vf_row(head->last_k, r), vf_row(work->dk, r), n->carried[r],
                     vf_count(scan->N));
        vf_scale_row(vf_row(work->dv, r), vf_row(work->dv, r), n->carried[r], vf_count(scan->P));
    }
    gather_values(work, head);
    vf_load_block(head->last_v, ow_block_of(work->dv), 1, scan->P);
    flush_sums(work, head);
    return dfactor;
}

/* An empty span hands the gradients of its final states to the initial ones. */
static void end_first_span(ow_scan_work *work, const ow_scan_head *head, bool with_keys) {
    const ow_scan *scan = work->scan;
    const int64_t sequence = work->span.sequence;
    if (scan->is_mamba3 && work->span.first < work->span.end) {
        const float dfactor_before = run_token_before(work, head);
        if (with_keys)
            store_trapezoid_gradients(work, head, dfactor_before);
    }
    if (ow_scan_has_grad(scan, OW_FIRST_STATE))
        vf_store_block(state_of(&scan->grad[OW_FIRST_STATE], sequence, head), head->state, scan->P,
                       scan->N);
    store_small_state(&scan->grad[OW_FIRST_ANGLE], head->dtheta, sequence, head->index, 1,
                      scan->pairs);
    store_small_state(&scan->grad[OW_FIRST_K], head->last_k, sequence, head->index, scan->R,
                      scan->N);
    store_small_state(&scan->grad[OW_FIRST_V], head->last_v, sequence, head->index, 1, scan->P);
}

static void run_sequences(ow_scan_work *work, int64_t first_sequence, int64_t end) {
    const ow_scan *scan = work->scan;
    const int64_t chunk = work->tiling->chunk;
    const bool with_keys = wants_keys(scan);
    ow_scan_head *const heads_end = work->head + work->head_count;
    for (ow_scan_head *head = work->head; head < heads_end; head++)
        load_parameters(scan, head);
    memset(work->dparameter[0].data, 0, (size_t)work->tiling->sums_per_head * sizeof(float));
    for (int64_t sequence = first_sequence; sequence < end; sequence++) {
        ow_span *span = &work->span;
        *span = ow_scan_first_span(scan, sequence);
        do {
            keep_states(work);
            for (ow_scan_head *head = work->head; head < heads_end; head++)
                begin_span(work, head);
            for (int64_t c = ow_ceil_div(span->end - span->first, chunk) - 1; c >= 0; c--) {
                const int64_t first = span->first + c * chunk;
                set_chunk(work, first, ow_min(chunk, span->end - first));
                run_heads(work, with_keys);
            }
            for (ow_scan_head *head = work->head; span->is_first && head < heads_end; head++)
                end_first_span(work, head, with_keys);
        } while (ow_scan_next_span(scan, span));
    }
}

/* ---- Gathering the blocks' shares ---- */

static void add_rows(ow_floats to, ow_floats from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++)
        vf_add_row(vf_row(to, row), vf_row(from, row), vf_count(columns));
}

static ow_scan_partial sum_spread_heads(ow_scan_work *work, int64_t bundle) {
    const ow_scan_tiling *tiling = work->tiling;
    begin_bundle(work);
    for (int64_t head = ow_part_start(tiling->blocks, tiling->bundles, bundle);
         head < ow_part_start(tiling->blocks, tiling->bundles, bundle + 1); head++) {
        const ow_scan_partial share = ow_scan_partial_of(work, head);
        add_rows(work->dQ, share.dQ, work->rows, work->scan->N);
        add_rows(work->dK, share.dK, work->rows, work->scan->N);
        if (!work->scan->is_mamba3)
            add_rows(work->dscores_sum, share.dscores, work->rows, work->rows);
    }
    end_bundle(work);
    return (ow_scan_partial){work->dQ, work->dK, work->dscores_sum};
}

static void gather_chunk(ow_scan_work *work) {
    const ow_scan *scan = work->scan;
    const bool is_spread = ow_scan_is_spread(work->tiling);
    if (is_spread && !scan->is_mamba3) {
        load_rows(work, work->Q, &scan->value[OW_Q], work->group, 1, scan->N);
        load_rows(work, work->K, &scan->value[OW_K], work->group, 1, scan->N);
    }
    begin_sums(work->dq, work->rows);
    begin_sums(work->dk, work->rows);
    for (int64_t bundle = 0; bundle < work->tiling->bundles; bundle++) {
        const ow_scan_partial share =
            is_spread ? sum_spread_heads(work, bundle) : ow_scan_partial_of(work, bundle);
        add_rows(work->dq, share.dQ, work->rows, scan->N);
        add_rows(work->dk, share.dK, work->rows, scan->N);
    }
    store_keys(work, work->dq, work->dk);
}

/* Mamba-2's dscores belong to the chunks of its spans. Mamba-3's shares may be cut anywhere. */
static void gather(ow_scan_work *work, int64_t b, int64_t first, int64_t end) {
    const ow_scan *scan = work->scan;
    const int64_t chunk = work->tiling->chunk;
    ow_span *span = &work->span;
    *span = scan->is_mamba3 ? (ow_span){.b = b, .end = scan->S, .is_last = true}
                            : ow_scan_first_span(scan, b);
    do
        for (int64_t at = span->first + ow_round_up(ow_max(first - span->first, 0), chunk);
             at < ow_min(end, span->end); at += chunk) {
            set_chunk(work, at, ow_min(chunk, span->end - at));
            gather_chunk(work);
        }
    while (span->end < end && ow_scan_next_span(scan, span));
}

const ow_scan_pass OW_SIMD_NAME(ow_scan_backward) = {run_sequences, gather};
