/* The operands of the indexer's loss, of its gradient, or of the op that gives both. */
#ifndef OW_OPS_INDEXER_LOSS_CALL_H
#define OW_OPS_INDEXER_LOSS_CALL_H

#include "ops/indexer/tokens.h"

/* Tensors that the call lacks are NULL. Without `loss_grad`, it is 1. */
typedef struct ow_indexer_loss {
    ow_indexer_batch batch;
    const ow_view *w, *indices, *target, *loss_grad;
    const ow_view *loss, *softmax, *dq, *dk, *dw;
    int64_t topk;
} ow_indexer_loss;

ow_indexer_loss ow_indexer_loss_of(const ow_call *call);

#endif
