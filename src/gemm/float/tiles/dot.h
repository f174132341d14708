/* The GEMV micro-kernels on a B that is dense in k: dot products. See body.h. */
#ifndef OW_GEMM_FLOAT_TILES_DOT_H
#define OW_GEMM_FLOAT_TILES_DOT_H

#include "gemm/float/tile.h"
#include "simd/simd.h"

enum { DOT_ROWS = VF_REGISTERS == 32 ? 6 : 4, DOT_COLUMNS = VF_REGISTERS == 32 ? 4 : 3 };

/* A vector of words from the first `count` elements. */
OW_INLINE vf load_words(const char *from, opw_dtype dtype, int64_t count) {
    if (WORD_DEPTH == 1)
        return vf_load_upto(from, dtype, count);
    if (count >= WORD_DEPTH * VF_LANES)
        return vf_load(from, OPW_FLOAT32);
    char padded[sizeof(vf)] = {0};
    memcpy(padded, from, (size_t)count * opw_dtype_size(dtype));
    return vf_load(padded, OPW_FLOAT32);
}

typedef struct dot_tile {
    int rows, columns;
    opw_dtype dtype;
    const char *column[OW_FLOAT_MAX_DOT_COLUMNS];
    vf acc[DOT_ROWS][OW_FLOAT_MAX_DOT_COLUMNS];
} dot_tile;

/* One vector of k, of which `count` exist, for the columns [first, end). */
OW_INLINE void dot_vector(dot_tile *tile, const ow_float_gemv *gemv, int first, int end, int64_t k,
                          int64_t count) {
    vf words[OW_FLOAT_MAX_DOT_COLUMNS];
    OW_UNROLL
    for (int c = first; c < end; c++)
        words[c] = load_words(tile->column[c] + k * ow_dtype_size(tile->dtype), tile->dtype, count);
    OW_UNROLL
    for (int r = 0; r < tile->rows; r++) {
        const vf row =
            vf_load(gemv->a + r * gemv->a_stride + k * (OW_WORD / WORD_DEPTH), OPW_FLOAT32);
        OW_UNROLL
        for (int c = first; c < end; c++)
            tile->acc[r][c] = multiply_add(tile->acc[r][c], row, words[c]);
    }
}

enum { VECTOR_DEPTH = WORD_DEPTH * VF_LANES };

/* A cache line of each column at a time. */
OW_INLINE void dot_streams(dot_tile *tile, const ow_float_dots *dots) {
    const int64_t line = OW_CACHE_LINE / ow_dtype_size(tile->dtype), depth = dots->gemv.depth;
    int64_t k = 0;
    for (uintptr_t address = dots->address; k + line <= depth; k += line) {
        OW_UNROLL
        for (int c = 0; c < tile->columns; c++)
            ow_prefetch(address + (uintptr_t)(c * dots->gap));
        address += (uintptr_t)dots->advance;
        OW_UNROLL
        for (int64_t offset = 0; offset < line; offset += VECTOR_DEPTH)
            dot_vector(tile, &dots->gemv, 0, tile->columns, k + offset, VECTOR_DEPTH);
    }
    for (; k < depth; k += VECTOR_DEPTH)
        dot_vector(tile, &dots->gemv, 0, tile->columns, k, depth - k);
}

/* One row can be read again from L1 for each column, so that memory sees a single stream. */
OW_INLINE void dot_columns_in_turn(dot_tile *tile, const ow_float_dots *dots) {
    enum { LINES = 4 };
    const int64_t size = ow_dtype_size(tile->dtype), span = LINES * OW_CACHE_LINE / size;
    const int64_t depth = dots->gemv.depth;
    OW_UNROLL
    for (int c = 0; c < tile->columns; c++) {
        const uintptr_t address = dots->address + (uintptr_t)(c * dots->gemv.b.row_stride);
        int64_t k = 0;
        for (; k + span <= depth; k += span) {
            OW_UNROLL
            for (int line = 0; line < LINES; line++)
                ow_prefetch(address + (uintptr_t)(k * size + line * dots->gap));
            OW_UNROLL
            for (int64_t offset = 0; offset < span; offset += VECTOR_DEPTH)
                dot_vector(tile, &dots->gemv, c, c + 1, k + offset, VECTOR_DEPTH);
        }
        for (int64_t line = 0; line * OW_CACHE_LINE < (depth - k) * size; line++)
            ow_prefetch(address + (uintptr_t)(k * size + line * dots->gap));
        for (; k < depth; k += VECTOR_DEPTH)
            dot_vector(tile, &dots->gemv, c, c + 1, k, depth - k);
    }
}

OW_INLINE void dot_with_dtype(const ow_float_dots *given, int rows, bool is_one_stream,
                              opw_dtype dtype) {
    const ow_float_dots dots = *given;
    const ow_float_gemv *gemv = &dots.gemv;
    dot_tile tile = {rows, rows == 1 ? OW_FLOAT_MAX_DOT_COLUMNS : DOT_COLUMNS, .dtype = dtype};
    OW_UNROLL
    for (int c = 0; c < tile.columns; c++)
        tile.column[c] = gemv->b.data + ow_min(c, gemv->columns - 1) * gemv->b.row_stride;
    if (is_one_stream)
        dot_columns_in_turn(&tile, &dots);
    else
        dot_streams(&tile, &dots);
    OW_UNROLL
    for (int i = 0; i < rows * tile.columns; i++) {
        const int r = i / tile.columns, c = i % tile.columns;
        if (c >= gemv->columns)
            continue;
        float *to = gemv->sums + r * gemv->sums_stride + c * dots.sums_spacing;
        *to = vf_reduce_add(tile.acc[r][c]) + (gemv->accumulates ? *to : 0);
    }
}

OW_INLINE void dot_with_rows(const ow_float_dots *dots, int rows, bool is_one_stream) {
    if (WORD_DEPTH == 2 || dots->gemv.b.dtype == OPW_BFLOAT16)
        dot_with_dtype(dots, rows, is_one_stream, OPW_BFLOAT16);
    else if (dots->gemv.b.dtype == OPW_FLOAT16)
        dot_with_dtype(dots, rows, is_one_stream, OPW_FLOAT16);
    else
        dot_with_dtype(dots, rows, is_one_stream, OPW_FLOAT32);
}

static void dot(const ow_float_dots *dots) {
    const int rows = dots->gemv.rows;
    if (rows == 1)
        dot_with_rows(dots, 1, false);
    else if (rows == 2)
        dot_with_rows(dots, 2, false);
    else if (rows == 3)
        dot_with_rows(dots, 3, false);
    else if (rows == 4 || DOT_ROWS == 4)
        dot_with_rows(dots, 4, false);
    else if (rows == 5)
        dot_with_rows(dots, DOT_ROWS - 1, false);
    else
        dot_with_rows(dots, DOT_ROWS, false);
}

static void dot_one_stream(const ow_float_dots *dots) {
    dot_with_rows(dots, 1, true);
}

#endif
