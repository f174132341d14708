/* rmsnorm_rope and its gradient. A task is a part of the rows, with its own sums for the weight. */
#include "ops/norm/rope/kernel.h"

#include "base/status.h"
#include "generated/compressor.h"
#include "simd/convert.h"

typedef struct rope_job {
    const ow_view *x, *weight, *cos, *sin, *grad, *result, *weight_grad;
    double eps;
    const ow_converter *convert;
    const ow_rope_kernels *kernels;
    double *sums;
} rope_job;

static int64_t width_of(const rope_job *job) {
    return job->weight->numel;
}

static int64_t row_count(const rope_job *job) {
    return job->x->numel ? job->x->numel / width_of(job) : 0;
}

static int64_t part_count(const rope_job *job) {
    enum { PART_ELEMENTS = 1 << 14, MOST_PARTS = 256 };
    return ow_min(ow_min(ow_ceil_div(job->x->numel, PART_ELEMENTS), MOST_PARTS), row_count(job));
}

static opw_status check_tables(const char *op, const ow_view *x, const ow_view *cos) {
    bool fits = cos->rank >= 1 && cos->rank <= x->rank &&
                cos->shape[cos->rank - 1] <= x->shape[x->rank - 1] / 2;
    for (int axis = 0; fits && axis < cos->rank - 1; axis++)
        fits = cos->shape[axis] == 1 || cos->shape[axis] == x->shape[axis + x->rank - cos->rank];
    if (fits)
        return OPW_OK;
    ow_text text = ow_error_begin(op);
    ow_text_add(&text,
                "`cos` must be [..., R / 2] with R <= D and leading axes that broadcast to `x` ");
    ow_text_add_dims(&text, x->rank, x->shape);
    ow_text_add(&text, ", got ");
    ow_text_add_dims(&text, cos->rank, cos->shape);
    return OPW_ERROR_ARGUMENT;
}

/* A row of a tensor whose leading axes broadcast to those of x. */
static void load_row(const rope_job *job, float *to, const ow_view *view, int64_t row) {
    const int64_t count = view->shape[view->rank - 1];
    int64_t offset = 0;
    for (int axis = view->rank - 2; axis >= 0; axis--) {
        const int64_t size = job->x->shape[axis + job->x->rank - view->rank];
        offset += view->shape[axis] > 1 ? row % size * view->stride[axis] : 0;
        row /= size;
    }
    if (count)
        job->convert->widen(to, view->data + offset, ow_view_column_stride(view), view->dtype,
                            count);
}

static void run_parts(const void *context, ow_worker *worker) {
    const rope_job *job = context;
    const int64_t width = width_of(job), pairs = job->cos->shape[job->cos->rank - 1];
    float *x = (float *)worker->scratch;
    const ow_rope_row row = {width,
                             pairs,
                             job->eps,
                             job->x->dtype,
                             x,
                             x + width,
                             x + 3 * width,
                             x + 3 * width + pairs,
                             x + 2 * width};
    load_row(job, row.weight, job->weight, 0);
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        double *sums = job->weight_grad ? job->sums + part * width : NULL;
        if (sums)
            memset(sums, 0, (size_t)width * sizeof *sums);
        const int64_t end = ow_part_start(row_count(job), part_count(job), part + 1);
        for (int64_t r = ow_part_start(row_count(job), part_count(job), part); r < end; r++) {
            load_row(job, row.x, job->x, r);
            load_row(job, row.cos, job->cos, r);
            load_row(job, row.sin, job->sin, r);
            if (job->grad) {
                load_row(job, row.grad, job->grad, r);
                job->kernels->backward(&row, sums);
            } else {
                job->kernels->forward(&row);
            }
            if (job->result)
                job->convert->narrow(ow_view_row(job->result, r),
                                     ow_view_column_stride(job->result), job->result->dtype,
                                     job->grad ? row.grad : row.x, width);
        }
    }
}

static void plan_job(opw_plan *plan, rope_job job) {
    plan->kernel = "rmsnorm_rope_rows";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, (double)job.x->numel);
    plan->scratch_bytes = job.x->numel ? 4 * width_of(&job) * (int64_t)sizeof(float) : 0;
    plan->shared_bytes =
        job.weight_grad ? part_count(&job) * width_of(&job) * (int64_t)sizeof(double) : 0;
}

static void run_job(const opw_plan *plan, rope_job job, const ow_team *team) {
    job.convert = OW_SIMD_SELECT(ow_convert, &plan->cpu);
    job.kernels = OW_SIMD_SELECT(ow_rope_rows, &plan->cpu);
    job.sums = (double *)team->shared;
    const int64_t parts = part_count(&job);
    ow_parallel(team, parts, run_parts, &job);
    ow_view_sum_parts(job.weight_grad, job.sums, parts, width_of(&job));
}

static rope_job forward_job(const ow_call *call) {
    const ow_rmsnorm_rope op = ow_rmsnorm_rope_operands(call);
    return (rope_job){op.x, op.weight, op.cos, op.sin, .result = op.out, .eps = op.eps};
}

static rope_job backward_job(const ow_call *call) {
    const ow_rmsnorm_rope_grad op = ow_rmsnorm_rope_grad_operands(call);
    return (rope_job){op.x,        op.weight, op.cos,         op.sin,
                      op.out_grad, op.x_grad, op.weight_grad, .eps = op.eps};
}

opw_status ow_rmsnorm_rope_infer(const ow_call *call, ow_shapes *shapes) {
    (void)shapes;
    return check_tables(call->op->info.name, forward_job(call).x, forward_job(call).cos);
}

opw_status ow_rmsnorm_rope_grad_infer(const ow_call *call, ow_shapes *shapes) {
    (void)shapes;
    return check_tables(call->op->info.name, backward_job(call).x, backward_job(call).cos);
}

void ow_rmsnorm_rope_plan(opw_plan *plan) {
    plan_job(plan, forward_job(&plan->call));
}

void ow_rmsnorm_rope_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run_job(plan, forward_job(call), team);
}

void ow_rmsnorm_rope_grad_plan(opw_plan *plan) {
    plan_job(plan, backward_job(&plan->call));
}

void ow_rmsnorm_rope_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run_job(plan, backward_job(call), team);
}
