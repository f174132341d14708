/* moe_experts and quant_moe_experts: the same steps, on the engine that their weights call for. */
#include "ops/moe/experts/experts.h"

#include "generated/moe.h"

typedef struct forward {
    const ow_view *x, *top_k_index, *top_k_weights, *out, *saved;
    ow_grouped up, down;
    ow_activation activation;
    opw_dtype hidden_dtype;
    /* Set for a run. */
    const ow_activator *activator;
    ow_chunks chunks;
} forward;

/* Gives the products their rows, as far as a plan knows them. */
static forward complete(forward made, const ow_call *call) {
    made.activation = ow_activation_of(call, made.up.weights.n);
    made.up.most_rows = made.down.most_rows = made.top_k_index->numel;
    made.up.in = ow_rows_of_tokens(made.x, NULL, ow_max(made.top_k_index->shape[1], 1));
    made.down.in = ow_rows_in(NULL, made.hidden_dtype, made.activation.width);
    return made;
}

static ow_chunking chunking_for(const forward *of, const opw_plan *plan) {
    const int64_t H = of->down.weights.n;
    return ow_chunking_for(plan, of->top_k_index, of->up.weights.groups, H,
                           ow_max(of->up.weights.n, H));
}

static void plan_forward(forward of, opw_plan *plan, const char *kernel) {
    const int64_t width = of.activation.width;
    plan->kernel = kernel;
    plan->threads =
        ow_threads_worth(plan->threads, ow_grouped_cycles(&of.up) + ow_grouped_cycles(&of.down));
    const ow_chunking layout = chunking_for(&of, plan);
    plan->shared_bytes = layout.end + ow_rows_bytes(layout.chunk_rows, of.hidden_dtype, width);
    plan->scratch_bytes = width * (int64_t)sizeof(float);
    ow_grouped_plan(&of.up, plan);
    ow_grouped_plan(&of.down, plan);
}

static void activate_row(const void *job, int64_t row, char *scratch) {
    const forward *of = job;
    const ow_converter *convert = of->chunks.convert;
    const ow_span gate_up = ow_row(&of->up.out, row);
    float *hidden = (float *)scratch;
    if (of->saved)
        ow_narrow(convert, ow_span_of(of->saved, of->chunks.routes.route[row]),
                  (const float *)gate_up.data, of->up.weights.n);
    of->activator->forward(&of->activation, hidden, (const float *)gate_up.data);
    ow_narrow(convert, ow_row(&of->down.in, row), hidden, of->activation.width);
}

static void zero_skipped_routes(const forward *of) {
    for (int64_t route = 0; route < of->top_k_index->numel; route++)
        if (!ow_is_expert(ow_view_index(of->top_k_index, route), of->up.weights.groups))
            ow_span_zero(ow_span_of(of->saved, route), of->up.weights.n);
}

static void run_forward(forward of, const opw_plan *plan, const ow_team *team) {
    const ow_chunking layout = chunking_for(&of, plan);
    of.activator = OW_SIMD_SELECT(ow_moe_activate, &plan->cpu);
    of.chunks = ow_chunks_begin(&layout, of.top_k_index, &plan->cpu, team);
    of.up.in.route = of.chunks.routes.route;
    of.down.in.top.data = team->shared + layout.end;
    while (ow_chunks_next(&of.chunks)) {
        of.up.out = ow_chunks_rows(&of.chunks, of.up.weights.n);
        of.down.in.first = of.chunks.first;
        of.down.out = ow_chunks_rows(&of.chunks, of.down.weights.n);
        ow_grouped_run(&of.up, of.chunks.blocks, &plan->cpu, team);
        ow_chunks_visit(&of.chunks, of.up.weights.n, activate_row, &of);
        ow_grouped_run(&of.down, of.chunks.blocks, &plan->cpu, team);
        ow_chunks_combine(&of.chunks, of.top_k_weights, of.out);
    }
    if (of.saved && of.chunks.routes.rows < of.top_k_index->numel)
        zero_skipped_routes(&of);
}

/* ---- moe_experts ---- */

static forward with_floats(const ow_call *call) {
    const ow_moe_experts op = ow_moe_experts_operands(call);
    return complete((forward){op.x, op.top_k_index, op.top_k_weights, op.out, op.gate_up,
                              .up = {ow_stack_of(op.gate_up_proj), .bias = op.gate_up_bias},
                              .down = {ow_stack_of(op.down_proj), .bias = op.down_bias},
                              .hidden_dtype = op.x->dtype},
                    call);
}

void ow_moe_experts_plan(opw_plan *plan) {
    plan_forward(with_floats(&plan->call), plan, "experts");
}

void ow_moe_experts_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run_forward(with_floats(call), plan, team);
}

/* ---- quant_moe_experts ---- */

static ow_stack int8_stack(const ow_view *weights, int64_t n, int64_t k) {
    if (weights->dtype == OPW_INT8)
        return ow_stack_of(weights);
    return (ow_stack){weights->data, OPW_UINT8, weights->shape[0], n, k, weights->stride[0], 0, 0};
}

static forward with_int8(const ow_call *call) {
    const ow_quant_moe_experts op = ow_quant_moe_experts_operands(call);
    const int64_t width = ow_activation_of(call, op.N).width;
    return complete((forward){op.x, op.top_k_index, op.top_k_weights, op.out,
                              .up = {int8_stack(op.gate_up_proj, op.N, op.H), op.gate_up_scale,
                                     .bias = op.gate_up_bias, .block_size = op.block_size},
                              .down = {int8_stack(op.down_proj, op.H, width), op.down_scale,
                                       .bias = op.down_bias, .block_size = op.block_size},
                              .hidden_dtype = OPW_FLOAT32},
                    call);
}

void ow_quant_moe_experts_plan(opw_plan *plan) {
    plan_forward(with_int8(&plan->call), plan, "int8_experts");
}

void ow_quant_moe_experts_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run_forward(with_int8(call), plan, team);
}
