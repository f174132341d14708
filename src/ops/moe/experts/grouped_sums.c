#include "ops/moe/experts/grouped_sums.h"

#include "gemm/float/float.h"
#include "gemm/split.h"

/* ---- Outer products. The rows are the engine's k, and a task is a block of one matrix. ---- */

typedef struct outer_job {
    ow_outer_sums sums;
    ow_float_tiling tiling;
    int64_t row_blocks, column_blocks;
    const ow_converter *convert;
} outer_job;

static outer_job outer_job_for(ow_outer_sums sums, const ow_cpu *cpu) {
    if (ow_abs(sums.out.n_stride) < ow_abs(sums.out.k_stride))
        sums = (ow_outer_sums){ow_stack_transposed(sums.out), sums.right, sums.left, sums.most_rows,
                               sums.offsets};
    outer_job job = {.sums = sums, .convert = OW_SIMD_SELECT(ow_convert, cpu)};
    const ow_float_problem problem = {sums.out.n,
                                      sums.out.k,
                                      ow_min(sums.most_rows, 512),
                                      {sums.left.top.dtype, .uses_buffer = sums.left.k},
                                      {sums.right.top.dtype, .uses_buffer = sums.right.k}};
    const int64_t most = ow_rows_in_a_block(INT64_MAX, cpu);
    ow_float_plan_blocks(&job.tiling, &problem, cpu, even_part(sums.out.n, most, 16),
                         even_part(sums.out.k, 2 * most, 64));
    job.row_blocks = ow_ceil_div(sums.out.n, job.tiling.mc);
    job.column_blocks = ow_ceil_div(sums.out.k, job.tiling.nc);
    return job;
}

/* The rows of one group. */
typedef struct group_rows {
    const ow_rows *rows;
    int64_t first;
} group_rows;

static ow_block fetch_columns(const void *source, int64_t column, int64_t columns, int64_t k,
                              int64_t depth, char *buffer) {
    const group_rows *group = source;
    const ow_rows *rows = group->rows;
    const int64_t size = ow_dtype_size(rows->top.dtype), stride = columns * size;
    if (!rows->k)
        return (ow_block){ow_span_from(ow_row(rows, group->first + k), column).data,
                          rows->top.dtype, rows->top.stride, rows->stride};
    for (int64_t r = 0; buffer && r < depth; r++)
        ow_copy_strided(buffer + r * stride, size,
                        ow_span_from(ow_row(rows, group->first + k + r), column).data,
                        rows->top.stride, columns, size);
    return (ow_block){buffer, rows->top.dtype, size, stride};
}

static void sum_blocks(const void *context, ow_worker *worker) {
    const outer_job *job = context;
    const ow_stack *out = &job->sums.out;
    const ow_float_tiling *tiling = &job->tiling;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t g = task / (job->row_blocks * job->column_blocks);
        const int64_t row = task / job->column_blocks % job->row_blocks * tiling->mc;
        const int64_t column = task % job->column_blocks * tiling->nc;
        const ow_float_range block = {row, ow_min(tiling->mc, out->n - row), column,
                                      ow_min(tiling->nc, out->k - column)};
        const int64_t first = job->sums.offsets[g], depth = job->sums.offsets[g + 1] - first;
        const ow_float_gemm gemm = {
            .tiling = tiling,
            .a = {.fetch = fetch_columns, .source = &(group_rows){&job->sums.left, first}},
            .b = {.fetch = fetch_columns, .source = &(group_rows){&job->sums.right, first}},
        };
        float *sums = ow_float_block(&gemm, block, depth, worker->scratch);
        for (int64_t r = 0; r < block.rows; r++) {
            const ow_span to = {out->data + g * out->group_stride + (row + r) * out->n_stride,
                                out->dtype, out->k_stride};
            ow_narrow_row(job->convert, ow_span_from(to, column), out->n_stride,
                          sums + r * tiling->sums_stride, block.columns);
        }
    }
}

void ow_outer_sums_plan(const ow_outer_sums *sums, opw_plan *plan) {
    plan->scratch_bytes =
        ow_max(plan->scratch_bytes, outer_job_for(*sums, &plan->cpu).tiling.scratch_bytes);
}

void ow_outer_sums_run(const ow_outer_sums *sums, const ow_cpu *cpu, const ow_team *team) {
    const outer_job job = outer_job_for(*sums, cpu);
    ow_parallel(team, sums->out.groups * job.row_blocks * job.column_blocks, sum_blocks, &job);
}

/* ---- Column sums ---- */

enum { TASK_COLUMNS = 512 };

typedef struct column_job {
    const ow_column_sums *sums;
    int64_t columns, tasks_per_group;
    const ow_converter *convert;
} column_job;

static void sum_columns(const void *context, ow_worker *worker) {
    const column_job *job = context;
    const ow_column_sums *of = job->sums;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t g = task / job->tasks_per_group;
        const int64_t column = task % job->tasks_per_group * TASK_COLUMNS;
        const int64_t count = ow_min(TASK_COLUMNS, job->columns - column);
        float sums[TASK_COLUMNS] = {0};
        for (int64_t r = of->offsets[g]; r < of->offsets[g + 1]; r++) {
            const float weight = of->weights ? ow_element_f32(of->weights, of->rows.route[r]) : 1;
            ow_accumulate(job->convert, sums, weight, ow_span_from(ow_row(&of->rows, r), column),
                          count);
        }
        ow_narrow(job->convert, ow_span_from(ow_span_of(of->out, g), column), sums, count);
    }
}

void ow_column_sums_run(const ow_column_sums *sums, const ow_cpu *cpu, const ow_team *team) {
    const int64_t columns = sums->out->shape[1];
    const column_job job = {sums, columns, ow_ceil_div(columns, TASK_COLUMNS),
                            OW_SIMD_SELECT(ow_convert, cpu)};
    ow_parallel(team, sums->out->shape[0] * job.tasks_per_group, sum_columns, &job);
}
