/* rmsnorm_rope and its gradient. A task is a part of the rows, with its own sums for weight_grad.
 * Each row is widened to floats in the worker's scratch, computed there, and narrowed. */
#include "generated/compressor.h"
#include "ops/norm/rope/kernel.h"
#include "simd/convert.h"

typedef struct rope_plan {
    const ow_converter *convert;
    const ow_rope_kernels *kernels;
    int64_t rows, width, pairs;
    int64_t parts; /* by shape alone, so that the thread count cannot change weight_grad */
} rope_plan;

typedef struct rope_job {
    const ow_view *x, *weight, *cos, *sin;
    const ow_view *out_grad, *result, *weight_grad; /* each may be NULL */
    double eps;
    const rope_plan *plan;
    double *sums; /* [parts, width] */
} rope_job;

static double *lay_out(ow_arena *arena, const rope_job *job) {
    return OW_ARENA_TAKE(arena, double, job->weight_grad ? job->plan->parts * job->plan->width : 0);
}

static ow_rope_row lay_out_scratch(ow_arena *arena, const rope_job *job) {
    ow_rope_row row = {job->plan->width, job->plan->pairs, job->eps, .dtype = job->x->dtype};
    row.x = OW_ARENA_TAKE(arena, float, row.width);
    row.weight = OW_ARENA_TAKE(arena, float, row.width);
    row.grad = OW_ARENA_TAKE(arena, float, job->out_grad ? row.width : 0);
    row.cos = OW_ARENA_TAKE(arena, float, row.pairs);
    row.sin = OW_ARENA_TAKE(arena, float, row.pairs);
    return row;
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
        job->plan->convert->widen(to, view->data + offset, ow_view_column_stride(view), view->dtype,
                                  count);
}

static void compute_parts(const void *context, ow_worker *worker) {
    const rope_job *job = context;
    const rope_plan *plan = job->plan;
    const ow_rope_row row = lay_out_scratch(&(ow_arena){worker->scratch, 0}, job);
    load_row(job, row.weight, job->weight, 0);
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        double *sums = job->weight_grad ? job->sums + part * row.width : NULL;
        if (sums)
            memset(sums, 0, (size_t)row.width * sizeof *sums);
        const int64_t end = ow_part_start(plan->rows, plan->parts, part + 1);
        for (int64_t r = ow_part_start(plan->rows, plan->parts, part); r < end; r++) {
            load_row(job, row.x, job->x, r);
            load_row(job, row.cos, job->cos, r);
            load_row(job, row.sin, job->sin, r);
            if (job->out_grad) {
                load_row(job, row.grad, job->out_grad, r);
                plan->kernels->backward(&row, sums);
            } else {
                plan->kernels->forward(&row);
            }
            if (job->result)
                ow_narrow(plan->convert, ow_span_of(job->result, r),
                          job->out_grad ? row.grad : row.x, row.width);
        }
    }
}

static void plan_job(opw_plan *plan, rope_job job) {
    /* A part hides the cost of drawing a task, and there can be one for each of the most threads.
     */
    enum { PART_ELEMENTS = 1 << 14, MOST_PARTS = 256, CYCLES_PER_ELEMENT = 1 };
    const int64_t elements = job.x->numel, width = job.weight->numel;
    const int64_t rows = elements ? elements / width : 0;
    rope_plan *state = OW_PLAN_STATE(plan, rope_plan);
    *state = (rope_plan){
        .convert = OW_SIMD_SELECT(ow_convert, &plan->cpu),
        .kernels = OW_SIMD_SELECT(ow_rope_rows, &plan->cpu),
        .rows = rows,
        .width = width,
        .pairs = job.cos->shape[job.cos->rank - 1],
        .parts = ow_min(ow_min(ow_ceil_div(elements, PART_ELEMENTS), MOST_PARTS), rows),
    };
    job.plan = state;
    lay_out(&plan->shared, &job);
    if (rows)
        lay_out_scratch(&plan->scratch, &job);
    plan->kernel = "rmsnorm_rope_rows";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, CYCLES_PER_ELEMENT * (double)elements);
}

static void run_job(const opw_plan *plan, rope_job job, const ow_team *team) {
    job.plan = OW_PLAN_STATE(plan, const rope_plan);
    job.sums = lay_out(&(ow_arena){team->shared, 0}, &job);
    ow_parallel(team, job.plan->parts, compute_parts, &job);
    ow_view_sum_parts(job.weight_grad, job.sums, job.plan->parts, job.plan->width);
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
