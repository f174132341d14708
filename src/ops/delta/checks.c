#include <inttypes.h>

#include "generated/delta.h"
#include "ops/delta/call.h"
#include "ops/refusals.h"

static opw_status check_gates(const ow_call *call, const ow_delta *op) {
    const ow_view *g = op->value.g, *beta = op->value.beta, *bias = op->value.dt_bias;
    if (g && !ow_view_has_shape(g, OW_SIZES(op->b, op->T, op->HV)))
        OW_TRY(ow_expect_shape(call, g, "[b, T, HV] or [b, T, HV, K]",
                               OW_SIZES(op->b, op->T, op->HV, op->K)));
    if (beta && !ow_view_has_shape(beta, OW_SIZES(op->b, op->T, op->HV)))
        OW_TRY(ow_expect_shape(call, beta, "[b, T, HV] or [b, T, HV, V]",
                               OW_SIZES(op->b, op->T, op->HV, op->V)));
    if (!ow_delta_has_channels(g))
        OW_TRY(ow_expect_shape(call, bias, "[HV]", OW_SIZES(op->HV)));
    else if (bias && !ow_view_has_shape(bias, OW_SIZES(op->HV, op->K)))
        OW_TRY(ow_expect_shape(call, bias, "[HV, K] or [HV * K]",
                               OW_SIZES(ow_capped_product(op->HV, op->K))));

    if (op->fuses_gate && (!g || !op->value.A_log))
        return ow_fail(OPW_ERROR_TYPE, call->op->info.name, "`use_gate_in_kernel` needs `%s`",
                       g ? "A_log" : "g");
    if (op->beta_range == 0 && ow_named_attr(call, OW_DELTA_allow_neg_eigval).integer)
        return ow_refuse(call, "`allow_neg_eigval` needs `use_beta_sigmoid_in_kernel`");
    return OPW_OK;
}

static opw_status infer_states(const ow_call *call, ow_shapes *shapes, const ow_delta *op) {
    const ow_view *edges = op->sequences.cu_seqlens, *first = op->value.first_state;
    const ow_dim K = ow_dim_of(call, op->value.q, 3), V = ow_dim_of(call, op->value.v, 3);
    const ow_dim dims[] = {
        edges ? ow_dim_apply(shapes, ow_dim_of(call, edges, 0), OW_ADD, ow_dim_constant(-1))
              : ow_dim_of(call, op->value.q, 0),
        ow_dim_of(call, op->value.v, 2), op->is_v_first ? V : K, op->is_v_first ? K : V};
    const char *axes = op->is_v_first ? "[n, HV, V, K]" : "[n, HV, K, V]";
    int64_t sizes[] = {dims[0].size, dims[1].size, dims[2].size, dims[3].size};
    OW_TRY(ow_expect_shape(call, op->grad.last_state, axes, 4, sizes));
    OW_TRY(ow_expect_shape(call, op->state_rows, "[n]", 1, sizes));
    if (op->state_rows && first && first->rank > 0)
        sizes[0] = first->shape[0];
    OW_TRY(ow_expect_shape(call, first, axes, 4, sizes));
    ow_shapes_bind(shapes, OW_DELTA_n, dims[0]);
    if (call->op->names[OW_DELTA_final_state].param)
        ow_shapes_set(shapes, OW_DELTA_final_state, 4, dims);
    return OPW_OK;
}

opw_status ow_delta_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_delta op = ow_delta_of(call);
    if (op.H ? op.HV % op.H || !op.HV : op.HV)
        return ow_refuse(
            call, "the %" PRId64 " heads of `v` must be a multiple of the %" PRId64 " of `q`",
            op.HV, op.H);
    OW_TRY(ow_expect_packed(call, op.sequences.cu_seqlens, op.b));
    OW_TRY(check_gates(call, &op));
    return infer_states(call, shapes, &op);
}

opw_status ow_delta_check(const ow_call *call) {
    const ow_delta op = ow_delta_of(call);
    OW_TRY(ow_sequences_check(&op.sequences, call->op->info.name));
    const int64_t rows = op.value.first_state ? op.value.first_state->shape[0] : 0;
    return ow_state_rows_check(op.state_rows, rows, call->op->info.name, "state_batch_indices");
}
