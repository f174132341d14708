/* quant_linear_grad. x_grad is a product on the float engine, which sums over the layer's channels
 * and has the weights dequantized as it packs them. */
#include "gemm/backward.h"
#include "gemm/float/rows.h"
#include "generated/quant.h"
#include "ops/linear/rows.h"
#include "ops/linear/w8a8/weights.h"

typedef struct backward_plan {
    ow_float_tiling x_grad;
    ow_gemm_plan weights;
} backward_plan;

typedef struct backward_job {
    ow_weights weights;
    const ow_gemm_plan *plan;
} backward_job;

/* An ow_float_fetch. */
static ow_block fetch_weights(const void *source, int64_t k, int64_t depth, int64_t channel,
                              int64_t channels, char *buffer) {
    const backward_job *job = source;
    return job->weights.format->dequantize(job->plan, &job->weights, k, depth, channel, channels,
                                           buffer);
}

static void describe(const opw_plan *plan, ow_text *text) {
    ow_float_describe(&OW_PLAN_STATE(plan, const backward_plan)->x_grad, text);
}

void ow_quant_linear_grad_plan(opw_plan *plan) {
    const double dequantize_cycles = 0.35, sum_cycles = 0.5; /* per element */
    const ow_quant_linear_grad op = ow_quant_linear_grad_operands(&plan->call);
    const ow_weights weights = ow_w8a8_weights(op.b, op.b_scale, op.n, op.k);
    const ow_float_problem problem = {
        .m = op.x_grad && op.k ? op.x->numel / op.k : 0,
        .n = op.k,
        .k = op.n,
        .a = ow_float_rows_traits(op.out_grad),
        .b = {OPW_FLOAT32, .is_dense_in_k = true, .uses_buffer = true, .cycles = dequantize_cycles},
    };
    backward_plan *state = OW_PLAN_STATE(plan, backward_plan);
    ow_gemm_plan_weights(&state->weights, &weights, &plan->cpu);
    ow_float_plan(&state->x_grad, &problem, &plan->cpu, plan->threads);
    plan->kernel = state->x_grad.kernel_name;
    plan->isa = state->x_grad.tier->isa;
    plan->threads = op.x_grad
                        ? state->x_grad.threads
                        : ow_threads_worth(plan->threads, (double)op.out_grad->numel * sum_cycles);
    ow_arena_fit(&plan->scratch, op.x_grad ? state->x_grad.scratch_bytes : 0);
    plan->describe = describe;
}

void ow_quant_linear_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const backward_plan *state = OW_PLAN_STATE(plan, const backward_plan);
    const ow_quant_linear_grad op = ow_quant_linear_grad_operands(call);
    const backward_job job = {ow_w8a8_weights(op.b, op.b_scale, op.n, op.k), &state->weights};
    const ow_float_gemm x_grad = {
        .tiling = &state->x_grad,
        .a = ow_float_rows(op.out_grad),
        .b = {.fetch = fetch_weights, .source = &job},
        .epilogue = ow_float_store_rows,
        .sink = &(ow_float_store){op.x_grad, state->weights.convert},
    };
    ow_float_run(&x_grad, team);
    if (op.bias_grad)
        ow_bias_grad_run(state->weights.convert,
                         &(ow_bias_grad){op.bias_grad, ow_rows_of(op.out_grad), NULL},
                         (int64_t[]){0, ow_linear_rows(op.x, op.out_grad)}, team);
}
