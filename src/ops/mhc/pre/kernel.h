/* mhc_pre_sinkhorn, mhc_head and their gradients. A *block* is up to 16 tokens, and a *slice* is
 * consecutive channels of one stream.
 *
 * Forward reads x from memory once:
 *
 *     for each block                a task
 *         for each slice            `project`: x into scratch, its squares, and its dots with phi
 *         `finish`                  adds the slices up; gates and Sinkhorn's steps, with the tokens
 *                                   along the lanes; then h_in, from an x that is still in cache
 *
 * With too few blocks for the threads, each slice is a task, and `finish` has a region of its own.
 * The sums have the same order either way.
 *
 * Backward reads it twice:
 *
 *     for each block                `differentiate`: x . h_in_grad, and back to the mixes
 *     for each slice                `spread`, a task
 *         for each few tokens       their terms of phi_grad, and their x_grad
 *
 * So one task adds up all tokens for its part of phi_grad, and there are no partial sums. */
#ifndef OW_OPS_MHC_PRE_KERNEL_H
#define OW_OPS_MHC_PRE_KERNEL_H

#include "ops/mhc/pre/call.h"
#include "ops/mhc/streams.h"

enum { OW_MHC_BLOCK = OW_LINE_FLOATS };

typedef struct ow_mhc_job {
    ow_mhc_pre op;
    int64_t width, slices; /* the most channels of a slice, and the slices of a stream */

    /* Backward, from `differentiate`. The matrices have a column for each token. */
    ow_floats factors, pre; /* R and n rows; see backward.simd.c */
    float *along;
    double *sums; /* [blocks, R + 3]: of bias_grad and alpha_grad */
} ow_mhc_job;

/* What a direction does not need is NULL. The kernels know the types, which depend on the ISA. */
typedef struct ow_mhc_scratch {
    /* Vectors, with a token in each lane. */
    void *mixes, *gates, *grads; /* [R] */
    void *matrix, *divisors;     /* [n, n] and [steps, n] */

    ow_floats x, phi; /* `project`: a slice of a block, and of phi unless that is dense */
    void *phi_entries, *factors; /* `spread`: a slice of phi and phi_grad; R cache lines */
} ow_mhc_scratch;

typedef struct ow_mhc_slice {
    int64_t stream, channel, width;
} ow_mhc_slice;

static inline ow_mhc_slice ow_mhc_slice_at(const ow_mhc_job *job, int64_t index) {
    const int64_t channel = index % job->slices * job->width;
    return (ow_mhc_slice){index / job->slices, channel, ow_min(job->width, job->op.C - channel)};
}

static inline ow_span ow_mhc_slice_of(const ow_view *streams, int64_t token, ow_mhc_slice slice) {
    return ow_span_from(ow_matrix_row(ow_matrix_of(streams, token), slice.stream), slice.channel);
}

/* The columns of phi or its gradient that belong to a slice. */
static inline ow_block ow_mhc_columns(const ow_view *phi, ow_mhc_slice slice, int64_t C) {
    return ow_block_from((ow_block){phi->data, phi->dtype, phi->stride[0], phi->stride[1]}, 0,
                         slice.stream * C + slice.channel);
}

static inline int64_t ow_mhc_tokens_in(const ow_mhc_pre *op, int64_t block) {
    return ow_min(OW_MHC_BLOCK, op->tokens - block * OW_MHC_BLOCK);
}

/* The floats in a slice's sums [R + 1, OW_MHC_BLOCK]. The last row has the squares. */
static inline int64_t ow_mhc_slice_sums(const ow_mhc_pre *op) {
    return (op->R + 1) * OW_MHC_BLOCK;
}

/* `sums` has those of all slices of the block. */
typedef struct ow_mhc_forward_kernels {
    void (*project)(const ow_mhc_job *job, const ow_mhc_scratch *scratch, int64_t block,
                    int64_t slice, float *sums);
    void (*finish)(const ow_mhc_job *job, const ow_mhc_scratch *scratch, int64_t block,
                   const float *sums);
} ow_mhc_forward_kernels;

typedef struct ow_mhc_backward_kernels {
    void (*differentiate)(const ow_mhc_job *job, const ow_mhc_scratch *scratch, int64_t block);
    void (*spread)(const ow_mhc_job *job, const ow_mhc_scratch *scratch, int64_t slice);
} ow_mhc_backward_kernels;

OW_SIMD_DECLARE(ow_mhc_forward_kernels, ow_mhc_forward);
OW_SIMD_DECLARE(ow_mhc_backward_kernels, ow_mhc_backward);

#endif
