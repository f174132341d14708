/* The kernel of the indexer's loss. For one token, with K its chosen entries and ' transposing:
 *
 *     X = K Q'        score = max(0, X) w        dw = max(0, X)' d
 *     dX = d w' where X > 0        dQ = dX' K        dK = dX Q */
#ifndef OW_OPS_INDEXER_LOSS_KERNEL_H
#define OW_OPS_INDEXER_LOSS_KERNEL_H

#include "ops/indexer/chosen.h"
#include "ops/indexer/loss/call.h"

/* A worker's scratch. */
typedef struct ow_indexer_loss_task {
    const ow_indexer_loss *op;
    ow_chosen chosen;
    ow_floats w, dw, dq;        /* [1, H], [1, H] and [H, D] */
    float *scores, *target, *y; /* [topk]; the scores become their gradients */
} ow_indexer_loss_task;

typedef struct ow_indexer_loss_kernel {
    /* Writes the token's results. If the op has dk, `dk` gets a row for each of task->chosen. */
    void (*visit)(ow_indexer_loss_task *task, const ow_indexer_token *token, ow_floats dk);
    void (*add_row)(float *sums, const float *row, int64_t count);
} ow_indexer_loss_kernel;

OW_SIMD_DECLARE(ow_indexer_loss_kernel, ow_indexer_kl);

#endif
