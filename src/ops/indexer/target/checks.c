#include "generated/attention.h"
#include "ops/indexer/tokens.h"

opw_status ow_lightning_indexer_target_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_indexer_batch batch = ow_indexer_batch_of(call);
    (void)shapes;
    return ow_indexer_batch_infer(&batch, call);
}

opw_status ow_lightning_indexer_target_check(const ow_call *call) {
    const ow_indexer_batch batch = ow_indexer_batch_of(call);
    return ow_indexer_check_indices(&batch, call,
                                    ow_lightning_indexer_target_operands(call).cmp_sparse_indices);
}
