/* The int8 micro-kernels of one ISA tier, and the layouts that they read.
 *
 * A *panel* is nr packed columns of B. It is a sequence of *groups* of 4 k, each of which holds 4
 * bytes of the first column, then 4 of the second, and so on. A is padded with zeros, so whatever
 * pads B does not matter.
 *
 * vpdpbusd multiplies unsigned by signed bytes, so x86 stores b + 128, and each accumulator starts
 * at its row's *compensation*, -128 * sum(row of A). Accumulators may wrap on the way; they end
 * exact because the true sum fits an int32.
 *
 * A row of A has one scale, or also one for each *scale block* of consecutive k. Then the int32
 * accumulators start anew in each scale block, and at its end go into float32 *totals*:
 *
 *     total = fma(float(accumulator), scale of the block, total)
 *
 * Every kernel takes the scale blocks in ascending order, so all give the same bits. */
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
    OW_I8_MAX_MR = 6,
    OW_I8_AVX2_MR = 5,
    OW_I8_MAX_NR = 64,
    OW_I8_DOT_COLUMNS = 4,
    OW_I8_GEMV_PANELS = 4,
    OW_I8_K_SPLITS = 8,
    OW_I8_AXPY_DEPTH = 8
};

/* XOR with this turns plain bytes into stored ones. */
#define OW_I8_OFFSETS (0x01010101u * OW_I8_OFFSET)

/* XOR with this turns stored bytes into b + 128, on any architecture. */
#define OW_I8_TO_UNSIGNED (0x01010101u * (128 ^ OW_I8_OFFSET))

/* One row of A and of the result. */
typedef struct ow_i8_row {
    char *out;
    float scale;
    int32_t compensation;
    const void *woven; /* the tile that starts at this row, if an ow_i8_weaver has taken it */
} ow_i8_row;

/* One scale block of a row. A row's table of these follows its elements. */
typedef struct ow_i8_block_scale {
    float scale;
    int32_t compensation;
} ow_i8_block_scale;

/* Each iteration of a micro-kernel prefetches address + i * gap for i < 4, or one line if gap is 0,
 * and then adds `advance` to the address. */
typedef struct ow_i8_prefetch {
    uintptr_t address;
    int64_t gap, advance;
} ow_i8_prefetch;

/* The arguments of a micro-kernel: rows x columns accumulators over k in [k, k + depth). */
typedef struct ow_i8_tile {
    int rows, columns;
    int64_t k, depth;
    const char *a; /* prepared rows, from k on */
    int64_t a_stride;
    int64_t scale_block;   /* 0, 64 or 128 */
    int64_t scales_offset; /* from `a` to the ow_i8_block_scale of k */
    const char *b;
    int64_t b_stride; /* between panels, or between the rows or columns of a plain B */
    ow_i8_prefetch prefetch;

    /* Holds the accumulators from one slice of k to the next, nr to a row. With scale blocks it
     * holds the totals instead, as the bits of floats. */
    int32_t *partial;
    bool is_first, is_last; /* slice of k */

    /* For the epilogue. */
    const ow_i8_row *row;
    const float *scale, *bias; /* nr of each */
    int64_t out_offset;        /* from row->out to the first column */
    opw_dtype out_dtype;
} ow_i8_tile;

typedef void ow_i8_micro_kernel(const ow_i8_tile *tile);

/* The micro-kernels for one way to scale A. Only `gemm` is required, and only it has an epilogue;
 * the others are GEMVs, for so few rows that memory is the bound, and end in `partial`. */
typedef struct ow_i8_micro_kernels {
    /* Up to mr rows times one panel. */
    ow_i8_micro_kernel *gemm;

    /* One row times up to OW_I8_GEMV_PANELS narrow panels over all of k, each panel a stream. */
    ow_i8_micro_kernel *gemv_panels;

    /* Up to mr rows times one whole wide panel, whose depth is cut into OW_I8_K_SPLITS streams of
     * whole groups. */
    ow_i8_micro_kernel *gemv_split_k;

    /* Up to `dot_rows` rows times up to OW_I8_DOT_COLUMNS columns of a column-major B, over all of
     * k. It ends in a horizontal sum, so past `max_dot_rows` in a task, packing B is cheaper. */
    ow_i8_micro_kernel *dot;
    ow_i8_micro_kernel *dot_one_stream; /* the same for one row, a column after another */
    int dot_rows, max_dot_rows;

    /* Up to the tier's `axpy_rows` rows times OW_I8_AXPY_DEPTH rows of a row-major B, each a
     * stream, across any number of columns. `partial` has rows x nr for each nr of them. */
    ow_i8_micro_kernel *axpy;
} ow_i8_micro_kernels;

/* Packs `depth` k of one panel from a plain matrix, whose other axis has stride 1. */
typedef void ow_i8_packer(char *panel, const char *b, int64_t stride, int64_t depth, int columns,
                          int nr);

/* A tile's rows of int8, padded but not yet prepared. */
typedef struct ow_i8_raw_tile {
    char *a;
    int64_t a_stride, scales_offset;
    ow_i8_row *row;
    int count;
    int64_t depth, scale_block;
} ow_i8_raw_tile;

/* A faster `gemm` that suits most values of A, and reads a tile's rows woven into one stream. */
typedef struct ow_i8_weaver {
    int64_t (*tile_bytes)(int64_t depth);
    /* Returns false if the values do not suit it. Otherwise it has also set the compensations. */
    bool (*weave)(void *woven, const ow_i8_raw_tile *rows);
    ow_i8_micro_kernel *gemm, *scaled_gemm;
} ow_i8_weaver;

typedef struct ow_i8_tier {
    ow_isa isa;
    int mr, nr, axpy_rows;
    int a_size;         /* bytes per k in a prepared row */
    int macs_per_cycle; /* roughly, for planning */

    /* Turns a padded row of int8, in place, into what the micro-kernels read. Returns its
     * compensation. */
    int32_t (*prepare_row)(char *row, int64_t padded_depth);
    /* The same, with a compensation per scale block. It may write up to a multiple of 4 of them. */
    void (*prepare_blocks)(char *row, int64_t padded_depth, int64_t scale_block,
                           ow_i8_block_scale *blocks);
    ow_i8_packer *pack_row_major, *pack_column_major;

    ow_i8_micro_kernels per_token, per_block;
    const ow_i8_weaver *weaver; /* or NULL */

    /* `axpy`, prefetching B in the order of memory. A tier has it only if a vector is a whole cache
     * line: with narrower ones, no core has been seen to prefer it. */
    ow_i8_micro_kernel *axpy_one_stream;
    /* Scales what `axpy` has summed over the scale block at `k`, and adds it to the totals. */
    void (*add_scale_block)(const ow_i8_tile *tile, const int32_t *sums);
} ow_i8_tier;

extern const ow_i8_tier ow_i8_portable, ow_i8_avx2, ow_i8_avx2_vnni, ow_i8_avx512,
    ow_i8_avx512_vnni, ow_i8_neon, ow_i8_neon_dotprod, ow_i8_neon_i8mm;
extern const ow_i8_weaver ow_i8_weaver_avx2;

ow_i8_packer ow_i8_pack_row_major, ow_i8_pack_column_major; /* for any nr that 16 divides */
ow_i8_packer ow_i8_pack_row_major_avx512, ow_i8_pack_column_major_avx512; /* for nr = 64 */

OW_INLINE void ow_i8_prefetch_issue(ow_i8_prefetch *prefetch) {
    ow_prefetch(prefetch->address);
    if (prefetch->gap) {
        ow_prefetch(prefetch->address + (uintptr_t)prefetch->gap);
        ow_prefetch(prefetch->address + (uintptr_t)prefetch->gap * 2);
        ow_prefetch(prefetch->address + (uintptr_t)prefetch->gap * 3);
    }
    prefetch->address += (uintptr_t)prefetch->advance;
}

#endif
