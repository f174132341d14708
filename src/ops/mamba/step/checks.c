#include "ops/mamba/checks.h"

#include <inttypes.h>

#include "generated/mamba.h"
#include "sequence/state_rows.h"

static opw_status check_state_rows(const ow_call *call, const ow_view *state,
                                   const ow_view *indices, int64_t b) {
    OW_TRY(ow_expect_shape(call, indices, "[b]", OW_SIZES(b)));
    if (!indices && state->shape[0] != b)
        return ow_refuse(call,
                         "without `state_batch_indices`, `%s` must have b = %" PRId64
                         " rows, got %" PRId64,
                         ow_call_name_of(call, state), b, state->shape[0]);
    return OPW_OK;
}

opw_status ow_selective_state_update_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_selective_state_update op = ow_selective_state_update_operands(call);
    (void)shapes;
    if (op.state->rank != 3 && op.state->rank != 4)
        return ow_fail_on_shape(call, op.state, "[n, H, P, N] or [n, P, N]");
    const int rank = op.state->rank - 1; /* of x, A and B */
    const bool has_heads = rank == 3;
    const int64_t *sizes = op.state->shape, N = sizes[rank], b = op.x->rank ? op.x->shape[0] : 1;
    const int64_t G = op.B->rank == 3 ? op.B->shape[1] : 1;
    OW_TRY(ow_expect_shape(call, op.x, has_heads ? "[b, H, P]" : "[b, P]", rank,
                           (int64_t[]){b, sizes[1], sizes[2]}));
    OW_TRY(ow_expect_shape(call, op.A, has_heads ? "[H, P, N]" : "[P, N]", rank, sizes + 1));
    if (op.B->rank == 2)
        OW_TRY(ow_expect_shape(call, op.B, "[b, N]", OW_SIZES(b, N)));
    else
        OW_TRY(ow_expect_shape(call, op.B, "[b, G, N]", OW_SIZES(b, G, N)));
    OW_TRY(ow_expect_shape(call, op.D, has_heads ? "[H, P]" : "[P]", rank - 1, sizes + 1));
    OW_TRY(ow_expect_shape(call, op.dt_bias, has_heads ? "[H, P]" : "[P]", rank - 1, sizes + 1));
    OW_TRY(ow_scan_check_groups(call, op.B, has_heads ? sizes[1] : 1, G));
    return check_state_rows(call, op.state, op.state_batch_indices, b);
}

opw_status ow_mamba3_step_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_mamba3_step op = ow_mamba3_step_operands(call);
    const int64_t G = op.Q->rank > 2 ? op.Q->shape[op.Q->rank - 2] : 1;
    if (op.MIMO_V) {
        OW_TRY(ow_expect_shape(call, op.Q, "[b, R, G, N]", OW_SIZES(op.b, op.R, G, op.N)));
        OW_TRY(ow_expect_shape(call, op.Q_bias, "[H, R, N]", OW_SIZES(op.H, op.R, op.N)));
        OW_TRY(ow_expect_shape(call, op.k_state, "[n, R, H, N]", OW_SIZES(op.n, op.R, op.H, op.N)));
    } else if (op.MIMO_Z || op.MIMO_Out) {
        return ow_fail(OPW_ERROR_TYPE, call->op->info.name, "`%s` needs `MIMO_V`",
                       op.MIMO_Z ? "MIMO_Z" : "MIMO_Out");
    } else {
        OW_TRY(ow_expect_shape(call, op.Q, "[b, G, N]", OW_SIZES(op.b, G, op.N)));
        OW_TRY(ow_expect_shape(call, op.Q_bias, "[H, N]", OW_SIZES(op.H, op.N)));
        OW_TRY(ow_expect_shape(call, op.k_state, "[n, H, N]", OW_SIZES(op.n, op.H, op.N)));
    }
    OW_TRY(check_state_rows(call, op.ssm_state, op.state_batch_indices, op.b));
    ow_scan scan;
    ow_scan_of(&scan, call);
    OW_TRY(ow_scan_check_sizes(call, &scan));
    return ow_scan_infer_out(call, shapes, &scan);
}

opw_status ow_mamba3_rotate_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_mamba3_rotate op = ow_mamba3_rotate_operands(call);
    (void)shapes;
    if (op.N % 2)
        return ow_refuse(call, "N must be even, got %" PRId64, op.N);
    if (op.Na > op.N / 2)
        return ow_refuse(call,
                         "`angle_state` may have at most N / 2 = %" PRId64 " angles, got %" PRId64,
                         op.N / 2, op.Na);
    return OPW_OK;
}

opw_status ow_step_check(const ow_call *call) {
    const ow_view *state = ow_named_tensor(call, OW_MAMBA_ssm_state);
    if (!state)
        state = ow_named_tensor(call, OW_MAMBA_state);
    OW_ASSUME(state);
    return ow_state_rows_check(ow_named_tensor(call, OW_MAMBA_state_batch_indices), state->shape[0],
                               call->op->info.name, "state_batch_indices");
}
