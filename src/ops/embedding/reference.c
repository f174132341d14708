#include "base/element.h"
#include "generated/embedding.h"
#include "reference/dense.h"
#include "reference/groups.h"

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

static void look_up_groups(const void *job, int64_t t, double *scratch) {
    const ow_group_embedding *op = job;
    const ow_reference_groups matrix = ow_reference_groups_of(op->packed, 0);
    const int64_t D = op->embedding_dim;
    ow_reference_dequantize(scratch, &matrix, ow_view_index(op->ids, t), true, scratch + D);
    for (int64_t d = 0; d < D; d++)
        ow_set(op->out, t * D + d,
               ow_round_to(OPW_FLOAT32, (float)op->scale * ow_round_to(op->out_dtype, scratch[d])));
}

opw_status ow_group_embedding_reference(const ow_call *call) {
    const ow_group_embedding op = ow_group_embedding_operands(call);
    return ow_dense_each(call, op.ids->numel, 3 * op.embedding_dim, look_up_groups, &op);
}
