/* The float path: weights become float32, in registers for a few rows and in a buffer for many. */
#include "gemm/lowbit/tiles/decode.h"

typedef enum source { NIBBLES, TABLE, BYTES, E4M3 } source;

static source source_of(const ow_lowbit_header *header) {
    if (header->kind == OW_LOWBIT_U4)
        return header->has_table ? TABLE : NIBBLES;
    return header->kind == OW_LOWBIT_U8 ? BYTES : E4M3;
}

OW_INLINE int line_depth(source from) {
    return from <= TABLE ? 8 : 4;
}

OW_INLINE vi load_zeros(source from, const ow_lowbit_matrix *matrix, const char *prefix,
                        int64_t b_stride, int v) {
    if ((from == NIBBLES || from == BYTES) && matrix->header.has_zero)
        return vi_load_uint8(vector_at(prefix + matrix->scale_bytes, b_stride, v, 1));
    return vi_splat(from == NIBBLES ? 8 : 128);
}

/* value - zero for the i-th k of a line, exactly. E4M3 values come divided by 256. */
OW_INLINE vf load_values(source from, const char *line, int64_t b_stride, int v, int i, vi zeros,
                         vi table) {
    if (from == E4M3)
        return load_e4m3(vector_at(line + i * OW_LOWBIT_COLUMNS, b_stride, v, 0),
                         v % PANEL_VECTORS);
    vi bytes = vi_load(vector_at(line, b_stride, v, 4));
    bytes = from <= TABLE ? nibbles_of(bytes, i / 4) : bytes;
    bytes = from == TABLE ? vi_look_up(table, bytes) : bytes;
    return vi_to_float((vi)((vu)bytes >> 8 * (i % 4) & 0xff) - zeros);
}

OW_INLINE vf restored(source from, vf values) {
    return from == E4M3 ? 256 * values : values;
}

/* ---- Few rows. Each scale block is summed on its own, and then scaled. ---- */

OW_INLINE void multiply_tile(const ow_lowbit_tile *given, source from, int rows, int vectors) {
    enum { MAX_SUMS = OW_LOWBIT_FEW_ROWS * MAX_VECTORS };
    ow_lowbit_tile tile = *given;
    const ow_lowbit_matrix *matrix = tile.matrix;
    const vi table = table_of(matrix, 128);
    vf totals[MAX_SUMS];
    load_totals(totals, given, rows, vectors);
    for (int64_t left = tile.depth; left > 0; left -= matrix->scale_block) {
        const int64_t depth = ow_min(matrix->scale_block, left);
        vf sums[MAX_SUMS];
        vi zeros[MAX_VECTORS];
        ow_lowbit_cursor_enter(&tile.b, matrix->prefix_bytes, matrix->group_depth, depth);
        OW_UNROLL
        for (int i = 0; i < rows * vectors; i++)
            sums[i] = vf_splat(0);
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            zeros[v] = load_zeros(from, matrix, tile.b.prefix, tile.b_stride, v);
        for (int64_t k = 0; k < depth; k += line_depth(from), tile.b.codes += OW_LOWBIT_LINE) {
            prefetch_streams(&tile, tile.b.codes, vectors / PANEL_VECTORS);
            OW_UNROLL
            for (int i = 0; i < line_depth(from); i++, tile.a += sizeof(float)) {
                OW_UNROLL
                for (int v = 0; v < vectors; v++) {
                    const vf values =
                        load_values(from, tile.b.codes, tile.b_stride, v, i, zeros[v], table);
                    OW_UNROLL
                    for (int r = 0, at = v; r < rows; r++, at += vectors)
                        sums[at] =
                            vf_accumulate(sums[at], values,
                                          vf_splat(*(const float *)(tile.a + r * tile.a_stride)));
                }
            }
        }
        OW_UNROLL
        for (int v = 0; v < vectors; v++) {
            const vf scales =
                load_scales(tile.b.prefix, tile.b_stride, v, matrix->header.scale_type);
            OW_UNROLL
            for (int r = 0, at = v; r < rows; r++, at += vectors)
                totals[at] = vf_fma(restored(from, sums[at]), scales, totals[at]);
        }
    }
    store_totals(totals, given, rows, vectors);
}

OW_INLINE void multiply_with_rows(const ow_lowbit_tile *tile, source from, int rows) {
    const int panels = rows == 1 ? OW_LOWBIT_STREAMS : TILE_PANELS;
    if (panels > 1 && tile->panels > 1)
        multiply_tile(tile, from, rows, panels * PANEL_VECTORS);
    else
        multiply_tile(tile, from, rows, PANEL_VECTORS);
}

OW_INLINE void multiply(const ow_lowbit_tile *tile, source from) {
    switch (tile->rows) {
    case 1: multiply_with_rows(tile, from, 1); break;
    case 2: multiply_with_rows(tile, from, 2); break;
    case 3: multiply_with_rows(tile, from, 3); break;
    default: multiply_with_rows(tile, from, OW_LOWBIT_FEW_ROWS); break;
    }
}

static void few_rows(const ow_lowbit_tile *tile) {
    switch (source_of(&tile->matrix->header)) {
    case NIBBLES: multiply(tile, NIBBLES); break;
    case TABLE: multiply(tile, TABLE); break;
    case BYTES: multiply(tile, BYTES); break;
    default: multiply(tile, E4M3); break;
    }
}

/* ---- Widening ---- */

OW_INLINE void widen_from(source from, float *to, int64_t stride, const ow_lowbit_matrix *given,
                          ow_lowbit_cursor at, int64_t depth, const char *factors) {
    const ow_lowbit_matrix matrix = *given; /* a copy, which the stores below cannot alias */
    const vi table = table_of(&matrix, 128);
    while (depth > 0) {
        const int64_t length = ow_min(at.left ? at.left : matrix.group_depth, depth);
        vf scales[PANEL_VECTORS];
        vi zeros[PANEL_VECTORS];
        ow_lowbit_cursor_enter(&at, matrix.prefix_bytes, matrix.group_depth, length);
        OW_UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) {
            zeros[v] = load_zeros(from, &matrix, at.prefix, 0, v);
            scales[v] = load_scales(at.prefix, 0, v, matrix.header.scale_type);
            if (factors)
                scales[v] *= vf_load(factors + v * sizeof(vf), OPW_FLOAT32);
        }
        for (int64_t k = 0; k < length; k += line_depth(from), at.codes += OW_LOWBIT_LINE) {
            ow_prefetch((uintptr_t)at.codes + OW_STREAM_LEAD);
            OW_UNROLL
            for (int i = 0; i < line_depth(from); i++, to += stride) {
                OW_UNROLL
                for (int v = 0; v < PANEL_VECTORS; v++) {
                    const vf values = load_values(from, at.codes, 0, v, i, zeros[v], table);
                    vf_store(to + v * VF_LANES, OPW_FLOAT32, restored(from, values) * scales[v]);
                }
            }
        }
        depth -= length;
    }
}

static void widen(float *to, int64_t stride, const ow_lowbit_matrix *matrix, ow_lowbit_cursor at,
                  int64_t depth, const char *factors) {
    switch (source_of(&matrix->header)) {
    case NIBBLES: widen_from(NIBBLES, to, stride, matrix, at, depth, factors); break;
    case TABLE: widen_from(TABLE, to, stride, matrix, at, depth, factors); break;
    case BYTES: widen_from(BYTES, to, stride, matrix, at, depth, factors); break;
    default: widen_from(E4M3, to, stride, matrix, at, depth, factors); break;
    }
}

static void finish(float *totals, const char *factors, const float *bias, int64_t count) {
    for (int64_t c = 0; c < count; c += VF_LANES) {
        vf value = vf_load(totals + c, OPW_FLOAT32);
        if (factors)
            value *= vf_load(factors + c * sizeof(float), OPW_FLOAT32);
        if (bias)
            value += vf_load_upto(bias + c, OPW_FLOAT32, count - c);
        vf_store(totals + c, OPW_FLOAT32, vf_unify_nan(value));
    }
}

const ow_lowbit_widener OW_SIMD_NAME(ow_lowbit_widen) = {TILE_PANELS, few_rows, widen, finish};
