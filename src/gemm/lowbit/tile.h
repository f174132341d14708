/* The micro-kernels on low-bit matrices (matrix.h), and the rows of A that they read.
 *
 * The integer ones cut A into *scale blocks*, each with int8 codes q and a scale. Weights enter as
 * unsigned bytes u, so an accumulator starts at -zero * sum(q), and a block ends in
 *
 *     total = fma(float(sum of q * (u - zero)) * scale of the weights, scale of the block, total)
 *
 * Every kernel takes the blocks in ascending order, so all give the same bits.
 *
 * u4 weights are *narrow* if no |value - zero| exceeds the tier's `offset`, which is 128 with VNNI
 * and otherwise 15. Without VNNI, x86 multiplies those as bytes and adds the products in int16.
 * That may wrap on the way, but a *run* of 32 k ends exact: each half of a lane has 16 terms of at
 * most 15 * 127. Other weights are *wide*, and cost it twice the instructions. */
#ifndef OW_GEMM_LOWBIT_TILE_H
#define OW_GEMM_LOWBIT_TILE_H

#include "gemm/lowbit/matrix.h"
#include "simd/dispatch.h"

enum {
    OW_LOWBIT_NARROW = 15,
    OW_LOWBIT_FEW_ROWS = 4, /* the most that a GEMV takes */
    OW_LOWBIT_STREAMS = 4   /* the panels that a GEMV of one row reads side by side */
};

/* The rows of a tile are one stream. For each run it has one of these for each row, and then for
 * each 16 k the codes of each row. Where sums are int32, a run is a whole scale block. */
typedef struct ow_lowbit_run {
    float scale;
    int16_t sums[2]; /* -sum(q) over the first two of every four k, and over the other two */
} ow_lowbit_run;

/* A GEMV prefetches its own streams. A single one goes through `mask`, which can thin that out.
 * Unless `advance` is 0, a blocked kernel prefetches two lines at address + p * gap for each of its
 * panels and every 16 k, and then adds `advance` to the address. */
typedef struct ow_lowbit_prefetch {
    uintptr_t mask, address;
    int64_t gap, advance;
} ow_lowbit_prefetch;

/* The arguments of a micro-kernel: a few rows times one or several panels, over `depth` k. */
typedef struct ow_lowbit_tile {
    int rows, panels;
    int64_t depth;
    const char *a;
    int64_t a_stride; /* of rows of floats */
    const ow_lowbit_matrix *matrix;
    ow_lowbit_cursor b; /* in the first panel */
    int64_t b_stride;   /* from panel to panel */
    ow_lowbit_prefetch prefetch;
    float *totals;
    int64_t totals_stride, totals_gap; /* from row to row and from panel to panel, in floats */
    bool accumulates;                  /* else the totals start at 0 */
} ow_lowbit_tile;

/* `panels` is 1 or the tier's. In a GEMV of one row, it is 1 or OW_LOWBIT_STREAMS. */
typedef void ow_lowbit_micro_kernel(const ow_lowbit_tile *tile);

typedef struct ow_lowbit_tier {
    ow_isa isa;
    int mr, panels; /* of a tile */
    int offset;     /* narrow weights are expanded to value - zero + offset, others with 128 */
    int narrow_run; /* the most k of a run with narrow weights */
    int wide_size;  /* bytes of A per k with other weights. 2: int16, in the order 0, 2, 1, 3 */

    /* Turns `depth` k of a u4 panel into a u8 one, with float32 scales for each scale block and
     * `offset` for every zero. Its lines, those of scales too, lie `line_stride` apart. */
    void (*expand)(char *to, int64_t line_stride, const ow_lowbit_matrix *matrix,
                   ow_lowbit_cursor from, int64_t depth, int offset);

    ow_lowbit_micro_kernel *gemv;        /* few rows times narrow u4 or any u8, in place */
    ow_lowbit_micro_kernel *gemm_narrow; /* mr rows times expanded panels, whose lines alternate */
    ow_lowbit_micro_kernel *gemm_wide;   /* mr rows times any u8 */
} ow_lowbit_tier;

extern const ow_lowbit_tier ow_lowbit_portable, ow_lowbit_avx2, ow_lowbit_avx2_vnni,
    ow_lowbit_avx512, ow_lowbit_avx512_vnni, ow_lowbit_neon, ow_lowbit_neon_dotprod;

/* The float path, for weights of every kind. */
typedef struct ow_lowbit_widener {
    int panels; /* of a tile with several rows */

    /* Few rows of float32, padded with zeros, times panels in place. */
    ow_lowbit_micro_kernel *few_rows;

    /* to[i * stride + c] = (value - zero) * scale * factors[c], for `depth` k of a panel. `factors`
     * are float32 at any address, or NULL for ones. */
    void (*widen)(float *to, int64_t stride, const ow_lowbit_matrix *matrix, ow_lowbit_cursor from,
                  int64_t depth, const char *factors);

    /* totals = totals * factors + bias, over whole vectors, with one bit pattern for NaN. Either
     * may be NULL. */
    void (*finish)(float *totals, const char *factors, const float *bias, int64_t count);
} ow_lowbit_widener;

OW_SIMD_DECLARE(ow_lowbit_widener, ow_lowbit_widen);

#endif
