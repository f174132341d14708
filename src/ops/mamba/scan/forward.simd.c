/* The scan's forward pass. It keeps each state transposed, so that P runs along the vectors. */
#include "ops/mamba/scan/products.h"

static void store_state(const ow_scan *scan, ow_role role, int64_t row, const ow_head *head) {
    if (ow_scan_has(scan, role))
        vf_store_block(ow_block_transposed(state_of(&scan->value[role], row, head)), head->state,
                       scan->N, scan->P);
}

static void begin_segment(ow_chunk *chunk, const ow_head *head) {
    const ow_scan *scan = chunk->scan;
    const int64_t sequence = chunk->segment.sequence;
    if (chunk->segment.is_first && ow_scan_has(scan, OW_FIRST_STATE))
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
    if (prepare_token_before(chunk, head))
        advance(chunk, head->state, head->state.data, true);
}

static void store_final_states(const ow_chunk *chunk, const ow_head *head) {
    const ow_scan *scan = chunk->scan;
    const int64_t sequence = chunk->segment.sequence;
    store_state(scan, OW_LAST_STATE, sequence, head);
    store_turns(scan, &scan->value[OW_LAST_ANGLE], head, sequence);
    store_small_state(&scan->value[OW_LAST_K], head->last_k, sequence, head->index, scan->R,
                      scan->N);
    store_small_state(&scan->value[OW_LAST_V], head->last_v, sequence, head->index, 1, scan->P);
}

static void scan_chunk(ow_chunk *chunk, const ow_head *head) {
    const ow_scan *scan = chunk->scan;
    const bool is_last = ends_segment(chunk);
    const next_item next = begin_prefetching(chunk, head, chunk->tokens, 2);
    static const ow_role needed[] = {OW_V, OW_OUT, OW_Z, OW_ANGLES, OW_Q, OW_K};
    for (int i = 0; i < OW_COUNT(needed); i++)
        prefetch_field(chunk, next, scan->value, needed[i]);

    prepare(chunk, head, vf_row(head->turns, 0), vf_row(head->turns, 0));
    const ow_floats state = has_state(chunk) ? head->state : (ow_floats){NULL, 0};
    make_y(chunk, state);
    if (!y_is_finite(chunk))
        make_y_by_rows(chunk, state);
    store_output(chunk, head);
    if (!is_last || ow_scan_has(scan, OW_LAST_STATE) || ow_scan_has(scan, OW_EDGE_STATES))
        advance(chunk, head->state, head->state.data, true);
    if (is_last && scan->is_mamba3) {
        vf_load_block(head->last_k, ow_block_of(ow_floats_from(chunk->k, chunk->rows - scan->R)),
                      scan->R, scan->N);
        vf_load_block(head->last_v, ow_block_of(ow_floats_from(chunk->V, chunk->tokens - 1)), 1,
                      scan->P);
    }
}

/* ---- Mamba-2's varlen_states: chunks end at the edges of its sequences. ---- */

/* Stores the state of each sequence that ends at `token`, or zeros for an empty one. `edge` is the
 * first edge not yet passed; returns the same for the next call. */
static int64_t pass_edges(const ow_chunk *chunk, int64_t edge, int64_t token) {
    const ow_scan *scan = chunk->scan;
    for (; ow_scan_edge(scan, edge) == token; edge++)
        for (const ow_head *head = chunk->heads; head < chunk->heads_end; head++) {
            if (ow_scan_edge(scan, edge - 1) < token) {
                store_state(scan, OW_EDGE_STATES, chunk->segment.b + edge - 1, head);
                continue;
            }
            vf_clear_rows(chunk->K, 1);
            vf_store_block(
                state_of(&scan->value[OW_EDGE_STATES], chunk->segment.b + edge - 1, head),
                as_row(chunk->K.data), scan->P, scan->N);
        }
    return edge;
}

static void scan_sequences(ow_scan_task *task, int64_t first_sequence, int64_t end) {
    ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    for (ow_head *head = chunk->heads; head < chunk->heads_end; head++)
        load_parameters(scan, head);
    for (int64_t sequence = first_sequence; sequence < end; sequence++) {
        ow_segment *segment = &chunk->segment;
        *segment = ow_scan_first_segment(scan, sequence);
        int64_t edge = pass_edges(chunk, 1, 0);
        do {
            for (ow_head *head = chunk->heads; head < chunk->heads_end; head++)
                begin_segment(chunk, head);
            for (int64_t first = segment->first; first < segment->end; first += chunk->tokens) {
                const int64_t limit = ow_min(segment->end, ow_scan_edge(scan, edge));
                set_chunk(chunk, first, ow_min(chunk->max_tokens, limit - first));
                load_keys(chunk);
                for (ow_head *head = chunk->heads; head < chunk->heads_end; head++)
                    scan_chunk(chunk, head);
                edge = pass_edges(chunk, edge, first + chunk->tokens);
            }
        } while (ow_scan_next_segment(scan, segment));
        for (ow_head *head = chunk->heads; head < chunk->heads_end; head++)
            store_final_states(chunk, head);
    }
}

const ow_scan_kernels OW_SIMD_NAME(ow_scan_forward) = {.sequences = scan_sequences};
