/* moe_experts_grad and group_moe_experts_grad. For the row of a route with weight w, of a token
 * with the gradient g:
 *
 *     u = down_proj^T . g        w_grad = u . hidden + g . down_bias
 *     G = the gradient of gate_up, from w * u        x_grad += gate_up_proj^T . G
 *
 * G and w * hidden are kept for all rows, so that each matrix of the weights' gradients is summed
 * in one pass and written once. They are rounded for those products, but not for the sum of G that
 * is gate_up_bias_grad. */
#include "gemm/backward.h"
#include "ops/moe/experts/chunks.h"
#include "ops/moe/experts/kernel.h"

typedef struct backward_plan {
    ow_gemm_plan u, x_grad;
    ow_weight_grad_plan gate_up_proj, down_proj;
    ow_chunks_plan chunks;
    ow_activation activation;
    const ow_activator *activator;
} backward_plan;

typedef struct backward_job {
    ow_moe_experts_grad op;
    const backward_plan *plan;
    ow_chunks chunks;
    ow_rows x, g, gate_up_grad, weighted_hidden; /* a row for each route */
    ow_rows bias_terms;                          /* G in float32 */
} backward_job;

static bool is_packed(const ow_view *weights) {
    return weights->dtype == OPW_UINT8;
}

static void lay_out(ow_arena *shared, backward_job *job) {
    const ow_moe_experts_grad *op = &job->op;
    const int64_t routes = op->top_k_index->numel;
    const opw_dtype dtype = is_packed(op->down_proj) ? OPW_FLOAT32 : op->x->dtype;
    job->chunks = ow_chunks_take(shared, &job->plan->chunks);
    job->x = ow_rows_gathered(op->x, job->chunks.routes.route, ow_max(op->k, 1));
    job->g = ow_rows_gathered(op->out_grad, job->chunks.routes.route, ow_max(op->k, 1));
    job->gate_up_grad = ow_rows_take(shared, routes, dtype, op->N);
    job->weighted_hidden = ow_rows_take(shared, op->down_proj_grad ? routes : 0, dtype, op->I);
    job->bias_terms = op->gate_up_bias_grad && dtype != OPW_FLOAT32
                          ? ow_rows_take(shared, routes, OPW_FLOAT32, op->N)
                          : job->gate_up_grad;
}

typedef struct row_scratch {
    float *gate_up, *grad, *hidden;
} row_scratch;

static row_scratch lay_out_scratch(ow_arena *arena, const ow_moe_experts_grad *op) {
    row_scratch scratch;
    scratch.gate_up = OW_ARENA_TAKE(arena, float, op->N);
    scratch.grad = OW_ARENA_TAKE(arena, float, op->N);
    scratch.hidden = OW_ARENA_TAKE(arena, float, op->I);
    return scratch;
}

/* ---- The four products ---- */

static ow_weights transposed(const ow_view *weights, int64_t k) {
    return is_packed(weights) ? ow_lowbit_weights_transposed(weights, k)
                              : ow_weights_transposed(ow_plain_weights(weights));
}

static ow_gemm u_of(const backward_job *job) {
    return (ow_gemm){transposed(job->op.down_proj, job->op.I), .in = job->g,
                     .m = job->op.top_k_index->numel};
}

static ow_gemm x_grad_of(const backward_job *job) {
    return (ow_gemm){transposed(job->op.gate_up_proj, job->op.H), .in = job->gate_up_grad,
                     .m = job->op.top_k_index->numel};
}

static ow_weight_grad gate_up_proj_grad_of(const backward_job *job) {
    return (ow_weight_grad){ow_plain_weights(job->op.gate_up_proj_grad), job->gate_up_grad, job->x,
                            job->op.top_k_index->numel};
}

static ow_weight_grad down_proj_grad_of(const backward_job *job) {
    return (ow_weight_grad){ow_plain_weights(job->op.down_proj_grad), job->g, job->weighted_hidden,
                            job->op.top_k_index->numel};
}

/* ---- The plan ---- */

static void plan_backward(opw_plan *plan, ow_moe_experts_grad operands, const char *kernel) {
    backward_plan *state = OW_PLAN_STATE(plan, backward_plan);
    backward_job job = {operands, .plan = state};
    const ow_moe_experts_grad *op = &job.op;
    ow_gemm u = u_of(&job), x_grad = x_grad_of(&job);
    double cycles = ow_gemm_cycles(&u) + ow_gemm_cycles(&x_grad);
    if (op->gate_up_proj_grad || op->down_proj_grad)
        cycles += ow_weight_grad_store_cycles(op->gate_up_proj->numel);
    plan->kernel = kernel;
    plan->threads = ow_threads_worth(plan->threads, cycles);
    state->chunks = ow_chunks_choose(plan, op->top_k_index, op->E, op->H, ow_max(op->I, op->H));
    state->activation = ow_activation_of(&plan->call, op->N);
    state->activator = OW_SIMD_SELECT(ow_moe_activate, &plan->cpu);

    lay_out(&plan->shared, &job);
    lay_out_scratch(&plan->scratch, op);

    u = u_of(&job); /* now with the layouts of their rows */
    x_grad = x_grad_of(&job);
    ow_gemm_plan_grouped(&state->u, &u, plan);
    ow_gemm_plan_grouped(&state->x_grad, &x_grad, plan);
    if (op->gate_up_proj_grad)
        ow_weight_grad_choose(&state->gate_up_proj, gate_up_proj_grad_of(&job), plan);
    if (op->down_proj_grad)
        ow_weight_grad_choose(&state->down_proj, down_proj_grad_of(&job), plan);
}

/* ---- The run ---- */

static void store_w_grad(const backward_job *job, int64_t row, ow_span u, float *hidden) {
    const ow_moe_experts_grad *op = &job->op;
    const ow_converter *convert = job->plan->chunks.convert;
    const int64_t route = job->chunks.routes.route[row];
    float sum = ow_dot(convert, u, ow_f32_span(hidden), op->I);
    if (op->down_bias)
        sum += ow_dot(convert, ow_row(&job->g, row),
                      ow_span_of(op->down_bias, ow_view_index(op->top_k_index, route)), op->H);
    ow_store_f32(ow_view_element(op->top_k_weights_grad, route), op->top_k_weights_grad->dtype,
                 sum);
}

/* From u: G, w * hidden and w_grad. */
static void differentiate_row(const void *context, int64_t row, char *memory) {
    const backward_job *job = context;
    const ow_moe_experts_grad *op = &job->op;
    const ow_converter *convert = job->plan->chunks.convert;
    const int64_t route = job->chunks.routes.route[row];
    const float w = ow_element_f32(op->top_k_weights, route);
    const ow_rows buffer = ow_chunks_buffer(&job->chunks, op->I);
    const ow_span u = ow_row(&buffer, row);
    OW_ASSUME(memory || op->I == 0);
    const row_scratch scratch = lay_out_scratch(&(ow_arena){memory, 0}, op);
    ow_widen(convert, scratch.gate_up, ow_span_of(op->gate_up, route), op->N);
    job->plan->activator->backward(&job->plan->activation, scratch.hidden, scratch.grad,
                                   scratch.gate_up, w, (const float *)u.data);
    ow_narrow(convert, ow_row(&job->gate_up_grad, row), scratch.grad, op->N);
    if (job->bias_terms.top.dtype != job->gate_up_grad.top.dtype)
        ow_narrow(convert, ow_row(&job->bias_terms, row), scratch.grad, op->N);
    if (op->down_proj_grad) {
        for (int64_t i = 0; i < op->I; i++)
            scratch.grad[i] = w * scratch.hidden[i];
        ow_narrow(convert, ow_row(&job->weighted_hidden, row), scratch.grad, op->I);
    }
    if (op->top_k_weights_grad)
        store_w_grad(job, row, u, scratch.hidden);
}

static void sum_over_rows(const backward_job *job, const ow_team *team) {
    const ow_moe_experts_grad *op = &job->op;
    const backward_plan *plan = job->plan;
    const int64_t *offsets = job->chunks.routes.offsets;
    if (op->gate_up_proj_grad)
        ow_weight_grad_run(&plan->gate_up_proj, gate_up_proj_grad_of(job), offsets, team);
    if (op->down_proj_grad)
        ow_weight_grad_run(&plan->down_proj, down_proj_grad_of(job), offsets, team);
    if (op->gate_up_bias_grad)
        ow_bias_grad_run(plan->chunks.convert,
                         &(ow_bias_grad){op->gate_up_bias_grad, job->bias_terms, NULL}, offsets,
                         team);
    if (op->down_bias_grad)
        ow_bias_grad_run(plan->chunks.convert,
                         &(ow_bias_grad){op->down_bias_grad, job->g, op->top_k_weights}, offsets,
                         team);
}

static void run_backward(const opw_plan *plan, ow_moe_experts_grad operands, const ow_team *team) {
    const backward_plan *state = OW_PLAN_STATE(plan, const backward_plan);
    backward_job job = {operands, .plan = state};
    const ow_moe_experts_grad *op = &job.op;
    lay_out(&(ow_arena){team->shared, 0}, &job);
    ow_chunks_begin(&job.chunks, op->top_k_index, team);
    for (int64_t t = 0; op->top_k_weights_grad && op->k && t < op->T; t++)
        ow_span_zero(ow_span_of(op->top_k_weights_grad, t), op->k); /* for the skipped routes */
    do {
        ow_chunks_multiply(&job.chunks, &state->u, u_of(&job));
        ow_chunks_visit(&job.chunks, 2 * op->N, differentiate_row, &job);
        if (op->x_grad) {
            ow_chunks_multiply(&job.chunks, &state->x_grad, x_grad_of(&job));
            ow_chunks_combine(&job.chunks, NULL, op->x_grad);
        }
    } while (ow_chunks_next(&job.chunks));
    sum_over_rows(&job, team);
}

/* ---- The ops ---- */

void ow_moe_experts_grad_plan(opw_plan *plan) {
    plan_backward(plan, ow_moe_experts_grad_operands(&plan->call), "experts_grad");
}

void ow_moe_experts_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run_backward(plan, ow_moe_experts_grad_operands(call), team);
}

void ow_group_moe_experts_grad_plan(opw_plan *plan) {
    plan_backward(plan, ow_group_experts_grad_of(&plan->call), "lowbit_experts_grad");
}

void ow_group_moe_experts_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run_backward(plan, ow_group_experts_grad_of(call), team);
}
