/* The scan's backward pass: a sweep forward that keeps each chunk's M, then one from the end that
 * carries dM. Both are [P, N]. Through chunks of other slices, the sweeps only carry these. */
#include "ops/mamba/scan/backward_chunk.h"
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

static bool has_state(const ow_scan_work *work) {
    return work->first > work->span.first || starts_with_state(work);
}

/* On the way to the task's first chunk, M stays in that one's place. */
static ow_floats kept_state(const ow_scan_work *work, const ow_scan_head *head, int64_t first) {
    const int64_t place = ow_min(chunk_index(work, first), work->end_chunk - 1) - work->first_chunk;
    return ow_floats_from(head->states, ow_max(place, 0) * work->scan->P);
}

static vf *kept_turns(const ow_scan_work *work, const ow_scan_head *head, int64_t later_by) {
    return vf_row(head->turns, chunk_index(work, work->first) + later_by);
}

static void clear_sums(const ow_scan_work *work) {
    memset(work->dparameter[0].data, 0, (size_t)work->tiling->sums_per_head * sizeof(float));
}

/* A chunk's sums for the parameters are floats; they join the head's doubles and start anew. */
static void flush_sums(const ow_scan_work *work, const ow_scan_head *head) {
    const int64_t count = work->tiling->sums_per_head;
    OW_SIMD_NAME(ow_convert)
        .add_wide(head->sums + work->segment * count, work->dparameter[0].data, count);
    clear_sums(work);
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
        ow_prefetch_queue_add(&work->ahead,
                              ow_block_of(kept_state(work, next.head, next.first + next.tokens)),
                              scan->P, scan->N);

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
    const ow_scan_span *span = &work->span;
    for (ow_scan_head *head = work->head; head < work->head + work->head_count; head++) {
        load_state(work, head->states, &scan->value[OW_FIRST_STATE], span->is_first, head);
        load_turns(scan, head, span->sequence);
        if (prepare_token_before(work, head))
            advance(work, head->states, head->states.data, false);
    }
    for (int64_t c = 0; c + 1 < work->end_chunk; c++) {
        go_to_chunk(work, c);
        load_rows(work, work->K, &scan->value[OW_K], work->group, scan->R, scan->N);
        for (ow_scan_head *head = work->head; head < work->head + work->head_count; head++)
            keep_next_state(work, head);
    }
}

/* For the chunks after the task's own. */
static void keep_later_turns(ow_scan_work *work, const ow_scan_head *head) {
    for (int64_t c = ow_max(work->end_chunk - 1, 0); c + 1 < chunk_count(work); c++) {
        go_to_chunk(work, c);
        load_numbers(work, work->number.dt, OW_DT, head->index, work->tokens);
        make_angles(work, head, kept_turns(work, head, 0), kept_turns(work, head, 1));
    }
}

/* ---- The sweep back ---- */

static void aim_back(ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const next_up next = look_ahead(work, head, -work->tiling->chunk, 4);
    if (next.tokens > 0)
        ow_prefetch_queue_add(&work->ahead, ow_block_of(kept_state(work, next.head, next.first)),
                              scan->P, scan->N);
    aim(work, next, scan->grad, OW_OUT);
    static const ow_role of_head[] = {OW_V, OW_Z, OW_ANGLES};
    for (int i = 0; i < OW_COUNT(of_head); i++) {
        aim(work, next, scan->value, of_head[i]);
        aim(work, next, scan->grad, of_head[i]);
    }
    aim(work, next, scan->value, OW_Q);
    aim(work, next, scan->value, OW_K);
    if (work->tiling->partial_rows && head == work->head)
        ow_prefetch_queue_add(&work->ahead, ow_block_of(ow_scan_partial_of(work, work->block).dQ),
                              work->rows, work->tiling->partial_stride);
}

/* dM = decay * dM + dy^T diag(from_start) q */
static void carry_dstate(ow_scan_work *work, const ow_scan_head *head) {
    if (!has_state(work))
        return;
    scale_rows(work, work->dy, work->number.from_start);
    multiply(work, (ow_small_product){work->scan->P, work->scan->N, work->rows, work->scaled,
                                      work->q, head->state, .a_is_transposed = true,
                                      .start = head->state.data, .factors = work->number.decay});
}

static void run_chunk(ow_scan_work *work, const ow_scan_head *head, bool with_keys) {
    const ow_scan *scan = work->scan;
    const ow_chunk_numbers *n = &work->number;
    const ow_floats none = {NULL, 0};
    const bool has_dstate = work->first + work->tokens < work->span.end ||
                            (work->span.is_last && ow_scan_has_grad(scan, OW_LAST_STATE));
    const ow_floats state = has_state(work) ? kept_state(work, head, work->first) : none;
    aim_back(work, head);
    prepare(work, head, kept_turns(work, head, 0), kept_turns(work, head, 1));
    if (gradients_need_y(scan)) {
        if (state.data)
            vf_transpose_block(work->transposed, state, scan->P, scan->N);
        make_y(work, state.data ? work->transposed : none);
    }
    make_dy(work, head, gradients_need_y(scan));
    store_rows(work, &scan->grad[OW_Z], work->dZ, head->index, 1, scan->P);

    if (with_keys) {
        make_dscores(work);
        through_state(work, work->dq, n->dfrom_start, work->dy, state, work->q);
        const float ddecay = state.data && has_dstate ? dot_of_states(scan, state, head->state) : 0;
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
    carry_dstate(work, head);
    flush_sums(work, head);
}

/* Through a chunk of another slice. */
static void pass_chunk(ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const next_up next = look_ahead(work, head, -work->tiling->chunk, 1);
    aim(work, next, scan->grad, OW_OUT);
    aim(work, next, scan->value, OW_Z);
    aim(work, next, scan->value, OW_ANGLES);
    aim(work, next, scan->value, OW_Q);
    make_numbers(work, head);
    if (scan->is_mamba3) {
        make_angles(work, head, kept_turns(work, head, 0), kept_turns(work, head, 1));
        turn_rows(work, work->q, work->Q, head->parameter[OW_Q_BIAS]);
    }
    make_dy(work, head, false);
    carry_dstate(work, head);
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

static void begin_token_terms(const ow_scan_work *work, ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    load_small_state(head->dtheta, &scan->grad[OW_LAST_ANGLE], work->span.sequence, head->index, 1,
                     scan->pairs);
    if (ow_scan_waits(scan, work->tiling)) {
        const ow_scan_waiting waiting = ow_scan_waiting_of(work, head->index);
        head->dfactor = waiting.dfactor;
        head->dgamma = waiting.dgamma;
    }
}

static void end_token_terms(ow_scan_work *work, const ow_scan_head *head, float dfactor_before) {
    const ow_scan *scan = work->scan;
    if (wants_keys(scan))
        store_trapezoid_gradients(work, head, dfactor_before);
    store_small_state(&scan->grad[OW_FIRST_ANGLE], head->dtheta, work->span.sequence, head->index,
                      1, scan->pairs);
}

static void begin_span(const ow_scan_work *work, ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const int64_t sequence = work->span.sequence;
    load_state(work, head->state, &scan->grad[OW_LAST_STATE], work->span.is_last, head);
    begin_token_terms(work, head);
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
static void end_first_span(ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const int64_t sequence = work->span.sequence;
    if (scan->is_mamba3) {
        const float dfactor_before = chunk_count(work) ? run_token_before(work, head) : 0;
        if (ow_scan_waits(scan, work->tiling))
            *ow_scan_waiting_of(work, head->index).dfactor_before = dfactor_before;
        else
            end_token_terms(work, head, dfactor_before);
    }
    if (ow_scan_has_grad(scan, OW_FIRST_STATE))
        vf_store_block(state_of(&scan->grad[OW_FIRST_STATE], sequence, head), head->state, scan->P,
                       scan->N);
    store_small_state(&scan->grad[OW_FIRST_K], head->last_k, sequence, head->index, scan->R,
                      scan->N);
    store_small_state(&scan->grad[OW_FIRST_V], head->last_v, sequence, head->index, 1, scan->P);
}

static void pass_later_chunks(ow_scan_work *work) {
    const ow_scan *scan = work->scan;
    ow_scan_head *const heads_end = work->head + work->head_count;
    for (ow_scan_head *head = work->head; scan->is_mamba3 && head < heads_end; head++)
        keep_later_turns(work, head);
    for (int64_t c = chunk_count(work) - 1; c >= work->end_chunk; c--) {
        go_to_chunk(work, c);
        load_rows(work, work->Q, &scan->value[OW_Q], work->group, scan->R, scan->N);
        for (ow_scan_head *head = work->head; head < heads_end; head++)
            pass_chunk(work, head);
    }
    clear_sums(work);
}

static int64_t segment_start(const ow_scan_work *work, int64_t segment) {
    return ow_part_start(chunk_count(work), work->tiling->segments, segment);
}

static void run_span(ow_scan_work *work) {
    const int64_t own = work->tiling->segments / work->tiling->slices, first = work->slice * own;
    const bool with_keys = wants_keys(work->scan), ends = work->span.is_first && work->slice == 0;
    ow_scan_head *const heads_end = work->head + work->head_count;
    work->first_chunk = segment_start(work, first);
    work->end_chunk = segment_start(work, first + own);
    if (work->first_chunk == work->end_chunk && !ends)
        return;
    keep_states(work);
    for (ow_scan_head *head = work->head; head < heads_end; head++)
        begin_span(work, head);
    pass_later_chunks(work);
    for (int64_t segment = first + own - 1, c = work->end_chunk - 1; segment >= first; segment--)
        for (work->segment = segment; c >= segment_start(work, segment); c--) {
            go_to_chunk(work, c);
            run_heads(work, with_keys);
        }
    for (ow_scan_head *head = work->head; ends && head < heads_end; head++)
        end_first_span(work, head);
}

static void run_sequences(ow_scan_work *work, int64_t first_sequence, int64_t end) {
    for (ow_scan_head *head = work->head; head < work->head + work->head_count; head++)
        load_parameters(work->scan, head);
    for (int64_t sequence = first_sequence; sequence < end; sequence++) {
        work->span = ow_scan_first_span(work->scan, sequence);
        do
            run_span(work);
        while (ow_scan_next_span(work->scan, &work->span));
    }
}

static void finish_head(ow_scan_work *work, int64_t sequence) {
    const ow_scan *scan = work->scan;
    ow_scan_head *head = work->head;
    work->span = ow_scan_first_span(scan, sequence);
    const bool with_keys = wants_keys(scan);
    begin_token_terms(work, head);
    for (int64_t c = chunk_count(work) - 1; with_keys && c >= 0; c--) {
        go_to_chunk(work, c);
        load_numbers(work, work->number.dt, OW_DT, head->index, work->tokens);
        make_rates(work, head);
        vf_load_block(work->dtheta, ow_block_of(waiting_dtheta(work, head)), work->tokens,
                      scan->pairs);
        store_angle_gradients(work, head);
    }
    end_token_terms(work, head, *ow_scan_waiting_of(work, head->index).dfactor_before);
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
    ow_scan_span *span = &work->span;
    *span = scan->is_mamba3 ? (ow_scan_span){.b = b, .end = scan->S, .is_last = true}
                            : ow_scan_first_span(scan, b);
    do
        for (int64_t at = span->first + ow_round_up(ow_max(first - span->first, 0), chunk);
             at < ow_min(end, span->end); at += chunk) {
            set_chunk(work, at, ow_min(chunk, span->end - at));
            gather_chunk(work);
        }
    while (span->end < end && ow_scan_next_span(scan, span));
}

const ow_scan_pass OW_SIMD_NAME(ow_scan_backward) = {run_sequences, gather, finish_head};
