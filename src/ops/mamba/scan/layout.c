/* The workspaces of the scans. */
#include "ops/mamba/scan/kernel.h"

static void lay_out_forward_head(ow_head *head, ow_arena *arena, const ow_scan *scan, int64_t P) {
    head->turns = ow_arena_floats(arena, 1, scan->pairs);
    head->last_k = ow_arena_floats(arena, scan->R, scan->N);
    head->last_v = ow_arena_floats(arena, 1, P);
    head->state = ow_arena_floats(arena, scan->N, P);
}

static void lay_out_backward_head(ow_head *head, ow_arena *arena, const ow_scan *scan,
                                  const ow_scan_tiling *tiling) {
    const int64_t chunks = ow_max(ow_ceil_div(scan->S, tiling->chunk), 1);
    const int64_t slice_chunks =
        ow_min(chunks, ow_ceil_div(chunks, tiling->sections) * (tiling->sections / tiling->slices));
    const int64_t trapezoids = scan->is_mamba3 ? scan->S : 0;
    head->turns = ow_arena_floats(arena, chunks + 1, scan->pairs);
    head->dstate_k = ow_arena_floats(arena, scan->R, scan->N);
    head->dstate_v = ow_arena_floats(arena, 1, scan->P);
    head->dstate = ow_arena_floats(arena, scan->P, scan->N);
    head->dtheta = ow_arena_floats(arena, 1, scan->pairs);
    head->dfactor = ow_arena_scalars(arena, trapezoids);
    head->dgamma = ow_arena_scalars(arena, trapezoids);
    head->ddt = ow_arena_scalars(arena, trapezoids);
    head->checkpoints = ow_arena_floats(arena, ow_capped_product(slice_chunks, scan->P), scan->N);
}

static void lay_out_gradients(ow_chunk *chunk, ow_arena *arena) {
    const ow_scan *scan = chunk->scan;
    const int64_t tokens = chunk->max_tokens, rows = tokens * scan->R;
    ow_chunk_scalars *s = &chunk->scalar;
    float **const scalars[] = {&s->da, &s->dfactor, &s->dgamma, &s->dfrom_start, &s->dto_end};
    for (int i = 0; i < OW_COUNT(scalars); i++)
        *scalars[i] = ow_arena_scalars(arena, rows);
    ow_parameters_lay_out(chunk->dparameter, arena, scan, scan->P);
    chunk->dQ = ow_arena_floats(arena, rows, scan->N);
    chunk->dK = ow_arena_floats(arena, rows, scan->N);
    chunk->dq = ow_arena_floats(arena, rows, scan->N);
    chunk->dk = ow_arena_floats(arena, rows, scan->N);
    chunk->dv = ow_arena_floats(arena, rows, scan->P);
    chunk->dy = ow_arena_floats(arena, rows, scan->P);
    chunk->dout = ow_arena_floats(arena, tokens, scan->P);
    chunk->dZ = ow_arena_floats(arena, tokens, scan->P);
    chunk->dtheta = ow_arena_floats(arena, tokens, scan->pairs);
    chunk->dscores = ow_arena_floats(arena, rows, rows);
    chunk->dscores_sum = ow_arena_floats(arena, rows, rows);
    chunk->da_terms = ow_arena_floats(arena, rows, rows);
}

void ow_scan_lay_out_task(ow_scan_task *task, const ow_scan *scan, const ow_scan_tiling *tiling,
                          ow_arena *arena) {
    const int64_t rows = tiling->chunk * scan->R;
    const int64_t transposed_P = tiling->is_backward ? scan->P : 0; /* M and v, as well as k */
    ow_chunk *chunk = &task->chunk;
    *task = (ow_scan_task){.chunk = {scan, tiling->chunk, .heads = task->heads}, .tiling = tiling};
    ow_chunk_lay_out(chunk, arena, tiling->width, 0);
    chunk->transposed =
        ow_arena_floats(arena, ow_max(scan->N, transposed_P), ow_max(rows, transposed_P));
    chunk->scores = ow_arena_floats(arena, rows, rows);
    chunk->weighted = ow_arena_floats(arena, rows, rows);
    if (tiling->is_backward)
        lay_out_gradients(chunk, arena);
    for (ow_head *head = task->heads; head < task->heads + tiling->heads; head++) {
        ow_parameters_lay_out(head->parameter, arena, scan, tiling->width);
        if (tiling->is_backward)
            lay_out_backward_head(head, arena, scan, tiling);
        else
            lay_out_forward_head(head, arena, scan, tiling->width);
    }
}

void ow_scan_lay_out_shared(ow_scan_shared *shared, const ow_scan *scan,
                            const ow_scan_tiling *tiling, ow_arena *arena) {
    *shared = (ow_scan_shared){0};
    shared->sums = OW_ARENA_TAKE(
        arena, double,
        ow_capped_product(tiling->parts * scan->H, tiling->sections * tiling->parameter_floats));
    if (tiling->has_partials) {
        const int64_t dscores = ow_scan_is_spread(tiling) && !scan->is_mamba3 ? tiling->chunk : 0;
        const int64_t stride =
            2 * ow_round_up(scan->N, OW_LINE_FLOATS) + ow_round_up(dscores, OW_LINE_FLOATS);
        const int64_t rows =
            ow_capped_product(tiling->blocks, scan->b * scan->G * scan->S * scan->R);
        shared->partials =
            (ow_floats){OW_ARENA_TAKE(arena, float, ow_capped_product(rows, stride)), stride};
    }
    if (ow_scan_defers(scan, tiling)) {
        const int64_t tokens = scan->b * scan->H * scan->S;
        shared->dfactor = OW_ARENA_TAKE(arena, float, tokens);
        shared->dgamma = OW_ARENA_TAKE(arena, float, tokens);
        shared->dfactor_before = OW_ARENA_TAKE(arena, float, scan->active * scan->H);
        shared->dtheta = ow_arena_floats(arena, tokens, scan->pairs);
    }
}
