#include <inttypes.h>

#include "base/status.h"
#include "generated/rope.h"
#include "ops/ids.h"
#include "ops/rope/kernel.h"

ow_rotation ow_rotation_of(const ow_call *call) {
    const bool is_backward = call->op == &ow_rope_grad_op;
    const ow_view *from = ow_named_tensor(call, is_backward ? OW_ROPE_out_grad : OW_ROPE_input);
    const ow_view *cos = ow_named_tensor(call, OW_ROPE_cos);
    OW_ASSUME(from && cos);
    return (ow_rotation){
        .from = from,
        .to = ow_named_tensor(call, is_backward ? OW_ROPE_input_grad : OW_ROPE_out),
        .cos = cos,
        .sin = ow_named_tensor(call, OW_ROPE_sin),
        .position_ids = ow_named_tensor(call, OW_ROPE_position_ids),
        .length = from->rank > 2 ? from->shape[from->rank - 3] : 1,
        .heads = from->shape[from->rank - 2],
        .D = from->shape[from->rank - 1],
        .pairs = cos->shape[1],
        .is_interleaved = ow_named_attr(call, OW_ROPE_interleaved).integer,
        .is_backward = is_backward,
    };
}

opw_status ow_rotation_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_rotation op = ow_rotation_of(call);
    (void)shapes;
    if (op.pairs > op.D / 2)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`cos` must have a column for each pair, so at most %" PRId64
                       " for heads of %" PRId64 ", got %" PRId64,
                       op.D / 2, op.D, op.pairs);
    if (!op.position_ids && op.length > op.cos->shape[0])
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "without `position_ids`, `cos` must have a row for each of the %" PRId64
                       " tokens, got %" PRId64,
                       op.length, op.cos->shape[0]);
    return OPW_OK;
}

opw_status ow_rotation_check(const ow_call *call) {
    const ow_rotation op = ow_rotation_of(call);
    if (!op.position_ids)
        return OPW_OK;
    return ow_ids_check(op.position_ids, 0, op.cos->shape[0] - 1, call->op->info.name,
                        "position_ids");
}
