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
    int rows, vectors;
} shape;

enum { MAX_ACCUMULATORS = MR * TILE_PANELS * PANEL_VECTORS + MAX_VECTORS };

/* ---- Expanding ---- */

static void expand(char *to, const ow_lowbit_matrix *given, ow_lowbit_cursor from, int64_t depth,
                   int offset) {
    const ow_lowbit_matrix matrix = *given; /* a copy, which the stores below cannot alias */
    const vi table = table_of(&matrix, offset);
    for (; depth > 0; depth -= matrix.scale_block) {
        const int64_t length = ow_min(matrix.scale_block, depth);
        vu shifts[PANEL_VECTORS]; /* offset - zero, in each byte */
        ow_lowbit_cursor_enter(&from, matrix.prefix_bytes, matrix.group_depth, length);
        OW_UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++, to += sizeof(vf)) {
            const char *zeros = from.prefix + matrix.scale_bytes + v * VF_LANES;
            shifts[v] =
                (vu)(offset - (matrix.header.has_zero ? vi_load_uint8(zeros) : vi_splat(8)));
            shifts[v] *= 0x01010101;
            vf_store(to, OPW_FLOAT32, load_scales(from.prefix, 0, v, matrix.header.scale_type));
        }
        for (int64_t k = 0; k < length; k += 8, from.codes += OW_LOWBIT_LINE) {
            OW_UNROLL
            for (int i = 0; i < 2 * PANEL_VECTORS; i++, to += sizeof(vi)) {
                const int v = i % PANEL_VECTORS;
                const vi codes =
                    nibbles_of(vi_load(from.codes + v * sizeof(vi)), i / PANEL_VECTORS);
                vi_store(to, matrix.header.has_table ? vi_look_up(table, codes)
                                                     : (vi)((vu)codes + shifts[v]));
            }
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

OW_INLINE ow_lowbit_run run_of_row(const ow_lowbit_tile *tile, int r) {
    return *(const ow_lowbit_run *)(tile->runs + r * tile->a_stride);
}

/* `zeros` are those of the first panel, or NULL for the default. */
OW_INLINE void begin_runs(vi *acc, shape s, const ow_lowbit_tile *tile, const char *zeros) {
    const vi common = splat_zero(s.from == NIBBLES ? 8 : s.from == BYTES ? 128 : OFFSET);
    OW_UNROLL
    for (int i = 0; i < s.rows * s.vectors; i++)
        acc[i] = begin_run(
            zeros ? load_zeros(vector_at(zeros, tile->b_stride, i % s.vectors, 1)) : common,
            (const ow_lowbit_run *)(tile->runs + i / s.vectors * tile->a_stride), s.from != BYTES);
}

/* A rank-4 update. A single row is the operand that stays in a register; else the weights are. */
OW_INLINE void add_four(vi *acc, shape s, const ow_lowbit_tile *tile, const char *a, const char *b,
                        int half, vi table) {
    const bool is_narrow = s.from != BYTES;
    const int together = s.rows == 1 ? 1 : s.vectors, parts = is_narrow ? 1 : WIDE_SIZE;
    OW_UNROLL
    for (int part = 0; part < parts; part++) {
        OW_UNROLL
        for (int first = 0; first < s.vectors; first += together) {
            vi weights[MAX_VECTORS];
            OW_UNROLL
            for (int v = first; v < first + together; v++) {
                vi bytes = vi_load(vector_at(b, tile->b_stride, v, 4));
                bytes = s.from <= TABLE ? nibbles_of(bytes, half) : bytes;
                bytes = s.from == TABLE ? vi_look_up(table, bytes) : bytes;
                weights[v] = weights_of(bytes, part, is_narrow);
            }
            OW_UNROLL
            for (int r = 0; r < s.rows; r++) {
                const vi q = vi_splat(((const int32_t *)(a + r * tile->a_stride))[part]);
                OW_UNROLL
                for (int v = first; v < first + together; v++)
                    acc[r * s.vectors + v] =
                        multiply_add(acc[r * s.vectors + v], weights[v], q, is_narrow);
            }
        }
    }
}

/* Moves the tile `depth` k on. */
OW_INLINE void add_run(vi *acc, shape s, ow_lowbit_tile *tile, int64_t depth, vi table) {
    const int64_t a_size = s.from == BYTES ? WIDE_SIZE : 1;
    const int fours_per_line = s.from <= TABLE ? 2 : 1;
    const char *end = tile->a + depth * a_size;
    do {
        OW_UNROLL
        for (int i = 0; i < 2; i++) {
            if (i == 0 || s.from == BYTES)
                prefetch_lines(&tile->prefetch, s.vectors / PANEL_VECTORS);
            add_four(acc, s, tile, tile->a + 4 * i * a_size,
                     ow_stride_on(tile->b.codes, i / fours_per_line * OW_LOWBIT_LINE), i, table);
        }
        tile->a = ow_stride_on(tile->a, 8 * a_size);
        tile->b.codes = ow_stride_on(tile->b.codes, 2 / fours_per_line * OW_LOWBIT_LINE);
    } while (tile->a < end);
    pin(acc, s);
}

OW_INLINE void add_block(vf *totals, const vi *acc, shape s, const ow_lowbit_tile *tile,
                         int scale_type) {
    totals = (vf *)ow_stride_on((char *)totals, 0); /* hidden, so that they stay in L1 */
    OW_UNROLL
    for (int v = 0; v < s.vectors; v++) {
        const vf scales = load_scales(tile->b.prefix, tile->b_stride, v, scale_type);
        OW_UNROLL
        for (int r = 0, i = v; r < s.rows; r++, i += s.vectors)
            totals[i] = vf_fused(vi_to_float(acc[i]) * scales, vf_splat(run_of_row(tile, r).scale),
                                 totals[i]);
    }
}

OW_INLINE void multiply_block(vf *totals, shape s, ow_lowbit_tile *tile,
                              const ow_lowbit_matrix *matrix, int64_t depth, vi table) {
    const bool has_zeros = (s.from == NIBBLES || s.from == BYTES) && matrix->header.has_zero;
    const int64_t run = s.from == BYTES ? OW_LOWBIT_MAX_BLOCK : NARROW_RUN;
    vi acc[MAX_ACCUMULATORS], memory[MAX_ACCUMULATORS];
    vi *earlier_runs = (vi *)ow_stride_on((char *)memory, 0);
    for (int64_t k = 0;; k += run, tile->runs += sizeof(ow_lowbit_run)) {
        if (has_zeros)
            begin_runs(acc, s, tile, tile->b.prefix + matrix->scale_bytes);
        else
            begin_runs(acc, s, tile, NULL);
        add_run(acc, s, tile, ow_min(run, depth - k), table);
        OW_UNROLL
        for (int i = 0; i < s.rows * s.vectors; i++)
            acc[i] = end_run(acc[i], s.from != BYTES);
        if (k) {
            OW_UNROLL
            for (int i = 0; i < s.rows * s.vectors; i++)
                acc[i] += earlier_runs[i];
        }
        if (run == OW_LOWBIT_MAX_BLOCK || k + run >= depth)
            break;
        OW_UNROLL
        for (int i = 0; i < s.rows * s.vectors; i++)
            earlier_runs[i] = acc[i];
    }
    switch (s.from == EXPANDED ? OW_LOWBIT_SCALE_F32 : matrix->header.scale_type) {
    case OW_LOWBIT_SCALE_F32: add_block(totals, acc, s, tile, OW_LOWBIT_SCALE_F32); break;
    case OW_LOWBIT_SCALE_BF16: add_block(totals, acc, s, tile, OW_LOWBIT_SCALE_BF16); break;
    case OW_LOWBIT_SCALE_F16: add_block(totals, acc, s, tile, OW_LOWBIT_SCALE_F16); break;
    default: add_block(totals, acc, s, tile, OW_LOWBIT_SCALE_E4M3); break;
    }
    tile->runs += sizeof(ow_lowbit_run);
}

OW_INLINE void multiply_tile(const ow_lowbit_tile *given, shape s) {
    ow_lowbit_tile tile = *given;
    const ow_lowbit_matrix *matrix = tile.matrix;
    const vi table = table_of(matrix, OFFSET);
    vf totals[MAX_ACCUMULATORS];
    load_totals(totals, given, s.rows, s.vectors);
    for (int64_t left = tile.depth; left > 0; left -= matrix->scale_block) {
        const int64_t depth = ow_min(matrix->scale_block, left);
        ow_lowbit_cursor_enter(&tile.b, matrix->prefix_bytes, matrix->group_depth, depth);
        multiply_block(totals, s, &tile, matrix, depth, table);
    }
    store_totals(totals, given, s.rows, s.vectors);
}

OW_INLINE void multiply_with_rows(const ow_lowbit_tile *tile, source from, int rows) {
    const int panels = rows == 1 && from != EXPANDED ? OW_LOWBIT_STREAMS : TILE_PANELS;
    if (panels > 1 && tile->panels > 1)
        multiply_tile(tile, (shape){from, rows, panels * PANEL_VECTORS});
    else
        multiply_tile(tile, (shape){from, rows, PANEL_VECTORS});
}

OW_INLINE void multiply(const ow_lowbit_tile *tile, source from, int max_rows) {
    if (tile->rows == 1)
        multiply_with_rows(tile, from, 1);
    else if (tile->rows == 2)
        multiply_with_rows(tile, from, 2);
    else if (tile->rows == 3)
        multiply_with_rows(tile, from, 3);
    else if (tile->rows == 4 || max_rows == 4)
        multiply_with_rows(tile, from, 4);
    else if (tile->rows == 5 || max_rows == 5)
        multiply_with_rows(tile, from, 5);
    else
        multiply_with_rows(tile, from, max_rows);
}

static void nibbles(const ow_lowbit_tile *tile) {
    if (tile->matrix->header.has_table)
        multiply(tile, TABLE, OW_LOWBIT_FEW_ROWS);
    else
        multiply(tile, NIBBLES, OW_LOWBIT_FEW_ROWS);
}

static void expanded(const ow_lowbit_tile *tile) {
    multiply(tile, EXPANDED, MR);
}

static void bytes(const ow_lowbit_tile *tile) {
    multiply(tile, BYTES, MR);
}

/* The fields of an ow_lowbit_tier that follow from the above. */
#define OW_LOWBIT_BODY                                                                             \
    .mr = MR, .panels = TILE_PANELS, .offset = OFFSET, .narrow_run = NARROW_RUN,                   \
    .wide_size = WIDE_SIZE, .expand = expand, .nibbles = nibbles, .expanded = expanded,            \
    .bytes = bytes

#endif
