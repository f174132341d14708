/* The kernels of attention.
 *
 * A strip's rows lie along the lanes, so its softmax needs no sum across lanes, and the keys and
 * values are the operands that are broadcast, which need no transposing. For each block of keys:
 *
 *     forward    S' = K Q'    P' = exp(S' - top)    O' = O' * exp(old top - top) + V' P'
 *     backward   S' = K Q'    P' = exp(S' - lse)    dS' = P' * (V dO' - delta)
 *                dV += P' dO    dK += dS' Q    dQ' += K' dS'
 *
 * where ' transposes. Too few rows to fill the lanes take dots and axpys on the keys in place. */
#ifndef OW_OPS_ATTENTION_DENSE_KERNEL_H
#define OW_OPS_ATTENTION_DENSE_KERNEL_H

#include "ops/attention/dense/tiles.h"
#include "ops/attention/scratch.h"

enum {
    OW_FEW_ROWS = 12,
    OW_SEGMENT = 256,     /* the keys that few rows take at a time */
    OW_FORWARD_KEYS = 96, /* in a block; its scores take 24 KiB */
    OW_BACKWARD_KEYS = 64
};

typedef struct ow_attention_strip {
    ow_attention_rows rows;
    ow_positions seen;
    float *queries;     /* [OW_STRIP]: each row's, less the first row's */
    float *top, *total; /* forward: the largest score, and the sum of exp(score - top) */
    float *lse, *delta; /* backward */
    ow_floats q, grad;  /* Q' and dO' */
    ow_floats sums;     /* O' or dQ' */
    ow_floats q_by_rows, grad_by_rows; /* Q and dO, as words along the rows */
} ow_attention_strip;

/* A worker's scratch. */
typedef struct ow_attention_task {
    const ow_attention_call *op;
    const ow_attention_multiplier *multiplier;
    int64_t key_words, value_words;          /* of a row */
    ow_word_matrix k, v;                     /* a block */
    ow_floats rows;                          /* [OW_STRIP, D or Dv], on their way in or out */
    ow_floats scores, grads, slopes, paired; /* [keys, OW_STRIP] */
    ow_floats terms, terms_by_rows;          /* bias and mask: the same, and transposed */
    ow_floats k_sums, v_sums, bias_sums;     /* backward, for the task's keys */
    ow_floats few_scores;                    /* [OW_FEW_ROWS + 1, OW_SEGMENT] */
    ow_attention_strip strip[OW_MAX_STRIPS];
} ow_attention_task;

typedef void ow_attention_kernel(ow_attention_task *task, const ow_attention_rows *tile,
                                 ow_positions keys, ow_attention_sums sums);

typedef struct ow_attention_forward {
    ow_attention_kernel *attend;
    /* Merges the sums of `parts`, which lie `stride` rows apart, and writes out and lse. */
    void (*finish)(const ow_attention_call *op, const ow_attention_rows *tile,
                   ow_attention_sums sums, int64_t parts, int64_t stride);
} ow_attention_forward;

typedef struct ow_attention_few {
    ow_attention_kernel *attend; /* the channels of k and v must be dense */
} ow_attention_few;

enum { OW_WANTS_Q = 1, OW_WANTS_KV = 2, OW_WANTS_BIAS = 4 };

typedef struct ow_attention_backward {
    /* Writes the tile's q_grad, or adds to the task's sums, whose first row is for keys.first. That
     * is a multiple of OW_BACKWARD_KEYS. The bias takes a single strip. */
    void (*differentiate)(ow_attention_task *task, const ow_attention_rows *tile, ow_positions keys,
                          int wants);
    float (*delta)(const ow_attention_call *op, const ow_attention_sequence *s, int64_t query,
                   int64_t head);
} ow_attention_backward;

OW_SIMD_DECLARE(ow_attention_forward, ow_attention_forward_kernel);
OW_SIMD_DECLARE(ow_attention_few, ow_attention_few_kernel);
OW_SIMD_DECLARE(ow_attention_backward, ow_attention_backward_kernel);

/* ---- For both plans ---- */

/* The strips of a tile: as many as fit half of L2 at `bytes` each, while `threads` have several
 * tasks each. */
int ow_attention_strips(const ow_attention_call *op, const ow_cpu *cpu, int64_t bytes, int threads);

/* Roughly the pairs of a row and a key that it sees. */
double ow_attention_pairs(const ow_attention_call *op);

/* What both directions need. `task` has its op and its multiplier. */
void ow_attention_lay_out(ow_attention_task *task, ow_arena *arena, int strips, int64_t keys);

#endif
