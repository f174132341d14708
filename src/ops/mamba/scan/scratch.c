/* Where a worker of the scan keeps what. */
#include "ops/mamba/scan/kernel.h"

int64_t ow_parameter_rows(const ow_scan *scan, ow_role role) {
    return !ow_scan_has(scan, role) ? 0 : role <= OW_MIMO_OUT ? scan->R : 1;
}

int64_t ow_parameter_columns(const ow_scan *scan, ow_role role) {
    return role <= OW_K_BIAS ? scan->N : role <= OW_GAIN ? scan->P : OW_LINE_FLOATS;
}

int64_t ow_lay_out_parameters(ow_floats *parameter, const ow_scan *scan, ow_arena *arena) {
    const int64_t start = arena->used;
    for (ow_role role = 0; role < OW_PARAMETERS; role++)
        parameter[role] =
            ow_arena_floats(arena, ow_parameter_rows(scan, role), ow_parameter_columns(scan, role));
    return (arena->used - start) / (int64_t)sizeof(float);
}

/* With a vector to spare, for loads that start at any element. */
static float *take_numbers(ow_arena *arena, int64_t count) {
    return ow_arena_take(arena, count + 2 * OW_LINE_FLOATS, sizeof(float));
}

static void lay_out_head(ow_scan_head *head, const ow_scan_work *work, ow_pass pass,
                         ow_arena *arena) {
    const ow_scan *scan = work->scan;
    const int64_t chunks = ow_max(ow_ceil_div(scan->S, work->tiling->chunk), 1);
    ow_lay_out_parameters(head->parameter, scan, arena);
    head->last_k = ow_arena_floats(arena, scan->R, scan->N);
    head->last_v = ow_arena_floats(arena, 1, scan->P);
    head->turns = ow_arena_floats(arena, pass == OW_BACKWARD ? chunks + 1 : 1, scan->pairs);
    if (pass == OW_FORWARD)
        head->state = ow_arena_floats(arena, scan->N, scan->P);
    if (pass != OW_BACKWARD)
        return;
    head->state = ow_arena_floats(arena, scan->P, scan->N);
    head->dtheta = ow_arena_floats(arena, 1, scan->pairs);
    head->dfactor = take_numbers(arena, scan->is_mamba3 ? scan->S : 0);
    head->dgamma = take_numbers(arena, scan->is_mamba3 ? scan->S : 0);
    head->ddt = take_numbers(arena, scan->is_mamba3 ? scan->S : 0);
    const int64_t segments = work->tiling->segments;
    const int64_t kept =
        ow_min(chunks, ow_ceil_div(chunks, segments) * (segments / work->tiling->slices));
    head->states = ow_arena_floats(arena, ow_capped_product(kept, scan->P), scan->N);
}

static void lay_out_numbers(ow_chunk_numbers *n, const ow_scan *scan, int64_t rows,
                            ow_arena *arena) {
    float **const all[] = {&n->raw_dt,      &n->dt,      &n->trap,  &n->a,       &n->factor,
                           &n->gamma,       &n->up_to,   &n->after, &n->step,    &n->from_start,
                           &n->to_end,      &n->carried, &n->da,    &n->dfactor, &n->dgamma,
                           &n->dfrom_start, &n->dto_end};
    for (int i = 0; i < OW_COUNT(all); i++)
        *all[i] = take_numbers(arena, rows);
    n->decay = take_numbers(arena, ow_max(scan->N, scan->P));
}

static void lay_out_backward(ow_scan_work *work, int64_t tokens, int64_t rows, ow_arena *arena) {
    const ow_scan *scan = work->scan;
    ow_lay_out_parameters(work->dparameter, scan, arena);
    work->dQ = ow_arena_floats(arena, rows, scan->N);
    work->dK = ow_arena_floats(arena, rows, scan->N);
    work->dq = ow_arena_floats(arena, rows, scan->N);
    work->dk = ow_arena_floats(arena, rows, scan->N);
    work->dv = ow_arena_floats(arena, rows, scan->P);
    work->dy = ow_arena_floats(arena, rows, scan->P);
    work->dout = ow_arena_floats(arena, tokens, scan->P);
    work->dZ = ow_arena_floats(arena, tokens, scan->P);
    work->dtheta = ow_arena_floats(arena, tokens, scan->pairs);
    work->dscores = ow_arena_floats(arena, rows, rows);
    work->dscores_sum = ow_arena_floats(arena, rows, rows);
    work->terms = ow_arena_floats(arena, rows, rows);
}

int64_t ow_scan_lay_out(ow_scan_work *work, ow_pass pass, char *scratch) {
    const ow_scan *scan = work->scan;
    const int64_t tokens = work->tiling->chunk, rows = tokens * scan->R;
    ow_arena arena = {scratch, 0};
    lay_out_numbers(&work->number, scan, rows, &arena);
    work->q = work->Q = ow_arena_floats(&arena, rows, scan->N);
    work->k = work->K = ow_arena_floats(&arena, rows, scan->N);
    work->v = work->V = ow_arena_floats(&arena, tokens, scan->P);
    work->Z = ow_arena_floats(&arena, tokens, scan->P);
    if (scan->is_mamba3) {
        /* A step also has the token before. */
        work->q = ow_arena_floats(&arena, rows, scan->N);
        work->k = ow_arena_floats(&arena, pass == OW_STEP ? 2 * rows : rows, scan->N);
    }
    if (scan->is_mimo)
        work->v = ow_arena_floats(&arena, rows, scan->P);
    work->rates = ow_arena_floats(&arena, tokens, scan->pairs);
    work->cos = ow_arena_floats(&arena, tokens, scan->pairs);
    work->sin = ow_arena_floats(&arena, tokens, scan->pairs);
    work->y = ow_arena_floats(&arena, rows, scan->P);
    work->scaled = ow_arena_floats(&arena, pass == OW_STEP ? 2 * rows : rows, scan->P);
    if (pass != OW_STEP) {
        const bool is_backward = pass == OW_BACKWARD; /* it transposes states and values too */
        work->transposed = ow_arena_floats(&arena, ow_max(scan->N, is_backward ? scan->P : 0),
                                           ow_max(rows, is_backward ? scan->P : 0));
        work->scores = ow_arena_floats(&arena, rows, rows);
        work->weighted = ow_arena_floats(&arena, rows, rows);
    }
    if (pass == OW_BACKWARD)
        lay_out_backward(work, tokens, rows, &arena);
    for (int64_t i = 0; i < work->tiling->heads; i++)
        lay_out_head(&work->head[i], work, pass, &arena);
    return arena.used;
}

ow_scan_partial ow_scan_partial_of(const ow_scan_work *work, int64_t block) {
    const ow_scan *scan = work->scan;
    const ow_scan_tiling *tiling = work->tiling;
    const int64_t token = (work->span.b * scan->G + work->group) * scan->S + work->first;
    const int64_t stride = tiling->partial_stride, keys = ow_round_up(scan->N, OW_LINE_FLOATS);
    float *row = (float *)(work->shared + tiling->partials_at) +
                 (block * tiling->partial_rows + token * scan->R) * stride;
    return (ow_scan_partial){{row, stride}, {row + keys, stride}, {row + 2 * keys, stride}};
}

/* Each of these is for all heads. */
static ow_scan_waiting lay_out_waiting(const ow_scan *scan, ow_arena *arena) {
    const int64_t tokens = scan->b * scan->H * scan->S;
    ow_scan_waiting all;
    all.dfactor = ow_arena_take(arena, tokens, sizeof(float));
    all.dgamma = ow_arena_take(arena, tokens, sizeof(float));
    all.dfactor_before = ow_arena_take(arena, scan->visited * scan->H, sizeof(float));
    all.dtheta = ow_arena_floats(arena, tokens, scan->pairs);
    return all;
}

int64_t ow_scan_waiting_bytes(const ow_scan *scan) {
    ow_arena counter = {NULL, 0};
    lay_out_waiting(scan, &counter);
    return counter.used;
}

ow_scan_waiting ow_scan_waiting_of(const ow_scan_work *work, int64_t head) {
    const ow_scan *scan = work->scan;
    const ow_scan_span *span = &work->span;
    const ow_scan_waiting all =
        lay_out_waiting(scan, &(ow_arena){work->shared + work->tiling->waiting_at, 0});
    const int64_t token = (span->b * scan->H + head) * scan->S + span->first;
    return (ow_scan_waiting){all.dfactor + token, all.dgamma + token,
                             all.dfactor_before + span->sequence * scan->H + head,
                             ow_floats_from(all.dtheta, token)};
}
