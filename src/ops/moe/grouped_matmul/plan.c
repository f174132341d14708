#include "gemm/backward.h"
#include "generated/moe.h"
#include "ops/moe/ids.h"

/* Room for the offsets as dense int64. */
static int64_t *lay_out(ow_arena *shared, const ow_view *offsets) {
    return OW_ARENA_TAKE(shared, int64_t, offsets->numel);
}

static void plan_offsets(opw_plan *plan, const ow_view *offsets) {
    lay_out(&plan->shared, offsets);
    plan->kernel = "grouped";
}

static const int64_t *load_offsets(const ow_view *offsets, const ow_team *team) {
    return ow_ids_load(offsets, 0, offsets->numel, lay_out(&(ow_arena){team->shared, 0}, offsets));
}

/* ---- grouped_matmul ---- */

static ow_gemm product_of(const ow_grouped_matmul *op) {
    return (ow_gemm){ow_plain_weights(op->weight), op->bias, ow_rows_of(op->x), ow_rows_of(op->out),
                     .m = op->M};
}

void ow_grouped_matmul_plan(opw_plan *plan) {
    const ow_grouped_matmul op = ow_grouped_matmul_operands(&plan->call);
    const ow_gemm gemm = product_of(&op);
    plan->threads = ow_threads_worth(plan->threads, ow_gemm_cycles(&gemm));
    ow_gemm_plan_grouped(OW_PLAN_STATE(plan, ow_gemm_plan), &gemm, plan);
    plan_offsets(plan, op.offsets);
}

void ow_grouped_matmul_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_grouped_matmul op = ow_grouped_matmul_operands(call);
    const ow_gemm gemm = product_of(&op);
    ow_gemm_run_groups(OW_PLAN_STATE(plan, const ow_gemm_plan), &gemm,
                       load_offsets(op.offsets, team), team);
}

/* ---- grouped_matmul_grad ---- */

static ow_layer_grad layer_of(const ow_grouped_matmul_grad *op) {
    return (ow_layer_grad){op->x,           op->weight,    op->out_grad, op->x_grad,
                           op->weight_grad, op->bias_grad, op->M};
}

void ow_grouped_matmul_grad_plan(opw_plan *plan) {
    const ow_grouped_matmul_grad op = ow_grouped_matmul_grad_operands(&plan->call);
    const ow_layer_grad layer = layer_of(&op);
    ow_layer_grad_plan(plan, &layer);
    plan_offsets(plan, op.offsets);
}

void ow_grouped_matmul_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_grouped_matmul_grad op = ow_grouped_matmul_grad_operands(call);
    const ow_layer_grad layer = layer_of(&op);
    ow_layer_grad_run(plan, &layer, load_offsets(op.offsets, team), team);
}
