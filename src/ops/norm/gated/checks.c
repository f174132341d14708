#include <inttypes.h>

#include "base/status.h"
#include "generated/mamba.h"
#include "ops/norm/gated/call.h"

ow_gated_norm ow_gated_norm_of(const ow_call *call) {
    ow_gated_norm op = {
        .x = ow_named_tensor(call, OW_MAMBA_x),
        .weight = ow_named_tensor(call, OW_MAMBA_weight),
        .bias = ow_named_tensor(call, OW_MAMBA_bias),
        .z = ow_named_tensor(call, OW_MAMBA_z),
        .out = ow_named_tensor(call, OW_MAMBA_out),
        .out_grad = ow_named_tensor(call, OW_MAMBA_out_grad),
        .x_grad = ow_named_tensor(call, OW_MAMBA_x_grad),
        .weight_grad = ow_named_tensor(call, OW_MAMBA_weight_grad),
        .bias_grad = ow_named_tensor(call, OW_MAMBA_bias_grad),
        .z_grad = ow_named_tensor(call, OW_MAMBA_z_grad),
        .group_size = ow_named_attr(call, OW_MAMBA_group_size).integer,
        .eps = ow_named_attr(call, OW_MAMBA_eps).real,
        .gates_first = !ow_named_attr(call, OW_MAMBA_norm_before_gate).integer,
        .is_sigmoid = ow_named_attr(call, OW_MAMBA_activation).integer == OW_MAMBA_GATE_SIGMOID,
    };
    OW_ASSUME(op.x && op.weight);
    op.D = op.weight->numel;
    op.rows = op.D ? op.x->numel / op.D : 0;
    op.group_size = op.group_size && op.D ? op.group_size : op.D;
    op.groups = op.D ? op.D / op.group_size : 0;
    return op;
}

opw_status ow_gated_norm_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_gated_norm op = ow_gated_norm_of(call);
    (void)shapes;
    if (op.groups * op.group_size != op.D)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`group_size` must divide the %" PRId64 " channels, got %" PRId64, op.D,
                       op.group_size);
    return OPW_OK;
}
