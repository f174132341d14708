#include "base/status.h"
#include "generated/activation.h"
#include "ops/activation/gated/kernel.h"

ow_gating_call ow_gating_call_of(const ow_call *call) {
    const ow_view *up = ow_named_tensor(call, OW_ACTIVATION_up);
    return (ow_gating_call){
        .gate = &call->tensor[0],
        .up = up,
        .out = ow_named_tensor(call, OW_ACTIVATION_out),
        .out_grad = ow_named_tensor(call, OW_ACTIVATION_out_grad),
        .gate_grad = ow_named_tensor(call, OW_ACTIVATION_gate_grad),
        .up_grad = ow_named_tensor(call, OW_ACTIVATION_up_grad),
        .gating = {(ow_nonlinearity)ow_named_attr(call, OW_ACTIVATION_activation).integer,
                   (float)ow_named_attr(call, OW_ACTIVATION_alpha).real,
                   (float)ow_named_attr(call, OW_ACTIVATION_limit).real,
                   (float)ow_named_attr(call, OW_ACTIVATION_up_offset).real,
                   ow_named_attr(call, OW_ACTIVATION_limit_after_activation).integer, up != NULL},
    };
}

/* An attribute that would have no effect is a mistake. */
opw_status ow_gating_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_gating gating = ow_gating_call_of(call).gating;
    const char *op = call->op->info.name;
    (void)shapes;
    if (gating.alpha != 1 && gating.function != OW_SILU)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`alpha` belongs to silu, but `activation` is %s",
                       ow_named_choice(call, OW_ACTIVATION_activation));
    if (gating.up_offset != 0 && !gating.has_up)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`up_offset` needs `up`");
    return OPW_OK;
}
