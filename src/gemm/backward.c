#include "gemm/backward.h"

#include "gemm/split.h"

/* ---- The weights. A group's rows are the engine's k, and a task is a block of its matrix. ---- */

static ow_weight_grad oriented(const ow_weight_grad_plan *plan, ow_weight_grad grad) {
    if (!plan->transposes)
        return grad;
    return (ow_weight_grad){ow_weights_transposed(grad.out), grad.right, grad.left, grad.m};
}

static char *lay_out(ow_arena *scratch, const ow_weight_grad_plan *plan) {
    return ow_arena_take(scratch, plan->tiling.scratch_bytes, 1);
}

static ow_float_traits traits_of(const ow_rows *rows) {
    return (ow_float_traits){rows->top.dtype, .uses_buffer = !ow_rows_are_strided(rows)};
}

void ow_weight_grad_choose(ow_weight_grad_plan *plan, ow_weight_grad grad, opw_plan *op_plan) {
    enum { MAX_KC = 512 }; /* bounds the scratch; a taller group takes several passes */
    enum { MC_MULTIPLE = OW_FLOAT_PADDING, NC_MULTIPLE = 64 }; /* whole vectors, whole panels */
    const ow_cpu *cpu = &op_plan->cpu;
    plan->transposes = ow_abs(grad.out.n_stride) < ow_abs(grad.out.k_stride);
    plan->convert = OW_SIMD_SELECT(ow_convert, cpu);
    const ow_weight_grad sums = oriented(plan, grad);
    const ow_float_problem problem = {sums.out.n, sums.out.k, ow_min(sums.m, MAX_KC),
                                      traits_of(&sums.left), traits_of(&sums.right)};
    const int64_t mc = ow_gemm_mc(INT64_MAX, cpu);
    ow_float_plan_blocks(&plan->tiling, &problem, cpu, even_part(problem.m, mc, MC_MULTIPLE),
                         even_part(problem.n, 2 * mc, NC_MULTIPLE));
    ow_arena scratch = {0};
    lay_out(&scratch, plan);
    ow_arena_fit(&op_plan->scratch, scratch.used);
}

typedef struct group_rows {
    const ow_rows *rows;
    int64_t first;
} group_rows;

/* An ow_float_fetch for the transpose of a group's rows. */
static ow_block fetch_columns(const void *source, int64_t column, int64_t columns, int64_t k,
                              int64_t depth, char *buffer) {
    const group_rows *group = source;
    const ow_rows *rows = group->rows;
    const int64_t size = ow_dtype_size(rows->top.dtype), stride = columns * size;
    if (ow_rows_are_strided(rows))
        return (ow_block){ow_span_from(ow_row(rows, group->first + k), column).data,
                          rows->top.dtype, rows->top.stride, rows->stride};
    for (int64_t r = 0; buffer && r < depth; r++)
        ow_copy_strided(buffer + r * stride, size,
                        ow_span_from(ow_row(rows, group->first + k + r), column).data,
                        rows->top.stride, columns, size);
    return (ow_block){buffer, rows->top.dtype, size, stride};
}

typedef struct weight_job {
    const ow_weight_grad_plan *plan;
    ow_weight_grad grad;
    const int64_t *offsets;
    int64_t row_blocks, column_blocks;
} weight_job;

static void sum_outer_products(const void *context, ow_worker *worker) {
    const weight_job *job = context;
    const ow_weights *out = &job->grad.out;
    const ow_float_tiling *tiling = &job->plan->tiling;
    char *scratch = lay_out(&(ow_arena){worker->scratch, 0}, job->plan);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t g = task / (job->row_blocks * job->column_blocks);
        const int64_t row = task / job->column_blocks % job->row_blocks * tiling->mc;
        const int64_t column = task % job->column_blocks * tiling->nc;
        const ow_float_range block = {row, ow_min(tiling->mc, out->n - row), column,
                                      ow_min(tiling->nc, out->k - column)};
        const int64_t first = job->offsets[g], depth = job->offsets[g + 1] - first;
        const ow_float_gemm product = {
            .tiling = tiling,
            .a = {.fetch = fetch_columns, .source = &(group_rows){&job->grad.left, first}},
            .b = {.fetch = fetch_columns, .source = &(group_rows){&job->grad.right, first}},
        };
        const float *sums = ow_float_block(&product, block, depth, scratch);
        for (int64_t r = 0; r < block.rows; r++) {
            const ow_span to = {ow_weights_of_group(out, g) + (row + r) * out->n_stride, out->dtype,
                                out->k_stride};
            ow_narrow_row(job->plan->convert, ow_span_from(to, column), out->n_stride,
                          sums + r * tiling->sums_stride, block.columns);
        }
    }
}

void ow_weight_grad_run(const ow_weight_grad_plan *plan, ow_weight_grad grad,
                        const int64_t *offsets, const ow_team *team) {
    weight_job job = {plan, oriented(plan, grad), .offsets = offsets};
    job.row_blocks = ow_ceil_div(job.grad.out.n, plan->tiling.mc);
    job.column_blocks = ow_ceil_div(job.grad.out.k, plan->tiling.nc);
    ow_parallel(team, grad.out.groups * job.row_blocks * job.column_blocks, sum_outer_products,
                &job);
}

/* ---- The bias. A task sums some columns of one group, in doubles. ---- */

enum { BIAS_COLUMNS = 256 };

typedef struct bias_job {
    const ow_converter *convert;
    const ow_bias_grad *grad;
    const int64_t *offsets;
    int64_t n, tasks_per_group;
} bias_job;

static void sum_rows(const void *context, ow_worker *worker) {
    const bias_job *job = context;
    const ow_bias_grad *grad = job->grad;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t g = task / job->tasks_per_group;
        const int64_t column = task % job->tasks_per_group * BIAS_COLUMNS;
        const int64_t count = ow_min(BIAS_COLUMNS, job->n - column);
        float row[BIAS_COLUMNS];
        double sums[BIAS_COLUMNS] = {0};
        for (int64_t r = job->offsets[g]; r < job->offsets[g + 1]; r++) {
            const ow_span terms = ow_span_from(ow_row(&grad->rows, r), column);
            if (grad->factors) {
                memset(row, 0, sizeof row);
                ow_accumulate(job->convert, row, ow_element_f32(grad->factors, grad->rows.index[r]),
                              terms, count);
            } else {
                ow_widen(job->convert, row, terms, count);
            }
            job->convert->add_wide(sums, row, count);
        }
        for (int64_t c = 0; c < count; c++)
            row[c] = (float)sums[c];
        ow_narrow(job->convert, ow_span_from(ow_span_of(grad->out, g), column), row, count);
    }
}

void ow_bias_grad_run(const ow_converter *convert, const ow_bias_grad *grad, const int64_t *offsets,
                      const ow_team *team) {
    const int64_t n = grad->out->shape[grad->out->rank - 1];
    const bias_job job = {convert, grad, offsets, n, ow_ceil_div(n, BIAS_COLUMNS)};
    if (n)
        ow_parallel(team, grad->out->numel / n * job.tasks_per_group, sum_rows, &job);
}

/* ---- A whole layer ---- */

typedef struct layer_plan {
    ow_gemm_plan x;
    ow_weight_grad_plan weight;
} layer_plan;

static ow_gemm x_grad_of(const ow_layer_grad *layer) {
    return (ow_gemm){ow_weights_transposed(ow_plain_weights(layer->weight)),
                     .in = ow_rows_of(layer->out_grad), .m = layer->m};
}

static ow_weight_grad weight_grad_of(const ow_layer_grad *layer) {
    return (ow_weight_grad){ow_plain_weights(layer->weight_grad), ow_rows_of(layer->out_grad),
                            ow_rows_of(layer->x), layer->m};
}

void ow_layer_grad_plan(opw_plan *op_plan, const ow_layer_grad *layer) {
    layer_plan *plan = OW_PLAN_STATE(op_plan, layer_plan);
    const ow_gemm x_grad = x_grad_of(layer);
    double cycles = ow_gemm_cycles(&x_grad);
    ow_gemm_plan_grouped(&plan->x, &x_grad, op_plan);
    if (layer->weight_grad) {
        ow_weight_grad_choose(&plan->weight, weight_grad_of(layer), op_plan);
        cycles += ow_weight_grad_store_cycles(layer->weight_grad->numel);
    }
    op_plan->threads = ow_threads_worth(op_plan->threads, cycles);
}

void ow_layer_grad_run(const opw_plan *op_plan, const ow_layer_grad *layer, const int64_t *offsets,
                       const ow_team *team) {
    const layer_plan *plan = OW_PLAN_STATE(op_plan, const layer_plan);
    if (layer->x_grad) {
        ow_gemm x_grad = x_grad_of(layer);
        x_grad.out = ow_rows_of(layer->x_grad);
        ow_gemm_run_groups(&plan->x, &x_grad, offsets, team);
    }
    if (layer->weight_grad)
        ow_weight_grad_run(&plan->weight, weight_grad_of(layer), offsets, team);
    if (layer->bias_grad)
        ow_bias_grad_run(plan->x.convert,
                         &(ow_bias_grad){layer->bias_grad, ow_rows_of(layer->out_grad), NULL},
                         offsets, team);
}
