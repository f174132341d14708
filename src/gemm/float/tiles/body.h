/* The tiles of the float engine. The including file defines WORD_DEPTH and
 * multiply_add(sum, a, b) on vectors of words. */
#ifndef OW_GEMM_FLOAT_TILES_BODY_H
#define OW_GEMM_FLOAT_TILES_BODY_H

#include "gemm/float/tile.h"
#include "gemm/float/tiles/step.h"

enum { DOT_ROWS = VF_REGISTERS == 32 ? 6 : 4, DOT_COLUMNS = VF_REGISTERS == 32 ? 4 : 3 };

/* ow_cpu_likes_streams holds wherever vectors are narrower, so those builds need no other code. */
OW_INLINE bool is_in_streams(const ow_float_strip *strip) {
    return sizeof(vf) < OW_CACHE_LINE || strip->likes_streams;
}

/* ---- Panel tiles ---- */

OW_INLINE void prefetch_next_tile(const ow_float_tile *tile, int64_t chunk) {
    const ow_float_ahead *ahead = tile->ahead;
    OW_UNROLL
    for (int r = 0; r < MR; r++)
        ow_prefetch((uintptr_t)ahead->a + (uintptr_t)(r * tile->a_stride + chunk * OW_CACHE_LINE));
    if (chunk < MR) {
        OW_UNROLL
        for (size_t at = 0; at < sizeof(vf[TILE_VECTORS]); at += OW_CACHE_LINE)
            ow_prefetch((uintptr_t)ahead->sums + (uintptr_t)(chunk * tile->sums_stride * OW_WORD) +
                        at);
    }
}

OW_INLINE void tile_of(const ow_float_tile *tile, int rows, int vectors) {
    tile_operands at = {tile->a, tile->b, tile->a_stride, OW_WORD, tile->b_step};
    vf sum[MR][TILE_VECTORS];
    load_sums(sum, rows, vectors, tile->accumulates ? tile->sums : NULL, tile->sums_stride);
    for (int64_t done = 0; done < tile->steps; done += OW_FLOAT_CHUNK) {
        if (tile->ahead->a)
            prefetch_next_tile(tile, done / OW_FLOAT_CHUNK);
        ow_walk_on(&tile->ahead->b, tile->ahead->b.lines);
        tile_steps(sum, rows, vectors, &at, ow_min(tile->steps - done, OW_FLOAT_CHUNK));
    }
    store_sums(sum, rows, vectors, tile->sums, tile->sums_stride);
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

typedef struct dot_tile {
    int rows, columns;
    opw_dtype dtype;
    const char *column[OW_MOST_DOT_COLUMNS];
    vf sum[DOT_ROWS][OW_MOST_DOT_COLUMNS];
} dot_tile;

/* For columns [first, end). */
OW_INLINE void dot_step(dot_tile *tile, const ow_float_strip *strip, int first, int end, int64_t k,
                        int64_t count) {
    vf words[OW_MOST_DOT_COLUMNS];
    OW_UNROLL
    for (int c = first; c < end; c++)
        words[c] = load_words(tile->column[c] + k * ow_dtype_size(tile->dtype), tile->dtype, count);
    OW_UNROLL
    for (int r = 0; r < tile->rows; r++) {
        const vf row =
            vf_load(strip->a + r * strip->a_stride + k * (OW_WORD / WORD_DEPTH), OPW_FLOAT32);
        OW_UNROLL
        for (int c = first; c < end; c++)
            tile->sum[r][c] = multiply_add(tile->sum[r][c], row, words[c]);
    }
}

enum { DOT_STEP = WORD_DEPTH * VF_LANES };

OW_INLINE void dots_side_by_side(dot_tile *tile, const ow_float_dots *dots) {
    const int64_t line = OW_CACHE_LINE / ow_dtype_size(tile->dtype), depth = dots->strip.depth;
    int64_t k = 0;
    for (uintptr_t ahead = dots->address; k + line <= depth; k += line) {
        OW_UNROLL
        for (int c = 0; c < tile->columns; c++)
            ow_prefetch(ahead + (uintptr_t)(c * dots->gap));
        ahead += (uintptr_t)dots->step;
        OW_UNROLL
        for (int64_t at = 0; at < line; at += DOT_STEP)
            dot_step(tile, &dots->strip, 0, tile->columns, k + at, DOT_STEP);
    }
    for (; k < depth; k += DOT_STEP)
        dot_step(tile, &dots->strip, 0, tile->columns, k, depth - k);
}

/* One row can be read again for each column, so that memory sees one stream. */
OW_INLINE void dots_in_order(dot_tile *tile, const ow_float_dots *dots) {
    enum { LINES = 4 };
    const int64_t size = ow_dtype_size(tile->dtype), run = LINES * OW_CACHE_LINE / size;
    const int64_t depth = dots->strip.depth;
    OW_UNROLL
    for (int c = 0; c < tile->columns; c++) {
        const uintptr_t ahead = dots->address + (uintptr_t)(c * dots->strip.b.row_stride);
        int64_t k = 0;
        for (; k + run <= depth; k += run) {
            OW_UNROLL
            for (int line = 0; line < LINES; line++)
                ow_prefetch(ahead + (uintptr_t)(k * size + line * dots->gap));
            OW_UNROLL
            for (int64_t at = 0; at < run; at += DOT_STEP)
                dot_step(tile, &dots->strip, c, c + 1, k + at, DOT_STEP);
        }
        for (; k < depth; k += DOT_STEP)
            dot_step(tile, &dots->strip, c, c + 1, k, depth - k);
    }
}

OW_INLINE void dots_of(const ow_float_dots *given, int rows, opw_dtype dtype) {
    const ow_float_dots dots = *given;
    const ow_float_strip *strip = &dots.strip;
    dot_tile tile = {rows, rows == 1 ? OW_MOST_DOT_COLUMNS : DOT_COLUMNS, .dtype = dtype};
    OW_UNROLL
    for (int c = 0; c < tile.columns; c++)
        tile.column[c] = strip->b.data + ow_min(c, strip->columns - 1) * strip->b.row_stride;
    if (rows == 1 && !is_in_streams(strip))
        dots_in_order(&tile, &dots);
    else
        dots_side_by_side(&tile, &dots);
    OW_UNROLL
    for (int i = 0; i < rows * tile.columns; i++) {
        const int r = i / tile.columns, c = i % tile.columns;
        if (c >= strip->columns)
            continue;
        float *to = strip->sums + r * strip->sums_stride + c * dots.sums_gap;
        *to = vf_reduce_add(tile.sum[r][c]) + (strip->accumulates ? *to : 0);
    }
}

OW_INLINE void dots_with_rows(const ow_float_dots *dots, int rows) {
    if (WORD_DEPTH == 2 || dots->strip.b.dtype == OPW_BFLOAT16)
        dots_of(dots, rows, OPW_BFLOAT16);
    else if (dots->strip.b.dtype == OPW_FLOAT16)
        dots_of(dots, rows, OPW_FLOAT16);
    else
        dots_of(dots, rows, OPW_FLOAT32);
}

static void dot_tiles(const ow_float_dots *dots) {
    const int rows = dots->strip.rows;
    if (rows == 1)
        dots_with_rows(dots, 1);
    else if (rows == 2)
        dots_with_rows(dots, 2);
    else if (rows == 3)
        dots_with_rows(dots, 3);
    else if (rows == 4 || DOT_ROWS == 4)
        dots_with_rows(dots, 4);
    else if (rows == 5)
        dots_with_rows(dots, DOT_ROWS - 1);
    else
        dots_with_rows(dots, DOT_ROWS);
}

/* ---- Sweeps: across all columns, a few rows of B at a time ---- */

enum { MOST_SWEEP_STEPS = 8, SWEEP_VECTORS = 2, SWEEP_WIDTH = SWEEP_VECTORS * VF_LANES };

OW_INLINE int sweep_steps(bool in_streams) {
    return in_streams ? MOST_SWEEP_STEPS : MOST_SWEEP_STEPS / 2;
}

/* One pass across the columns takes `depth` rows of B, whose steps are `gap` bytes apart. */
typedef struct sweep_pass {
    const char *b;
    int64_t gap, depth;
    float a[MR][MOST_SWEEP_STEPS];
} sweep_pass;

/* The words of up to a vector of columns, where `depth` rows of B are left. */
OW_INLINE vf words_across(const char *from, int64_t stride, opw_dtype dtype, int64_t columns,
                          int64_t depth) {
    const vf even = vf_load_upto(from, dtype, columns);
    if (WORD_DEPTH == 1)
        return even;
    const vf odd = depth > 1 ? vf_load_upto(from + stride, dtype, columns) : vf_splat(0);
    return (vf)((vu)even >> 16 | (vu)odd);
}

OW_INLINE void sweep_step(const ow_float_strip *strip, const sweep_pass *pass, int rows,
                          opw_dtype dtype, int steps, int64_t column) {
    const int64_t size = ow_dtype_size(dtype);
    float *sums = strip->sums + column;
    vf sum[MR][SWEEP_VECTORS];
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < SWEEP_VECTORS; v++)
            sum[r][v] = vf_load(sums + r * strip->sums_stride + v * VF_LANES, OPW_FLOAT32);
    }
    const char *b = pass->b + column * size;
    for (int step = 0; step < steps; step++, b += pass->gap) {
        vf words[SWEEP_VECTORS];
        OW_UNROLL
        for (int v = 0; v < SWEEP_VECTORS; v++)
            words[v] = words_across(b + v * VF_LANES * size, strip->b.column_stride, dtype,
                                    VF_LANES, WORD_DEPTH);
        OW_UNROLL
        for (int r = 0; r < rows; r++) {
            const vf word = vf_splat(pass->a[r][step]);
            OW_UNROLL
            for (int v = 0; v < SWEEP_VECTORS; v++)
                sum[r][v] = multiply_add(sum[r][v], word, words[v]);
        }
    }
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < SWEEP_VECTORS; v++)
            vf_store(sums + r * strip->sums_stride + v * VF_LANES, OPW_FLOAT32, sum[r][v]);
    }
}

/* A pass of full depth, as far as whole steps of columns go. Streams are each prefetched a little
 * ahead; else the next pass is, one row after another. */
OW_INLINE void sweep_across(const ow_float_strip *given, const sweep_pass *pass, int rows,
                            opw_dtype dtype, bool in_streams) {
    const ow_float_strip strip = *given;
    const int steps = sweep_steps(in_streams), depth = steps * WORD_DEPTH;
    const int64_t size = ow_dtype_size(dtype), stride = strip.b.column_stride,
                  run = strip.columns * size;
    const int64_t lines =
        in_streams ? steps : ow_ceil_div(depth * SWEEP_WIDTH * size, OW_CACHE_LINE);
    uintptr_t row = (uintptr_t)pass->b + (in_streams ? 0 : (uintptr_t)(depth * stride));
    int64_t ahead = in_streams ? ow_min(OW_STREAM_LEAD, run) : 0;
    for (int64_t column = 0; column + SWEEP_WIDTH <= strip.columns; column += SWEEP_WIDTH) {
        if (ahead >= run) {
            ahead = 0;
            row += (uintptr_t)stride;
        }
        OW_UNROLL
        for (int i = 0; i < lines; i++)
            ow_prefetch(row + (uintptr_t)(ahead + i * (in_streams ? pass->gap : OW_CACHE_LINE)));
        ahead += in_streams ? SWEEP_WIDTH * size : lines * OW_CACHE_LINE;
        sweep_step(&strip, pass, rows, dtype, steps, column);
    }
}

OW_INLINE void sweep_of(const ow_float_strip *strip, const sweep_pass *pass, int rows,
                        opw_dtype dtype) {
    if (is_in_streams(strip))
        sweep_across(strip, pass, rows, dtype, true);
    else
        sweep_across(strip, pass, rows, dtype, false);
}

OW_INLINE void sweep_with_rows(const ow_float_strip *strip, const sweep_pass *pass, int rows) {
    if (WORD_DEPTH == 2 || strip->b.dtype == OPW_BFLOAT16)
        sweep_of(strip, pass, rows, OPW_BFLOAT16);
    else if (strip->b.dtype == OPW_FLOAT16)
        sweep_of(strip, pass, rows, OPW_FLOAT16);
    else
        sweep_of(strip, pass, rows, OPW_FLOAT32);
}

static void sweep_whole_steps(const ow_float_strip *strip, const sweep_pass *pass) {
    switch (strip->rows) {
    case 1: sweep_with_rows(strip, pass, 1); break;
    case 2: sweep_with_rows(strip, pass, 2); break;
    case 3: sweep_with_rows(strip, pass, 3); break;
    case 4: sweep_with_rows(strip, pass, 4); break;
    case 5: sweep_with_rows(strip, pass, 5); break;
    default: sweep_with_rows(strip, pass, 6); break;
    }
}

/* Any pass, from `column` on. The sums run in the same order as in whole steps. */
static void sweep_edge(const ow_float_strip *strip, const sweep_pass *pass, int64_t column) {
    const ow_block b = strip->b;
    for (; column < strip->columns; column += VF_LANES)
        for (int step = 0; step * WORD_DEPTH < pass->depth; step++) {
            const vf words =
                words_across(pass->b + step * pass->gap + column * b.row_stride, b.column_stride,
                             b.dtype, strip->columns - column, pass->depth - step * WORD_DEPTH);
            for (int r = 0; r < strip->rows; r++) {
                float *sums = strip->sums + r * strip->sums_stride + column;
                vf_store(
                    sums, OPW_FLOAT32,
                    multiply_add(vf_load(sums, OPW_FLOAT32), vf_splat(pass->a[r][step]), words));
            }
        }
}

static void sweep_tiles(const ow_float_strip *strip) {
    const int steps = sweep_steps(is_in_streams(strip)), depth = steps * WORD_DEPTH;
    const int64_t whole = strip->depth / depth, step_stride = WORD_DEPTH * strip->b.column_stride;
    for (int r = 0; !strip->accumulates && r < strip->rows; r++)
        memset(strip->sums + r * strip->sums_stride, 0,
               (size_t)ow_round_up(strip->columns, VF_LANES) * sizeof(float));
    for (int64_t i = 0; i * depth < strip->depth; i++) {
        /* As streams, the steps of a pass lie as far apart as they can. */
        const bool is_spread = is_in_streams(strip) && i < whole;
        const int64_t first = is_spread ? i : i * steps, apart = is_spread ? whole : 1;
        sweep_pass pass = {strip->b.data + first * step_stride, apart * step_stride,
                           .depth = ow_min(depth, strip->depth - i * depth)};
        for (int r = 0; r < strip->rows; r++)
            for (int step = 0; step < steps && step * WORD_DEPTH < pass.depth; step++)
                memcpy(&pass.a[r][step],
                       strip->a + r * strip->a_stride + (first + step * apart) * OW_WORD, OW_WORD);
        if (i < whole)
            sweep_whole_steps(strip, &pass);
        sweep_edge(strip, &pass, i < whole ? strip->columns / SWEEP_WIDTH * SWEEP_WIDTH : 0);
    }
}

#endif
