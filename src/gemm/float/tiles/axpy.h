/* The GEMV micro-kernels on a B that is dense in n: fused axpys. Each *pass* goes across all
 * columns and adds a few rows of B to the sums, which stay in cache. See body.h. */
#ifndef OW_GEMM_FLOAT_TILES_AXPY_H
#define OW_GEMM_FLOAT_TILES_AXPY_H

#include "gemm/float/tile.h"
#include "gemm/float/tiles/rank1.h"

enum { MAX_PASS_WORDS = 8, AXPY_VECTORS = 2, AXPY_WIDTH = AXPY_VECTORS * VF_LANES };

OW_INLINE int pass_words(bool has_streams) {
    return has_streams ? MAX_PASS_WORDS : MAX_PASS_WORDS / 2;
}

/* A pass takes `depth` k. In B, its words are `gap` bytes apart; `a` has a copy of those of A. */
typedef struct axpy_pass {
    const char *b;
    int64_t gap, depth;
    float a[MR][MAX_PASS_WORDS];
} axpy_pass;

/* The words of up to a vector of columns, where `depth` rows of B are left. */
OW_INLINE vf words_across(const char *from, int64_t stride, opw_dtype dtype, int64_t columns,
                          int64_t depth) {
    const vf even = vf_load_upto(from, dtype, columns);
    if (WORD_DEPTH == 1)
        return even;
    const vf odd = depth > 1 ? vf_load_upto(from + stride, dtype, columns) : vf_splat(0);
    return (vf)((vu)even >> 16 | (vu)odd);
}

/* Adds `count` words of k to AXPY_WIDTH columns. */
OW_INLINE void axpy_vectors(const ow_float_gemv *gemv, const axpy_pass *pass, int rows,
                            opw_dtype dtype, int count, int64_t column) {
    const int64_t size = ow_dtype_size(dtype);
    float *sums = gemv->sums + column;
    vf acc[MR][AXPY_VECTORS];
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < AXPY_VECTORS; v++)
            acc[r][v] = vf_load(sums + r * gemv->sums_stride + v * VF_LANES, OPW_FLOAT32);
    }
    const char *b = pass->b + column * size;
    for (int w = 0; w < count; w++, b += pass->gap) {
        vf words[AXPY_VECTORS];
        OW_UNROLL
        for (int v = 0; v < AXPY_VECTORS; v++)
            words[v] = words_across(b + v * VF_LANES * size, gemv->b.column_stride, dtype, VF_LANES,
                                    WORD_DEPTH);
        OW_UNROLL
        for (int r = 0; r < rows; r++) {
            const vf word = vf_splat(pass->a[r][w]);
            OW_UNROLL
            for (int v = 0; v < AXPY_VECTORS; v++)
                acc[r][v] = multiply_add(acc[r][v], word, words[v]);
        }
    }
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < AXPY_VECTORS; v++)
            vf_store(sums + r * gemv->sums_stride + v * VF_LANES, OPW_FLOAT32, acc[r][v]);
    }
}

/* A pass of full depth, over the whole multiples of AXPY_WIDTH columns. It prefetches a little
 * ahead in each stream, or else the rows of the next pass, one after another. */
OW_INLINE void axpy_across(const ow_float_gemv *given, const axpy_pass *pass, int rows,
                           opw_dtype dtype, bool has_streams) {
    const ow_float_gemv gemv = *given;
    const int count = pass_words(has_streams), depth = count * WORD_DEPTH;
    const int64_t size = ow_dtype_size(dtype), stride = gemv.b.column_stride,
                  span = gemv.columns * size;
    const int64_t lines =
        has_streams ? count : ow_ceil_div(depth * AXPY_WIDTH * size, OW_CACHE_LINE);
    uintptr_t row = (uintptr_t)pass->b + (has_streams ? 0 : (uintptr_t)(depth * stride));
    int64_t ahead = has_streams ? ow_min(OW_STREAM_LEAD, span) : 0;
    for (int64_t column = 0; column + AXPY_WIDTH <= gemv.columns; column += AXPY_WIDTH) {
        if (ahead >= span) {
            ahead = 0;
            row += (uintptr_t)stride;
        }
        OW_UNROLL
        for (int i = 0; i < lines; i++)
            ow_prefetch(row + (uintptr_t)(ahead + i * (has_streams ? pass->gap : OW_CACHE_LINE)));
        ahead += has_streams ? AXPY_WIDTH * size : lines * OW_CACHE_LINE;
        axpy_vectors(&gemv, pass, rows, dtype, count, column);
    }
}

OW_INLINE void axpy_with_rows(const ow_float_gemv *gemv, const axpy_pass *pass, int rows,
                              bool has_streams) {
    if (WORD_DEPTH == 2 || gemv->b.dtype == OPW_BFLOAT16)
        axpy_across(gemv, pass, rows, OPW_BFLOAT16, has_streams);
    else if (gemv->b.dtype == OPW_FLOAT16)
        axpy_across(gemv, pass, rows, OPW_FLOAT16, has_streams);
    else
        axpy_across(gemv, pass, rows, OPW_FLOAT32, has_streams);
}

OW_INLINE void axpy_whole(const ow_float_gemv *gemv, const axpy_pass *pass, bool has_streams) {
    switch (gemv->rows) {
    case 1: axpy_with_rows(gemv, pass, 1, has_streams); break;
    case 2: axpy_with_rows(gemv, pass, 2, has_streams); break;
    case 3: axpy_with_rows(gemv, pass, 3, has_streams); break;
    case 4: axpy_with_rows(gemv, pass, 4, has_streams); break;
    case 5: axpy_with_rows(gemv, pass, 5, has_streams); break;
    default: axpy_with_rows(gemv, pass, 6, has_streams); break;
    }
}

static void axpy_whole_streams(const ow_float_gemv *gemv, const axpy_pass *pass) {
    axpy_whole(gemv, pass, true);
}

static void axpy_whole_one_stream(const ow_float_gemv *gemv, const axpy_pass *pass) {
    axpy_whole(gemv, pass, false);
}

/* Any pass, from `column` on. It adds in the same order as axpy_vectors. */
static void axpy_edge(const ow_float_gemv *gemv, const axpy_pass *pass, int64_t column) {
    const ow_block b = gemv->b;
    for (; column < gemv->columns; column += VF_LANES)
        for (int w = 0; w * WORD_DEPTH < pass->depth; w++) {
            const vf words =
                words_across(pass->b + w * pass->gap + column * b.row_stride, b.column_stride,
                             b.dtype, gemv->columns - column, pass->depth - w * WORD_DEPTH);
            for (int r = 0; r < gemv->rows; r++) {
                float *sums = gemv->sums + r * gemv->sums_stride + column;
                vf_store(sums, OPW_FLOAT32,
                         multiply_add(vf_load(sums, OPW_FLOAT32), vf_splat(pass->a[r][w]), words));
            }
        }
}

OW_INLINE void axpy_passes(const ow_float_gemv *gemv, bool has_streams,
                           void whole_pass(const ow_float_gemv *, const axpy_pass *)) {
    const int count = pass_words(has_streams), depth = count * WORD_DEPTH;
    const int64_t whole = gemv->depth / depth, word_stride = WORD_DEPTH * gemv->b.column_stride;
    for (int r = 0; !gemv->accumulates && r < gemv->rows; r++)
        memset(gemv->sums + r * gemv->sums_stride, 0,
               (size_t)ow_round_up(gemv->columns, VF_LANES) * sizeof(float));
    for (int64_t i = 0; i * depth < gemv->depth; i++) {
        /* Pass i takes the words i, i + whole, ..., so that each stream goes on in pass i + 1. */
        const bool is_spread = has_streams && i < whole;
        const int64_t first = is_spread ? i : i * count, spacing = is_spread ? whole : 1;
        axpy_pass pass = {gemv->b.data + first * word_stride, spacing * word_stride,
                          .depth = ow_min(depth, gemv->depth - i * depth)};
        for (int r = 0; r < gemv->rows; r++)
            for (int w = 0; w < count && w * WORD_DEPTH < pass.depth; w++)
                memcpy(&pass.a[r][w],
                       gemv->a + r * gemv->a_stride + (first + w * spacing) * OW_WORD, OW_WORD);
        if (i < whole)
            whole_pass(gemv, &pass);
        axpy_edge(gemv, &pass, i < whole ? gemv->columns / AXPY_WIDTH * AXPY_WIDTH : 0);
    }
}

static void axpy(const ow_float_gemv *gemv) {
    axpy_passes(gemv, true, axpy_whole_streams);
}

static void axpy_one_stream(const ow_float_gemv *gemv) {
    axpy_passes(gemv, false, axpy_whole_one_stream);
}

#endif
