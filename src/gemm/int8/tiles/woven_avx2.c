/* Exact int8 products on vpmaddubsw: three instructions for 32 terms, where widening takes four.
 *
 * vpmaddubsw adds the products of a *pair* of k in an int16, with saturation. A stored weight w is
 * in [0, 255], so the sum fits if a0 and a1 have opposite signs, or if |a0 + a1| <= 128. Any other
 * pair can be *flipped* to opposite signs, unless a1 is -128:
 *
 *     a1 * w1 = -a1 * (255 - w1) + 255 * a1
 *
 * 255 - w1 costs an XOR, and the last term goes into the compensation. The rows of a tile share
 * their weights, and so their flips. If one row needs a flip that would put another at risk, the
 * group is *split* into two updates that cannot saturate:
 *
 *     (a0, a1, a2, a3) = (a0, 0, a2, 0) + (0, a1, 0, a3)
 *
 * Activations are bell-shaped, so a few groups in a hundred are split. Codes that are spread evenly
 * would split most, and are left to the widening kernel. */
#ifndef __AVX2__
#error "this file needs the flags of its tier"
#endif

#include "gemm/int8/tile.h"

enum { MR = OW_I8_AVX2_MR, TILE_VECTORS = 2 };

#include "gemm/int8/tiles/accumulators.h"
#include "simd/shuffle.h"

enum {
    SPAN = OW_I8_ROW_PADDING, /* k woven together; slices and scale blocks are whole spans */
    SPAN_GROUPS = SPAN / OW_I8_GROUP,
    GROUPS_PER_SPLIT = 4, /* at least, over a tile: with more splits, widening is as fast */
    EVEN_BYTES = 0x00ff00ff
};

/* A rank-4 update of the tile, as the lanes of one vector. */
enum { FLIPS = VF_LANES - 2, B_OFFSET };
typedef struct update {
    int32_t codes[FLIPS]; /* the group of each row */
    int32_t flips;        /* 0xff in the second byte of a flipped pair */
    uint32_t b_offset;    /* of the group in a panel */
} update;
static_assert(sizeof(update) == sizeof(vi) && MR <= (int)FLIPS, "an update is a vector");

/* A woven tile is its updates, a span after another, with this list before them. Entry i is the
 * offset from the tile to the first update of span i, and one more entry marks the end. */
typedef uint32_t span_offset;

OW_INLINE int64_t list_bytes(int64_t depth) {
    return ow_round_up((ow_ceil_div(depth, SPAN) + 1) * (int64_t)sizeof(span_offset),
                       sizeof(update));
}

OW_INLINE int64_t most_updates(int64_t depth) {
    const int64_t groups = ow_ceil_div(depth, OW_I8_GROUP);
    return groups + groups / GROUPS_PER_SPLIT;
}

/* With room for the span that turns out to be one too many. */
static int64_t tile_bytes(int64_t depth) {
    return list_bytes(depth) + (most_updates(depth) + 2 * SPAN_GROUPS) * (int64_t)sizeof(update);
}

/* As assembly, and with one fixed register for the product. Otherwise gcc hoists the products, and
 * moves or spills the accumulators to make room. */
OW_INLINE vi multiply_add(vi acc, vi weights, vi a) {
    __asm__ volatile("vpmaddubsw %1, %2, %%ymm15\n\t"
                     "vpmaddwd %3, %%ymm15, %%ymm15\n\t"
                     "vpaddd %%ymm15, %0, %0"
                     : "+x"(acc)
                     : "x"(a), "x"(weights), "x"(_mm256_set1_epi16(1))
                     : "xmm15");
    return acc;
}

/* ---- Weaving ---- */

typedef int16_t pairs __attribute__((vector_size(sizeof(vi))));

/* Writes the updates of the VF_LANES groups from k on. Returns a bit for each that is split, whose
 * update has only its even k. */
OW_INLINE unsigned weave_groups(update *updates, const ow_i8_raw_tile *rows, int64_t k) {
    vi lanes[VF_LANES] = {{0}};
    pairs needs_flip = {0}, forbids_flip = {0};
    OW_UNROLL
    for (int r = 0; r < MR; r++) {
        if (r < rows->count)
            lanes[r] = vi_load(rows->a + r * rows->a_stride + k);
        const pairs a0 = (pairs)_mm256_slli_epi16((__m256i)lanes[r], 8) >> 8;
        const pairs a1 = (pairs)lanes[r] >> 8;
        needs_flip |= (pairs)_mm256_abs_epi16((__m256i)(a0 + a1)) > 128;
        forbids_flip |= ((pairs)_mm256_abs_epi16((__m256i)(a0 - a1)) > 128) | (a1 == -128);
    }
    const vi is_whole = (vi)(needs_flip & forbids_flip) == 0;
    const vi flips = (vi)needs_flip & is_whole & ~EVEN_BYTES;
    OW_UNROLL
    for (int r = 0; r < MR; r++)
        lanes[r] = (vi)_mm256_sub_epi8((__m256i)(lanes[r] ^ flips), (__m256i)flips) &
                   (is_whole | EVEN_BYTES);
    lanes[FLIPS] = flips;
    lanes[B_OFFSET] = (int32_t)(k * NR) + (vi){0, 1, 2, 3, 4, 5, 6, 7} * GROUP_BYTES;
    vf_transpose((vf *)lanes);
    memcpy(updates, lanes, sizeof lanes);
    return (unsigned)_mm256_movemask_ps((__m256)~is_whole);
}

/* Returns the end of the span's updates: one for each group, then the odd k of those that split. */
OW_INLINE update *weave_span(update *updates, const ow_i8_raw_tile *rows, int64_t k) {
    unsigned split = weave_groups(updates, rows, k);
    split |= weave_groups(updates + VF_LANES, rows, k + SPAN / 2) << VF_LANES;
    updates += ow_ceil_div(ow_min(SPAN, rows->depth - k), OW_I8_GROUP);
    for (; split; split &= split - 1, updates++) {
        const int64_t at = k + __builtin_ctz(split) * OW_I8_GROUP;
        *updates = (update){.b_offset = (uint32_t)(at * NR)};
        for (int r = 0; r < rows->count; r++)
            updates->codes[r] = *(const int32_t *)(rows->a + r * rows->a_stride + at) & ~EVEN_BYTES;
    }
    return updates;
}

/* k is the start of a span or the end of the row, which rounds up to the last entry. */
OW_INLINE const update *updates_from(const void *woven, int64_t k) {
    return (const update *)((const char *)woven +
                            ((const span_offset *)woven)[(uint64_t)(k + SPAN - 1) / SPAN]);
}

/* Lane r is the compensation of row r: minus what its updates make of weights of 0. */
static vi compensations(const void *woven, int64_t k, int64_t depth) {
    vi sums = {0};
    for (const update *at = updates_from(woven, k), *end = updates_from(woven, k + depth); at < end;
         at++)
        sums = multiply_add(sums, vi_splat(at->flips ^ (int32_t)OW_I8_OFFSETS), vi_load(at));
    return (vi) - (vu)sums;
}

static void compensate(const void *woven, const ow_i8_raw_tile *rows) {
    const int64_t block_size = rows->scale_block ? rows->scale_block : rows->depth;
    for (int64_t i = 0, k = 0; k < rows->depth; i++, k += block_size) {
        const vi of_rows = compensations(woven, k, ow_min(block_size, rows->depth - k));
        for (int r = 0; r < rows->count; r++) {
            char *blocks = rows->a + r * rows->a_stride + rows->scales_offset;
            if (rows->scale_block)
                ((ow_i8_block_scale *)blocks)[i].compensation = of_rows[r];
            else
                rows->row[r].compensation = of_rows[r];
        }
    }
}

/* It gives up as soon as the splits are well ahead of their share. */
static bool weave(void *woven, const ow_i8_raw_tile *given) {
    const ow_i8_raw_tile rows = *given; /* a copy, which the stores below cannot alias */
    span_offset *list = woven;
    update *const first = (update *)((char *)woven + list_bytes(rows.depth)), *next = first;
    for (int64_t k = 0; k < rows.depth; k += SPAN) {
        *list++ = (span_offset)((char *)next - (char *)woven);
        next = weave_span(next, &rows, k);
        if (next - first > most_updates(ow_min(k + 2 * SPAN, rows.depth)))
            return false;
    }
    *list = (span_offset)((char *)next - (char *)woven);
    compensate(woven, &rows);
    return true;
}

/* ---- The micro-kernels ---- */

typedef struct update_cursor {
    const update *next;
    const char *panel; /* where it would start at k = 0 */
    ow_i8_prefetch prefetch;
} update_cursor;

OW_INLINE update_cursor begin_updates(const ow_i8_tile *tile) {
    return (update_cursor){updates_from(tile->row->woven, tile->k),
                           ow_stride_on(tile->b, -tile->k * NR),
                           {tile->prefetch.address, 0, tile->prefetch.advance}};
}

/* There is at least one: only a GEMV finishes with a depth of 0. */
OW_INLINE void add_updates(vi acc[][TILE_VECTORS], int rows, int vectors, update_cursor *cursor,
                           const update *end) {
    const update *at = cursor->next;
    do {
        ow_i8_prefetch_issue(&cursor->prefetch);
        const char *group = cursor->panel + at->b_offset;
        vi weights[TILE_VECTORS];
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            weights[v] = vi_load(group + v * sizeof(vi)) ^ at->flips;
        OW_UNROLL
        for (int r = 0; r < rows; r++) {
            const vi codes = vi_splat(at->codes[r]);
            OW_UNROLL
            for (int v = 0; v < vectors; v++)
                acc[r][v] = multiply_add(acc[r][v], weights[v], codes);
        }
    } while (++at < end);
    cursor->next = at;
    pin(acc, rows, vectors);
}

OW_INLINE void gemm_tile(const ow_i8_tile *tile, int rows, int vectors) {
    vi acc[MR][TILE_VECTORS];
    load_accumulators(acc, tile, rows, vectors);
    update_cursor cursor = begin_updates(tile);
    add_updates(acc, rows, vectors, &cursor, updates_from(tile->row->woven, tile->k + tile->depth));
    finish_tile(acc, tile, rows, vectors);
}

OW_INLINE void scaled_gemm_tile(const ow_i8_tile *given, int rows, int vectors) {
    const ow_i8_tile tile = *given; /* a copy, which the stores below cannot alias */
    const void *woven = tile.row->woven;
    const char *blocks = tile.a + tile.scales_offset;
    update_cursor cursor = begin_updates(&tile);
    if (tile.is_first)
        clear_totals(tile.partial, rows);
    for (int64_t k = tile.k, end = k + tile.depth; k < end;) {
        k = ow_min(k + tile.scale_block, end);
        vi acc[MR][TILE_VECTORS];
        begin_scale_block(acc, blocks, tile.a_stride, rows, vectors);
        add_updates(acc, rows, vectors, &cursor, updates_from(woven, k));
        end_scale_block(acc, tile.partial, blocks, tile.a_stride, rows, vectors);
        blocks = ow_stride_on(blocks, sizeof(ow_i8_block_scale));
    }
}

#include "gemm/int8/tiles/shapes.h"

const ow_i8_weaver ow_i8_weaver_avx2 = {tile_bytes, weave, gemm, scaled_gemm};
