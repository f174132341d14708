/* The kernels of sparse attention. A token's heads share its keys, which are gathered a block at a
 * time and are the values too. The heads of a strip lie along the lanes of the scores:
 *
 *     forward    S' = K Q'    P' = exp(S' - top)    O = O * exp(old top - top) + P K
 *     backward   S' = K Q'    P' = exp(S' - lse)    dS' = P' * (K dO' - delta)
 *                dQ += dS K    dK = dS' Q + P' dO
 *
 * where ' transposes. So neither the keys nor a result need transposing. */
#ifndef OW_OPS_ATTENTION_SPARSE_KERNEL_H
#define OW_OPS_ATTENTION_SPARSE_KERNEL_H

#include "ops/attention/scratch.h"
#include "ops/attention/sparse/keys.h"

enum {
    OW_SPARSE_KEYS = 64, /* in a block */
    /* The rows of a transposed strip, which so spread over all sets of L1. */
    OW_SPARSE_SKEWED = OW_STRIP + OW_LINE_FLOATS
};

/* Up to OW_STRIP heads of one token. */
typedef struct ow_sparse_strip {
    int64_t b, query, head, count;
} ow_sparse_strip;

static inline ow_sparse_strip ow_sparse_strip_at(const ow_sparse_call *op, int64_t token,
                                                 int64_t head, int64_t most) {
    return (ow_sparse_strip){token / op->Sq, token % op->Sq, head, ow_min(op->H - head, most)};
}

/* A worker's scratch. */
typedef struct ow_sparse_task {
    const ow_sparse_call *op;
    const ow_attention_multiplier *multiplier;
    int64_t *spare_ids;
    ow_word_matrix keys;                 /* a block */
    ow_floats q, grad;                   /* Q' and dO' */
    ow_floats scores, grads, paired;     /* [keys, OW_STRIP] */
    float *top, *total;                  /* forward: [OW_STRIP] */
    float *lse, *delta;                  /* backward */
    ow_floats q_by_heads, grad_by_heads; /* Q and dO, as words along the heads */
    ow_floats q_sums;                    /* dQ */
} ow_sparse_task;

typedef struct ow_sparse_kernels {
    void (*attend)(const ow_sparse_task *task, ow_sparse_strip strip, ow_key_list keys,
                   ow_attention_sums sums);
    /* Merges the sums of `parts`, which lie `stride` rows apart, and writes out and softmax_lse. */
    void (*finish)(const ow_sparse_call *op, ow_sparse_strip strip, ow_attention_sums sums,
                   int64_t parts, int64_t stride);
    /* Writes the strip's q_grad, and its terms of sinks_grad [H]. Unless `key_terms` has no data,
     * a token's first strip writes a row of it for each key, and the others add to that. */
    void (*differentiate)(const ow_sparse_task *task, ow_sparse_strip strip, ow_key_list keys,
                          ow_floats key_terms, float *sink_terms);
} ow_sparse_kernels;

OW_SIMD_DECLARE(ow_sparse_kernels, ow_sparse_attention);

/* What both directions need. `task` has its op and its multiplier. */
void ow_sparse_lay_out(ow_sparse_task *task, ow_arena *arena);

/* Of a single thread, for one of the products. */
double ow_sparse_cycles(const ow_sparse_call *op, const ow_attention_multiplier *multiplier);

#endif
