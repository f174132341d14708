/* The chunked scan of Mamba-2 and Mamba-3, and its gradient.
 *
 * A head carries a state M of [P, N] from chunk to chunk. Row i of a chunk has q[i] and k[i] of N
 * floats, v[i] of P, a log-decay a[i] <= 0, and two weights: gamma[i] in its own token's output,
 * and factor[i] in later ones. In Mamba-2 both are the step size Delta. In Mamba-3 factor[i]
 * includes the next token's half of the trapezoid, and so M is the state h plus that term. With c
 * the running sum of a, c_e its last value, and * elementwise:
 *
 *     W[i,j] = exp(c[i] - c[j]) factor[j]   for j in an earlier token than i,
 *              gamma[j] in the same token, and 0 in a later one
 *     y      = diag(exp(c)) q M^T + (W * q k^T) v
 *     M'     = exp(c_e) M + v^T diag(exp(c_e - c) * factor) k
 *
 * Forward (forward.simd.c):
 *
 *     for each sequence, group, block of heads, slice of P          a task
 *         for each chunk
 *             load Q and K; in Mamba-2 all heads share q k^T
 *             for each head of the block
 *                 y, the epilogue, M = M'
 *
 * Backward (backward.simd.c), where a slice is a range of each segment's chunks:
 *
 *     for each part of the sequences, group, block of heads, slice  a task
 *         for each segment of the part
 *             for each chunk up to the slice's last, and head: M = M', kept within the slice
 *             for each chunk after the slice, last first, and head: dM
 *             for each chunk of the slice, last first, and head: all gradients, then dM
 *     for each chunk: dQ and dK = the sum over the group's blocks   if there are several
 *     for each sequence and head: the deferred gradients            if Mamba-3 has slices
 *     the parameters' gradients = the sum over parts and sections */
#ifndef OW_OPS_MAMBA_SCAN_KERNEL_H
#define OW_OPS_MAMBA_SCAN_KERNEL_H

#include "gemm/float/small.h"
#include "ops/mamba/chunk.h"

enum { OW_MAX_BLOCK_HEADS = 16 };

typedef struct ow_scan_task ow_scan_task;

typedef struct ow_scan_kernels {
    /* Takes the task's heads through sequences [first, end). */
    void (*sequences)(ow_scan_task *task, int64_t first, int64_t end);
    /* Backward: stores dQ and dK for the chunks that start in tokens [first, end) of row b. */
    void (*sum_blocks)(ow_scan_task *task, int64_t b, int64_t first, int64_t end);
    /* Backward: stores the deferred gradients of the task's first head. */
    void (*finish_deferred)(ow_scan_task *task, int64_t sequence);
} ow_scan_kernels;

OW_SIMD_DECLARE(ow_scan_kernels, ow_scan_forward);
OW_SIMD_DECLARE(ow_scan_kernels, ow_scan_backward);

/* The plan's choices. Parts, sections and bundles fix the order of the backward pass's sums, so
 * they depend on the shape alone. Blocks and slices change no bit, and follow the threads. */
typedef struct ow_scan_tiling {
    const ow_scan_kernels *kernels;
    bool is_backward;
    int64_t chunk;         /* tokens */
    int64_t blocks, heads; /* a group has so many blocks, of at most so many heads */
    int64_t parts;         /* ranges of sequences */
    int64_t slices, width; /* `width` is a task's share of P */

    /* Backward. */
    int64_t sections;         /* ranges of a segment's chunks; a slice has an equal number */
    int64_t parameter_floats; /* of one head; each part and section sums their gradients */
    int64_t bundles;          /* ranges of a group's heads whose dQ and dK are summed first */
    bool has_partials;        /* whether blocks leave dQ and dK to `sum_blocks` */
    int64_t row_tasks;        /* of `sum_blocks`, for each row of the batch and group */
} ow_scan_tiling;

/* A block is a whole bundle, or else the bundle is *spread*: each of its heads is a block. */
static inline bool ow_scan_is_spread(const ow_scan_tiling *tiling) {
    return tiling->blocks > tiling->bundles;
}

/* Mamba-3's gradients of Angles, DT and Trap need terms of other chunks. If slices share the
 * segment, these are *deferred* until all tasks are done. */
static inline bool ow_scan_defers(const ow_scan *scan, const ow_scan_tiling *tiling) {
    return scan->is_mamba3 && tiling->slices > 1;
}

static inline int64_t ow_scan_task_count(const ow_scan *scan, const ow_scan_tiling *tiling) {
    return ow_capped_product(tiling->parts,
                             ow_capped_product(scan->G * tiling->blocks, tiling->slices));
}

/* The shared workspace of the backward pass. */
typedef struct ow_scan_shared {
    double *sums; /* [parts, H, sections, parameter_floats] */
    /* [blocks, b, G, S * R] rows of dQ, dK and, for spread heads of Mamba-2, dscores. */
    ow_floats partials;
    /* Deferred terms. */
    float *dfactor, *dgamma; /* [b, H, S] */
    float *dfactor_before;   /* [sequences, H]: of the token before the first */
    ow_floats dtheta;        /* [b, H, S] rows */
} ow_scan_shared;

struct ow_scan_task {
    ow_chunk chunk;
    ow_head heads[OW_MAX_BLOCK_HEADS];
    const ow_scan_tiling *tiling;
    int64_t block, slice;

    /* Backward. */
    const ow_scan_shared *shared;
    int64_t first_chunk, end_chunk; /* the slice of the current segment */
    int64_t section;
};

void ow_scan_lay_out_task(ow_scan_task *task, const ow_scan *scan, const ow_scan_tiling *tiling,
                          ow_arena *arena);
void ow_scan_lay_out_shared(ow_scan_shared *shared, const ow_scan *scan,
                            const ow_scan_tiling *tiling, ow_arena *arena);

#endif
