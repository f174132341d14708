/* What a tier supplies to the int8 engine.
 *
 * B reaches a register tile as a *panel* of `nr` columns. Each group of 4 k holds 4 bytes
 * of the first column, then 4 of the second, and so on. On x86, bytes are stored as b + 128,
 * since vpdpbusd multiplies unsigned by signed, and each sum starts at -128 * sum(row of A) to make
 * up for it. Sums may wrap on the way; they end exact because the true sum fits an int32.
 * A is padded with zeros, so whatever pads B does not matter.
 *
 * A row of A has one scale, or also one for each *scale block* of consecutive k. Then the int32
 * sums begin anew in each block, and at its end go into float32 totals:
 *
 *     total = fma(float(sum), block's scale, total)
 *
 * Every kernel takes the blocks in ascending order, so all give the same bits. */
#ifndef OW_GEMM_INT8_TILE_H
#define OW_GEMM_INT8_TILE_H

#include "machine/cpu.h"

enum {
    OW_I8_GROUP = 4,
#ifdef __aarch64__
    OW_I8_OFFSET = 0,
#else
    OW_I8_OFFSET = 128,
#endif
    OW_I8_ROW_PADDING = 64, /* a row of A is padded to a multiple of this many k */
    OW_I8_MAX_NR = 64,
    OW_I8_MAX_MR = 6,
    OW_I8_DOT_COLUMNS = 4,
    OW_I8_STREAMS = 4,
    OW_I8_STRETCHES = 8,
    OW_I8_SWEEP_DEPTH = 8
};

/* Plain bytes xor this are stored ones. */
#define OW_I8_OFFSETS (0x01010101u * OW_I8_OFFSET)

/* Stored bytes xor this are b + 128 on any architecture. */
#define OW_I8_TO_UNSIGNED (0x01010101u * (128 ^ OW_I8_OFFSET))

/* One row of A and of the result. */
typedef struct ow_i8_row {
    char *out;
    float scale;
    int32_t start; /* of its sums */
} ow_i8_row;

/* One scale block of a row. A row's table of these follows its codes. */
typedef struct ow_i8_block_scale {
    float scale;
    int32_t start; /* of its sums */
} ow_i8_block_scale;

/* Lines to prefetch in the shadow of the arithmetic. Each step of a tile's loop asks for
 * address + i * gap, i < 4, or for one line if gap is 0; then address moves on by `step`. */
typedef struct ow_i8_prefetch {
    uintptr_t address;
    int64_t gap, step;
} ow_i8_prefetch;

typedef struct ow_i8_tile {
    int rows, columns;
    int64_t k, depth;
    const char *a; /* prepared rows, from k on */
    int64_t a_stride;
    int64_t scale_block; /* 0, 64 or 128 */
    int64_t scales_at;   /* from `a` to the ow_i8_block_scale of k */
    const char *b;
    int64_t b_stride; /* of plain B for a dot tile or a sweep, or else between panels */
    ow_i8_prefetch prefetch;
    bool rows_are_streams; /* a sweep prefetches along its rows of B, not the next ones in order */

    /* When k is cut, sums wait between the pieces in `partial`, nr to a row. With scale
     * blocks it always holds the totals, as the bits of floats. */
    int32_t *partial;
    bool is_first, is_last;

    const ow_i8_row *row;
    const float *scale, *bias; /* nr of each */
    int64_t out_offset;        /* from row->out to the first column */
    opw_dtype out_dtype;
} ow_i8_tile;

/* Makes `depth` k of one panel from a plain matrix, whose other axis has stride 1. */
typedef void ow_i8_packer(char *panel, const char *b, int64_t stride, int64_t depth, int columns,
                          int nr);

/* The tiles for one way to scale A. */
typedef struct ow_i8_tiles {
    /* Rows times a panel; on the last piece of k, scales and stores the result. */
    void (*panel)(const ow_i8_tile *tile);

    /* Optional, for CPUs that read memory faster as several streams than as one. A single row times
     * the panels of `columns`, at most OW_I8_STREAMS, over all of k, into `partial`. */
    void (*stream)(const ow_i8_tile *tile);

    /* Optional, to the same end where panels are wide. Rows times one whole panel, whose depth is
     * cut into OW_I8_STRETCHES streams of whole groups, into `partial`. The next panel is b_stride
     * on. */
    void (*spread)(const ow_i8_tile *tile);

    /* Optional. Up to `dot_rows` rows times up to OW_I8_DOT_COLUMNS columns of plain column-major
     * B, over all of k, into `partial`. It needs no packing, but ends in a sum across each vector,
     * so past `most_dot_rows` in a task, packing is cheaper. */
    void (*dot)(const ow_i8_tile *tile);
    void (*dots_in_order)(const ow_i8_tile *tile); /* optional: one row, a column at a time */
    int dot_rows, most_dot_rows;
} ow_i8_tiles;

typedef struct ow_i8_tier {
    ow_isa isa;
    int nr, mr;
    int a_size;         /* bytes per k in a prepared row */
    int macs_per_cycle; /* roughly, for planning */

    /* Turns a padded row of int8 into what the tiles read, in place; returns the row's start. */
    int32_t (*prepare_row)(char *row, int64_t padded_depth);
    /* The same, but it sets the start of each scale block. It may write up to a multiple of 4. */
    void (*prepare_blocks)(char *row, int64_t padded_depth, int64_t scale_block,
                           ow_i8_block_scale *blocks);
    ow_i8_packer *pack_row_major, *pack_column_major;

    ow_i8_tiles per_token, per_block;

    /* Optional. Rows times a few k of plain row-major B, across any number of columns, into
     * `partial` (rows x nr for each panel). Prefetches what follows. */
    void (*sweep)(const ow_i8_tile *tile);
    int sweep_rows;
    /* Scales what sweeps have summed over the scale block at `k`, and adds it to `partial`. */
    void (*add_swept_block)(const ow_i8_tile *tile, const int32_t *sums);
} ow_i8_tier;

extern const ow_i8_tier ow_i8_portable, ow_i8_avx2, ow_i8_avx2_vnni, ow_i8_avx512,
    ow_i8_avx512_vnni, ow_i8_neon, ow_i8_neon_dotprod, ow_i8_neon_i8mm;

/* For any tier whose panel width is a multiple of 16. */
ow_i8_packer ow_i8_pack_row_major, ow_i8_pack_column_major;
ow_i8_packer ow_i8_pack_row_major_avx512, ow_i8_pack_column_major_avx512; /* for a width of 64 */

OW_INLINE void ow_i8_prefetch_step(ow_i8_prefetch *prefetch) {
    ow_prefetch(prefetch->address);
    if (prefetch->gap) {
        ow_prefetch(prefetch->address + (uintptr_t)prefetch->gap);
        ow_prefetch(prefetch->address + (uintptr_t)prefetch->gap * 2);
        ow_prefetch(prefetch->address + (uintptr_t)prefetch->gap * 3);
    }
    prefetch->address += (uintptr_t)prefetch->step;
}

#endif
