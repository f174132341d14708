/* The tiles of the float engine. The including file defines WORD_DEPTH and
 * multiply_add(sum, a, b) on vectors of words. */
#ifndef OW_GEMM_FLOAT_BODY_H
#define OW_GEMM_FLOAT_BODY_H

#include "gemm/float_tile.h"
#include "simd/simd.h"

enum {
    TILE_ROWS = 6,
    TILE_VECTORS = VF_REGISTERS / 8,
    PANEL_WIDTH = TILE_VECTORS * VF_LANES,
    DOT_ROWS = VF_REGISTERS == 32 ? 6 : 2,
    DOT_COLUMNS = 4
};

/* ---- Panel tiles ---- */

OW_INLINE void prefetch_for_chunk(const ow_float_tile *tile, int64_t chunk) {
    ow_float_ahead *ahead = tile->ahead;
    OW_UNROLL
    for (int r = 0; r < TILE_ROWS; r++)
        ow_prefetch((uintptr_t)ahead->a + (uintptr_t)(r * tile->a_stride + chunk * OW_CACHE_LINE));
    if (chunk < TILE_ROWS) {
        OW_UNROLL
        for (size_t at = 0; at < sizeof(vf[TILE_VECTORS]); at += OW_CACHE_LINE)
            ow_prefetch((uintptr_t)ahead->sums + (uintptr_t)(chunk * tile->sums_stride * OW_WORD) +
                        at);
    }
    ow_walk_on(&ahead->b);
}

OW_INLINE void tile_step(vf sum[][TILE_VECTORS], int rows, int vectors, const char *a,
                         int64_t a_stride, const char *b) {
    vf columns[TILE_VECTORS];
    OW_UNROLL
    for (int v = 0; v < vectors; v++)
        columns[v] = vf_load(b + v * sizeof(vf), OPW_FLOAT32);
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        const vf word = vf_splat(ow_load_f32(a + r * a_stride, OPW_FLOAT32));
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            sum[r][v] = multiply_add(sum[r][v], word, columns[v]);
    }
}

OW_INLINE void tile_of(const ow_float_tile *given, int rows, int vectors) {
    const ow_float_tile tile = *given;
    vf sum[TILE_ROWS][TILE_VECTORS];
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            sum[r][v] = tile.start
                            ? vf_load(tile.start + r * tile.sums_stride + v * VF_LANES, OPW_FLOAT32)
                            : vf_splat(0);
    }
    if (tile.factors) {
        OW_UNROLL
        for (int r = 0; r < rows; r++) {
            OW_UNROLL
            for (int v = 0; v < vectors; v++)
                sum[r][v] *= tile.factors[r];
        }
    }
    const char *a = tile.a, *b = tile.b;
    const int64_t chunk = tile.ahead ? OW_FLOAT_CHUNK : tile.steps;
    for (int64_t done = 0; done < tile.steps; done += chunk) {
        if (tile.ahead)
            prefetch_for_chunk(given, done / OW_FLOAT_CHUNK);
        for (int64_t left = ow_min(chunk, tile.steps - done); left > 0; left--) {
            tile_step(sum, rows, vectors, a, tile.a_stride, b);
            a += tile.a_step;
            b += tile.b_step;
        }
    }
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            vf_store(given->sums + r * given->sums_stride + v * VF_LANES, OPW_FLOAT32, sum[r][v]);
    }
}

OW_INLINE void tile_with_rows(const ow_float_tile *tile, int rows) {
    if (tile->columns > (TILE_VECTORS - 1) * VF_LANES)
        tile_of(tile, rows, TILE_VECTORS);
    else if (tile->columns <= VF_LANES || TILE_VECTORS == 2)
        tile_of(tile, rows, 1);
    else if (tile->columns <= 2 * VF_LANES)
        tile_of(tile, rows, 2);
    else
        tile_of(tile, rows, TILE_VECTORS - 1);
}

static void panel_tile(const ow_float_tile *tile) {
    switch (tile->rows) {
    case 1: tile_with_rows(tile, 1); break;
    case 2: tile_with_rows(tile, 2); break;
    case 3: tile_with_rows(tile, 3); break;
    case 4: tile_with_rows(tile, 4); break;
    case 5: tile_with_rows(tile, 5); break;
    default: tile_with_rows(tile, 6); break;
    }
}

/* ---- Dots ---- */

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

OW_INLINE void dot_step(vf sum[][DOT_COLUMNS], const ow_float_dots *dots, int rows, opw_dtype dtype,
                        const char *const *column, int64_t k, int64_t count) {
    /* Memory likes one stream best, and neighbouring columns are one. */
    const int64_t size = ow_dtype_size(dtype), stride = dots->b.outer_stride;
    const bool is_stream = stride == dots->depth * size;
    const int64_t gap = is_stream ? WORD_DEPTH * VF_LANES * size : stride;
    const uintptr_t ahead =
        (uintptr_t)column[0] +
        (uintptr_t)(DOT_COLUMNS * stride + (is_stream ? DOT_COLUMNS : 1) * k * size);
    vf words[DOT_COLUMNS];
    OW_UNROLL
    for (int c = 0; c < DOT_COLUMNS; c++) {
        const char *from = column[c] + k * size;
        ow_prefetch(ahead + (uintptr_t)(c * gap));
        words[c] = load_words(from, dtype, count);
    }
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        const vf row =
            vf_load(dots->a + r * dots->a_stride + k * (OW_WORD / WORD_DEPTH), OPW_FLOAT32);
        OW_UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++)
            sum[r][c] = multiply_add(sum[r][c], row, words[c]);
    }
}

OW_INLINE void dots_of(const ow_float_dots *given, int rows, opw_dtype dtype) {
    enum { STEP = WORD_DEPTH * VF_LANES };
    const ow_float_dots dots = *given;
    for (int64_t first = 0; first < dots.columns; first += DOT_COLUMNS) {
        vf sum[DOT_ROWS][DOT_COLUMNS];
        const char *column[DOT_COLUMNS];
        OW_UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++) {
            column[c] = dots.b.data + ow_min(first + c, dots.columns - 1) * dots.b.outer_stride;
            OW_UNROLL
            for (int r = 0; r < rows; r++)
                sum[r][c] = vf_splat(0);
        }
        int64_t k = 0;
        for (; k + STEP <= dots.depth; k += STEP)
            dot_step(sum, &dots, rows, dtype, column, k, STEP);
        if (k < dots.depth)
            dot_step(sum, &dots, rows, dtype, column, k, dots.depth - k);
        OW_UNROLL
        for (int r = 0; r < rows; r++) {
            float *to = dots.sums + r * dots.sums_stride + first;
            OW_UNROLL
            for (int c = 0; c < DOT_COLUMNS; c++)
                to[c] = vf_reduce_add(sum[r][c]) + (dots.accumulates ? to[c] : 0);
        }
    }
}

OW_INLINE void dots_with_rows(const ow_float_dots *dots, int rows) {
    if (WORD_DEPTH == 2 || dots->b.dtype == OPW_BFLOAT16)
        dots_of(dots, rows, OPW_BFLOAT16);
    else if (dots->b.dtype == OPW_FLOAT16)
        dots_of(dots, rows, OPW_FLOAT16);
    else
        dots_of(dots, rows, OPW_FLOAT32);
}

static void dot_tiles(const ow_float_dots *dots) {
    if (dots->rows == 1)
        dots_with_rows(dots, 1);
    else if (dots->rows == 2 || DOT_ROWS == 2)
        dots_with_rows(dots, 2);
    else if (dots->rows == 3)
        dots_with_rows(dots, (int)ow_min(3, DOT_ROWS));
    else if (dots->rows == 4)
        dots_with_rows(dots, (int)ow_min(4, DOT_ROWS));
    else if (dots->rows == 5)
        dots_with_rows(dots, (int)ow_min(5, DOT_ROWS));
    else
        dots_with_rows(dots, DOT_ROWS);
}

/* ---- Sweeps: across all columns, a few rows of B at a time ---- */

enum { SWEEP_STEPS = 4, SWEEP_DEPTH = SWEEP_STEPS * WORD_DEPTH, SWEEP_VECTORS = 2 };

/* The words of up to a vector of columns, where `depth` rows of B are left. */
OW_INLINE vf words_across(const char *from, int64_t stride, opw_dtype dtype, int64_t columns,
                          int64_t depth) {
    const vf even = vf_load_upto(from, dtype, columns);
    if (WORD_DEPTH == 1)
        return even;
    const vf odd = depth > 1 ? vf_load_upto(from + stride, dtype, columns) : vf_splat(0);
    return (vf)((vu)even >> 16 | (vu)odd);
}

/* Adds `depth` rows of B from row k on to `vectors` vectors of sums from `column` on. */
OW_INLINE void sweep_step(const ow_float_dots *dots, int rows, opw_dtype dtype, int vectors,
                          int64_t k, int64_t depth, int64_t column, int64_t columns) {
    const int64_t size = ow_dtype_size(dtype), stride = dots->b.depth_stride;
    vf sum[TILE_ROWS][SWEEP_VECTORS];
    OW_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        sum[i / vectors][i % vectors] =
            vf_load(dots->sums + i / vectors * dots->sums_stride + column + i % vectors * VF_LANES,
                    OPW_FLOAT32);
    for (int64_t at = k; at < k + depth; at += WORD_DEPTH) {
        OW_UNROLL
        for (int v = 0; v < vectors; v++) {
            const vf words =
                words_across(dots->b.data + at * stride + (column + v * VF_LANES) * size, stride,
                             dtype, columns, k + depth - at);
            OW_UNROLL
            for (int r = 0; r < rows; r++) {
                const char *word = dots->a + r * dots->a_stride + at * (OW_WORD / WORD_DEPTH);
                sum[r][v] =
                    multiply_add(sum[r][v], vf_splat(ow_load_f32(word, OPW_FLOAT32)), words);
            }
        }
    }
    OW_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        vf_store(dots->sums + i / vectors * dots->sums_stride + column + i % vectors * VF_LANES,
                 OPW_FLOAT32, sum[i / vectors][i % vectors]);
}

OW_INLINE void sweep_of(const ow_float_dots *given, int rows, opw_dtype dtype) {
    enum { WIDTH = SWEEP_VECTORS * VF_LANES };
    const ow_float_dots dots = *given;
    const int64_t size = ow_dtype_size(dtype), stride = dots.b.depth_stride;
    const int64_t share = ow_ceil_div(SWEEP_DEPTH * WIDTH * size, OW_CACHE_LINE);
    for (int64_t k = 0; k < dots.depth; k += SWEEP_DEPTH) {
        const int64_t depth = ow_min(SWEEP_DEPTH, dots.depth - k);
        /* The next rows are prefetched one after another, the order that memory likes. */
        uintptr_t ahead_row = (uintptr_t)dots.b.data + (uintptr_t)((k + SWEEP_DEPTH) * stride);
        int64_t ahead = 0, column = 0;
        for (; depth == SWEEP_DEPTH && column + WIDTH <= dots.columns; column += WIDTH) {
            OW_UNROLL
            for (int line = 0; line < share; line++)
                ow_prefetch(ahead_row + (uintptr_t)(ahead + line * OW_CACHE_LINE));
            ahead += share * OW_CACHE_LINE;
            if (ahead >= dots.columns * size) {
                ahead = 0;
                ahead_row += (uintptr_t)stride;
            }
            sweep_step(&dots, rows, dtype, SWEEP_VECTORS, k, SWEEP_DEPTH, column, VF_LANES);
        }
        for (; column < dots.columns; column += VF_LANES)
            sweep_step(&dots, rows, dtype, 1, k, depth, column, dots.columns - column);
    }
}

OW_INLINE void sweep_with_rows(const ow_float_dots *dots, int rows) {
    if (WORD_DEPTH == 2 || dots->b.dtype == OPW_BFLOAT16)
        sweep_of(dots, rows, OPW_BFLOAT16);
    else if (dots->b.dtype == OPW_FLOAT16)
        sweep_of(dots, rows, OPW_FLOAT16);
    else
        sweep_of(dots, rows, OPW_FLOAT32);
}

static void sweep_tiles(const ow_float_dots *dots) {
    for (int r = 0; !dots->accumulates && r < dots->rows; r++)
        memset(dots->sums + r * dots->sums_stride, 0,
               (size_t)ow_round_up(dots->columns, VF_LANES) * sizeof(float));
    switch (dots->rows) {
    case 1: sweep_with_rows(dots, 1); break;
    case 2: sweep_with_rows(dots, 2); break;
    case 3: sweep_with_rows(dots, 3); break;
    case 4: sweep_with_rows(dots, 4); break;
    case 5: sweep_with_rows(dots, 5); break;
    default: sweep_with_rows(dots, 6); break;
    }
}

#endif
