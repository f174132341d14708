#include "gemm/backward.h"
#include "generated/linear.h"
#include "ops/linear/rows.h"

/* ---- linear ---- */

static ow_gemm product_of(const ow_call *call) {
    const ow_linear op = ow_linear_operands(call);
    return (ow_gemm){ow_plain_weights(op.weight), op.bias, ow_rows_of(op.input), ow_rows_of(op.out),
                     .m = ow_linear_rows(op.input, op.out)};
}

void ow_linear_plan(opw_plan *plan) {
    const ow_gemm gemm = product_of(&plan->call);
    const ow_view *weight = ow_linear_operands(&plan->call).weight;
    plan->streamed = ow_view_is_dense(weight) ? weight : NULL;
    ow_gemm_plan_dense(plan, &gemm);
}

void ow_linear_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_gemm gemm = product_of(call);
    ow_gemm_run_dense(plan, &gemm, team);
}

/* ---- linear_grad ---- */

static ow_layer_grad layer_of(const ow_call *call) {
    const ow_linear_grad op = ow_linear_grad_operands(call);
    return (ow_layer_grad){op.input,
                           op.weight,
                           op.out_grad,
                           op.input_grad,
                           op.weight_grad,
                           op.bias_grad,
                           ow_linear_rows(op.input, op.out_grad)};
}

void ow_linear_grad_plan(opw_plan *plan) {
    const ow_layer_grad layer = layer_of(&plan->call);
    ow_layer_grad_plan(plan, &layer);
    plan->kernel = "linear_grad";
}

void ow_linear_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_layer_grad layer = layer_of(call);
    ow_layer_grad_run(plan, &layer, (int64_t[]){0, layer.m}, team);
}
