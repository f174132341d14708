/* The inner loops of the gate and of the router's losses. */
#ifndef OW_OPS_MOE_GATE_KERNEL_H
#define OW_OPS_MOE_GATE_KERNEL_H

#include "simd/blocks.h"

/* The scorings write up to this many floats, the widest vector, past the last logit. */
enum { OW_SCORES_PADDING = 16 };

/* Each scoring turns a token's logits into scores, in place. */
typedef struct ow_scorer {
    void (*softmax)(float *logits, int64_t count);
    void (*sigmoid)(float *logits, int64_t count);
    void (*sqrt_softplus)(float *logits, int64_t count);
    /* A lower bound, usually tight, of the k-th largest value. NaN counts as infinity. */
    float (*threshold)(const float *values, int64_t count, int64_t k);
} ow_scorer;

OW_SIMD_DECLARE(ow_scorer, ow_moe_scores);

/* A task of the router. The losses are summed by task, so this fixes their bits. */
enum { OW_ROUTER_TASK_TOKENS = 16 };

typedef struct ow_losses {
    double balance, z;
} ow_losses;

/* Up to a task's tokens. With p a token's softmax:
 *
 *     balance = load . p        z = logsumexp^2
 *     logits_grad = p * (grad.balance * (load - balance) + 2 * grad.z * logsumexp) */
typedef struct ow_loss_batch {
    ow_block logits, logits_grad; /* the latter has no data in the forward op */
    int64_t tokens, experts;
    const float *load; /* zeros fill its last cache line */
    ow_losses grad;
    ow_floats scratch; /* [tokens, experts] */
} ow_loss_batch;

typedef struct ow_loss_kernel {
    void (*add)(ow_losses *sum, const ow_loss_batch *batch);
} ow_loss_kernel;

OW_SIMD_DECLARE(ow_loss_kernel, ow_moe_losses);

#endif
