/* int8 tiles on vpdpbusd: 64 multiply-adds each, two a cycle, 4 cycles of latency.
 * A step of the 6 x 64 tile is 24 of them on 10 loads. */
#ifndef __AVX512VNNI__
#error "this file needs the flags of its tier"
#endif

enum { TILE_ROWS = 6, TILE_VECTORS = 4, DOT_COLUMNS = 4, SWEEP_ROWS = 4 };

#include "gemm/int8_sums.h"
#include "gemm/int8_x86.h"

/* As assembly, because gcc copies the accumulator around the intrinsic. */
OW_INLINE vi multiply_add(vi sum, vi unsigned_bytes, vi signed_bytes) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
}

OW_INLINE __mmask64 first_bytes(int64_t count) {
    return count >= 64 ? ~UINT64_C(0) : (UINT64_C(1) << count) - 1;
}

/* Signed bytes of B as unsigned ones. */
OW_INLINE __m512i add_offset(__m512i bytes) {
    return bytes ^ _mm512_set1_epi8((char)OW_I8_OFFSET);
}

static int32_t prepare_row(char *row, int64_t padded_depth) {
    __m512i sum = _mm512_setzero_si512();
    for (int64_t k = 0; k < padded_depth; k += 64)
        sum += _mm512_sad_epu8(add_offset(_mm512_loadu_si512(row + k)), _mm512_setzero_si512());
    return (int32_t)(-OW_I8_OFFSET * (_mm512_reduce_add_epi64(sum) - OW_I8_OFFSET * padded_depth));
}

/* ---- Panel tiles ---- */

/* No instruction. It parts the loop from the code around it, or gcc moves sums in the loop. */
OW_INLINE void pin(vi sum[][TILE_VECTORS], int rows, int vectors) {
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            __asm__ volatile("" : "+v"(sum[r][v]));
    }
}

OW_INLINE void group_step(vi sum[][TILE_VECTORS], int rows, int vectors, const char *a,
                          int64_t a_stride, const vi *weights) {
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        const vi group = vi_splat(*(const int32_t *)(a + r * a_stride));
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            sum[r][v] = multiply_add(sum[r][v], weights[v], group);
    }
}

OW_INLINE void panel_tile_of(const ow_i8_tile *tile, int rows, int vectors) {
    vi sum[TILE_ROWS][TILE_VECTORS];
    begin_sums(sum, tile, rows, vectors);
    ow_i8_prefetch prefetch = tile->prefetch;
    const char *a = tile->a, *b = tile->b;
    const int64_t a_stride = tile->a_stride;
    for (const char *end = a + tile->depth; a < end; a += OW_I8_GROUP, b += GROUP_BYTES) {
        vi weights[TILE_VECTORS];
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            weights[v] = vi_load(b + v * sizeof(vi));
        ow_i8_prefetch_step(&prefetch);
        group_step(sum, rows, vectors, a, a_stride, weights);
    }
    pin(sum, rows, vectors);
    end_sums(sum, tile, rows, vectors);
}

OW_INLINE void panel_tile_with_rows(const ow_i8_tile *tile, int rows) {
    switch (ow_ceil_div(tile->columns, VF_LANES)) {
    case 1: panel_tile_of(tile, rows, 1); break;
    case 2: panel_tile_of(tile, rows, 2); break;
    case 3: panel_tile_of(tile, rows, 3); break;
    default: panel_tile_of(tile, rows, 4); break;
    }
}

static void panel_tile(const ow_i8_tile *tile) {
    switch (tile->rows) {
    case 1: panel_tile_with_rows(tile, 1); break;
    case 2: panel_tile_with_rows(tile, 2); break;
    case 3: panel_tile_with_rows(tile, 3); break;
    case 4: panel_tile_with_rows(tile, 4); break;
    case 5: panel_tile_with_rows(tile, 5); break;
    default: panel_tile_with_rows(tile, 6); break;
    }
}

/* ---- Dot tiles ---- */

OW_INLINE void dot_step(vi sum[][DOT_COLUMNS], int rows, const char *a, int64_t a_stride,
                        const __m512i *weights) {
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        const vi row = vi_load(a + r * a_stride);
        OW_UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++)
            sum[r][c] = multiply_add(sum[r][c], (vi)add_offset(weights[c]), row);
    }
}

OW_INLINE void park_dots(vi sum[][DOT_COLUMNS], const ow_i8_tile *tile, int rows) {
    OW_UNROLL
    for (int r = 0; r < rows; r++)
        u8x16_store(tile->partial + r * PANEL_WIDTH,
                    (u8x16)(sum_across(sum[r]) + (uint32_t)tile->row[r].start));
}

OW_INLINE void dot_tile_of(const ow_i8_tile *tile, int rows) {
    vi sum[TILE_ROWS][DOT_COLUMNS];
    const char *column[DOT_COLUMNS];
    OW_UNROLL
    for (int c = 0; c < DOT_COLUMNS; c++) {
        column[c] = tile->b + ow_min(c, tile->columns - 1) * tile->b_stride;
        OW_UNROLL
        for (int r = 0; r < rows; r++)
            sum[r][c] = vi_splat(0);
    }
    ow_i8_prefetch prefetch = tile->prefetch;
    __m512i weights[DOT_COLUMNS];
    int64_t k = 0;
    for (; k + 64 <= tile->depth; k += 64) {
        OW_UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++)
            weights[c] = _mm512_loadu_si512(column[c] + k);
        ow_i8_prefetch_step(&prefetch);
        dot_step(sum, rows, tile->a + k, tile->a_stride, weights);
    }
    if (k < tile->depth) {
        OW_UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++)
            weights[c] = _mm512_maskz_loadu_epi8(first_bytes(tile->depth - k), column[c] + k);
        dot_step(sum, rows, tile->a + k, tile->a_stride, weights);
    }
    park_dots(sum, tile, rows);
}

static void dot_tile(const ow_i8_tile *tile) {
    switch (tile->rows) {
    case 1: dot_tile_of(tile, 1); break;
    case 2: dot_tile_of(tile, 2); break;
    case 3: dot_tile_of(tile, 3); break;
    case 4: dot_tile_of(tile, 4); break;
    case 5: dot_tile_of(tile, 5); break;
    default: dot_tile_of(tile, 6); break;
    }
}

static void dots_in_order(const ow_i8_tile *given) {
    const ow_i8_tile tile = *given;
    vi sum[1][DOT_COLUMNS] = {{{0}}};
    OW_UNROLL
    for (int c = 0; c < DOT_COLUMNS; c++) {
        const char *b = tile.b + ow_min(c, tile.columns - 1) * tile.b_stride;
        ow_i8_prefetch prefetch = tile.prefetch;
        prefetch.address += (uintptr_t)(c * tile.b_stride);
        for (int64_t k = 0; k < tile.depth; k += 64) {
            if (k % 256 == 0)
                ow_i8_prefetch_step(&prefetch);
            const __m512i weights =
                k + 64 <= tile.depth ? _mm512_loadu_si512(b + k)
                                     : _mm512_maskz_loadu_epi8(first_bytes(tile.depth - k), b + k);
            sum[0][c] = multiply_add(sum[0][c], (vi)add_offset(weights), vi_load(tile.a + k));
        }
    }
    park_dots(sum, &tile, 1);
}

/* ---- Sweeps ---- */

/* One group of a panel from the first `depth` of four rows of 64 columns. */
OW_INLINE void group_from_rows(vi group[TILE_VECTORS], const char *b, int64_t stride, int64_t depth,
                               __mmask64 columns) {
    OW_UNROLL
    for (int i = 0; i < OW_I8_GROUP; i++)
        group[i] = (vi)add_offset(i < depth ? _mm512_maskz_loadu_epi8(columns, b + i * stride)
                                            : _mm512_setzero_si512());
    interleave(group);
}

OW_INLINE void sweep_of(const ow_i8_tile *given, int rows) {
    ow_i8_tile tile = *given;
    /* The next rows are prefetched one after another, the order that memory likes. */
    uintptr_t ahead_row = (uintptr_t)tile.b + (uintptr_t)(tile.depth * tile.b_stride);
    int64_t ahead = 0;
    for (int c = 0; c < tile.columns; c += PANEL_WIDTH, tile.partial += rows * PANEL_WIDTH) {
        const __mmask64 columns = first_bytes(tile.columns - c);
        vi sum[SWEEP_ROWS][TILE_VECTORS], weights[TILE_VECTORS];
        begin_sums(sum, &tile, rows, TILE_VECTORS);
        for (int64_t k = 0; k < tile.depth; k += OW_I8_GROUP) {
            const char *b = tile.b + k * tile.b_stride + c;
            OW_UNROLL
            for (int i = 0; i < OW_I8_GROUP; i++)
                ow_prefetch(ahead_row + (uintptr_t)(ahead + i * OW_CACHE_LINE));
            ahead += OW_I8_GROUP * OW_CACHE_LINE;
            if (ahead >= tile.columns) {
                ahead = 0;
                ahead_row += (uintptr_t)tile.b_stride;
            }
            if (k + OW_I8_GROUP <= tile.depth)
                group_from_rows(weights, b, tile.b_stride, OW_I8_GROUP, columns);
            else
                group_from_rows(weights, b, tile.b_stride, tile.depth - k, columns);
            group_step(sum, rows, TILE_VECTORS, tile.a + k, tile.a_stride, weights);
        }
        park_sums(sum, tile.partial, rows, TILE_VECTORS);
    }
}

static void sweep(const ow_i8_tile *tile) {
    switch (tile->rows) {
    case 1: sweep_of(tile, 1); break;
    case 2: sweep_of(tile, 2); break;
    case 3: sweep_of(tile, 3); break;
    default: sweep_of(tile, 4); break;
    }
}

/* ---- Packing ---- */

OW_INLINE void pack_group(char *to, const char *b, int64_t stride, int64_t depth, int columns) {
    vi group[TILE_VECTORS];
    group_from_rows(group, b, stride, depth, first_bytes(columns));
    OW_UNROLL
    for (int v = 0; v < TILE_VECTORS; v++)
        vi_store(to + v * sizeof(vi), group[v]);
}

static void pack_row_major(char *panel, const char *b, int64_t stride, int64_t depth, int columns,
                           int panel_width) {
    (void)panel_width;
    int64_t k = 0;
    for (; k + OW_I8_GROUP <= depth; k += OW_I8_GROUP)
        pack_group(panel + k * PANEL_WIDTH, b + k * stride, stride, OW_I8_GROUP, columns);
    if (k < depth)
        pack_group(panel + k * PANEL_WIDTH, b + k * stride, stride, depth - k, columns);
}

/* Up to 64 k of up to 16 columns: a 16 x 16 transpose of groups. */
OW_INLINE void pack_square(char *panel, const char *b, int64_t stride, int64_t depth, int columns) {
    vf v[VF_LANES];
    OW_UNROLL
    for (int c = 0; c < VF_LANES; c++, b = ow_stride_on(b, stride))
        v[c] = (vf)add_offset(c < columns ? _mm512_maskz_loadu_epi8(first_bytes(depth), b)
                                          : _mm512_setzero_si512());
    vf_transpose(v);
    OW_UNROLL
    for (int group = 0; group < VF_LANES; group++)
        if (group * OW_I8_GROUP < depth)
            vi_store(panel + group * GROUP_BYTES, (vi)v[group]);
}

static void pack_column_major(char *panel, const char *b, int64_t stride, int64_t depth,
                              int columns, int panel_width) {
    (void)panel_width;
    for (int c = 0; c < PANEL_WIDTH; c += 16) {
        const char *from = c < columns ? b + c * stride : b;
        char *to = panel + c * OW_I8_GROUP;
        int64_t k = 0;
        for (; k + 64 <= depth && c + 16 <= columns; k += 64)
            pack_square(to + k * PANEL_WIDTH, from + k, stride, 64, 16);
        for (; k < depth; k += 64)
            pack_square(to + k * PANEL_WIDTH, from + k, stride, depth - k, columns - c);
    }
}

const ow_i8_tier ow_i8_avx512_vnni = {
    .isa = OW_ISA_AVX512_VNNI,
    .panel_width = PANEL_WIDTH,
    .tile_rows = TILE_ROWS,
    .a_size = 1,
    .macs_per_cycle = 128,
    .prepare_row = prepare_row,
    .pack_row_major = pack_row_major,
    .pack_column_major = pack_column_major,
    .panel_tile = panel_tile,
    .dot_tile = dot_tile,
    .dots_in_order = dots_in_order,
    .dot_rows = TILE_ROWS,
    .dot_columns = DOT_COLUMNS,
    .sweep = sweep,
    .sweep_rows = SWEEP_ROWS,
};
