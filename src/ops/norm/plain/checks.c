#include "base/status.h"
#include "generated/norm.h"
#include "ops/norm/plain/call.h"

ow_norm ow_norm_of(const ow_call *call) {
    const ow_view *input = &call->tensor[0];
    return (ow_norm){
        .input = input,
        .weight = ow_named_tensor(call, OW_NORM_weight),
        .bias = ow_named_tensor(call, OW_NORM_bias),
        .residual = ow_named_tensor(call, OW_NORM_residual),
        .post_residual = ow_named_tensor(call, OW_NORM_post_residual),
        .out = ow_named_tensor(call, OW_NORM_out),
        .sum = ow_named_tensor(call, OW_NORM_sum),
        .out_grad = ow_named_tensor(call, OW_NORM_out_grad),
        .sum_grad = ow_named_tensor(call, OW_NORM_sum_grad),
        .input_grad = ow_named_tensor(call, OW_NORM_input_grad),
        .weight_grad = ow_named_tensor(call, OW_NORM_weight_grad),
        .bias_grad = ow_named_tensor(call, OW_NORM_bias_grad),
        .residual_grad = ow_named_tensor(call, OW_NORM_residual_grad),
        .post_residual_grad = ow_named_tensor(call, OW_NORM_post_residual_grad),
        .D = input->shape[input->rank - 1],
        .eps = ow_named_attr(call, OW_NORM_eps).real,
        .input_scale = (float)ow_named_attr(call, OW_NORM_input_scale).real,
        .weight_offset = (float)ow_named_attr(call, OW_NORM_weight_offset).real,
        .centres = call->op == &ow_layer_norm_op || call->op == &ow_layer_norm_grad_op,
    };
}

opw_status ow_norm_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_norm op = ow_norm_of(call);
    (void)shapes;
    if (op.weight_offset != 0 && !op.weight)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name, "`weight_offset` needs `weight`");
    return OPW_OK;
}
