#include "gemm/backward.h"
#include "generated/linear.h"
#include "ops/linear/block_diagonal/blocks.h"
#include "ops/linear/rows.h"

static int64_t *lay_out(ow_arena *shared, int64_t blocks) {
    return OW_ARENA_TAKE(shared, int64_t, blocks + 1);
}

static void plan_offsets(opw_plan *plan, int64_t blocks) {
    lay_out(&plan->shared, blocks);
    plan->kernel = "grouped";
}

static const int64_t *even_offsets(int64_t m, int64_t blocks, const ow_team *team) {
    int64_t *offsets = lay_out(&(ow_arena){team->shared, 0}, blocks);
    for (int64_t b = 0; b <= blocks; b++)
        offsets[b] = b ? b * (m / blocks) : 0;
    return offsets;
}

/* ---- block_diagonal_linear ---- */

static ow_gemm product_of(const ow_block_diagonal_linear *op, ow_view moved[2]) {
    return (ow_gemm){
        ow_plain_weights(op->weight), op->bias, ow_rows_of(ow_blocks_first(&moved[0], op->input)),
        ow_rows_of(ow_blocks_first(&moved[1], op->out)), .m = ow_linear_rows(op->input, op->out)};
}

void ow_block_diagonal_linear_plan(opw_plan *plan) {
    const ow_block_diagonal_linear op = ow_block_diagonal_linear_operands(&plan->call);
    ow_view moved[2];
    const ow_gemm gemm = product_of(&op, moved);
    plan->streamed = ow_view_is_dense(op.weight) ? op.weight : NULL;
    plan->threads = ow_readers_worth(&plan->cpu, plan->threads, ow_gemm_cycles(&gemm));
    ow_gemm_plan_grouped(OW_PLAN_STATE(plan, ow_gemm_plan), &gemm, plan);
    plan_offsets(plan, op.blocks);
}

void ow_block_diagonal_linear_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_block_diagonal_linear op = ow_block_diagonal_linear_operands(call);
    ow_view moved[2];
    const ow_gemm gemm = product_of(&op, moved);
    ow_gemm_run_groups(OW_PLAN_STATE(plan, const ow_gemm_plan), &gemm,
                       even_offsets(gemm.m, op.blocks, team), team);
}

/* ---- block_diagonal_linear_grad ---- */

static ow_layer_grad layer_of(const ow_block_diagonal_linear_grad *op, ow_view moved[3]) {
    return (ow_layer_grad){.x = ow_blocks_first(&moved[0], op->input),
                           .weight = op->weight,
                           .out_grad = ow_blocks_first(&moved[1], op->out_grad),
                           .x_grad = ow_blocks_first(&moved[2], op->input_grad),
                           .weight_grad = op->weight_grad,
                           .bias_grad = op->bias_grad,
                           .m = ow_linear_rows(op->input, op->out_grad)};
}

void ow_block_diagonal_linear_grad_plan(opw_plan *plan) {
    const ow_block_diagonal_linear_grad op = ow_block_diagonal_linear_grad_operands(&plan->call);
    ow_view moved[3];
    const ow_layer_grad layer = layer_of(&op, moved);
    ow_layer_grad_plan(plan, &layer);
    plan_offsets(plan, op.blocks);
}

void ow_block_diagonal_linear_grad_run(const opw_plan *plan, const ow_call *call,
                                       const ow_team *team) {
    const ow_block_diagonal_linear_grad op = ow_block_diagonal_linear_grad_operands(call);
    ow_view moved[3];
    const ow_layer_grad layer = layer_of(&op, moved);
    ow_layer_grad_run(plan, &layer, even_offsets(layer.m, op.blocks, team), team);
}
