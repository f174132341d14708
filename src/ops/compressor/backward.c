/* compressor_grad. With G = [dV | dZ] over the tokens of emitted windows, and W = [wkv; wgate]:
 *
 *     for each chunk of tokens
 *         for each piece of G, in parallel: compute it, add to d_ape, pack it into G and G^T
 *         d_x = G W
 *         [d_wkv; d_wgate] += G^T x, in float32 until the last chunk
 *
 * G and G^T are packed as the GEMM's A, so both products read them in place. */
#include "ops/compressor/slot_gradients.h"

enum { PIECE_TOKENS = 128, PIECE_COLUMNS = OW_SLOT_COLUMNS, PIECE = PIECE_TOKENS * PIECE_COLUMNS };

typedef struct backward_plan {
    ow_float_tiling for_x, for_weights;
    const ow_converter *convert;
    const ow_pooling *kernels;
    int64_t chunk;
    int64_t column_pieces, token_parts; /* of G; their product is the tasks */
    int64_t g_stride, g_transposed_stride;
    /* dZ needs sum(P * K) over a whole window. If a window has several pieces, those sums are
     * computed once, before the first chunk. */
    bool has_long_windows;
} backward_plan;

typedef struct backward_job {
    ow_compressor_grad op;
    ow_windowing windowing;
    const backward_plan *plan;
    ow_slot_source slots;
    ow_windowed_sequence *table;
    char *g, *g_transposed;
    double *ape_sums;      /* [token_parts, r, C] */
    float *weight_sums;    /* of the chunks so far */
    int64_t first_weight;  /* the first row of W whose gradient is wanted */
    int64_t token, tokens; /* the chunk */
} backward_job;

static void lay_out(backward_job *job, ow_arena *arena) {
    const ow_compressor_grad *op = &job->op;
    const backward_plan *plan = job->plan;
    const int64_t wanted_rows = plan->for_weights.m;
    job->table = ow_tokens_take_table(arena, &job->windowing);
    if (plan->has_long_windows)
        job->slots.pooled = OW_ARENA_TAKE(arena, float, op->d_cmp_kv->numel);
    job->g = ow_arena_take(arena, op->d_x ? plan->chunk : 0, plan->g_stride);
    job->g_transposed =
        ow_arena_take(arena, wanted_rows ? 2 * op->C : 0, plan->g_transposed_stride);
    job->ape_sums =
        OW_ARENA_TAKE(arena, double, op->d_ape ? plan->token_parts * op->d_ape->numel : 0);
    /* Taken from one full chunk on, so that the size is the same for all longer inputs. */
    if (job->windowing.rows >= plan->chunk)
        job->weight_sums = OW_ARENA_TAKE(arena, float, wanted_rows * op->H);
}

/* A piece of G, before and after rounding to x's dtype. The products reuse the same scratch. */
typedef struct piece_scratch {
    float *exact;
    char *rounded;
} piece_scratch;

static piece_scratch lay_out_scratch(ow_arena *arena, opw_dtype dtype) {
    float *exact = OW_ARENA_TAKE(arena, float, PIECE);
    return (piece_scratch){exact, ow_arena_take(arena, PIECE, ow_dtype_size(dtype))};
}

static ow_float_operand packed_operand(const backward_job *job, char *data, int64_t stride) {
    const opw_dtype dtype = ow_float_word_dtype(job->plan->for_x.tier);
    return (ow_float_operand){.matrix = {data, dtype, stride, ow_dtype_size(dtype)}};
}

static void store_row(const backward_job *job, const ow_view *view, int64_t row, int64_t column,
                      int64_t columns, const float *sums) {
    ow_narrow_row(job->slots.convert, ow_span_from(ow_span_of(view, row), column),
                  view->stride[view->rank - 2], sums, columns);
}

/* ---- G ---- */

/* For long windows. A task is a few channels of one row. */
static void pool_rows(const void *context, ow_worker *worker) {
    const backward_job *job = context;
    const int64_t width = job->windowing.width, pieces = ow_ceil_div(width, PIECE_COLUMNS);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t row = task / pieces, channel = task % pieces * PIECE_COLUMNS;
        ow_pool_saved(&job->slots, job->slots.pooled + row * width + channel, row, channel,
                      ow_min(PIECE_COLUMNS, width - channel));
    }
}

/* Adds the dZ columns of a piece to the sums for d_ape. */
static void sum_by_position(const backward_job *job, double *sums, const float *piece,
                            int64_t token, int64_t count, int64_t column, int64_t columns) {
    const int64_t C = job->op.C, skipped = ow_max(C - column, 0);
    const ow_windowed_sequence *s = ow_tokens_find(&job->slots.tokens, token);
    for (int64_t i = 0; i < count && skipped < columns; i++) {
        while (token + i >= s[1].token)
            s++;
        const int64_t j = (s->start + token + i - s->token) % job->op.cmp_ratio;
        job->slots.convert->add_wide(sums + j * C + column + skipped - C,
                                     piece + i * PIECE_COLUMNS + skipped, columns - skipped);
    }
}

static void pack_piece(const backward_job *job, ow_block piece, int64_t first, int64_t count,
                       int64_t column, int64_t columns) {
    const backward_plan *plan = job->plan;
    const int word_depth = plan->for_x.tier->word_depth;
    const int64_t size = OW_WORD / word_depth;
    if (job->op.d_x)
        plan->for_x.packer->pack(job->g + first * plan->g_stride + column * size, plan->g_stride,
                                 true, word_depth, piece, count, columns);
    if (plan->for_weights.m)
        plan->for_x.packer->pack(job->g_transposed + column * plan->g_transposed_stride +
                                     first * size,
                                 plan->g_transposed_stride, true, word_depth,
                                 ow_block_transposed(piece), columns, count);
}

/* A task takes a few columns through every token_parts-th piece of the chunk. Each such part has
 * its own sums for d_ape, so the thread count cannot change them. */
static void compute_g(const void *context, ow_worker *worker) {
    const backward_job *job = context;
    const opw_dtype dtype = job->op.x->dtype;
    const int64_t size = ow_dtype_size(dtype);
    OW_ASSUME(worker->scratch);
    ow_arena arena = {worker->scratch, 0};
    const piece_scratch scratch = lay_out_scratch(&arena, dtype);
    float *exact = scratch.exact;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t parts = job->plan->token_parts, part = task / job->plan->column_pieces;
        const int64_t column = task % job->plan->column_pieces * PIECE_COLUMNS,
                      columns = ow_min(PIECE_COLUMNS, 2 * job->op.C - column);
        if (columns < PIECE_COLUMNS) /* whole rows are rounded */
            memset(exact, 0, sizeof(float[PIECE]));
        for (int64_t first = part * PIECE_TOKENS; first < job->tokens;
             first += parts * PIECE_TOKENS) {
            const int64_t token = job->token + first,
                          count = ow_min(PIECE_TOKENS, job->tokens - first);
            ow_slot_gradients(&job->slots, exact, token, count, column, columns);
            if (job->op.d_ape)
                sum_by_position(job, job->ape_sums + part * job->op.d_ape->numel, exact, token,
                                count, column, columns);
            job->slots.convert->narrow(scratch.rounded, size, dtype, exact, count * PIECE_COLUMNS);
            pack_piece(job, (ow_block){scratch.rounded, dtype, PIECE_COLUMNS * size, size}, first,
                       count, column, columns);
        }
    }
    ow_arena_release(arena.base, arena.used);
}

/* ---- d_x ---- */

static ow_block weight_rows(const ow_compressor_grad *op, int64_t row, int64_t column) {
    const ow_view *weight = row < op->C ? op->wkv : op->wgate;
    const ow_block matrix = {weight->data, weight->dtype, weight->stride[1], weight->stride[0]};
    return ow_block_from(matrix, column, row % op->C);
}

/* A piece of W is copied only if it has rows of both weights. */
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
    const ow_windowed_sequence *s = ow_tokens_find(&job->slots.tokens, first);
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
                                packed_operand(job, job->g, job->plan->g_stride),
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
    /* Each block's sums are contiguous in `weight_sums`. */
    int64_t at = block.row * job->op.H + block.column * block.rows;
    for (int64_t i = 0; i < block.rows; i++, sums += stride, at += block.columns) {
        const int64_t row = job->first_weight + block.row + i;
        if (!is_first)
            ow_accumulate(job->slots.convert, sums, 1, ow_f32_span(job->weight_sums + at),
                          block.columns);
        if (!is_last)
            memcpy(job->weight_sums + at, sums, (size_t)block.columns * sizeof(float));
        else
            store_row(job, row < job->op.C ? job->op.d_wkv : job->op.d_wgate, row % job->op.C,
                      block.column, block.columns, sums);
    }
}

static void compute_d_w(const backward_job *job, const ow_team *team) {
    const backward_plan *plan = job->plan;
    ow_float_tiling tiling = plan->for_weights;
    ow_float_shrink(&tiling, tiling.m, job->tokens);
    char *rows = job->g_transposed + job->first_weight * plan->g_transposed_stride;
    const ow_float_gemm gemm = {&tiling,
                                packed_operand(job, rows, plan->g_transposed_stride),
                                {.fetch = fetch_x, .source = job},
                                store_d_w,
                                job};
    ow_float_run(&gemm, team);
}

/* ---- The run ---- */

static backward_job job_of(const opw_plan *plan, const ow_call *call) {
    const ow_compressor_grad op = ow_compressor_grad_operands(call);
    const backward_plan *state = OW_PLAN_STATE(plan, const backward_plan);
    return (backward_job){op, OW_WINDOWING_OF(op), state,
                          .slots = {op.d_cmp_kv, op.softmax_score, op.kv, .convert = state->convert,
                                    .kernels = state->kernels},
                          .first_weight = op.d_wkv ? 0 : op.C};
}

void ow_compressor_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    backward_job job = job_of(plan, call);
    const ow_compressor_grad *op = &job.op;
    const ow_tokens *tokens = &job.slots.tokens;
    const int64_t width = job.windowing.width, parts = job.plan->token_parts;
    OW_ASSUME(team->shared);
    lay_out(&job, &(ow_arena){team->shared, 0});
    job.slots.tokens = ow_tokens_number(&job.windowing, job.table, true);
    if (job.plan->has_long_windows)
        ow_parallel(team, op->d_cmp_kv->numel / width * ow_ceil_div(width, PIECE_COLUMNS),
                    pool_rows, &job);
    if (op->d_ape)
        memset(job.ape_sums, 0, (size_t)(parts * op->d_ape->numel) * sizeof(double));
    do {
        job.tokens = ow_min(job.plan->chunk, tokens->count - job.token);
        ow_parallel(team, job.plan->column_pieces * parts, compute_g, &job);
        if (op->d_x)
            compute_d_x(&job, team);
        if (job.plan->for_weights.m)
            compute_d_w(&job, team);
        job.token += job.tokens;
    } while (job.token < tokens->count);

    for (const ow_windowed_sequence *s = tokens->table;
         op->d_x && s < tokens->table + job.windowing.batch.sequences.count; s++)
        ow_zero_rows(op->d_x, s->row + s[1].token - s->token, s->row + s->length);
    if (op->d_ape)
        ow_view_sum_parts(op->d_ape, job.ape_sums, parts, op->d_ape->numel);
}

/* ---- The plan ---- */

static void describe(const opw_plan *plan, ow_text *text) {
    const backward_plan *state = OW_PLAN_STATE(plan, const backward_plan);
    ow_text_add(text, "d_x ");
    ow_float_describe(&state->for_x, text);
    ow_text_add(text, ", weights ");
    ow_float_describe(&state->for_weights, text);
}

static void plan_g(backward_plan *plan, const ow_compressor_grad *op, int64_t rows,
                   opw_dtype packed, const ow_cpu *cpu) {
    enum {
        L2_BYTES_PER_TOKEN = 128, /* scales the chunk with L2: 2,048 tokens from 256 KB on */
        MOST_CHUNK = 2048,        /* bounds the workspace */
        FEWEST_TASKS = 64,        /* a constant, since d_ape must not depend on the threads */
        MOST_APE_SUMS = 1 << 20,  /* of all parts together, unless one part has more */
    };
    const int64_t most =
        ow_min(ow_max(cpu->l2_bytes / L2_BYTES_PER_TOKEN, 2 * PIECE_TOKENS), MOST_CHUNK);
    /* Even, for pairs of bf16. If x is short, its one chunk is longer, so lay_out omits
     * weight_sums. */
    plan->chunk = ow_min(ow_round_up(rows + 1, 2), most);
    plan->column_pieces = ow_ceil_div(2 * op->C, PIECE_COLUMNS);
    const int64_t wanted = ow_ceil_div(FEWEST_TASKS, ow_max(plan->column_pieces, 1));
    const int64_t ape_size = ow_max(ow_capped_product(op->cmp_ratio, op->C), 1);
    plan->token_parts = ow_min(ow_min(wanted, ow_ceil_div(plan->chunk, PIECE_TOKENS)),
                               ow_ceil_div(MOST_APE_SUMS, ape_size));
    plan->g_stride = ow_skewed_stride(2 * op->C * ow_dtype_size(packed));
    plan->g_transposed_stride = ow_skewed_stride(plan->chunk * ow_dtype_size(packed));
    plan->has_long_windows = op->cmp_ratio > PIECE_TOKENS && op->d_cmp_kv->numel > 0;
}

void ow_compressor_grad_plan(opw_plan *plan) {
    enum { LEAST_KC = 512, KC_MULTIPLE = 32, CYCLES_PER_SLOT_VALUE = 1 };
    const ow_compressor_grad op = ow_compressor_grad_operands(&plan->call);
    const ow_windowing windowing = OW_WINDOWING_OF(op);
    const opw_dtype dtype = op.x->dtype;
    const ow_float_traits g = {ow_float_word_dtype(ow_float_tier_for(&plan->cpu, dtype)),
                               .is_dense_in_k = true};
    backward_plan *state = OW_PLAN_STATE(plan, backward_plan);
    state->convert = OW_SIMD_SELECT(ow_convert, &plan->cpu);
    state->kernels = OW_SIMD_SELECT(ow_pooling_kernels, &plan->cpu);
    plan_g(state, &op, windowing.rows, g.dtype, &plan->cpu);

    const int64_t weights = (op.d_wkv != NULL) + (op.d_wgate != NULL);
    const ow_float_problem for_x = {
        op.d_x ? state->chunk : 0, op.H, 2 * op.C, g, {dtype, .uses_buffer = true}};
    const ow_float_problem for_weights = {
        weights * op.C,
        op.H,
        state->chunk,
        g,
        {dtype, .uses_buffer = windowing.batch.sequences.count > 1}};
    ow_float_plan(&state->for_x, &for_x, &plan->cpu, plan->threads);
    ow_float_plan(&state->for_weights, &for_weights, &plan->cpu, plan->threads);
    /* With kc = C, no piece of W has rows of both weights, so none is copied. */
    if (op.C >= LEAST_KC && op.C % KC_MULTIPLE == 0)
        state->for_x.kc = ow_min(state->for_x.kc, op.C);

    backward_job job = job_of(plan, &plan->call);
    lay_out(&job, &plan->shared);
    lay_out_scratch(&plan->scratch, dtype);
    ow_arena_fit(&plan->scratch, state->for_x.scratch_bytes);
    ow_arena_fit(&plan->scratch, state->for_weights.scratch_bytes);
    plan->threads =
        (int)ow_max(ow_max(state->for_x.threads, state->for_weights.threads),
                    ow_threads_worth(plan->threads, CYCLES_PER_SLOT_VALUE * (double)op.kv->numel));
    plan->kernel = "compressor_grad_blocked";
    plan->isa = state->for_x.tier->isa;
    plan->describe = describe;
}
