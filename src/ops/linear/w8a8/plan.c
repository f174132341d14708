/* quant_matmul and quant_linear: one dense product each, on int8 rows and on float rows. */
#include "gemm/gemm.h"
#include "generated/quant.h"
#include "ops/linear/rows.h"
#include "ops/linear/w8a8/weights.h"

/* ---- quant_matmul ---- */

static ow_gemm matmul_of(const ow_call *call) {
    const ow_quant_matmul op = ow_quant_matmul_operands(call);
    return (ow_gemm){
        .weights = ow_w8a8_weights(op.b, op.b_scale, op.n, op.k),
        .bias = op.bias,
        .in = ow_rows_of(op.a),
        .out = ow_rows_of(op.out),
        .m = op.m,
        .scale_block = op.block_size,
        .in_scale = op.a_scale,
        .in_block_scale = op.a_block_scale,
    };
}

void ow_quant_matmul_plan(opw_plan *plan) {
    const ow_gemm gemm = matmul_of(&plan->call);
    ow_gemm_plan_dense(plan, &gemm);
}

void ow_quant_matmul_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_gemm gemm = matmul_of(call);
    ow_gemm_run_dense(plan, &gemm, team);
}

/* ---- quant_linear ---- */

static ow_gemm linear_of(const ow_call *call) {
    const ow_quant_linear op = ow_quant_linear_operands(call);
    return (ow_gemm){
        .weights = ow_w8a8_weights(op.b, op.b_scale, op.n, op.k),
        .bias = op.bias,
        .in = ow_rows_of(op.x),
        .out = ow_rows_of(op.out),
        .m = ow_linear_rows(op.x, op.out),
        .scale_block = op.block_size,
    };
}

void ow_quant_linear_plan(opw_plan *plan) {
    const ow_gemm gemm = linear_of(&plan->call);
    const ow_view *b = ow_quant_linear_operands(&plan->call).b;
    plan->streamed = ow_is_packed(b) ? b : NULL;
    ow_gemm_plan_dense(plan, &gemm);
}

void ow_quant_linear_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_gemm gemm = linear_of(call);
    ow_gemm_run_dense(plan, &gemm, team);
}
