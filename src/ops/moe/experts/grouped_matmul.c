/* grouped_matmul and its gradient. */
#include <inttypes.h>

#include "base/status.h"
#include "generated/moe.h"
#include "ops/moe/experts/grouped_sums.h"
#include "ops/moe/ids.h"
#include "sequence/packed.h"

/* ---- The offsets ---- */

static opw_status check_edges(const ow_call *call, int64_t edges, int64_t groups) {
    if (edges != groups + 1)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`offsets` must have E + 1 = %" PRId64 " elements, got %" PRId64, groups + 1,
                       edges);
    return OPW_OK;
}

static opw_status check_offsets(const ow_call *call, const ow_view *offsets, int64_t rows) {
    OW_TRY(ow_ids_check(offsets, 0, rows, call->op->info.name, "offsets"));
    return ow_check_ascending(offsets, 0, offsets->numel, call->op->info.name, "offsets");
}

/* The shared memory holds the offsets, then the blocks. */
static int64_t offsets_bytes(int64_t groups) {
    return (groups + 1) * (int64_t)sizeof(int64_t);
}

static const int64_t *load_offsets(const ow_view *offsets, const ow_team *team) {
    return ow_ids_load(offsets, 0, offsets->numel, (int64_t *)team->shared);
}

/* ---- A product with its rows outside the groups ---- */

static void plan_product(const ow_grouped *product, double cycles, opw_plan *plan) {
    const int64_t groups = product->weights.groups;
    plan->kernel = "grouped";
    plan->threads = ow_threads_worth(plan->threads, cycles);
    plan->shared_bytes =
        offsets_bytes(groups) + ow_row_blocks_bytes(product->most_rows, groups, &plan->cpu);
    ow_grouped_plan(product, plan);
}

static void run_product(ow_grouped product, const ow_view *out, const int64_t *offsets,
                        const opw_plan *plan, const ow_team *team) {
    const int64_t groups = product.weights.groups, rows = product.most_rows;
    if (!out || !out->numel)
        return;
    product.out = ow_rows_of(out);
    ow_grouped_run(&product,
                   ow_row_blocks_cut(team->shared + offsets_bytes(groups), offsets, groups,
                                     ow_rows_in_a_block(rows, &plan->cpu)),
                   &plan->cpu, team);
    for (int64_t r = 0; r < offsets[0]; r++)
        ow_span_zero(ow_span_of(out, r), product.weights.n);
    for (int64_t r = offsets[groups]; r < rows; r++)
        ow_span_zero(ow_span_of(out, r), product.weights.n);
}

/* ---- grouped_matmul ---- */

static ow_grouped forward(const ow_grouped_matmul *op) {
    return (ow_grouped){ow_stack_of(op->weight), .bias = op->bias, .in = ow_rows_of(op->x),
                        .most_rows = op->M};
}

opw_status ow_grouped_matmul_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_grouped_matmul op = ow_grouped_matmul_operands(call);
    (void)shapes;
    return check_edges(call, op.edges, op.E);
}

opw_status ow_grouped_matmul_check(const ow_call *call) {
    const ow_grouped_matmul op = ow_grouped_matmul_operands(call);
    return check_offsets(call, op.offsets, op.M);
}

void ow_grouped_matmul_plan(opw_plan *plan) {
    const ow_grouped_matmul op = ow_grouped_matmul_operands(&plan->call);
    const ow_grouped product = forward(&op);
    plan_product(&product, ow_grouped_cycles(&product), plan);
}

void ow_grouped_matmul_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_grouped_matmul op = ow_grouped_matmul_operands(call);
    run_product(forward(&op), op.out, load_offsets(op.offsets, team), plan, team);
}

/* ---- grouped_matmul_grad ---- */

static ow_grouped backward(const ow_grouped_matmul_grad *op) {
    return (ow_grouped){ow_stack_transposed(ow_stack_of(op->weight)),
                        .in = ow_rows_of(op->out_grad), .most_rows = op->M};
}

static ow_outer_sums weight_sums(const ow_grouped_matmul_grad *op, const int64_t *offsets) {
    return (ow_outer_sums){ow_stack_of(op->weight_grad), ow_rows_of(op->out_grad),
                           ow_rows_of(op->x), op->M, offsets};
}

opw_status ow_grouped_matmul_grad_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_grouped_matmul_grad op = ow_grouped_matmul_grad_operands(call);
    (void)shapes;
    return check_edges(call, op.edges, op.E);
}

opw_status ow_grouped_matmul_grad_check(const ow_call *call) {
    const ow_grouped_matmul_grad op = ow_grouped_matmul_grad_operands(call);
    return check_offsets(call, op.offsets, op.M);
}

void ow_grouped_matmul_grad_plan(opw_plan *plan) {
    const ow_grouped_matmul_grad op = ow_grouped_matmul_grad_operands(&plan->call);
    const ow_grouped product = backward(&op);
    const double stores = op.weight_grad ? (double)op.weight_grad->numel / 4 : 0;
    plan_product(&product, ow_grouped_cycles(&product) + stores, plan);
    if (op.weight_grad) {
        const ow_outer_sums sums = weight_sums(&op, NULL);
        ow_outer_sums_plan(&sums, plan);
    }
}

void ow_grouped_matmul_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_grouped_matmul_grad op = ow_grouped_matmul_grad_operands(call);
    const int64_t *offsets = load_offsets(op.offsets, team);
    run_product(backward(&op), op.x_grad, offsets, plan, team);
    if (op.weight_grad) {
        const ow_outer_sums sums = weight_sums(&op, offsets);
        ow_outer_sums_run(&sums, &plan->cpu, team);
    }
    if (op.bias_grad)
        ow_column_sums_run(&(ow_column_sums){op.bias_grad, ow_rows_of(op.out_grad), NULL, offsets},
                           &plan->cpu, team);
}
