/* The scan's forward pass. It keeps each state transposed, so that P runs along the vectors. */
#include "ops/mamba/scan/core.h"

static void store_state(const ow_scan *scan, ow_role role, int64_t row, const ow_scan_head *head) {
    if (ow_scan_has(scan, role))
        vf_store_block(ow_block_transposed(state_of(&scan->value[role], row, head)), head->state,
                       scan->N, scan->P);
}

static void begin_span(ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const int64_t sequence = work->span.sequence;
    if (work->span.is_first && ow_scan_has(scan, OW_FIRST_STATE))
        vf_load_block(head->state,
                      ow_block_transposed(state_of(&scan->value[OW_FIRST_STATE], sequence, head)),
                      scan->N, scan->P);
    else
        vf_clear_rows(head->state, scan->N);
    if (!scan->is_mamba3)
        return;
    load_turns(scan, head, sequence);
    load_small_state(head->last_k, &scan->value[OW_FIRST_K], sequence, head->index, scan->R,
                     scan->N);
    load_small_state(head->last_v, &scan->value[OW_FIRST_V], sequence, head->index, 1, scan->P);
    if (prepare_token_before(work, head))
        advance(work, head->state, head->state.data, true);
}

static void end_span(const ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const int64_t sequence = work->span.sequence;
    store_state(scan, OW_LAST_STATE, sequence, head);
    store_turns(scan, &scan->value[OW_LAST_ANGLE], head, sequence);
    store_small_state(&scan->value[OW_LAST_K], head->last_k, sequence, head->index, scan->R,
                      scan->N);
    store_small_state(&scan->value[OW_LAST_V], head->last_v, sequence, head->index, 1, scan->P);
}

static void run_chunk(ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const bool is_last = work->first + work->tokens == work->span.end;
    const next_up next = look_ahead(work, head, work->tokens, 2);
    static const ow_role needed[] = {OW_V, OW_OUT, OW_Z, OW_ANGLES, OW_Q, OW_K};
    for (int i = 0; i < OW_COUNT(needed); i++)
        aim(work, next, scan->value, needed[i]);

    prepare(work, head, vf_row(head->turns, 0), vf_row(head->turns, 0));
    const bool has_state = work->first > work->span.first || starts_with_state(work);
    const ow_floats state = has_state ? head->state : (ow_floats){NULL, 0};
    make_y(work, state);
    if (!y_is_finite(work))
        make_y_by_rows(work, state);
    store_output(work, head);
    if (!is_last || ow_scan_has(scan, OW_LAST_STATE) || ow_scan_has(scan, OW_EDGE_STATES))
        advance(work, head->state, head->state.data, true);
    if (is_last && scan->is_mamba3) {
        vf_load_block(head->last_k, ow_block_of(ow_floats_from(work->k, work->rows - scan->R)),
                      scan->R, scan->N);
        vf_load_block(head->last_v, ow_block_of(ow_floats_from(work->V, work->tokens - 1)), 1,
                      scan->P);
    }
}

/* ---- Mamba-2's varlen_states: chunks end at the edges, of which `edge` is the next. ---- */

/* Gives the sequences that end at `token` their states; returns the next edge. */
static int64_t pass_edges(const ow_scan_work *work, int64_t edge, int64_t token) {
    const ow_scan *scan = work->scan;
    for (; ow_scan_edge(scan, edge) == token; edge++)
        for (const ow_scan_head *head = work->head; head < work->head + work->head_count; head++) {
            if (ow_scan_edge(scan, edge - 1) < token) {
                store_state(scan, OW_EDGE_STATES, work->span.b + edge - 1, head);
                continue;
            }
            vf_clear_rows(work->K, 1);
            vf_store_block(state_of(&scan->value[OW_EDGE_STATES], work->span.b + edge - 1, head),
                           as_row(work->K.data), scan->P, scan->N);
        }
    return edge;
}

static void run_sequences(ow_scan_work *work, int64_t first_sequence, int64_t end) {
    const ow_scan *scan = work->scan;
    ow_scan_head *const heads_end = work->head + work->head_count;
    for (ow_scan_head *head = work->head; head < heads_end; head++)
        load_parameters(scan, head);
    for (int64_t sequence = first_sequence; sequence < end; sequence++) {
        ow_scan_span *span = &work->span;
        *span = ow_scan_first_span(scan, sequence);
        int64_t edge = pass_edges(work, 1, 0);
        do {
            for (ow_scan_head *head = work->head; head < heads_end; head++)
                begin_span(work, head);
            for (int64_t first = span->first; first < span->end; first += work->tokens) {
                const int64_t limit = ow_min(span->end, ow_scan_edge(scan, edge));
                set_chunk(work, first, ow_min(work->tiling->chunk, limit - first));
                load_keys(work);
                for (ow_scan_head *head = work->head; head < heads_end; head++)
                    run_chunk(work, head);
                edge = pass_edges(work, edge, first + work->tokens);
            }
        } while (ow_scan_next_span(scan, span));
        for (ow_scan_head *head = work->head; head < heads_end; head++)
            end_span(work, head);
    }
}

const ow_scan_pass OW_SIMD_NAME(ow_scan_forward) = {.sequences = run_sequences};
