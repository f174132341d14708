/* The tiles of an int8 tier, written once over its multiply-add. The including file defines
 * MR, TILE_VECTORS, DOT_ROWS and:
 *
 *   PARTS                      1 if it multiplies bytes. 2 if it widens them to int16, the even k
 *                              apart from the odd ones; a chunk of A is then stored as those two.
 *   weights_of(bytes, part)    a vector of stored weights as an operand
 *   load_row(a), load_group(a) a vector of A, or 4 bytes of it for every lane, as an operand
 *   multiply_add(sum, w, a)    each lane of `sum` plus the products in its 4 bytes
 *   multiply_group(sum, w, a)  the same, for what load_group gives
 *   sum_across(sums)           the totals of four vectors
 *   fused_x4(a, b, c)          a * b + c on four floats, rounded once
 *   interleave(rows)           four rows of B become the groups of their columns, in order */
#ifndef OW_GEMM_INT8_TILES_BODY_H
#define OW_GEMM_INT8_TILES_BODY_H

#include "gemm/int8/tiles/sums.h"

enum { CHUNK = sizeof(vi), DOT_COLUMNS = OW_I8_DOT_COLUMNS, SWEEP_ROWS = 4 };

/* Only with vectors of a whole cache line do some CPUs read memory fastest as one stream. */
enum { IS_WIDE = (int)CHUNK == (int)OW_CACHE_LINE };

/* Where k of a part lies in a prepared row. */
OW_INLINE int64_t place_in_row(int64_t k, int part) {
    return PARTS == 1 ? k : k + (k & -CHUNK) + part * CHUNK;
}

/* Plain signed bytes as a panel stores them. */
OW_INLINE vi stored(vi bytes) {
    return (vi)((vu)bytes ^ OW_I8_OFFSETS);
}

/* In place, so from the end. */
OW_INLINE void widen_row(char *row, int64_t padded_depth) {
    typedef int16_t halves __attribute__((vector_size(CHUNK)));
    typedef uint16_t unsigned_halves __attribute__((vector_size(CHUNK)));
    for (int64_t k = padded_depth - CHUNK; k >= 0 && PARTS == 2; k -= CHUNK) {
        const halves bytes = (halves)vi_load(row + k);
        vi_store(row + place_in_row(k, 0), (vi)((halves)((unsigned_halves)bytes << 8) >> 8));
        vi_store(row + place_in_row(k, 1), (vi)(bytes >> 8));
    }
}

/* What the weights' offset adds to a sum over k in [first, end), spread over the lanes. */
OW_INLINE vi offset_products(const char *row, int64_t first, int64_t end) {
    vi sum = {0};
    for (int64_t k = first; OW_I8_OFFSET != 0 && k < end; k += CHUNK)
        for (int part = 0; part < PARTS; part++)
            sum = multiply_add(sum, weights_of(stored((vi){0}), part),
                               load_row(row + PARTS * k + part * CHUNK));
    return sum;
}

static int32_t prepare_row(char *row, int64_t padded_depth) {
    widen_row(row, padded_depth);
    const vi sums[4] = {offset_products(row, 0, padded_depth)};
    return -(int32_t)sum_across(sums)[0];
}

/* ---- Panel tiles ---- */

OW_INLINE void group_step(vi sum[][TILE_VECTORS], int rows, int vectors, const char *a,
                          int64_t a_stride, const char *b) {
    OW_UNROLL
    for (int part = 0; part < PARTS; part++) {
        vi weights[TILE_VECTORS];
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            weights[v] = weights_of(vi_load(b + v * CHUNK), part);
        OW_UNROLL
        for (int r = 0; r < rows; r++) {
            const vi group = load_group(a + r * a_stride + part * CHUNK);
            OW_UNROLL
            for (int v = 0; v < vectors; v++)
                sum[r][v] = multiply_group(sum[r][v], weights[v], group);
        }
    }
}

/* A tier with a better instruction for whole tiles defines OW_I8_HAS_BULK and this. It returns how
 * many k it has added, and moves `at` past them. */
#ifndef OW_I8_HAS_BULK
OW_INLINE int64_t add_bulk(vi sum[][TILE_VECTORS], int rows, int vectors, panel_cursor *at,
                           int64_t depth) {
    (void)sum, (void)rows, (void)vectors, (void)at, (void)depth;
    return 0;
}
#endif

/* No instruction. It parts a loop from the code after it, or gcc moves sums in the loop. */
OW_INLINE void pin(vi sum[][TILE_VECTORS], int rows, int vectors) {
#ifdef __AVX2__
    OW_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        __asm__ volatile("" : "+v"(sum[i / vectors][i % vectors]));
#else
    (void)sum, (void)rows, (void)vectors;
#endif
}

/* Moves `at` on by `depth` k, which is whole chunks unless it ends the row. The pointers are hidden
 * from gcc, or it derives one from them for each row and part, and runs out of registers. */
OW_INLINE void add_panel(vi sum[][TILE_VECTORS], int rows, int vectors, panel_cursor *at,
                         int64_t depth) {
    depth -= add_bulk(sum, rows, vectors, at, depth);
    const int64_t adjacent = PARTS == 1 ? depth : CHUNK; /* the k that follow each other in A */
    for (; depth > 0; depth -= adjacent, at->a += (PARTS - 1) * CHUNK) {
        const char *end = at->a + ow_min(adjacent, depth);
        do {
            ow_i8_prefetch_step(&at->prefetch);
            group_step(sum, rows, vectors, at->a, at->a_stride, at->b);
            at->a = ow_stride_on(at->a, OW_I8_GROUP);
            at->b = ow_stride_on(at->b, GROUP_BYTES);
        } while (at->a < end);
    }
    pin(sum, rows, vectors);
}

OW_INLINE void panel_tile_of(const ow_i8_tile *tile, int rows, int vectors) {
    vi sum[MR][TILE_VECTORS];
    begin_sums(sum, tile, rows, vectors);
    panel_cursor at = {tile->a, tile->b, tile->a_stride, tile->prefetch};
    add_panel(sum, rows, vectors, &at, tile->depth);
    end_sums(sum, tile, rows, vectors);
}

OW_INLINE void panel_tile_with_rows(const ow_i8_tile *tile, int rows) {
    if (tile->columns > (TILE_VECTORS - 1) * VF_LANES)
        panel_tile_of(tile, rows, TILE_VECTORS);
    else if (tile->columns <= VF_LANES || TILE_VECTORS == 2)
        panel_tile_of(tile, rows, 1);
    else if (tile->columns <= 2 * VF_LANES)
        panel_tile_of(tile, rows, 2);
    else
        panel_tile_of(tile, rows, TILE_VECTORS - 1);
}

static void panel_tile(const ow_i8_tile *tile) {
    switch (tile->rows) {
    case 1: panel_tile_with_rows(tile, 1); break;
    case 2: panel_tile_with_rows(tile, 2); break;
    case 3: panel_tile_with_rows(tile, 3); break;
    case 4: panel_tile_with_rows(tile, 4); break;
    case 5: panel_tile_with_rows(tile, (int)ow_min(5, MR)); break;
    default: panel_tile_with_rows(tile, MR); break;
    }
}

/* ---- One row times several panels ---- */

/* Over k in [first, end). With fewer panels than streams, the last one is repeated. */
OW_INLINE void add_streams(vi sum[][TILE_VECTORS], const ow_i8_tile *tile, int64_t first,
                           int64_t end) {
    const char *panel[OW_I8_STREAMS];
    OW_UNROLL
    for (int p = 0; p < OW_I8_STREAMS; p++)
        panel[p] = tile->b + ow_min(p, tile->columns / NR - 1) * tile->b_stride;
    for (int64_t k = first; k < end; k += OW_I8_GROUP) {
        OW_UNROLL
        for (int p = 0; p < OW_I8_STREAMS; p++) {
            const char *b = panel[p] + k * NR;
            ow_prefetch((uintptr_t)b + OW_STREAM_LEAD);
            group_step(sum + p, 1, TILE_VECTORS, tile->a + place_in_row(k, 0), 0, b);
        }
    }
}

static void stream_tile(const ow_i8_tile *tile) {
    vi sum[OW_I8_STREAMS][TILE_VECTORS];
    OW_UNROLL
    for (int p = 0; p < OW_I8_STREAMS; p++)
        begin_sums(sum + p, tile, 1, TILE_VECTORS);
    add_streams(sum, tile, 0, tile->depth);
    park_sums(sum, tile->partial, OW_I8_STREAMS, TILE_VECTORS);
}

/* ---- A few rows times one panel, as several streams ---- */

OW_INLINE void spread_tile_of(const ow_i8_tile *tile, int rows) {
    vi sum[MR][TILE_VECTORS];
    begin_sums(sum, tile, rows, TILE_VECTORS);
    const char *a = tile->a, *b = tile->b;
    const int64_t a_stride = tile->a_stride, depth = tile->depth, stretch = depth / OW_I8_STRETCHES;
    for (int64_t first = 0; first < stretch; first += OW_I8_GROUP) {
        /* Near its end, a stream leads into the same stretch of the next panel. */
        const bool is_ending = (stretch - first) * NR <= OW_STREAM_LEAD;
        const int64_t lead = OW_STREAM_LEAD + is_ending * (tile->b_stride - stretch * NR);
        for (int64_t k = first; k < depth; k += stretch) {
            OW_UNROLL
            for (int at = 0; at < GROUP_BYTES; at += OW_CACHE_LINE)
                ow_prefetch_near((uintptr_t)b + (uintptr_t)(k * NR + lead + at));
            group_step(sum, rows, TILE_VECTORS, a + place_in_row(k, 0), a_stride, b + k * NR);
        }
    }
    pin(sum, rows, TILE_VECTORS);
    park_sums(sum, tile->partial, rows, TILE_VECTORS);
}

static void spread_tile(const ow_i8_tile *tile) {
    switch (tile->rows) {
    case 1: spread_tile_of(tile, 1); break;
    case 2: spread_tile_of(tile, 2); break;
    case 3: spread_tile_of(tile, 3); break;
    case 4: spread_tile_of(tile, 4); break;
    case 5: spread_tile_of(tile, (int)ow_min(5, MR)); break;
    default: spread_tile_of(tile, MR); break;
    }
}

/* ---- Dot tiles ---- */

/* A chunk of k, for `count` columns from `first` on. */
OW_INLINE void dot_step(vi sum[][DOT_COLUMNS], int rows, int first, int count, const char *a,
                        int64_t a_stride, const vi *plain) {
    OW_UNROLL
    for (int i = 0; i < PARTS * rows; i++) {
        const int part = i / rows, r = i % rows;
        const vi row = load_row(a + r * a_stride + part * CHUNK);
        OW_UNROLL
        for (int c = 0; c < count; c++)
            sum[r][first + c] =
                multiply_add(sum[r][first + c], weights_of(stored(plain[c]), part), row);
    }
}

/* `left` is the k that remain. Registers hold either the rows or the columns, whichever are fewer.
 */
OW_INLINE void dot_chunk(vi sum[][DOT_COLUMNS], int rows, const char *a, int64_t a_stride,
                         const char *const *column, int64_t k, int64_t left) {
    const int at_once = rows > DOT_COLUMNS ? DOT_COLUMNS : 1;
    vi plain[DOT_COLUMNS];
    OW_UNROLL
    for (int c = 0; c < DOT_COLUMNS; c++)
        plain[c] = vi_load_bytes(column[c] + k, left);
    OW_UNROLL
    for (int c = 0; c < DOT_COLUMNS; c += at_once)
        dot_step(sum, rows, c, at_once, a + PARTS * k, a_stride, plain + c);
}

OW_INLINE void park_dots(vi sum[][DOT_COLUMNS], const ow_i8_tile *tile, int rows) {
    OW_UNROLL
    for (int r = 0; r < rows; r++)
        u8x16_store(tile->partial + r * NR,
                    (u8x16)(sum_across(sum[r]) + (uint32_t)tile->row[r].start));
}

/* With fewer columns than DOT_COLUMNS, the last one is repeated. */
OW_INLINE void find_columns(const char *column[DOT_COLUMNS], const ow_i8_tile *tile) {
    OW_UNROLL
    for (int c = 0; c < DOT_COLUMNS; c++)
        column[c] = tile->b + ow_min(c, tile->columns - 1) * tile->b_stride;
}

/* A cache line of each column. */
OW_INLINE void dot_line(vi sum[][DOT_COLUMNS], ow_i8_tile *tile, int rows,
                        const char *const *column, int64_t k) {
    ow_i8_prefetch_step(&tile->prefetch);
    OW_UNROLL
    for (int i = 0; i < OW_CACHE_LINE; i += CHUNK)
        dot_chunk(sum, rows, tile->a, tile->a_stride, column, k + i, CHUNK);
}

/* From k to the end of the row. */
OW_INLINE void add_dots(vi sum[][DOT_COLUMNS], ow_i8_tile *tile, int rows,
                        const char *const *column, int64_t k) {
    for (; k + OW_CACHE_LINE <= tile->depth; k += OW_CACHE_LINE)
        dot_line(sum, tile, rows, column, k);
    for (; k < tile->depth; k += CHUNK)
        dot_chunk(sum, rows, tile->a, tile->a_stride, column, k, tile->depth - k);
}

OW_INLINE void dot_tile_of(const ow_i8_tile *given, int rows) {
    ow_i8_tile tile = *given;
    vi sum[DOT_ROWS][DOT_COLUMNS] = {{{0}}};
    const char *column[DOT_COLUMNS];
    find_columns(column, &tile);
    add_dots(sum, &tile, rows, column, 0);
    park_dots(sum, &tile, rows);
}

static void dot_tile(const ow_i8_tile *tile) {
    switch (ow_min(tile->rows, DOT_ROWS)) {
    case 1: dot_tile_of(tile, 1); break;
    case 2: dot_tile_of(tile, 2); break;
    case 3: dot_tile_of(tile, (int)ow_min(3, DOT_ROWS)); break;
    case 4: dot_tile_of(tile, (int)ow_min(4, DOT_ROWS)); break;
    case 5: dot_tile_of(tile, (int)ow_min(5, DOT_ROWS)); break;
    default: dot_tile_of(tile, DOT_ROWS); break;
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
        for (int64_t k = 0; k < tile.depth; k += CHUNK) {
            if (k % (4 * OW_CACHE_LINE) == 0)
                ow_i8_prefetch_step(&prefetch);
            const vi plain = vi_load_bytes(b + k, tile.depth - k);
            dot_step(sum, 1, c, 1, tile.a + PARTS * k, 0, &plain);
        }
    }
    park_dots(sum, &tile, 1);
}

/* ---- Sweeps ---- */

/* CHUNK columns, of which `columns` exist, over `depth` k. */
OW_INLINE void sweep_chunk(const ow_i8_tile *tile, int rows, int column, int columns,
                           int64_t depth) {
    const char *a = tile->a - PARTS * tile->k;
    vi sum[SWEEP_ROWS][OW_I8_GROUP];
    int32_t *partial[OW_I8_GROUP];
    OW_UNROLL
    for (int v = 0; v < OW_I8_GROUP; v++) {
        const int first = v * VF_LANES < columns ? v * VF_LANES : 0;
        partial[v] = tile->partial + (column + first - first % NR) * rows + first % NR;
        OW_UNROLL
        for (int r = 0; r < rows; r++)
            sum[r][v] =
                tile->is_first ? vi_splat(tile->row[r].start) : vi_load(partial[v] + r * NR);
    }
    for (int64_t k = 0; k < depth; k += OW_I8_GROUP) {
        vi groups[OW_I8_GROUP];
        OW_UNROLL
        for (int i = 0; i < OW_I8_GROUP; i++) {
            const char *b = tile->b + ow_min(k + i, depth - 1) * tile->b_stride + column;
            if (!IS_WIDE && column % OW_CACHE_LINE == 0)
                ow_prefetch((uintptr_t)b + (uintptr_t)(depth * tile->b_stride));
            groups[i] = stored(vi_load_bytes(b, columns));
        }
        interleave(groups);
        OW_UNROLL
        for (int i = 0; i < PARTS * rows; i++) {
            const vi group =
                load_group(a + i / PARTS * tile->a_stride + place_in_row(tile->k + k, i % PARTS));
            OW_UNROLL
            for (int v = 0; v < OW_I8_GROUP; v++)
                sum[i / PARTS][v] =
                    multiply_group(sum[i / PARTS][v], weights_of(groups[v], i % PARTS), group);
        }
    }
    OW_UNROLL
    for (int v = 0; v < OW_I8_GROUP; v++) {
        OW_UNROLL
        for (int r = 0; r < rows; r++)
            if (v * VF_LANES < columns)
                vi_store(partial[v] + r * NR, sum[r][v]);
    }
}

/* Each row of B is a stream, which goes on in the row that lies one sweep below. */
OW_INLINE void prefetch_along_rows(const ow_i8_tile *tile, int column) {
    const int64_t ahead = column + ow_min(OW_STREAM_LEAD, tile->columns);
    const int64_t wrap = ahead < tile->columns ? 0 : tile->depth * tile->b_stride - tile->columns;
    OW_UNROLL
    for (int i = 0; i < OW_I8_SWEEP_DEPTH; i++)
        ow_prefetch_near((uintptr_t)tile->b + (uintptr_t)(ahead + wrap + i * tile->b_stride));
}

/* The next sweep's rows of B, one after the other: as many lines as a chunk reads. */
OW_INLINE void prefetch_in_order(const ow_i8_tile *tile, uintptr_t *row, int *column) {
    OW_UNROLL
    for (int i = 0; i < OW_I8_SWEEP_DEPTH; i++) {
        ow_prefetch(*row + (uintptr_t)*column);
        *column += OW_CACHE_LINE;
        if (*column >= tile->columns) {
            *column = 0;
            *row += (uintptr_t)tile->b_stride;
        }
    }
}

OW_INLINE void sweep_of(const ow_i8_tile *given, int rows) {
    const ow_i8_tile tile = *given;
    int column = 0;
    uintptr_t next_row = (uintptr_t)tile.b + (uintptr_t)(tile.depth * tile.b_stride);
    for (int ahead = 0; tile.depth == OW_I8_SWEEP_DEPTH && column + CHUNK <= tile.columns;
         column += CHUNK) {
        if (IS_WIDE && tile.rows_are_streams)
            prefetch_along_rows(&tile, column);
        else if (IS_WIDE)
            prefetch_in_order(&tile, &next_row, &ahead);
        sweep_chunk(&tile, rows, column, CHUNK, OW_I8_SWEEP_DEPTH);
    }
    for (; column < tile.columns; column += CHUNK)
        sweep_chunk(&tile, rows, column, (int)ow_min(tile.columns - column, CHUNK), tile.depth);
}

static void sweep(const ow_i8_tile *tile) {
    switch (tile->rows) {
    case 1: sweep_of(tile, 1); break;
    case 2: sweep_of(tile, 2); break;
    case 3: sweep_of(tile, 3); break;
    default: sweep_of(tile, 4); break;
    }
}

#include "gemm/int8/tiles/block_body.h"

/* The fields of an ow_i8_tier that follow from the above. Streams suit narrow panels. Past two dot
 * tiles of rows, repacking costs less than reading A again for each few columns. */
#define OW_I8_BODY                                                                                 \
    .nr = NR, .mr = MR, .a_size = PARTS, .prepare_row = prepare_row,                               \
    .prepare_blocks = prepare_blocks,                                                              \
    .pack_row_major = IS_WIDE ? ow_i8_pack_row_major_avx512 : ow_i8_pack_row_major,                \
    .pack_column_major = IS_WIDE ? ow_i8_pack_column_major_avx512 : ow_i8_pack_column_major,       \
    .per_token = {.panel = panel_tile,                                                             \
                  .stream = NR == 16 ? stream_tile : NULL,                                         \
                  .spread = IS_WIDE ? spread_tile : NULL,                                          \
                  .dot = dot_tile,                                                                 \
                  .dots_in_order = IS_WIDE ? dots_in_order : NULL,                                 \
                  .dot_rows = DOT_ROWS,                                                            \
                  .most_dot_rows = 2 * DOT_ROWS},                                                  \
    .per_block = {.panel = block_panel_tile,                                                       \
                  .stream = NR == 16 ? block_stream_tile : NULL,                                   \
                  .dot = block_dot_tile,                                                           \
                  .dot_rows = BLOCK_DOT_ROWS,                                                      \
                  .most_dot_rows = IS_WIDE ? BLOCK_DOT_ROWS : 2 * BLOCK_DOT_ROWS},                 \
    .sweep = sweep, .sweep_rows = SWEEP_ROWS, .add_swept_block = add_swept_block

#endif
