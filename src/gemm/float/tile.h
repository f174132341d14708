/* The float micro-kernels of one ISA tier, and the layouts that they read.
 *
 * They multiply 4-byte *words*: one f32, or two bf16 that are neighbours in k. A word of A is
 * broadcast, so its rows may lie anywhere. In a *panel* of B, the words of one k lie side by side.
 *
 * Both operands come as an ow_block whose columns go along k, so B comes transposed. `outer`
 * counts the rows of such a block: m for A, and n for B. */
#ifndef OW_GEMM_FLOAT_TILE_H
#define OW_GEMM_FLOAT_TILE_H

#include "gemm/prefetch.h"

enum {
    OW_WORD = 4,
    OW_LINE_WORDS = OW_CACHE_LINE / OW_WORD,
    /* Rows of a panel and of the sums are padded to a multiple of this many words. Micro-kernels
     * may read and write the padding. */
    OW_FLOAT_PADDING = 16,
    OW_FLOAT_MAX_DOT_COLUMNS = 4 /* which the dots of a single row take */
};

/* What the GEMM micro-kernel prefetches, a little for every OW_LINE_WORDS of k. */
typedef struct ow_float_prefetch {
    const char *a; /* of the next tile, like `sums`; NULL if both are in L2 already */
    const float *sums;
    ow_prefetch_cursor b; /* the next slice, before it is packed */
} ow_float_prefetch;

/* The arguments of the GEMM micro-kernel: up to mr rows of A times one panel. */
typedef struct ow_float_tile {
    int rows, columns;
    int64_t words; /* along k */
    const char *a;
    int64_t a_stride;
    const char *b;
    int64_t b_stride; /* from one word of k to the next */
    float *sums;
    int64_t sums_stride; /* in floats */
    bool accumulates;    /* else the sums start at 0 */
    ow_float_prefetch *prefetch;
} ow_float_tile;

/* Those of a GEMV: a few rows of dense words, padded with zeros, times columns of B in place. */
typedef struct ow_float_gemv {
    int rows;
    int64_t columns, depth;
    const char *a;
    int64_t a_stride;
    ow_block b; /* dense in k for dots, and in n for axpys */
    float *sums;
    int64_t sums_stride;
    bool accumulates;
} ow_float_gemv;

/* For each cache line that `dot` reads of column c, it prefetches the one at address + c * gap, and
 * then adds `advance` to the address. `dot_one_stream` prefetches as far ahead of what it reads as
 * `address` is of its first column: one address for each line. In each group of four lines, the
 * addresses are `gap` apart. */
typedef struct ow_float_dots {
    ow_float_gemv gemv;
    int64_t sums_spacing; /* from column to column, in floats */
    uintptr_t address;
    int64_t gap, advance;
} ow_float_dots;

typedef struct ow_float_tier {
    ow_isa isa;
    int word_depth; /* k in a word */
    int mr, nr, dot_rows, dot_columns;
    int macs_per_cycle; /* roughly, for planning */
    void (*gemm)(const ow_float_tile *tile);
    void (*dot)(const ow_float_dots *dots);  /* up to dot_rows x dot_columns */
    void (*axpy)(const ow_float_gemv *gemv); /* up to mr rows; distant rows of B are its streams */

    /* The GEMVs that read B in the order of memory; this dot takes one row. A tier has them only if
     * a vector is a whole cache line: with narrower ones, no core has been seen to prefer them. */
    void (*dot_one_stream)(const ow_float_dots *dots);
    void (*axpy_one_stream)(const ow_float_gemv *gemv);
} ow_float_tier;

OW_SIMD_DECLARE(ow_float_tier, ow_float_f32);
extern const ow_float_tier ow_float_avx512_bf16;

/* Turns `outer` x `depth` elements into words, padded with zeros to whole vectors: into rows that
 * are `stride` bytes apart (as_rows), or else into a panel with `stride` bytes per word of k. */
typedef struct ow_float_packer {
    void (*pack)(char *words, int64_t stride, bool as_rows, int word_depth, ow_block from,
                 int64_t outer, int64_t depth);
} ow_float_packer;

OW_SIMD_DECLARE(ow_float_packer, ow_float_pack);

#endif
