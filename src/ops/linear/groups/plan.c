/* group_linear and its gradient: one dense product each, by the matrix and by its transpose. */
#include "gemm/backward.h"
#include "generated/groups.h"
#include "ops/linear/rows.h"

static ow_gemm linear_of(const ow_call *call) {
    const ow_group_linear op = ow_group_linear_operands(call);
    return (ow_gemm){
        .weights = ow_lowbit_weights(op.packed, op.k),
        .bias = op.bias,
        .in = ow_rows_of(op.x),
        .out = ow_rows_of(op.out),
        .m = ow_linear_rows(op.x, op.out),
        .has_float_activations = op.activations == OW_GROUPS_ACTIVATIONS_FLOAT,
    };
}

void ow_group_linear_plan(opw_plan *plan) {
    const ow_gemm gemm = linear_of(&plan->call);
    plan->streamed = ow_group_linear_operands(&plan->call).packed;
    ow_gemm_plan_dense(plan, &gemm);
}

void ow_group_linear_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_gemm gemm = linear_of(call);
    ow_gemm_run_dense(plan, &gemm, team);
}

static ow_gemm x_grad_of(const ow_group_linear_grad *op) {
    return (ow_gemm){ow_lowbit_weights_transposed(op->packed, op->k),
                     .in = ow_rows_of(op->out_grad), .m = ow_linear_rows(op->x, op->out_grad)};
}

void ow_group_linear_grad_plan(opw_plan *plan) {
    const ow_group_linear_grad op = ow_group_linear_grad_operands(&plan->call);
    const ow_gemm x_grad = x_grad_of(&op);
    ow_gemm_plan_dense(plan, &x_grad);
}

void ow_group_linear_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_group_linear_grad op = ow_group_linear_grad_operands(call);
    ow_gemm x_grad = x_grad_of(&op);
    if (op.x_grad) {
        x_grad.out = ow_rows_of(op.x_grad);
        ow_gemm_run_dense(plan, &x_grad, team);
    }
    if (op.bias_grad)
        ow_bias_grad_run(OW_PLAN_STATE(plan, const ow_gemm_plan)->convert,
                         &(ow_bias_grad){op.bias_grad, ow_rows_of(op.out_grad), NULL},
                         (int64_t[]){0, x_grad.m}, team);
}
