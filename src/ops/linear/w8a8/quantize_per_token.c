#include "base/half.h"
#include "generated/quant.h"
#include "ops/linear/w8a8/quantize.h"

enum { TASK_ELEMENTS = 1 << 16 };

typedef struct quantize_job {
    ow_quantize_per_token op;
    const ow_quantizer *quantizer;
    int64_t task_rows;
} quantize_job;

static void quantize_rows(const void *context, ow_worker *worker) {
    const quantize_job *job = context;
    const ow_view *x = job->op.x, *q = job->op.q, *scale = job->op.scale;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t end = ow_min((task + 1) * job->task_rows, scale->numel);
        for (int64_t row = task * job->task_rows; row < end; row++) {
            float value = 0;
            if (job->op.k)
                value = job->quantizer->row((int8_t *)ow_view_row(q, row), ow_view_column_stride(q),
                                            ow_view_row(x, row), ow_view_column_stride(x), x->dtype,
                                            job->op.k);
            ow_store_f32(ow_view_element(scale, row), OPW_FLOAT32, value);
        }
    }
}

void ow_quantize_per_token_plan(opw_plan *plan) {
    const ow_quantize_per_token op = ow_quantize_per_token_operands(&plan->call);
    plan->kernel = "quantize_rows";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, (double)op.x->numel / 4);
}

void ow_quantize_per_token_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_quantize_per_token op = ow_quantize_per_token_operands(call);
    const quantize_job job = {op, OW_SIMD_SELECT(ow_quantize, &plan->cpu),
                              ow_ceil_div(TASK_ELEMENTS, op.k + 16)};
    ow_parallel(team, ow_ceil_div(op.scale->numel, job.task_rows), quantize_rows, &job);
}
