/* The three forward ops, which differ only in the format of their weights. */
#include "ops/moe/experts/chunks.h"
#include "ops/moe/experts/kernel.h"

typedef struct forward_plan {
    ow_gemm_plan up, down;
    ow_chunks_plan chunks;
    ow_activation activation;
    const ow_activator *activator;
} forward_plan;

typedef struct forward_job {
    const ow_view *x, *top_k_index, *top_k_weights, *out;
    const ow_view *saved; /* gate_up, if the backward pass wants it */
    ow_gemm up, down;     /* lay_out gives them their input rows */
    opw_dtype hidden_dtype;
    const forward_plan *plan;
    ow_chunks chunks;
} forward_job;

static void lay_out(ow_arena *shared, forward_job *job, const forward_plan *plan) {
    job->plan = plan;
    job->chunks = ow_chunks_take(shared, &plan->chunks);
    job->up.in = ow_rows_gathered(job->x, job->chunks.routes.route, ow_max(plan->chunks.top_k, 1));
    job->down.in =
        ow_rows_take(shared, plan->chunks.buffer_rows, job->hidden_dtype, plan->activation.width);
}

/* One row of `hidden`, before it is rounded. */
static float *lay_out_scratch(ow_arena *scratch, const forward_plan *plan) {
    return OW_ARENA_TAKE(scratch, float, plan->activation.width);
}

static void plan_forward(opw_plan *plan, forward_job job, const char *kernel) {
    const int64_t E = job.up.weights.groups, N = job.up.weights.n, H = job.down.weights.n;
    forward_plan *state = OW_PLAN_STATE(plan, forward_plan);
    plan->kernel = kernel;
    plan->threads = ow_readers_worth(&plan->cpu, plan->threads,
                                     ow_gemm_cycles(&job.up) + ow_gemm_cycles(&job.down));
    state->chunks = ow_chunks_choose(plan, job.top_k_index, E, H, ow_max(N, H));
    state->activation = ow_activation_of(&plan->call, N);
    state->activator = OW_SIMD_SELECT(ow_moe_activate, &plan->cpu);

    lay_out(&plan->shared, &job, state);
    lay_out_scratch(&plan->scratch, state);
    ow_gemm_plan_grouped(&state->up, &job.up, plan);
    ow_gemm_plan_grouped(&state->down, &job.down, plan);
}

static void activate_row(const void *context, int64_t row, char *scratch) {
    const forward_job *job = context;
    const forward_plan *plan = job->plan;
    const int64_t N = job->up.weights.n;
    const ow_rows buffer = ow_chunks_buffer(&job->chunks, N);
    const float *gate_up = (const float *)ow_row(&buffer, row).data;
    float *hidden = lay_out_scratch(&(ow_arena){scratch, 0}, plan);
    if (job->saved)
        ow_narrow(plan->chunks.convert, ow_span_of(job->saved, job->chunks.routes.route[row]),
                  gate_up, N);
    plan->activator->forward(&plan->activation, hidden, gate_up);
    ow_narrow(plan->chunks.convert, ow_row(&job->down.in, row), hidden, plan->activation.width);
}

static void zero_skipped_routes(const forward_job *job) {
    for (int64_t route = 0; route < job->top_k_index->numel; route++)
        if (!ow_is_expert(ow_view_index(job->top_k_index, route), job->up.weights.groups))
            ow_span_zero(ow_span_of(job->saved, route), job->up.weights.n);
}

static void run_forward(const opw_plan *plan, forward_job job, const ow_team *team) {
    const forward_plan *state = OW_PLAN_STATE(plan, const forward_plan);
    lay_out(&(ow_arena){team->shared, 0}, &job, state);
    ow_chunks_begin(&job.chunks, job.top_k_index, team);
    do {
        job.down.in.first = job.chunks.chunk.first;
        ow_chunks_multiply(&job.chunks, &state->up, job.up);
        ow_chunks_visit(&job.chunks, job.up.weights.n, activate_row, &job);
        ow_chunks_multiply(&job.chunks, &state->down, job.down);
        ow_chunks_combine(&job.chunks, job.top_k_weights, job.out);
    } while (ow_chunks_next(&job.chunks));
    if (job.saved && job.chunks.routes.rows < job.top_k_index->numel)
        zero_skipped_routes(&job);
}

/* ---- moe_experts ---- */

static forward_job float_job(const ow_call *call) {
    const ow_moe_experts op = ow_moe_experts_operands(call);
    const int64_t routes = op.top_k_index->numel;
    return (forward_job){
        .x = op.x,
        .top_k_index = op.top_k_index,
        .top_k_weights = op.top_k_weights,
        .out = op.out,
        .saved = op.gate_up,
        .up = {ow_plain_weights(op.gate_up_proj), op.gate_up_bias, .m = routes},
        .down = {ow_plain_weights(op.down_proj), op.down_bias, .m = routes},
        .hidden_dtype = op.x->dtype,
    };
}

void ow_moe_experts_plan(opw_plan *plan) {
    plan_forward(plan, float_job(&plan->call), "experts");
}

void ow_moe_experts_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run_forward(plan, float_job(call), team);
}

/* ---- quant_moe_experts ---- */

static ow_weights int8_weights(const ow_view *view, const ow_view *scale, int64_t n, int64_t k) {
    ow_weights weights = view->dtype == OPW_UINT8
                             ? ow_packed_weights(&ow_format_packed_int8, view, n, k)
                             : ow_plain_weights(view);
    weights.scale = scale;
    return weights;
}

static forward_job int8_job(const ow_call *call) {
    const ow_quant_moe_experts op = ow_quant_moe_experts_operands(call);
    const int64_t routes = op.top_k_index->numel, width = ow_activation_of(call, op.N).width;
    return (forward_job){
        .x = op.x,
        .top_k_index = op.top_k_index,
        .top_k_weights = op.top_k_weights,
        .out = op.out,
        .up = {int8_weights(op.gate_up_proj, op.gate_up_scale, op.N, op.H), op.gate_up_bias,
               .m = routes, .scale_block = op.block_size},
        .down = {int8_weights(op.down_proj, op.down_scale, op.H, width), op.down_bias, .m = routes,
                 .scale_block = op.block_size},
        .hidden_dtype = OPW_FLOAT32,
    };
}

void ow_quant_moe_experts_plan(opw_plan *plan) {
    plan_forward(plan, int8_job(&plan->call), "int8_experts");
}

void ow_quant_moe_experts_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run_forward(plan, int8_job(call), team);
}

/* ---- group_moe_experts ---- */

static forward_job groups_job(const ow_call *call) {
    const ow_group_moe_experts op = ow_group_moe_experts_operands(call);
    const int64_t routes = op.top_k_index->numel, width = ow_activation_of(call, op.N).width;
    const bool is_float = op.activations == OW_MOE_ACTIVATIONS_FLOAT;
    return (forward_job){
        .x = op.x,
        .top_k_index = op.top_k_index,
        .top_k_weights = op.top_k_weights,
        .out = op.out,
        .saved = op.gate_up,
        .up = {ow_lowbit_weights(op.gate_up_proj, op.H), op.gate_up_bias, .m = routes,
               .has_float_activations = is_float},
        .down = {ow_lowbit_weights(op.down_proj, width), op.down_bias, .m = routes,
                 .has_float_activations = is_float},
        .hidden_dtype = OPW_FLOAT32,
    };
}

void ow_group_moe_experts_plan(opw_plan *plan) {
    plan_forward(plan, groups_job(&plan->call), "lowbit_experts");
}

void ow_group_moe_experts_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run_forward(plan, groups_job(call), team);
}
