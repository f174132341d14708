#include "base/half.h"
#include "gemm/quantize.h"
#include "generated/quant.h"

typedef struct quantize_plan {
    const ow_quantizer *quantizer;
    int64_t task_rows;
} quantize_plan;

typedef struct quantize_job {
    ow_quantize_per_token op;
    quantize_plan plan;
} quantize_job;

static void quantize_tokens(const void *context, ow_worker *worker) {
    const quantize_job *job = context;
    const ow_view *x = job->op.x, *q = job->op.q, *scale = job->op.scale;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t end = ow_min((task + 1) * job->plan.task_rows, scale->numel);
        for (int64_t row = task * job->plan.task_rows; row < end; row++) {
            float value = 0;
            if (job->op.k)
                value = job->plan.quantizer->row((int8_t *)ow_view_row(q, row),
                                                 ow_view_column_stride(q), ow_view_row(x, row),
                                                 ow_view_column_stride(x), x->dtype, job->op.k);
            ow_store_f32(ow_view_element(scale, row), OPW_FLOAT32, value);
        }
    }
}

void ow_quantize_per_token_plan(opw_plan *plan) {
    /* A row's reduction and division cost as much as ROW_OVERHEAD more elements. */
    enum { TASK_ELEMENTS = 1 << 16, ROW_OVERHEAD = 16, ELEMENTS_PER_CYCLE = 4 };
    const ow_quantize_per_token op = ow_quantize_per_token_operands(&plan->call);
    *OW_PLAN_STATE(plan, quantize_plan) = (quantize_plan){
        OW_SIMD_SELECT(ow_quantize, &plan->cpu), ow_ceil_div(TASK_ELEMENTS, op.k + ROW_OVERHEAD)};
    plan->kernel = "quantize_rows";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, (double)op.x->numel / ELEMENTS_PER_CYCLE);
}

void ow_quantize_per_token_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const quantize_job job = {ow_quantize_per_token_operands(call),
                              *OW_PLAN_STATE(plan, const quantize_plan)};
    ow_parallel(team, ow_ceil_div(job.op.scale->numel, job.plan.task_rows), quantize_tokens, &job);
}
