/* What a tier supplies to the float engine.
 *
 * Tiles multiply 4-byte *words*: one f32, or two bf16 that are neighbours in k. A word of A is
 * broadcast, so its rows may lie anywhere. The words of B lie side by side for each step of k.
 *
 * Both operands come as an ow_block whose columns run along k, so B comes transposed. `outer`
 * counts the rows of such a block. */
#ifndef OW_GEMM_FLOAT_TILE_H
#define OW_GEMM_FLOAT_TILE_H

#include "simd/blocks.h"

/* Rows of B and of the sums are padded to a multiple of this many words. Tiles may read and write
 * the padding. */
enum { OW_FLOAT_PADDING = 16, OW_WORD = 4 };

/* Runs of bytes to prefetch, a share at a time. */
typedef struct ow_walk {
    uintptr_t run;
    int64_t run_stride, run_bytes, runs_left, offset;
    int64_t lines; /* in a share */
} ow_walk;

/* Covers `outer` x `depth` elements in `shares`. It is empty unless one of the axes is dense. */
ow_walk ow_walk_over(ow_block matrix, int64_t outer, int64_t depth, int64_t shares);

/* Returns whether any lines are left. */
OW_INLINE bool ow_walk_on(ow_walk *walk, int64_t lines) {
    int64_t offset = walk->offset;
    for (; lines > 0 && walk->runs_left > 0; lines--) {
        ow_prefetch(walk->run + (uintptr_t)offset);
        offset += OW_CACHE_LINE;
        if (offset >= walk->run_bytes) {
            walk->run += (uintptr_t)walk->run_stride;
            walk->runs_left--;
            offset = 0;
        }
    }
    walk->offset = offset;
    return walk->runs_left > 0;
}

/* What a tile prefetches in the shadow of its arithmetic: the A and the sums of the next tile, and
 * a share of the next piece of B for every OW_FLOAT_CHUNK steps. */
typedef struct ow_float_ahead {
    const char *a; /* NULL if both are in L2 already */
    const float *sums;
    ow_walk b;
} ow_float_ahead;

enum { OW_FLOAT_CHUNK = OW_CACHE_LINE / OW_WORD };

typedef struct ow_float_tile {
    int rows, columns;
    int64_t steps;
    const char *a;
    int64_t a_stride;
    const char *b;
    int64_t b_step;
    float *sums;
    int64_t sums_stride; /* in floats */
    bool accumulates;
    ow_float_ahead *ahead;
} ow_float_tile;

/* A few rows of dense words, padded with zeros, times columns of B where they lie. */
typedef struct ow_float_strip {
    int rows;
    int64_t columns, depth;
    const char *a;
    int64_t a_stride;
    ow_block b; /* dense in k for dots, and in its columns for a sweep */
    float *sums;
    int64_t sums_stride;
    bool accumulates, likes_streams;
} ow_float_strip;

/* For each cache line that dots take from column c, they prefetch one at address + c * gap, and the
 * address goes on by `step`. Unless the CPU likes streams, a single row takes one column after
 * another, and `gap` is then that of ow_cpu_prefetch_gap. */
typedef struct ow_float_dots {
    ow_float_strip strip;
    int64_t sums_gap; /* from column to column, in floats */
    uintptr_t address;
    int64_t gap, step;
} ow_float_dots;

enum { OW_MOST_DOT_COLUMNS = 4 }; /* which dots on a single row have */

typedef struct ow_float_tier {
    ow_isa isa;
    int word_depth; /* k in a word */
    int mr, nr, dot_rows, dot_columns;
    int macs_per_cycle; /* roughly, for planning */
    void (*tile)(const ow_float_tile *tile);
    void (*dots)(const ow_float_dots *dots);    /* of up to dot_rows x dot_columns */
    void (*sweep)(const ow_float_strip *strip); /* of up to mr */
} ow_float_tier;

OW_SIMD_DECLARE(ow_float_tier, ow_float_f32);
extern const ow_float_tier ow_float_avx512_bf16;

/* Turns `outer` x `depth` elements into words, padded with zeros to whole vectors. Consecutive
 * rows (as_rows), or else consecutive steps, are `stride` bytes apart. */
typedef struct ow_float_packer {
    void (*pack)(char *words, int64_t stride, bool as_rows, int word_depth, ow_block from,
                 int64_t outer, int64_t depth);
} ow_float_packer;

OW_SIMD_DECLARE(ow_float_packer, ow_float_pack);

#endif
