#include "ops/mamba/chunk.h"

void ow_chunk_lay_out(ow_chunk *chunk, ow_arena *arena, int64_t P, int64_t spare_rows) {
    const ow_scan *scan = chunk->scan;
    const int64_t tokens = chunk->max_tokens, rows = tokens * scan->R;
    ow_chunk_scalars *s = &chunk->scalar;
    float **const scalars[] = {&s->raw_dt,    &s->dt,         &s->trap,   &s->a,
                               &s->factor,    &s->gamma,      &s->up_to,  &s->after,
                               &s->row_decay, &s->from_start, &s->to_end, &s->state_weight};
    for (int i = 0; i < OW_COUNT(scalars); i++)
        *scalars[i] = ow_arena_scalars(arena, rows);
    s->decay = ow_arena_scalars(arena, ow_max(scan->N, P));
    chunk->q = chunk->Q = ow_arena_floats(arena, rows, scan->N);
    chunk->k = chunk->K = ow_arena_floats(arena, rows, scan->N);
    chunk->v = chunk->V = ow_arena_floats(arena, tokens, P);
    chunk->Z = ow_arena_floats(arena, tokens, P);
    if (scan->is_mamba3) {
        chunk->q = ow_arena_floats(arena, rows, scan->N);
        chunk->k = ow_arena_floats(arena, rows + spare_rows, scan->N);
    }
    if (scan->is_mimo)
        chunk->v = ow_arena_floats(arena, rows, P);
    chunk->rates = ow_arena_floats(arena, tokens, scan->pairs);
    chunk->cos = ow_arena_floats(arena, tokens, scan->pairs);
    chunk->sin = ow_arena_floats(arena, tokens, scan->pairs);
    chunk->y = ow_arena_floats(arena, rows, P);
    chunk->scaled = ow_arena_floats(arena, rows + spare_rows, P);
}

int64_t ow_parameter_offset(const ow_scan *scan, int64_t P, ow_role role) {
    int64_t offset = 0;
    for (ow_role earlier = 0; earlier < role; earlier++)
        offset += ow_parameter_rows(scan, earlier) * ow_parameter_stride(scan, P, earlier);
    return offset;
}

void ow_parameters_lay_out(ow_floats *parameter, ow_arena *arena, const ow_scan *scan, int64_t P) {
    float *next = OW_ARENA_TAKE(arena, float, ow_parameter_offset(scan, P, OW_PARAMETERS));
    for (ow_role role = 0; next && role < OW_PARAMETERS; role++) {
        parameter[role] = (ow_floats){next, ow_parameter_stride(scan, P, role)};
        next = ow_floats_row(parameter[role], ow_parameter_rows(scan, role));
    }
}
