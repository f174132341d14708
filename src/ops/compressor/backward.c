/* compressor_grad. With G = [dV | dZ] over the tokens of emitted windows and W = [wkv; wgate]:
 * d_x = G W and [d_wkv; d_wgate] = G^T x.
 *
 * Tokens go in chunks. Each chunk's G is made once, as the engine's words and in both orientations,
 * so that both products read it in place. Between chunks the weights' sums wait in float32. */
#include "base/half.h"
#include "generated/compressor.h"
#include "ops/compressor/slot_gradients.h"

enum { MOST_CHUNK = 2048, PIECE_TOKENS = 128, PIECE_COLUMNS = OW_SLOT_COLUMNS, FEWEST_TASKS = 64 };
enum { MOST_APE_SUMS = 1 << 20 }; /* of all parts together, unless one part has more */

typedef struct backward_plan {
    ow_float_tiling for_x, for_weights;
    int64_t chunk, column_pieces, token_parts;
    int64_t g_stride, g_transposed_stride;
    int64_t pooled_at, g_at, g_transposed_at, ape_sums_at,
        weight_sums_at; /* in the shared memory */
} backward_plan;

_Static_assert(sizeof(backward_plan) <= OW_PLAN_STATE_BYTES, "it must fit a plan");

typedef struct backward_job {
    ow_compressor_grad op;
    ow_batch batch;
    ow_slot_source slots;
    const backward_plan *plan;
    char *shared;
    int64_t first_weight;  /* the row of W at which the wanted weight gradients start */
    int64_t token, tokens; /* the chunk */
} backward_job;

static ow_float_operand words_at(const backward_job *job, int64_t at, int64_t stride) {
    const opw_dtype dtype = ow_float_word_dtype(job->plan->for_x.tier);
    return (ow_float_operand){.matrix = {job->shared + at, dtype, stride, ow_dtype_size(dtype)}};
}

static void store_row(const backward_job *job, const ow_view *view, int64_t row, int64_t column,
                      int64_t columns, const float *sums) {
    ow_narrow_row(job->slots.convert, ow_span_from(ow_span_of(view, row), column),
                  view->stride[view->rank - 2], sums, columns);
}

/* ---- Long windows. Each piece of G needs a sum over its whole window, so where a window has many
 * pieces, those sums are made first. A task is a few channels of one row. ---- */

static bool has_long_windows(const ow_compressor_grad *op) {
    return op->cmp_ratio > PIECE_TOKENS && op->d_cmp_kv->numel > 0;
}

static void pool_rows(const void *context, ow_worker *worker) {
    const backward_job *job = context;
    const int64_t width = job->batch.width, pieces = ow_ceil_div(width, PIECE_COLUMNS);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t row = task / pieces, channel = task % pieces * PIECE_COLUMNS;
        ow_pool_saved(&job->slots, job->slots.pooled + row * width + channel, row, channel,
                      ow_min(PIECE_COLUMNS, width - channel));
    }
}

static void pool_long_windows(backward_job *job, const ow_team *team) {
    const int64_t width = job->batch.width, rows = job->op.d_cmp_kv->numel / width;
    job->slots.pooled = (float *)(job->shared + job->plan->pooled_at);
    ow_parallel(team, rows * ow_ceil_div(width, PIECE_COLUMNS), pool_rows, job);
}

/* ---- G. A task takes a few columns through a part of the chunk, with its own sums for d_ape. ----
 */

static double *ape_sums(const backward_job *job, int64_t part) {
    return (double *)(job->shared + job->plan->ape_sums_at) + part * job->op.d_ape->numel;
}

static void sum_by_position(const backward_job *job, double *sums, const float *piece,
                            int64_t token, int64_t count, int64_t column, int64_t columns) {
    const int64_t C = job->op.C, skipped = ow_max(C - column, 0);
    const ow_sequence *s = ow_tokens_find(&job->slots.tokens, token);
    for (int64_t i = 0; i < count && skipped < columns; i++) {
        while (token + i >= s[1].token)
            s++;
        const int64_t j = (s->start + token + i - s->token) % job->op.cmp_ratio;
        job->slots.convert->add_wide(sums + j * C + column + skipped - C,
                                     piece + i * PIECE_COLUMNS + skipped, columns - skipped);
    }
}

static void lay_out(const backward_job *job, ow_block piece, int64_t first, int64_t count,
                    int64_t column, int64_t columns) {
    const backward_plan *plan = job->plan;
    const int word_depth = plan->for_x.tier->word_depth;
    const int64_t size = OW_WORD / word_depth;
    if (job->op.d_x)
        plan->for_x.packer->pack(job->shared + plan->g_at + first * plan->g_stride + column * size,
                                 plan->g_stride, true, word_depth, piece, count, columns);
    if (plan->for_weights.m)
        plan->for_x.packer->pack(job->shared + plan->g_transposed_at +
                                     column * plan->g_transposed_stride + first * size,
                                 plan->g_transposed_stride, true, word_depth,
                                 ow_block_transposed(piece), columns, count);
}

static void make_g(const void *context, ow_worker *worker) {
    const backward_job *job = context;
    const opw_dtype dtype = job->op.x->dtype;
    const int64_t size = ow_dtype_size(dtype);
    float *exact = (float *)worker->scratch;
    char *rounded = (char *)(exact + PIECE_TOKENS * PIECE_COLUMNS);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t parts = job->plan->token_parts, part = task / job->plan->column_pieces;
        const int64_t column = task % job->plan->column_pieces * PIECE_COLUMNS,
                      columns = ow_min(PIECE_COLUMNS, 2 * job->op.C - column);
        memset(exact, 0, columns < PIECE_COLUMNS ? sizeof(float[PIECE_TOKENS][PIECE_COLUMNS]) : 0);
        for (int64_t first = part * PIECE_TOKENS; first < job->tokens;
             first += parts * PIECE_TOKENS) {
            const int64_t token = job->token + first,
                          count = ow_min(PIECE_TOKENS, job->tokens - first);
            ow_slot_gradients(&job->slots, exact, token, count, column, columns);
            if (job->op.d_ape)
                sum_by_position(job, ape_sums(job, part), exact, token, count, column, columns);
            job->slots.convert->narrow(rounded, size, dtype, exact, count * PIECE_COLUMNS);
            lay_out(job, (ow_block){rounded, dtype, PIECE_COLUMNS * size, size}, first, count,
                    column, columns);
        }
    }
}

static void store_d_ape(const backward_job *job) {
    ow_view_sum_parts(job->op.d_ape, ape_sums(job, 0), job->plan->token_parts,
                      job->op.d_ape->numel);
}

/* ---- d_x ---- */

static ow_block weight_rows(const ow_compressor_grad *op, int64_t row, int64_t column) {
    const ow_view *weight = row < op->C ? op->wkv : op->wgate;
    const ow_block all = {weight->data, weight->dtype, weight->stride[1], weight->stride[0]};
    return ow_block_from(all, column, row % op->C);
}

static ow_block fetch_w(const void *source, int64_t column, int64_t columns, int64_t row,
                        int64_t rows, char *buffer) {
    const ow_compressor_grad *op = &((const backward_job *)source)->op;
    const int64_t size = ow_dtype_size(op->x->dtype);
    if (row >= op->C || row + rows <= op->C)
        return weight_rows(op, row, column);
    for (int64_t i = 0; buffer && i < rows; i++) {
        const ow_block from = weight_rows(op, row + i, column);
        ow_copy_strided(buffer + i * columns * size, size, from.data, from.row_stride, columns,
                        size);
    }
    return (ow_block){buffer, op->x->dtype, size, columns * size};
}

static void store_d_x(const void *sink, ow_float_range block, float *sums, int64_t stride) {
    const backward_job *job = sink;
    const int64_t first = job->token + block.row;
    const ow_sequence *s = ow_tokens_find(&job->slots.tokens, first);
    for (int64_t token = first; token < first + block.rows; token++, sums += stride) {
        while (token >= s[1].token)
            s++;
        store_row(job, job->op.d_x, s->row + token - s->token, block.column, block.columns, sums);
    }
}

static void compute_d_x(const backward_job *job, const ow_team *team) {
    ow_float_tiling tiling = job->plan->for_x;
    ow_float_shrink(&tiling, job->tokens, tiling.k);
    const ow_float_gemm gemm = {&tiling,
                                words_at(job, job->plan->g_at, job->plan->g_stride),
                                {.fetch = fetch_w, .source = job},
                                store_d_x,
                                job};
    ow_float_run(&gemm, team);
}

/* ---- d_wkv and d_wgate ---- */

static ow_block fetch_x(const void *source, int64_t column, int64_t columns, int64_t first,
                        int64_t count, char *buffer) {
    const backward_job *job = source;
    return ow_block_transposed(
        ow_tokens_fetch(&job->slots.tokens, job->token + first, count, column, columns, buffer));
}

static void store_d_w(const void *sink, ow_float_range block, float *sums, int64_t stride) {
    const backward_job *job = sink;
    const bool is_first = job->token == 0,
               is_last = job->token + job->tokens == job->slots.tokens.count;
    /* Each block's waiting sums lie together. */
    int64_t at = block.row * job->op.H + block.column * block.rows;
    for (int64_t i = 0; i < block.rows; i++, sums += stride, at += block.columns) {
        float *waiting =
            is_first && is_last ? NULL : (float *)(job->shared + job->plan->weight_sums_at) + at;
        const int64_t row = job->first_weight + block.row + i;
        if (!is_first)
            ow_accumulate(job->slots.convert, sums, 1, ow_f32_span(waiting), block.columns);
        if (!is_last)
            memcpy(waiting, sums, (size_t)block.columns * sizeof(float));
        else
            store_row(job, row < job->op.C ? job->op.d_wkv : job->op.d_wgate, row % job->op.C,
                      block.column, block.columns, sums);
    }
}

static void compute_d_w(const backward_job *job, const ow_team *team) {
    const backward_plan *plan = job->plan;
    ow_float_tiling tiling = plan->for_weights;
    ow_float_shrink(&tiling, tiling.m, job->tokens);
    const int64_t at = plan->g_transposed_at + job->first_weight * plan->g_transposed_stride;
    const ow_float_gemm gemm = {&tiling,
                                words_at(job, at, plan->g_transposed_stride),
                                {.fetch = fetch_x, .source = job},
                                store_d_w,
                                job};
    ow_float_run(&gemm, team);
}

/* ---- The op ---- */

void ow_compressor_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    backward_job job = {.op = ow_compressor_grad_operands(call),
                        .plan = (const backward_plan *)plan->state,
                        .shared = team->shared};
    const ow_compressor_grad *op = &job.op;
    job.batch = OW_BATCH_OF(*op);
    job.first_weight = op->d_wkv ? 0 : op->C;
    job.slots = (ow_slot_source){op->d_cmp_kv,
                                 op->softmax_score,
                                 op->kv,
                                 ow_tokens_number(&job.batch, (ow_sequence *)team->shared, true),
                                 OW_SIMD_SELECT(ow_convert, &plan->cpu),
                                 .kernels = OW_SIMD_SELECT(ow_pooling_kernels, &plan->cpu)};
    if (has_long_windows(op))
        pool_long_windows(&job, team);
    const ow_tokens *tokens = &job.slots.tokens;
    memset(job.shared + job.plan->ape_sums_at, 0,
           (size_t)(job.plan->weight_sums_at - job.plan->ape_sums_at));
    do {
        job.tokens = ow_min(job.plan->chunk, tokens->count - job.token);
        ow_parallel(team, job.plan->column_pieces * job.plan->token_parts, make_g, &job);
        if (op->d_x)
            compute_d_x(&job, team);
        if (job.plan->for_weights.m)
            compute_d_w(&job, team);
        job.token += job.tokens;
    } while (job.token < tokens->count);

    for (const ow_sequence *s = tokens->table;
         op->d_x && s < tokens->table + job.batch.sequences.count; s++)
        ow_zero_rows(op->d_x, s->row + s[1].token - s->token, s->row + s->length);
    if (op->d_ape)
        store_d_ape(&job);
}

static void describe(const opw_plan *plan, ow_text *text) {
    const backward_plan *made = (const backward_plan *)plan->state;
    ow_text_add(text, "d_x ");
    ow_float_describe(&made->for_x, text);
    ow_text_add(text, ", weights ");
    ow_float_describe(&made->for_weights, text);
}

static int64_t lay_out_shared(backward_plan *made, const ow_compressor_grad *op,
                              const ow_batch *batch) {
    const opw_dtype words = ow_float_word_dtype(made->for_x.tier);
    const int64_t weights = made->for_weights.m;
    made->g_stride = ow_skewed_stride(2 * op->C * ow_dtype_size(words));
    made->g_transposed_stride = ow_skewed_stride(made->chunk * ow_dtype_size(words));
    const int64_t pooled = has_long_windows(op) ? op->d_cmp_kv->numel : 0;
    made->pooled_at = ow_tokens_table_bytes(batch);
    made->g_at = made->pooled_at + ow_round_up(pooled * (int64_t)sizeof(float), OW_CACHE_LINE);
    made->g_transposed_at = made->g_at + (op->d_x ? made->chunk * made->g_stride : 0);
    made->ape_sums_at =
        made->g_transposed_at + (weights ? 2 * op->C * made->g_transposed_stride : 0);
    made->weight_sums_at =
        made->ape_sums_at +
        (op->d_ape ? made->token_parts * op->d_ape->numel * (int64_t)sizeof(double) : 0);
    /* From one full chunk on, the size is the same for every length. */
    const bool may_wait = ow_batch_rows(batch) >= made->chunk;
    return made->weight_sums_at + (may_wait ? weights * op->H * (int64_t)sizeof(float) : 0);
}

void ow_compressor_grad_plan(opw_plan *plan) {
    const ow_compressor_grad op = ow_compressor_grad_operands(&plan->call);
    const ow_batch batch = OW_BATCH_OF(op);
    const opw_dtype dtype = op.x->dtype;
    const int64_t rows = ow_batch_rows(&batch), weights = (op.d_wkv != NULL) + (op.d_wgate != NULL);
    const ow_float_traits g = {ow_float_word_dtype(ow_float_tier_for(&plan->cpu, dtype)),
                               .is_dense_in_k = true};
    backward_plan *made = (backward_plan *)plan->state;
    const int64_t most = ow_min(ow_max(plan->cpu.l2_bytes / 128, 2 * PIECE_TOKENS), MOST_CHUNK);
    made->chunk = ow_min(ow_round_up(rows + 1, 2), most);
    made->column_pieces = ow_ceil_div(2 * op.C, PIECE_COLUMNS);
    made->token_parts = ow_min(ow_ceil_div(made->chunk, PIECE_TOKENS),
                               ow_ceil_div(FEWEST_TASKS, ow_max(made->column_pieces, 1)));
    const int64_t ape_size = ow_max(ow_capped_product(op.cmp_ratio, op.C), 1);
    made->token_parts = ow_min(made->token_parts, ow_ceil_div(MOST_APE_SUMS, ape_size));

    const ow_float_problem for_x = {
        op.d_x ? made->chunk : 0, op.H, 2 * op.C, g, {dtype, .uses_buffer = true}};
    const ow_float_problem for_weights = {
        weights * op.C, op.H, made->chunk, g, {dtype, .uses_buffer = batch.sequences.count > 1}};
    ow_float_plan(&made->for_x, &for_x, &plan->cpu, plan->threads);
    ow_float_plan(&made->for_weights, &for_weights, &plan->cpu, plan->threads);
    if (op.C >= 512 && op.C % 32 == 0) /* a piece that spans both weights would be copied */
        made->for_x.kc = ow_min(made->for_x.kc, op.C);
    plan->kernel = "compressor_grad_blocked";
    plan->isa = made->for_x.tier->isa;
    plan->threads = (int)ow_max(ow_max(made->for_x.threads, made->for_weights.threads),
                                ow_threads_worth(plan->threads, (double)op.kv->numel));
    plan->shared_bytes = lay_out_shared(made, &op, &batch);
    plan->scratch_bytes = ow_max(ow_max(made->for_x.scratch_bytes, made->for_weights.scratch_bytes),
                                 2 * sizeof(float[PIECE_TOKENS][PIECE_COLUMNS]));
    plan->describe = describe;
}
