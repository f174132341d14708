#include <inttypes.h>

#include "base/status.h"
#include "generated/mamba.h"
#include "ops/conv/call.h"

ow_conv ow_conv_of(const ow_call *call) {
    const ow_view *state = ow_named_tensor(call, OW_MAMBA_conv_state);
    ow_conv op = {
        .x = ow_named_tensor(call, OW_MAMBA_x),
        .weight = ow_named_tensor(call, OW_MAMBA_weight),
        .bias = ow_named_tensor(call, OW_MAMBA_bias),
        .seq_idx = ow_named_tensor(call, OW_MAMBA_seq_idx),
        .history = state ? state : ow_named_tensor(call, OW_MAMBA_initial_states),
        .counts = ow_named_tensor(call, OW_MAMBA_cache_seqlens),
        .state_rows = ow_named_tensor(call, OW_MAMBA_conv_state_indices),
        .out = ow_named_tensor(call, OW_MAMBA_out),
        .final = state ? state : ow_named_tensor(call, OW_MAMBA_final_states),
        .out_grad = ow_named_tensor(call, OW_MAMBA_out_grad),
        .final_grad = ow_named_tensor(call, OW_MAMBA_final_states_grad),
        .x_grad = ow_named_tensor(call, OW_MAMBA_x_grad),
        .weight_grad = ow_named_tensor(call, OW_MAMBA_weight_grad),
        .bias_grad = ow_named_tensor(call, OW_MAMBA_bias_grad),
        .history_grad = ow_named_tensor(call, OW_MAMBA_initial_states_grad),
        .has_silu = ow_named_attr(call, OW_MAMBA_activation).integer != OW_MAMBA_ACTIVATION_NONE,
    };
    OW_ASSUME(op.x && op.weight);
    op.b = op.state_rows ? op.state_rows->numel : (state ? state : op.x)->shape[0];
    op.dim = op.weight->shape[0];
    op.S = op.x->rank == 3 ? op.x->shape[2] : 1;
    op.w = op.weight->shape[1];
    op.length = state ? state->shape[2] : op.w - 1;
    op.active = op.S || (op.length && (op.final || op.history_grad)) ? op.b : 0;
    return op;
}

opw_status ow_conv_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_conv op = ow_conv_of(call);
    const int64_t sizes[] = {op.b, op.dim, op.length};
    if (op.w == 0)
        return ow_fail_on_shape(call, op.weight, "[dim, w] with w > 0");
    OW_TRY(ow_expect_shape(call, op.history, "[b, dim, w - 1]", 3, sizes));
    OW_TRY(ow_expect_shape(call, op.final_grad, "[b, dim, w - 1]", 3, sizes));
    ow_shapes_bind(
        shapes, OW_MAMBA_past,
        ow_dim_apply(shapes, ow_dim_of(call, op.weight, 1), OW_ADD, ow_dim_constant(-1)));
    return OPW_OK;
}

opw_status ow_conv_update_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_conv op = ow_conv_of(call);
    (void)shapes;
    if (op.w == 0)
        return ow_fail_on_shape(call, op.weight, "[dim, w] with w > 0");
    if (op.length < op.w - 1)
        return ow_fail_on_shape(call, op.history, "[b, dim, length] with length >= w - 1");
    OW_TRY(ow_expect_shape(call, op.counts, "[b]", 1, &op.b));
    return ow_expect_shape(call, op.x, op.x->rank == 3 ? "[b, dim, S]" : "[b, dim]",
                           op.x->rank == 3 ? 3 : 2, (int64_t[]){op.b, op.dim, op.S});
}

opw_status ow_conv_update_check(const ow_call *call) {
    const ow_causal_conv1d_update op = ow_causal_conv1d_update_operands(call);
    const ow_view *counts = op.cache_seqlens;
    for (int64_t b = 0; counts && b < counts->numel; b++)
        if (ow_view_index(counts, b) < 0)
            return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                           "`cache_seqlens`[%" PRId64 "] must not be negative, got %" PRId64, b,
                           ow_view_index(counts, b));
    return ow_state_rows_check(op.conv_state_indices, op.n, call->op->info.name,
                               "conv_state_indices");
}

opw_status ow_conv_states_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_causal_conv1d_varlen_states op = ow_causal_conv1d_varlen_states_operands(call);
    if (op.edges == 0)
        return ow_fail_on_shape(call, op.cu_seqlens, "[n + 1]");
    ow_shapes_bind(
        shapes, OW_MAMBA_n,
        ow_dim_apply(shapes, ow_dim_of(call, op.cu_seqlens, 0), OW_ADD, ow_dim_constant(-1)));
    return OPW_OK;
}

opw_status ow_conv_states_check(const ow_call *call) {
    const ow_causal_conv1d_varlen_states op = ow_causal_conv1d_varlen_states_operands(call);
    const ow_sequences all = ow_sequences_of(op.cu_seqlens, 1, op.T);
    return ow_sequences_check(&all, call->op->info.name);
}
