#ifndef OW_OPS_INDEXER_TARGET_KERNEL_H
#define OW_OPS_INDEXER_TARGET_KERNEL_H

#include "generated/attention.h"
#include "ops/indexer/chosen.h"

/* A worker's scratch. */
typedef struct ow_indexer_target_task {
    ow_lightning_indexer_target args;
    ow_indexer_batch batch;
    ow_chosen chosen;
    ow_floats lse; /* [1, H] */
    float *shares; /* [topk] */
} ow_indexer_target_task;

typedef struct ow_indexer_target_kernel {
    void (*visit)(ow_indexer_target_task *task, const ow_indexer_token *token);
} ow_indexer_target_kernel;

OW_SIMD_DECLARE(ow_indexer_target_kernel, ow_indexer_target);

#endif
