#include "ops/mamba/decay/call.h"

#include "base/status.h"
#include "generated/mamba.h"

ow_decay_call ow_decay_call_of(const ow_call *call) {
    enum { TRAP_TOKENS = 1024 }; /* bwd_dtrap_ddt has no chunks, so any length serves */
    ow_decay_call op = {
        .da = ow_named_tensor(call, OW_MAMBA_da),
        .dA_cs = ow_named_tensor(call, OW_MAMBA_dA_cs),
        .dA_cs_rev = ow_named_tensor(call, OW_MAMBA_dA_cs_rev),
        .segsum = ow_named_tensor(call, OW_MAMBA_segsum),
        .ddA_cs = ow_named_tensor(call, OW_MAMBA_ddA_cs),
        .ddA_cs_rev = ow_named_tensor(call, OW_MAMBA_ddA_cs_rev),
        .dSSdA = ow_named_tensor(call, OW_MAMBA_dSSdA),
        .result = ow_call_tensor(call, call->op->info.input_count),
        .trap = ow_named_tensor(call, OW_MAMBA_trap),
        .dt = ow_named_tensor(call, OW_MAMBA_dt),
        .dfactor = ow_named_tensor(call, OW_MAMBA_dfactor),
        .dgamma = ow_named_tensor(call, OW_MAMBA_dgamma_diag),
        .dtrap = ow_named_tensor(call, OW_MAMBA_dtrap),
        .L = ow_named_attr(call, OW_MAMBA_chunk_size).integer,
    };
    op.addend = op.dSSdA && !op.ddA_cs ? ow_named_tensor(call, OW_MAMBA_ddt_out) : NULL;
    op.tokens = op.addend ? op.addend : op.ddA_cs ? op.ddA_cs : op.trap ? op.trap : op.da;
    OW_ASSUME(op.tokens);
    op.S = op.tokens->shape[2];
    op.rows = op.tokens->shape[0] * op.tokens->shape[1];
    op.L = op.dSSdA ? op.dSSdA->shape[3] : op.trap ? TRAP_TOKENS : op.L;
    op.sequences = ow_sequences_of(ow_named_tensor(call, OW_MAMBA_cu_seqlens), 1, op.S);
    if (op.L)
        op.slots =
            op.sequences.cu_seqlens ? op.S / op.L + op.sequences.count : ow_ceil_div(op.S, op.L);
    return op;
}

opw_status ow_decay_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_decay_call op = ow_decay_call_of(call);
    const ow_view *cu_seqlens = op.sequences.cu_seqlens;
    if (op.sequences.count < 0)
        return ow_fail_on_shape(call, cu_seqlens, "[n + 1]");
    if (op.L == 0)
        return ow_fail_on_shape(call, op.dSSdA, "[b, H, slots, L, L] with L > 0");
    if (op.da) {
        const ow_dim S = ow_dim_of(call, op.da, 2);
        ow_dim slots = ow_dim_ceil_div(shapes, S, op.L);
        if (cu_seqlens) {
            slots = ow_dim_apply(shapes, S, OW_FLOOR_DIVIDE, ow_dim_constant(op.L));
            slots = ow_dim_apply(shapes, slots, OW_ADD, ow_dim_of(call, cu_seqlens, 0));
            slots = ow_dim_apply(shapes, slots, OW_ADD, ow_dim_constant(-1));
        }
        ow_shapes_bind(shapes, OW_MAMBA_slots, slots);
    }
    const int64_t sizes[] = {op.tokens->shape[0], op.tokens->shape[1], op.slots, op.L, op.L};
    return ow_expect_shape(call, op.dSSdA,
                           cu_seqlens ? "[b, H, S // L + n, L, L]" : "[b, H, ceil(S / L), L, L]", 5,
                           sizes);
}

opw_status ow_decay_check(const ow_call *call) {
    const ow_decay_call op = ow_decay_call_of(call);
    return ow_sequences_check(&op.sequences, call->op->info.name);
}
