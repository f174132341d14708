/* The integer micro-kernels of a tier, written once over its multiply-add. The including file
 * defines MR, and OFFSET, NARROW_RUN and WIDE_SIZE as ow_lowbit_tier has them, and:
 *
 *   load_zeros(bytes), splat_zero(z)      a vector of zeros as an operand
 *   begin_run(zeros, run, is_narrow)      an accumulator at -zero * sum(q)
 *   weights_of(bytes, part, is_narrow)    unsigned bytes as an operand, in WIDE_SIZE parts if wide
 *   multiply_add(acc, w, a, is_narrow)    each lane of `acc` plus the products in its 4 bytes
 *   end_run(acc, is_narrow)               its sum as an int32 */
#ifndef OW_GEMM_LOWBIT_TILES_BODY_H
#define OW_GEMM_LOWBIT_TILES_BODY_H

#include "gemm/lowbit/tiles/decode.h"

/* Where a micro-kernel's weights come from. All but BYTES are narrow. */
typedef enum source { NIBBLES, TABLE, EXPANDED, BYTES } source;

/* The constants of one build of the micro-kernel. */
typedef struct shape {
    source from;
    bool is_gemv;
    bool has_runs; /* a scale block may have several */
    int rows, vectors;
} shape;

enum { MAX_ACCUMULATORS = MR * TILE_PANELS * PANEL_VECTORS + MAX_VECTORS };

/* ---- Expanding ---- */

static void expand(char *to, int64_t line_stride, const ow_lowbit_matrix *given,
                   ow_lowbit_cursor from, int64_t depth, int offset) {
    const ow_lowbit_matrix matrix = *given; /* a copy, which the stores below cannot alias */
    const vi table = table_of(&matrix, offset);
    for (; depth > 0; depth -= matrix.scale_block) {
        const int64_t length = ow_min(matrix.scale_block, depth);
        vu shifts[PANEL_VECTORS]; /* offset - zero, in each byte */
        ow_lowbit_cursor_enter(&from, matrix.prefix_bytes, matrix.group_depth, length);
        OW_UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) {
            const char *zeros = from.prefix + matrix.scale_bytes + v * VF_LANES;
            const vi zero = matrix.header.has_zero ? vi_load_uint8(zeros) : vi_splat(8);
            shifts[v] = (vu)(offset - zero) * 0x01010101;
            vf_store(to + v * sizeof(vf), OPW_FLOAT32,
                     load_scales(from.prefix, 0, v, matrix.header.scale_type));
        }
        to += line_stride;
        for (int64_t k = 0; k < length; k += 8) {
            OW_UNROLL
            for (int i = 0; i < 2 * PANEL_VECTORS; i++) {
                const int v = i / 2, half = i % 2;
                const vi codes = nibbles_of(vi_load(from.codes + v * sizeof(vi)), half);
                vi_store(to + half * line_stride + v * sizeof(vi),
                         matrix.header.has_table ? vi_look_up(table, codes)
                                                 : (vi)((vu)codes + shifts[v]));
            }
            from.codes += OW_LOWBIT_LINE;
            to += 2 * line_stride;
        }
    }
}

/* ---- Multiplying ---- */

/* Emits no instruction, but keeps gcc from copying the accumulators between registers. */
OW_INLINE void pin(vi *acc, shape s) {
#ifdef __AVX2__
    OW_UNROLL
    for (int i = 0; i < s.rows * s.vectors; i++)
        __asm__ volatile("" : "+v"(acc[i]));
#else
    (void)acc, (void)s;
#endif
}

OW_INLINE int64_t step_bytes(shape s) {
    return OW_LOWBIT_MIN_BLOCK * (s.from == BYTES ? WIDE_SIZE : 1);
}

OW_INLINE int64_t line_stride(shape s) {
    return OW_LOWBIT_LINE * (s.from == EXPANDED ? s.vectors / PANEL_VECTORS : 1);
}

/* `zeros` are those of the first panel, or NULL for the default. */
OW_INLINE void begin_runs(vi *acc, shape s, const ow_lowbit_tile *tile, const char *zeros) {
    const vi common = splat_zero(s.from == NIBBLES ? 8 : s.from == BYTES ? 128 : OFFSET);
    OW_UNROLL
    for (int i = 0; i < s.rows * s.vectors; i++)
        acc[i] = begin_run(zeros ? load_zeros(vector_at(zeros, tile->b_stride, i % s.vectors, 1))
                                 : common,
                           (const ow_lowbit_run *)tile->a + i / s.vectors, s.from != BYTES);
}

/* A line has the weights of one or two *words* of A, which are 4 bytes of a row each. */
OW_INLINE int words_per_line(shape s) {
    return s.from <= TABLE ? 2 : s.from == BYTES ? WIDE_SIZE : 1;
}

OW_INLINE vi weights_for_word(shape s, vi bytes, int word, vi table) {
    bytes = s.from <= TABLE ? nibbles_of(bytes, word) : bytes;
    bytes = s.from == TABLE ? vi_look_up(table, bytes) : bytes;
    return weights_of(bytes, word, s.from != BYTES);
}

/* The weights of a word stay in registers, and the rows pass by. */
OW_INLINE void add_line(vi *acc, shape s, const int32_t *words, const char *line, int64_t b_stride,
                        vi table) {
    OW_UNROLL
    for (int word = 0; word < words_per_line(s); word++) {
        vi weights[MAX_VECTORS];
        OW_UNROLL
        for (int v = 0; v < s.vectors; v++)
            weights[v] = weights_for_word(s, vi_load(vector_at(line, b_stride, v, 4)), word, table);
        OW_UNROLL
        for (int r = 0; r < s.rows; r++) {
            const vi q = vi_splat(words[r * step_bytes(s) / 4 + word]);
            OW_UNROLL
            for (int v = 0, i = r * s.vectors; v < s.vectors; v++, i++)
                acc[i] = multiply_add(acc[i], weights[v], q, s.from != BYTES);
        }
        /* Otherwise gcc keeps the line for the next word, on the stack. */
        __asm__ volatile("" ::: "memory");
    }
}

/* A single row stays in registers instead. */
OW_INLINE void add_line_to_row(vi *acc, shape s, const int32_t *words, const char *line,
                               int64_t b_stride, vi table) {
    const vi q[] = {vi_splat(words[0]), vi_splat(words[words_per_line(s) - 1])};
    OW_UNROLL
    for (int v = 0; v < s.vectors; v++) {
        if (v && v % PANEL_VECTORS == 0)
            line = ow_stride_on(line, b_stride);
        if (s.is_gemv && s.vectors > PANEL_VECTORS && v % PANEL_VECTORS == 0)
            ow_prefetch((uintptr_t)line + OW_STREAM_LEAD);
        const vi bytes = vi_load(line + v % PANEL_VECTORS * sizeof(vi));
        OW_UNROLL
        for (int word = 0; word < words_per_line(s); word++)
            acc[v] = multiply_add(acc[v], weights_for_word(s, bytes, word, table), q[word],
                                  s.from != BYTES);
    }
}

OW_INLINE void prefetch_next_slice(ow_lowbit_prefetch *prefetch, int panels) {
    OW_UNROLL
    for (int i = 0; i < 2 * panels; i++)
        ow_prefetch(prefetch->address + (uintptr_t)(i / 2 * prefetch->gap + i % 2 * OW_CACHE_LINE));
    prefetch->address += (uintptr_t)prefetch->advance;
}

/* Sums one run of `depth` k, and moves the tile past it. Returns its entries. */
OW_INLINE const ow_lowbit_run *sum_run(vi *acc, shape s, ow_lowbit_tile *tile, const char *zeros,
                                       int64_t depth, vi table) {
    const int lines = s.from <= TABLE ? 2 : 4; /* of 16 k */
    const ow_lowbit_run *runs = (const ow_lowbit_run *)tile->a;
    if (zeros)
        begin_runs(acc, s, tile, zeros);
    else
        begin_runs(acc, s, tile, NULL);
    tile->a = (const char *)(runs + s.rows);
    do {
        if (!s.is_gemv && tile->prefetch.advance)
            prefetch_next_slice(&tile->prefetch, s.vectors / PANEL_VECTORS);
        OW_UNROLL
        for (int i = 0; i < lines; i++) {
            const int32_t *words = (const int32_t *)tile->a + i * words_per_line(s);
            const char *line = tile->b.codes + i * line_stride(s);
            if (s.is_gemv && (s.rows > 1 || s.vectors == PANEL_VECTORS))
                prefetch_streams(tile, line, s.vectors / PANEL_VECTORS);
            if (s.rows == 1)
                add_line_to_row(acc, s, words, line, tile->b_stride, table);
            else
                add_line(acc, s, words, line, tile->b_stride, table);
            pin(acc, s);
        }
        tile->a = ow_stride_on(tile->a, s.rows * step_bytes(s));
        tile->b.codes = ow_stride_on(tile->b.codes, lines * line_stride(s));
    } while ((depth -= OW_LOWBIT_MIN_BLOCK) > 0);
    return runs;
}

OW_INLINE void add_block(vf *totals, const vi *acc, const vi *earlier_runs, shape s,
                         const ow_lowbit_tile *tile, const ow_lowbit_run *runs, int scale_type) {
    const int together = s.rows == 1 ? 1 : s.vectors;
    totals = (vf *)ow_stride_on((char *)totals, 0); /* hidden, or gcc loads them early and spills */
    OW_UNROLL
    for (int first = 0; first < s.vectors; first += together) {
        vf scales[MAX_VECTORS];
        OW_UNROLL
        for (int v = first; v < first + together; v++)
            scales[v] = load_scales(tile->b.prefix, tile->b_stride, v, scale_type);
        OW_UNROLL
        for (int r = 0; r < s.rows; r++) {
            const vf a_scale = vf_splat(runs[r].scale);
            OW_UNROLL
            for (int v = first, i = r * s.vectors + v; v < first + together; v++, i++) {
                const vi sum = end_run(acc[i], s.from != BYTES);
                totals[i] =
                    vf_fused(vi_to_float(s.has_runs ? sum + earlier_runs[i] : sum) * scales[v],
                             a_scale, totals[i]);
            }
        }
    }
}

/* The accumulators fill the registers, so `totals` and `earlier_runs` stay in L1. */
OW_INLINE void multiply_block(vf *totals, vi *earlier_runs, shape s, ow_lowbit_tile *tile,
                              int64_t depth, vi table) {
    const ow_lowbit_matrix *matrix = tile->matrix;
    const bool has_zeros = (s.from == NIBBLES || s.from == BYTES) && matrix->header.has_zero;
    const char *zeros = has_zeros ? tile->b.prefix + matrix->scale_bytes : NULL;
    vi acc[MAX_ACCUMULATORS];
    if (s.has_runs) {
        OW_UNROLL
        for (int i = 0; i < s.rows * s.vectors; i++)
            earlier_runs[i] = vi_splat(0);
    }
    const ow_lowbit_run *runs;
    for (;; depth -= NARROW_RUN) {
        runs = sum_run(acc, s, tile, zeros, s.has_runs ? ow_min(NARROW_RUN, depth) : depth, table);
        earlier_runs = (vi *)ow_stride_on((char *)earlier_runs, 0);
        if (!s.has_runs || depth <= NARROW_RUN)
            break;
        OW_UNROLL
        for (int i = 0; i < s.rows * s.vectors; i++)
            earlier_runs[i] += end_run(acc[i], true);
    }
    const int type = s.from == EXPANDED ? OW_LOWBIT_SCALE_F32 : matrix->header.scale_type;
    if (type == OW_LOWBIT_SCALE_BF16)
        add_block(totals, acc, earlier_runs, s, tile, runs, OW_LOWBIT_SCALE_BF16);
    else if (type == OW_LOWBIT_SCALE_F16)
        add_block(totals, acc, earlier_runs, s, tile, runs, OW_LOWBIT_SCALE_F16);
    else if (type == OW_LOWBIT_SCALE_F32)
        add_block(totals, acc, earlier_runs, s, tile, runs, OW_LOWBIT_SCALE_F32);
    else
        add_block(totals, acc, earlier_runs, s, tile, runs, OW_LOWBIT_SCALE_E4M3);
}

OW_INLINE void multiply_tile(const ow_lowbit_tile *given, shape s) {
    ow_lowbit_tile tile = *given;
    const ow_lowbit_matrix *matrix = tile.matrix;
    const int64_t block = matrix->scale_block;
    const vi table = table_of(matrix, OFFSET);
    vf totals[MAX_ACCUMULATORS];
    vi earlier_runs[MAX_ACCUMULATORS];
    load_totals(totals, given, s.rows, s.vectors);
    if (s.from == EXPANDED) {
        tile.b.codes = tile.b.prefix;
        tile.b_stride = OW_LOWBIT_LINE;
    }
    do {
        if (s.from == EXPANDED)
            tile.b = (ow_lowbit_cursor){tile.b.codes, tile.b.codes + line_stride(s), 0};
        else
            ow_lowbit_cursor_enter(&tile.b, matrix->prefix_bytes, matrix->group_depth, block);
        if (s.is_gemv)
            prefetch_streams(&tile, tile.b.codes - OW_CACHE_LINE, s.vectors / PANEL_VECTORS);
        multiply_block(totals, earlier_runs, s, &tile, ow_min(block, tile.depth), table);
    } while ((tile.depth -= block) > 0);
    store_totals(totals, given, s.rows, s.vectors);
}

/* ---- From the tile's fields to constants ---- */

OW_INLINE void multiply_with_rows(const ow_lowbit_tile *tile, shape s, int rows) {
    const int panels = s.is_gemv && rows == 1 ? OW_LOWBIT_STREAMS : TILE_PANELS;
    s.rows = rows;
    if (panels > 1 && tile->panels > 1) {
        s.vectors = panels * PANEL_VECTORS;
        multiply_tile(tile, s);
    } else {
        s.vectors = PANEL_VECTORS;
        multiply_tile(tile, s);
    }
}

OW_INLINE void multiply_with_runs(const ow_lowbit_tile *tile, shape s) {
    const int max_rows = s.is_gemv ? OW_LOWBIT_FEW_ROWS : MR;
    if (tile->rows == 1)
        multiply_with_rows(tile, s, 1);
    else if (tile->rows == 2)
        multiply_with_rows(tile, s, 2);
    else if (tile->rows == 3)
        multiply_with_rows(tile, s, 3);
    else if (tile->rows == 4 || max_rows == 4)
        multiply_with_rows(tile, s, 4);
    else if (tile->rows == 5 || max_rows == 5)
        multiply_with_rows(tile, s, 5);
    else
        multiply_with_rows(tile, s, max_rows);
}

OW_INLINE void multiply(const ow_lowbit_tile *tile, source from, bool is_gemv) {
    const bool has_short_runs = from != BYTES && (int)NARROW_RUN < (int)OW_LOWBIT_MAX_BLOCK;
    if (has_short_runs && tile->matrix->scale_block > NARROW_RUN)
        multiply_with_runs(tile, (shape){from, is_gemv, .has_runs = true});
    else
        multiply_with_runs(tile, (shape){from, is_gemv, .has_runs = false});
}

static void gemv(const ow_lowbit_tile *tile) {
    if (tile->matrix->header.kind == OW_LOWBIT_U8)
        multiply(tile, BYTES, true);
    else if (tile->matrix->header.has_table)
        multiply(tile, TABLE, true);
    else
        multiply(tile, NIBBLES, true);
}

static void gemm_narrow(const ow_lowbit_tile *tile) {
    multiply(tile, EXPANDED, false);
}

static void gemm_wide(const ow_lowbit_tile *tile) {
    multiply(tile, BYTES, false);
}

/* The fields of an ow_lowbit_tier that follow from the above. */
#define OW_LOWBIT_BODY                                                                             \
    .mr = MR, .panels = TILE_PANELS, .offset = OFFSET, .narrow_run = NARROW_RUN,                   \
    .wide_size = WIDE_SIZE, .expand = expand, .gemv = gemv, .gemm_narrow = gemm_narrow,            \
    .gemm_wide = gemm_wide

#endif
