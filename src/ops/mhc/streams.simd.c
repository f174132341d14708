#include "ops/mhc/streams.h"

#include "ops/rowwise.h"
#include "simd/strips.h"

/* A tile has four rows, since models have four streams. */
enum { TILE_ROWS = 4 };

/* The build that serves both sets of rows; see simd/spans.h. */
static opw_dtype build_for(const ow_streams *a, const ow_streams *b) {
    const opw_dtype dtype = a->row[0].dtype;
    for (int i = 0; i < a->count + b->count; i++) {
        const ow_span *row = i < a->count ? &a->row[i] : &b->row[i - a->count];
        if (row->dtype != dtype || row->stride != ow_dtype_size(dtype))
            return OW_ANY_LAYOUT;
    }
    return vf_build_for(dtype);
}

/* ---- Weighted sums ---- */

typedef struct mixing {
    const ow_span *out, *in;
    const float *weights;
    int inputs;
} mixing;

OW_INLINE void mix_tile(opw_dtype dense, int rows, int vectors, const mixing *m, int64_t c,
                        int64_t count) {
    vf sums[TILE_ROWS][4] = {0};
    for (int j = 0; j < m->inputs; j++) {
        vf terms[4];
        vf_prefetch(m->in[j], dense, c, OW_STREAM_LEAD);
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            terms[v] = vf_read(m->in[j], dense, c + v * VF_LANES, count);
        OW_UNROLL
        for (int i = 0; i < rows * vectors; i++) {
            const int r = i / vectors, v = i % vectors;
            sums[r][v] = vf_fma(vf_splat(m->weights[r * m->inputs + j]), terms[v], sums[r][v]);
        }
    }
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        const ow_span out = m->out[r];
        vf_prefetch(out, dense, c, OW_STREAM_LEAD);
        vf_write_strip(out, dense, (vf_strip){c, vectors, count}, sums[r]);
    }
}

OW_INLINE void mix_rows(opw_dtype dense, int rows, int vectors, const mixing *m, int64_t C) {
    int64_t c = 0;
    for (; c + vectors * VF_LANES <= C; c += vectors * VF_LANES)
        mix_tile(dense, rows, vectors, m, c, VF_LANES);
    for (; c < C; c += VF_LANES)
        mix_tile(dense, rows, 1, m, c, ow_min(C - c, VF_LANES));
}

OW_INLINE void mix_as(opw_dtype dense, mixing m, int outputs, int64_t C) {
    for (int rows; outputs > 0; outputs -= rows, m.out += rows, m.weights += rows * m.inputs) {
        rows = outputs >= TILE_ROWS ? TILE_ROWS : 1;
        if (rows == TILE_ROWS)
            mix_rows(dense, TILE_ROWS, 2, &m, C);
        else
            mix_rows(dense, 1, 4, &m, C);
    }
}

static void mix(const ow_streams *out, const float *weights, const ow_streams *in, int64_t C) {
    const mixing m = {out->row, in->row, weights, in->count};
    if (!out->count)
        return;
    switch (build_for(out, in)) {
    case OPW_FLOAT32: mix_as(OPW_FLOAT32, m, out->count, C); break;
    case OPW_BFLOAT16: mix_as(OPW_BFLOAT16, m, out->count, C); break;
    case OPW_FLOAT16: mix_as(OPW_FLOAT16, m, out->count, C); break;
    default: mix_as(OW_ANY_LAYOUT, m, out->count, C); break;
    }
}

/* ---- Dot products ---- */

typedef struct dot_tile {
    ow_span a[TILE_ROWS], b[2];
    vf sums[2][TILE_ROWS];
} dot_tile;

OW_INLINE void dot_vector(opw_dtype dense, int columns, dot_tile *tile, int64_t c, int64_t count) {
    vf b[2];
    OW_UNROLL
    for (int j = 0; j < columns; j++)
        b[j] = vf_read(tile->b[j], dense, c, count);
    OW_UNROLL
    for (int i = 0; i < TILE_ROWS; i++) {
        const vf a = vf_read(tile->a[i], dense, c, count);
        OW_UNROLL
        for (int j = 0; j < columns; j++)
            tile->sums[j][i] = vf_fma(a, b[j], tile->sums[j][i]);
    }
}

/* Those of the tile whose corner is (row, column). Where a has too few rows, its last repeats. */
OW_INLINE void dots_of_tile(opw_dtype dense, int columns, float *sums, const ow_streams *a, int row,
                            const ow_streams *b, int column, int64_t C) {
    dot_tile tile = {.b = {b->row[column], b->row[column + columns - 1]}};
    OW_UNROLL
    for (int i = 0; i < TILE_ROWS; i++)
        tile.a[i] = a->row[ow_min(row + i, a->count - 1)];
    int64_t c = 0;
    for (; c + VF_LANES <= C; c += VF_LANES)
        dot_vector(dense, columns, &tile, c, VF_LANES);
    if (c < C)
        dot_vector(dense, columns, &tile, c, C - c);
    OW_UNROLL
    for (int j = 0; j < columns; j++) {
        float totals[VF_LANES];
        vf_store(totals, OPW_FLOAT32, vf_reduce_four(tile.sums[j]));
        for (int i = row; i < ow_min(row + TILE_ROWS, a->count); i++)
            sums[i * b->count + column + j] = totals[i - row];
    }
}

OW_INLINE void dots_as(opw_dtype dense, float *sums, const ow_streams *a, const ow_streams *b,
                       int64_t C) {
    for (int row = 0; row < a->count; row += TILE_ROWS)
        for (int column = 0; column < b->count; column += 2)
            if (column + 1 < b->count)
                dots_of_tile(dense, 2, sums, a, row, b, column, C);
            else
                dots_of_tile(dense, 1, sums, a, row, b, column, C);
}

static void dots(float *sums, const ow_streams *a, const ow_streams *b, int64_t C) {
    if (!a->count)
        return;
    switch (build_for(a, b)) {
    case OPW_FLOAT32: dots_as(OPW_FLOAT32, sums, a, b, C); break;
    case OPW_BFLOAT16: dots_as(OPW_BFLOAT16, sums, a, b, C); break;
    case OPW_FLOAT16: dots_as(OPW_FLOAT16, sums, a, b, C); break;
    default: dots_as(OW_ANY_LAYOUT, sums, a, b, C); break;
    }
}

const ow_stream_kernels OW_SIMD_NAME(ow_mhc_streams) = {mix, dots};
