/* The task loops of the scans; kernel.h has the loop nests. */
#include "ops/mamba/scan/kernel.h"

#include "base/half.h"
#include "generated/mamba.h"

typedef struct scan_job {
    ow_scan scan;
    const ow_scan_tiling *tiling;
    ow_scan_shared shared;
} scan_job;

static void begin_worker(ow_scan_task *task, const scan_job *job, const ow_worker *worker) {
    ow_scan_lay_out_task(task, &job->scan, job->tiling, &(ow_arena){worker->scratch, 0});
    task->shared = &job->shared;
}

static double *sums_of(const scan_job *job, int64_t part, int64_t head) {
    const ow_scan_tiling *tiling = job->tiling;
    return job->shared.sums +
           (part * job->scan.H + head) * tiling->sections * tiling->parameter_floats;
}

/* Zeroes those of the slice's sections. */
static void begin_sums(const scan_job *job, ow_head *head, int64_t part, int64_t slice) {
    const ow_scan_tiling *tiling = job->tiling;
    const int64_t count = tiling->sections / tiling->slices * tiling->parameter_floats;
    head->sums = sums_of(job, part, head->index);
    memset(head->sums + slice * count, 0, (size_t)count * sizeof(double));
}

static void scan_blocks(const void *context, ow_worker *worker) {
    const scan_job *job = context;
    const ow_scan *scan = &job->scan;
    const ow_scan_tiling *tiling = job->tiling;
    const int64_t heads = ow_scan_group_heads(scan);
    ow_scan_task task;
    ow_scan slice;
    ow_chunk *chunk = &task.chunk;
    begin_worker(&task, job, worker);
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        const int64_t block = index / tiling->slices, part = block / tiling->blocks / scan->G;
        task.slice = index % tiling->slices;
        task.block = block % tiling->blocks;
        chunk->group = block / tiling->blocks % scan->G;
        if (tiling->width < scan->P) {
            const int64_t first = task.slice * tiling->width;
            ow_scan_slice(&slice, scan, first, ow_min(tiling->width, scan->P - first));
            chunk->scan = &slice;
        }
        chunk->heads_end = chunk->heads;
        for (int64_t h = ow_part_start(heads, tiling->blocks, task.block);
             h < ow_part_start(heads, tiling->blocks, task.block + 1); h++) {
            ow_head *head = chunk->heads_end++;
            head->index = chunk->group * heads + h;
            if (tiling->is_backward)
                begin_sums(job, head, part, task.slice);
        }
        tiling->kernels->sequences(&task, ow_part_start(scan->active, tiling->parts, part),
                                   ow_part_start(scan->active, tiling->parts, part + 1));
    }
}

void ow_scan_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    scan_job job;
    ow_scan_of(&job.scan, call);
    job.tiling = OW_PLAN_STATE(plan, const ow_scan_tiling);
    ow_parallel(team, ow_scan_task_count(&job.scan, job.tiling), scan_blocks, &job);
}

/* ---- The reductions of the backward pass ---- */

static void sum_blocks(const void *context, ow_worker *worker) {
    const scan_job *job = context;
    const ow_scan *scan = &job->scan;
    const int64_t row_tasks = job->tiling->row_tasks;
    ow_scan_task task;
    begin_worker(&task, job, worker);
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        task.chunk.group = index / row_tasks % scan->G;
        job->tiling->kernels->sum_blocks(&task, index / row_tasks / scan->G,
                                         ow_part_start(scan->S, row_tasks, index % row_tasks),
                                         ow_part_start(scan->S, row_tasks, index % row_tasks + 1));
    }
}

static void finish_deferred(const void *context, ow_worker *worker) {
    const scan_job *job = context;
    ow_scan_task task;
    begin_worker(&task, job, worker);
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        task.heads[0].index = index % job->scan.H;
        job->tiling->kernels->finish_deferred(&task, index / job->scan.H);
    }
}

/* Adds up elements [first, first + count) of a head's sums, over all parts and sections. */
static double total_of(const scan_job *job, int64_t head, int64_t first, int64_t count) {
    double total = 0;
    for (int64_t part = 0; part < job->tiling->parts; part++) {
        const double *sums = sums_of(job, part, head) + first;
        for (int64_t section = 0; section < job->tiling->sections; section++)
            for (int64_t i = 0; i < count; i++)
                total += sums[section * job->tiling->parameter_floats + i];
    }
    return total;
}

/* A parameter that was repeated along its row gets the sum of that row. */
static void store_parameter_gradient(const scan_job *job, ow_role role) {
    const ow_scan *scan = &job->scan;
    const ow_field *field = &scan->grad[role];
    const int64_t offset = ow_parameter_offset(scan, scan->P, role);
    const int64_t stride = ow_parameter_stride(scan, scan->P, role);
    const int64_t columns = ow_parameter_columns(scan, scan->P, role);
    const int64_t repeats = field->has_columns ? 1 : columns;
    for (int64_t h = 0; h < scan->H; h++)
        for (int64_t r = 0; r < ow_parameter_rows(scan, role); r++)
            for (int64_t c = 0; c < (field->has_columns ? columns : 1); c++)
                ow_store_f32(ow_field_at(field, 0, 0, r, h) + c * field->c, field->view->dtype,
                             (float)total_of(job, h, offset + r * stride + c, repeats));
}

void ow_scan_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    scan_job job;
    const ow_scan *scan = &job.scan;
    const ow_scan_tiling *tiling = job.tiling = OW_PLAN_STATE(plan, const ow_scan_tiling);
    ow_scan_of(&job.scan, call);
    ow_scan_lay_out_shared(&job.shared, scan, tiling, &(ow_arena){team->shared, 0});
    ow_parallel(team, ow_scan_task_count(scan, tiling), scan_blocks, &job);
    if (tiling->has_partials)
        ow_parallel(team, scan->b * scan->G * tiling->row_tasks, sum_blocks, &job);
    if (ow_scan_defers(scan, tiling))
        ow_parallel(team, scan->active * scan->H, finish_deferred, &job);
    for (ow_role role = 0; role < OW_PARAMETERS; role++)
        if (ow_scan_has_grad(scan, role))
            store_parameter_gradient(&job, role);
}
