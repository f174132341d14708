/* compressor_grad. With G = [dV | dZ] over the tokens of emitted windows and W = [wkv; wgate]:
 * d_x = G W and [d_wkv; d_wgate] = G^T x. Both products make their pieces of G as they go. */
#include "ops/compressor/generated.h"
#include "ops/compressor/slot_gradients.h"

typedef struct backward_plan {
    ow_float_tiling for_x, for_weights;
} backward_plan;

_Static_assert(sizeof(backward_plan) <= OW_PLAN_STATE_BYTES, "it must fit a plan");

typedef struct backward_job {
    ow_compressor_grad op;
    ow_batch batch;
    ow_slot_source slots;
    int64_t first_weight; /* the row of W at which the wanted weight gradients start */
} backward_job;

/* Room for `columns`, on an odd number of cache lines where they are many. */
static int64_t pitch_of(int64_t columns, opw_dtype dtype) {
    return ow_round_up(columns, OW_FLOAT_PADDING) * ow_dtype_size(dtype) + OW_CACHE_LINE;
}

static ow_matrix transposed(ow_matrix matrix) {
    return (ow_matrix){matrix.data, matrix.dtype, matrix.depth_stride, matrix.outer_stride};
}

static ow_matrix fetch_g(const void *source, int64_t token, int64_t count, int64_t column,
                         int64_t columns, char *buffer) {
    const backward_job *job = source;
    const opw_dtype dtype = job->op.x->dtype;
    const int64_t pitch = pitch_of(columns, dtype);
    ow_slot_gradients(&job->slots, buffer, pitch, dtype, token, count, column, columns);
    return (ow_matrix){buffer, dtype, pitch, ow_dtype_size(dtype)};
}

/* ---- d_x ---- */

static const char *weight_at(const ow_compressor_grad *op, int64_t row, int64_t column,
                             const ow_view **weight) {
    *weight = row < op->C ? op->wkv : op->wgate;
    return (*weight)->data + row % op->C * (*weight)->stride[0] + column * (*weight)->stride[1];
}

static ow_matrix fetch_w(const void *source, int64_t column, int64_t columns, int64_t row,
                         int64_t rows, char *buffer) {
    const ow_compressor_grad *op = &((const backward_job *)source)->op;
    const int64_t size = ow_dtype_size(op->x->dtype);
    const ow_view *weight;
    const char *from = weight_at(op, row, column, &weight);
    if (row >= op->C || row + rows <= op->C)
        return (ow_matrix){from, weight->dtype, weight->stride[1], weight->stride[0]};
    for (int64_t i = 0; buffer && i < rows; i++) {
        from = weight_at(op, row + i, column, &weight);
        ow_copy_strided(buffer + i * columns * size, size, from, weight->stride[1], columns, size);
    }
    return (ow_matrix){buffer, weight->dtype, size, columns * size};
}

static void store_row(const backward_job *job, const ow_view *view, int64_t row,
                      ow_float_range block, const float *sums) {
    const int64_t stride = ow_view_column_stride(view);
    job->slots.convert->narrow(ow_view_row(view, row) + block.column * stride, stride, view->dtype,
                               sums, block.columns);
}

static void store_d_x(const void *sink, ow_float_range block, float *sums, int64_t stride) {
    const backward_job *job = sink;
    const ow_sequence *s = ow_tokens_find(&job->slots.tokens, block.row);
    for (int64_t token = block.row; token < block.row + block.rows; token++, sums += stride) {
        while (token >= s[1].token)
            s++;
        store_row(job, job->op.d_x, s->row + token - s->token, block, sums);
    }
}

static void compute_d_x(const backward_job *job, ow_float_tiling tiling, const ow_team *team) {
    const ow_tokens *tokens = &job->slots.tokens;
    ow_float_shrink(&tiling, tokens->count, tiling.k);
    const ow_float_gemm gemm = {&tiling,
                                {.fetch = fetch_g, .source = job},
                                {.fetch = fetch_w, .source = job},
                                store_d_x,
                                job};
    ow_float_run(&gemm, team);
    for (const ow_sequence *s = tokens->table; s < tokens->table + job->batch.count; s++)
        ow_zero_rows(job->op.d_x, s->row + s[1].token - s->token, s->row + s->length);
}

/* ---- d_wkv and d_wgate ---- */

static ow_matrix fetch_g_transposed(const void *source, int64_t column, int64_t columns,
                                    int64_t token, int64_t count, char *buffer) {
    const backward_job *job = source;
    return transposed(fetch_g(job, token, count, job->first_weight + column, columns, buffer));
}

static ow_matrix fetch_x(const void *source, int64_t column, int64_t columns, int64_t token,
                         int64_t count, char *buffer) {
    return transposed(ow_tokens_fetch(source, token, count, column, columns, buffer));
}

static void store_d_w(const void *sink, ow_float_range block, float *sums, int64_t stride) {
    const backward_job *job = sink;
    for (int64_t i = 0; i < block.rows; i++) {
        const int64_t row = job->first_weight + block.row + i;
        store_row(job, row < job->op.C ? job->op.d_wkv : job->op.d_wgate, row % job->op.C, block,
                  sums + i * stride);
    }
}

static void compute_d_w(const backward_job *job, ow_float_tiling tiling, const ow_team *team) {
    ow_float_shrink(&tiling, tiling.m, job->slots.tokens.count);
    const ow_float_gemm gemm = {&tiling,
                                {.fetch = fetch_g_transposed, .source = job},
                                {.fetch = fetch_x, .source = &job->slots.tokens},
                                store_d_w,
                                job};
    ow_float_run(&gemm, team);
}

/* ---- d_ape: a task sums a few columns of dZ by position ---- */

enum { APE_COLUMNS = 128, APE_TOKENS = 256 };

static int64_t ape_scratch_bytes(int64_t ratio) {
    return APE_COLUMNS * (ratio * (int64_t)sizeof(double) + APE_TOKENS * (int64_t)sizeof(float));
}

static void sum_by_position(const backward_job *job, double *sums, float *piece, int64_t column,
                            int64_t columns) {
    const ow_tokens *tokens = &job->slots.tokens;
    const ow_sequence *s = tokens->table;
    for (int64_t first = 0; first < tokens->count; first += APE_TOKENS) {
        const int64_t count = ow_min(APE_TOKENS, tokens->count - first);
        ow_slot_gradients(&job->slots, (char *)piece, APE_COLUMNS * sizeof(float), OPW_FLOAT32,
                          first, count, job->op.C + column, columns);
        for (int64_t i = 0; i < count; i++) {
            while (first + i >= s[1].token)
                s++;
            const int64_t j = (s->start + first + i - s->token) % job->op.cmp_ratio;
            job->slots.kernels->add_wide(sums + j * APE_COLUMNS, piece + i * APE_COLUMNS, columns);
        }
    }
}

static void compute_d_ape(const void *context, ow_worker *worker) {
    const backward_job *job = context;
    const int64_t ratio = job->op.cmp_ratio;
    double *sums = (double *)worker->scratch;
    float *piece = (float *)(sums + ratio * APE_COLUMNS);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t column = task * APE_COLUMNS,
                      columns = ow_min(APE_COLUMNS, job->op.C - column);
        memset(sums, 0, (size_t)(ratio * APE_COLUMNS) * sizeof(double));
        sum_by_position(job, sums, piece, column, columns);
        for (int64_t j = 0; j < ratio; j++) {
            for (int64_t i = 0; i < columns; i++)
                piece[i] = (float)sums[j * APE_COLUMNS + i];
            store_row(job, job->op.d_ape, j, (ow_float_range){.column = column, .columns = columns},
                      piece);
        }
    }
}

/* ---- The op ---- */

void ow_compressor_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const backward_plan *made = (const backward_plan *)plan->state;
    backward_job job = {.op = ow_compressor_grad_operands(call)};
    job.batch = OW_BATCH_OF(job.op);
    job.first_weight = job.op.d_wkv ? 0 : job.op.C;
    job.slots = (ow_slot_source){job.op.d_cmp_kv,
                                 job.op.softmax_score,
                                 job.op.kv,
                                 ow_tokens_number(&job.batch, (ow_sequence *)team->shared, true),
                                 OW_SIMD_SELECT(ow_convert, &plan->cpu),
                                 OW_SIMD_SELECT(ow_pooling_kernels, &plan->cpu)};
    if (job.op.d_x)
        compute_d_x(&job, made->for_x, team);
    compute_d_w(&job, made->for_weights, team);
    if (job.op.d_ape)
        ow_parallel(team, ow_ceil_div(job.op.C, APE_COLUMNS), compute_d_ape, &job);
}

static void describe(const opw_plan *plan, ow_text *text) {
    const backward_plan *made = (const backward_plan *)plan->state;
    ow_text_add(text, "d_x ");
    ow_float_describe(&made->for_x, text);
    ow_text_add(text, ", weights ");
    ow_float_describe(&made->for_weights, text);
}

void ow_compressor_grad_plan(opw_plan *plan) {
    const ow_compressor_grad op = ow_compressor_grad_operands(&plan->call);
    const ow_batch batch = OW_BATCH_OF(op);
    const opw_dtype dtype = op.x->dtype;
    const int64_t rows = ow_batch_rows(&batch), weights = (op.d_wkv != NULL) + (op.d_wgate != NULL);
    const double g_cycles = 0.5;
    const ow_float_problem for_x = {
        op.d_x ? rows : 0, op.H, 2 * op.C, {dtype, true, true, g_cycles}, {dtype, false, true, 0}};
    const ow_float_problem for_weights = {weights * op.C,
                                          op.H,
                                          rows,
                                          {dtype, false, true, g_cycles},
                                          {dtype, false, batch.count > 1, 0}};
    backward_plan *made = (backward_plan *)plan->state;
    ow_float_plan(&made->for_x, &for_x, &plan->cpu, plan->threads);
    ow_float_plan(&made->for_weights, &for_weights, &plan->cpu, plan->threads);
    plan->kernel = "compressor_grad_blocked";
    plan->isa = made->for_x.tier->isa;
    plan->threads = (int)ow_max(ow_max(made->for_x.threads, made->for_weights.threads),
                                ow_threads_worth(plan->threads, (double)op.kv->numel));
    plan->shared_bytes = ow_tokens_table_bytes(&batch);
    plan->scratch_bytes = ow_max(ow_max(made->for_x.scratch_bytes, made->for_weights.scratch_bytes),
                                 op.d_ape ? ape_scratch_bytes(op.cmp_ratio) : 0);
    plan->describe = describe;
}
