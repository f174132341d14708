/* The scan's backward pass: a sweep forward that keeps a checkpoint of M for each chunk, then one
 * from the end that carries dM. Both are [P, N]. In the chunks of other slices, the sweeps do
 * nothing else. */
#include "ops/mamba/scan/group_sums.h"
#include "ops/mamba/scan/token_terms.h"
#include "simd/convert.h"

/* M before the chunk that starts at token `first`. Chunks outside the slice have no checkpoint of
 * their own, and get the place of the nearest one. */
static ow_floats checkpoint(const ow_scan_task *task, const ow_head *head, int64_t first) {
    const int64_t place =
        ow_min(chunk_index(&task->chunk, first), task->end_chunk - 1) - task->first_chunk;
    return ow_floats_from(head->checkpoints, ow_max(place, 0) * task->chunk.scan->P);
}

/* The turns at the start of this chunk, or of one `later_by` chunks. */
static vf *chunk_turns(const ow_chunk *chunk, const ow_head *head, int64_t later_by) {
    return vf_row(head->turns, chunk_index(chunk, chunk->first) + later_by);
}

static void clear_dparameters(const ow_scan_task *task) {
    memset(task->chunk.dparameter[0].data, 0,
           (size_t)task->tiling->parameter_floats * sizeof(float));
}

/* The parameters' gradients are summed in floats within a chunk, and in doubles across chunks. */
static void flush_dparameters(const ow_scan_task *task, const ow_head *head) {
    const int64_t count = task->tiling->parameter_floats;
    OW_SIMD_NAME(ow_convert)
        .add_wide(head->sums + task->section * count, task->chunk.dparameter[0].data, count);
    clear_dparameters(task);
}

/* ---- The sweep forward ---- */

static void load_state(const ow_chunk *chunk, ow_floats to, const ow_field *field, bool applies,
                       const ow_head *head) {
    vf_clear_rows(to, chunk->scan->P);
    if (applies && field->view)
        vf_load_block(to, state_of(field, chunk->segment.sequence, head), chunk->scan->P,
                      chunk->scan->N);
}

static void make_checkpoint(ow_scan_task *task, const ow_head *head) {
    ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    const next_item next = begin_prefetching(chunk, head, chunk->tokens, 1);
    prefetch_field(chunk, next, scan->value, OW_V);
    prefetch_field(chunk, next, scan->value, OW_ANGLES);
    prefetch_field(chunk, next, scan->value, OW_K);
    if (next.first + next.tokens < chunk->segment.end)
        ow_prefetch_queue_add(&chunk->ahead,
                              ow_block_of(checkpoint(task, next.head, next.first + next.tokens)),
                              scan->P, scan->N);

    make_scalars(chunk, head);
    load_values(chunk, head);
    if (scan->is_mamba3) {
        make_angles(chunk, head, chunk_turns(chunk, head, 0), chunk_turns(chunk, head, 1));
        rotate_rows(chunk, chunk->k, chunk->K, head->parameter[OW_K_BIAS]);
    }
    advance(chunk, checkpoint(task, head, chunk->first + chunk->tokens),
            checkpoint(task, head, chunk->first).data, false);
}

static void make_checkpoints(ow_scan_task *task) {
    ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    const ow_segment *segment = &chunk->segment;
    for (ow_head *head = chunk->heads; head < chunk->heads_end; head++) {
        load_state(chunk, head->checkpoints, &scan->value[OW_FIRST_STATE], segment->is_first, head);
        load_turns(scan, head, segment->sequence);
        if (prepare_token_before(chunk, head))
            advance(chunk, head->checkpoints, head->checkpoints.data, false);
    }
    for (int64_t c = 0; c + 1 < task->end_chunk; c++) {
        go_to_chunk(chunk, c);
        load_rows(chunk, chunk->K, &scan->value[OW_K], chunk->group, scan->R, scan->N);
        for (ow_head *head = chunk->heads; head < chunk->heads_end; head++)
            make_checkpoint(task, head);
    }
}

/* The chunks after the slice need their turns for dM, though not their M. */
static void make_later_turns(ow_scan_task *task, const ow_head *head) {
    ow_chunk *chunk = &task->chunk;
    for (int64_t c = ow_max(task->end_chunk - 1, 0); c + 1 < chunk_count(chunk); c++) {
        go_to_chunk(chunk, c);
        load_scalars(chunk, chunk->scalar.dt, OW_DT, head->index, chunk->tokens);
        make_angles(chunk, head, chunk_turns(chunk, head, 0), chunk_turns(chunk, head, 1));
    }
}

/* ---- The sweep back ---- */

static void prefetch_for_backward(ow_scan_task *task, const ow_head *head) {
    ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    const next_item next = begin_prefetching(chunk, head, -chunk->max_tokens, 4);
    if (next.tokens > 0)
        ow_prefetch_queue_add(&chunk->ahead, ow_block_of(checkpoint(task, next.head, next.first)),
                              scan->P, scan->N);
    prefetch_field(chunk, next, scan->grad, OW_OUT);
    static const ow_role of_head[] = {OW_V, OW_Z, OW_ANGLES};
    for (int i = 0; i < OW_COUNT(of_head); i++) {
        prefetch_field(chunk, next, scan->value, of_head[i]);
        prefetch_field(chunk, next, scan->grad, of_head[i]);
    }
    prefetch_field(chunk, next, scan->value, OW_Q);
    prefetch_field(chunk, next, scan->value, OW_K);
    if (task->tiling->has_partials && head == chunk->heads)
        ow_prefetch_queue_add(&chunk->ahead, ow_block_of(partial_of(task, task->block).dQ),
                              chunk->rows, task->shared->partials.stride);
}

/* dM = decay * dM + dy^T diag(from_start) q */
static void carry_dstate(ow_chunk *chunk, const ow_head *head) {
    if (!has_state(chunk))
        return;
    scale_rows(chunk, chunk->dy, chunk->scalar.from_start);
    multiply(chunk, (ow_small_product){chunk->scan->P, chunk->scan->N, chunk->rows, chunk->scaled,
                                       chunk->q, head->dstate, .a_is_transposed = true,
                                       .start = head->dstate.data, .factors = chunk->scalar.decay});
}

static void differentiate_chunk(ow_scan_task *task, const ow_head *head, bool with_keys) {
    ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    const ow_chunk_scalars *s = &chunk->scalar;
    const ow_floats none = {NULL, 0};
    const bool has_dstate =
        !ends_segment(chunk) || (chunk->segment.is_last && ow_scan_has_grad(scan, OW_LAST_STATE));
    const ow_floats state = has_state(chunk) ? checkpoint(task, head, chunk->first) : none;
    prefetch_for_backward(task, head);
    prepare(chunk, head, chunk_turns(chunk, head, 0), chunk_turns(chunk, head, 1));
    if (gradients_need_y(scan)) {
        if (state.data)
            vf_transpose_block(chunk->transposed, state, scan->P, scan->N);
        make_y(chunk, state.data ? chunk->transposed : none);
    }
    make_dy(chunk, head, gradients_need_y(scan));
    store_rows(chunk, &scan->grad[OW_Z], chunk->dZ, head->index, 1, scan->P);

    if (with_keys) {
        make_dscores(chunk);
        through_state(chunk, chunk->dq, s->dfrom_start, chunk->dy, state, chunk->q);
        const float ddecay =
            state.data && has_dstate ? dot_of_states(scan, state, head->dstate) : 0;
        through_state(chunk, chunk->dk, s->dto_end, chunk->v, has_dstate ? head->dstate : none,
                      chunk->k);
        make_scalar_gradients(chunk, ddecay);
        if (scan->is_mamba3) {
            add_own_keys(chunk, head);
            keep_trapezoid_terms(chunk, head);
        } else {
            add_shared_keys(chunk);
            store_delta_gradients(chunk, head);
        }
    }
    if (ow_scan_has_grad(scan, OW_V) || ow_scan_has_grad(scan, OW_MIMO_V))
        store_value_gradients(chunk, head, has_dstate);
    carry_dstate(chunk, head);
    flush_dparameters(task, head);
}

/* dM alone, for a chunk of a later slice. */
static void carry_through_chunk(ow_chunk *chunk, const ow_head *head) {
    const ow_scan *scan = chunk->scan;
    const next_item next = begin_prefetching(chunk, head, -chunk->max_tokens, 1);
    prefetch_field(chunk, next, scan->grad, OW_OUT);
    prefetch_field(chunk, next, scan->value, OW_Z);
    prefetch_field(chunk, next, scan->value, OW_ANGLES);
    prefetch_field(chunk, next, scan->value, OW_Q);
    make_scalars(chunk, head);
    if (scan->is_mamba3) {
        make_angles(chunk, head, chunk_turns(chunk, head, 0), chunk_turns(chunk, head, 1));
        rotate_rows(chunk, chunk->q, chunk->Q, head->parameter[OW_Q_BIAS]);
    }
    make_dy(chunk, head, false);
    carry_dstate(chunk, head);
}

static void differentiate_block(ow_scan_task *task, bool with_keys) {
    ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    const bool is_spread = ow_scan_is_spread(task->tiling);
    load_keys(chunk);
    begin_bundle(chunk);
    for (ow_head *head = chunk->heads; head < chunk->heads_end; head++)
        differentiate_chunk(task, head, with_keys);
    if (!is_spread)
        end_bundle(chunk);
    if (!task->tiling->has_partials) {
        store_keys(chunk, chunk->dQ, chunk->dK);
        return;
    }
    const partial terms = partial_of(task, task->block);
    vf_load_block(terms.dQ, ow_block_of(chunk->dQ), chunk->rows, scan->N);
    vf_load_block(terms.dK, ow_block_of(chunk->dK), chunk->rows, scan->N);
    if (is_spread && !scan->is_mamba3)
        vf_load_block(terms.dscores, ow_block_of(chunk->dscores_sum), chunk->rows, chunk->rows);
}

static void begin_segment(const ow_scan_task *task, ow_head *head) {
    const ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    const int64_t sequence = chunk->segment.sequence;
    load_state(chunk, head->dstate, &scan->grad[OW_LAST_STATE], chunk->segment.is_last, head);
    begin_token_terms(task, head);
    load_small_state(head->dstate_k, &scan->grad[OW_LAST_K], sequence, head->index, scan->R,
                     scan->N);
    load_small_state(head->dstate_v, &scan->grad[OW_LAST_V], sequence, head->index, 1, scan->P);
}

/* Leaves the gradients of the initial k and V in dstate_k and dstate_v. Returns that of their
 * factor. */
static float differentiate_token_before(ow_scan_task *task, const ow_head *head) {
    ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    const ow_chunk_scalars *s = &chunk->scalar;
    vf_clear_rows(head->dstate_k, scan->R);
    vf_clear_rows(head->dstate_v, 1);
    if (!prepare_token_before(chunk, head))
        return 0;
    through_state(chunk, chunk->dk, s->dto_end, chunk->v, head->dstate, chunk->k);
    values_through_state(chunk, head);
    float dfactor = 0;
    for (int64_t r = 0; r < scan->R; r++) {
        dfactor += s->dto_end[r];
        vf_scale_row(vf_row(head->dstate_k, r), vf_row(chunk->dk, r), s->state_weight[r],
                     vf_count(scan->N));
        vf_scale_row(vf_row(chunk->dv, r), vf_row(chunk->dv, r), s->state_weight[r],
                     vf_count(scan->P));
    }
    contract_values(chunk, head);
    vf_load_block(head->dstate_v, ow_block_of(chunk->dv), 1, scan->P);
    flush_dparameters(task, head);
    return dfactor;
}

/* Stores the gradients of the initial states. For an empty segment they are those of the final
 * ones. */
static void end_first_segment(ow_scan_task *task, const ow_head *head) {
    ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    const int64_t sequence = chunk->segment.sequence;
    if (scan->is_mamba3) {
        const float dfactor_before =
            chunk_count(chunk) ? differentiate_token_before(task, head) : 0;
        if (ow_scan_defers(scan, task->tiling))
            task->shared->dfactor_before[sequence * scan->H + head->index] = dfactor_before;
        else
            end_token_terms(chunk, head, dfactor_before);
    }
    if (ow_scan_has_grad(scan, OW_FIRST_STATE))
        vf_store_block(state_of(&scan->grad[OW_FIRST_STATE], sequence, head), head->dstate, scan->P,
                       scan->N);
    store_small_state(&scan->grad[OW_FIRST_K], head->dstate_k, sequence, head->index, scan->R,
                      scan->N);
    store_small_state(&scan->grad[OW_FIRST_V], head->dstate_v, sequence, head->index, 1, scan->P);
}

static void carry_through_later_chunks(ow_scan_task *task) {
    ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    for (ow_head *head = chunk->heads; scan->is_mamba3 && head < chunk->heads_end; head++)
        make_later_turns(task, head);
    for (int64_t c = chunk_count(chunk) - 1; c >= task->end_chunk; c--) {
        go_to_chunk(chunk, c);
        load_rows(chunk, chunk->Q, &scan->value[OW_Q], chunk->group, scan->R, scan->N);
        for (ow_head *head = chunk->heads; head < chunk->heads_end; head++)
            carry_through_chunk(chunk, head);
    }
    clear_dparameters(task);
}

static int64_t section_start(const ow_scan_task *task, int64_t section) {
    return ow_part_start(chunk_count(&task->chunk), task->tiling->sections, section);
}

static void differentiate_segment(ow_scan_task *task) {
    ow_chunk *chunk = &task->chunk;
    const int64_t sections = task->tiling->sections / task->tiling->slices;
    const int64_t first = task->slice * sections;
    const bool with_keys = wants_keys(chunk->scan);
    const bool starts_sequence = chunk->segment.is_first && task->slice == 0;
    task->first_chunk = section_start(task, first);
    task->end_chunk = section_start(task, first + sections);
    if (task->first_chunk == task->end_chunk && !starts_sequence)
        return;
    make_checkpoints(task);
    for (ow_head *head = chunk->heads; head < chunk->heads_end; head++)
        begin_segment(task, head);
    carry_through_later_chunks(task);
    for (int64_t section = first + sections - 1, c = task->end_chunk - 1; section >= first;
         section--)
        for (task->section = section; c >= section_start(task, section); c--) {
            go_to_chunk(chunk, c);
            differentiate_block(task, with_keys);
        }
    for (ow_head *head = chunk->heads; starts_sequence && head < chunk->heads_end; head++)
        end_first_segment(task, head);
}

static void differentiate_sequences(ow_scan_task *task, int64_t first_sequence, int64_t end) {
    ow_chunk *chunk = &task->chunk;
    for (ow_head *head = chunk->heads; head < chunk->heads_end; head++)
        load_parameters(chunk->scan, head);
    for (int64_t sequence = first_sequence; sequence < end; sequence++) {
        chunk->segment = ow_scan_first_segment(chunk->scan, sequence);
        do
            differentiate_segment(task);
        while (ow_scan_next_segment(chunk->scan, &chunk->segment));
    }
}

const ow_scan_kernels OW_SIMD_NAME(ow_scan_backward) = {differentiate_sequences, sum_blocks,
                                                        finish_deferred};
