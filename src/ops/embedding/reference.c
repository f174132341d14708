#include "base/element.h"
#include "generated/embedding.h"
#include "reference/dense.h"

opw_status ow_embedding_reference(const ow_call *call) {
    const ow_embedding op = ow_embedding_operands(call);
    for (int64_t i = 0; i < op.out->numel; i++) {
        const double value = ow_get(op.weight, ow_view_index(op.input, i / op.D) * op.D + i % op.D);
        ow_set(op.out, i, ow_round_to(OPW_FLOAT32, (float)op.scale * value));
    }
    return OPW_OK;
}

static opw_status add_gradients(const ow_call *call) {
    const ow_embedding_grad op = ow_embedding_grad_operands(call);
    for (int64_t i = 0; i < op.out_grad->numel; i++) {
        const int64_t id = ow_view_index(op.input, i / op.D);
        if (id != op.padding_idx && id - op.V != op.padding_idx)
            ow_add(op.weight_grad, id * op.D + i % op.D, op.scale * ow_get(op.out_grad, i));
    }
    return OPW_OK;
}

opw_status ow_embedding_grad_reference(const ow_call *call) {
    return ow_dense_accumulate(call, add_gradients);
}
