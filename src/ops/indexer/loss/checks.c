#include "base/status.h"
#include "generated/attention.h"
#include "ops/indexer/loss/call.h"

/* It has another name in the op that follows CANN. */
static const ow_view *gradient_of(const ow_call *call, int input, int other_name) {
    const ow_view *gradient = ow_named_gradient(call, input);
    return gradient ? gradient : ow_named_tensor(call, other_name);
}

ow_indexer_loss ow_indexer_loss_of(const ow_call *call) {
    const ow_view *indices = &call->tensor[3];
    return (ow_indexer_loss){
        ow_indexer_batch_of(call),
        .w = &call->tensor[2],
        .indices = indices,
        .target = &call->tensor[4],
        .loss_grad = ow_named_gradient(call, OW_ATTENTION_loss),
        .loss = ow_named_tensor(call, OW_ATTENTION_loss),
        .softmax = ow_named_tensor(call, OW_ATTENTION_softmax_out),
        .dq = gradient_of(call, OW_ATTENTION_q, OW_ATTENTION_dq),
        .dk = gradient_of(call, OW_ATTENTION_k, OW_ATTENTION_dk),
        .dw = gradient_of(call, OW_ATTENTION_w, OW_ATTENTION_dw),
        .topk = indices->shape[3],
    };
}

opw_status ow_indexer_loss_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_indexer_loss op = ow_indexer_loss_of(call);
    (void)shapes;
    return ow_indexer_batch_infer(&op.batch, call);
}

opw_status ow_indexer_loss_check(const ow_call *call) {
    const ow_indexer_loss op = ow_indexer_loss_of(call);
    OW_TRY(ow_indexer_batch_check(&op.batch, call));
    return ow_indexer_check_indices(&op.batch, call, op.indices);
}
