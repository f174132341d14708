/* The plan and the task loop of compressor. */
#include <math.h>

#include "gemm/split.h"
#include "ops/compressor/forward.h"

/* ---- The workspace ---- */

typedef struct workspace {
    ow_windowed_sequence *table;
    float **history, *history_rows;
} workspace;

static workspace lay_out(ow_arena *arena, const ow_compress_plan *plan,
                         const ow_windowing *windowing) {
    const int64_t row_bytes = 2 * windowing->overlap * windowing->width * (int64_t)sizeof(float);
    workspace shared = {.table = ow_tokens_take_table(arena, windowing)};
    shared.history = OW_ARENA_TAKE(arena, float *, windowing->batch.sequences.count);
    shared.history_rows =
        ow_arena_take(arena, ow_capped_product(plan->histories, windowing->slots - 1), row_bytes);
    return shared;
}

static ow_compress_scratch lay_out_scratch(ow_arena *arena, const ow_compress_plan *plan,
                                           int64_t slots) {
    ow_compress_scratch scratch = {.gemm = OW_ARENA_TAKE(arena, char, plan->tiling.scratch_bytes)};
    scratch.gate = OW_ARENA_TAKE(arena, float, slots *OW_MOST_CHANNELS);
    scratch.value = OW_ARENA_TAKE(arena, float, slots *OW_MOST_CHANNELS);
    return scratch;
}

/* ---- The run ---- */

static void compress(const void *context, ow_worker *worker) {
    const ow_compress_job *job = context;
    const int64_t slots = job->windowing.slots;
    OW_ASSUME(worker->scratch);
    const ow_compress_scratch scratch =
        lay_out_scratch(&(ow_arena){worker->scratch, 0}, job->plan, slots);
    /* Pooling reads whole vectors, so lanes past the last channel must hold numbers. */
    if ((job->windowing.width | job->plan->channels) % OW_FLOAT_PADDING) {
        memset(scratch.gate, 0, (size_t)slots * sizeof(float[OW_MOST_CHANNELS]));
        memset(scratch.value, 0, (size_t)slots * sizeof(float[OW_MOST_CHANNELS]));
    }
    for (int64_t task; (task = ow_next_task(worker)) >= 0;)
        ow_compress_task(job, &scratch, task);
}

/* A task reads the cache before it writes it. But if a sequence spans several chunks, a later one
 * could overwrite the history before the first has read it, so that history is copied first. */
static void copy_histories(const ow_compress_job *job, float *to) {
    const int64_t row_size = 2 * job->op.C, chunk = job->plan->chunk;
    for (int64_t b = 0; b < job->windowing.batch.sequences.count; b++) {
        const ow_windowed_sequence *s = &job->tokens.table[b];
        const bool is_copied =
            s->history < s->start && s->token / chunk != (s[1].token - 1) / chunk;
        OW_ASSUME(!is_copied || job->op.state_cache);
        job->history[b] = is_copied ? to : NULL;
        for (int64_t position = s->history; is_copied && position < s->start; position++) {
            job->plan->convert->widen(to, ow_cache_row(&job->cache, b, position),
                                      job->op.state_cache->stride[2], OPW_FLOAT32, row_size);
            to += row_size;
        }
    }
}

static void zero_padding(const ow_compress_job *job, int64_t first, int64_t end) {
    const int64_t slots = job->windowing.slots;
    ow_zero_rows(job->op.cmp_kv, first, end);
    if (job->op.softmax_score)
        ow_zero_rows(job->op.softmax_score, first * slots, end * slots);
    if (job->op.kv)
        ow_zero_rows(job->op.kv, first * slots, end * slots);
}

void ow_compressor_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    ow_compress_job job = {.op = ow_compressor_operands(call),
                           .plan = OW_PLAN_STATE(plan, const ow_compress_plan)};
    if (job.op.cmp_kv->numel == 0)
        return;
    job.windowing = OW_WINDOWING_OF(job.op);
    job.cache = ow_state_cache(&job.op);
    OW_ASSUME(team->shared);
    const workspace shared = lay_out(&(ow_arena){team->shared, 0}, job.plan, &job.windowing);
    job.tokens = ow_tokens_number(&job.windowing, shared.table, false);
    job.history = shared.history;
    copy_histories(&job, shared.history_rows);

    const int64_t chunks = ow_ceil_div(job.tokens.count, job.plan->chunk);
    ow_parallel(team, chunks * job.plan->channel_blocks, compress, &job);
    const ow_windowed_sequence *s = shared.table, *totals = s + job.windowing.batch.sequences.count;
    for (; s < totals; s++)
        zero_padding(&job, s->out_row + s->windows, s[1].out_row);
    zero_padding(&job, totals->out_row, job.op.cmp_kv->numel / job.windowing.width);
}

/* ---- The plan ---- */

/* Each task packs its weights, which a longer chunk amortises. The projections of the longest chunk
 * take 1 MB. */
enum { LEAST_CHUNK = 32, MOST_CHUNK = 1024 };

static ow_float_problem projection_of(const ow_compressor *op, const ow_windowing *windowing) {
    const ow_view *x = op->x;
    int64_t row_stride;
    const bool gathers = windowing->batch.sequences.count > 1 &&
                         (op->seqused || !ow_view_merge_axes(x, x->rank - 1, &row_stride));
    return (ow_float_problem){
        .m = windowing->rows,
        .k = op->H,
        .a = {x->dtype, ow_view_rows_are_dense(x), .uses_buffer = gathers,
              .row_stride = x->stride[x->rank - 2]},
        .b = {x->dtype, ow_view_rows_are_dense(op->wkv) && ow_view_rows_are_dense(op->wgate),
              .uses_buffer = windowing->width % OW_MOST_CHANNELS != 0},
    };
}

/* On one thread. Each weight is loaded once and multiplied with each token, and each column's
 * epilogue counts as EPILOGUE_DEPTH more weights. */
static double estimate_cycles(const ow_compressor *op, const ow_float_tier *tier, int64_t tokens) {
    enum { EPILOGUE_DEPTH = 64 };
    const double load_cycles = 0.15,
                 per_weight = (double)tokens / tier->macs_per_cycle + load_cycles;
    return per_weight * 2 * (double)op->C * (double)(op->H + EPILOGUE_DEPTH);
}

/* With few tokens there is one chunk, so only the channels can make tasks. Dot products are no
 * slower on narrow blocks. */
static int channels_for_dots(int64_t width, int threads) {
    enum { TASKS_PER_THREAD = 4 };
    int channels = OW_FLOAT_PADDING;
    while (channels > OW_FLOAT_MAX_DOT_COLUMNS && width < TASKS_PER_THREAD * threads * channels)
        channels /= 2;
    return channels;
}

static void choose_channels(ow_compress_plan *plan, const ow_windowing *windowing, int threads) {
    ow_float_tiling *tiling = &plan->tiling;
    if (tiling->uses_dots)
        plan->channels = tiling->fetch_width = channels_for_dots(windowing->width, threads);
    else
        plan->channels =
            ow_min(ow_round_up(windowing->width, tiling->fetch_width), OW_MOST_CHANNELS);
    plan->channel_blocks = ow_ceil_div(windowing->width, plan->channels);
    tiling->nc = 2 * windowing->overlap * plan->channels;
    tiling->n = plan->channel_blocks * tiling->nc;
}

/* The chunk with the fewest cycles on the busiest thread. It holds whole windows if they fit, so a
 * sequence that starts at position 0 projects only the overlapping window twice. */
static int64_t choose_chunk(const ow_compress_plan *plan, const ow_float_problem *problem,
                            const ow_windowing *windowing, int threads) {
    const int64_t ratio = windowing->ratio, multiple = ratio <= MOST_CHUNK ? ratio : 1;
    const int64_t repeated =
        (windowing->overlap - 1 + (windowing->batch.start_pos != NULL)) * ratio;
    int64_t best_chunk = problem->m;
    double best_cycles = INFINITY;
    for (int64_t most = MOST_CHUNK; most >= LEAST_CHUNK && most >= multiple; most /= 2) {
        const int64_t chunk = even_part(problem->m, most / multiple * multiple, multiple);
        const int64_t chunks = ow_ceil_div(problem->m, chunk);
        const int64_t projected = ow_min(chunk + (chunks > 1 ? repeated : 0), problem->m);
        const double cycles = ow_float_cycles(&plan->tiling, problem, projected, plan->tiling.nc,
                                              chunks * plan->channel_blocks, threads);
        if (cycles < best_cycles) {
            best_cycles = cycles;
            best_chunk = chunk;
        }
    }
    return best_chunk;
}

static void describe(const opw_plan *plan, ow_text *text) {
    const ow_compress_plan *state = OW_PLAN_STATE(plan, const ow_compress_plan);
    ow_text_add(text, "%lld tokens x %lld channels a task, k in pieces of %lld",
                (long long)state->chunk, (long long)state->channels, (long long)state->tiling.kc);
}

void ow_compressor_plan(opw_plan *plan) {
    const ow_compressor op = ow_compressor_operands(&plan->call);
    const ow_windowing windowing = OW_WINDOWING_OF(op);
    plan->kernel = "compressor_empty";
    if (op.cmp_kv->numel == 0)
        return;

    ow_compress_plan *state = OW_PLAN_STATE(plan, ow_compress_plan);
    state->convert = OW_SIMD_SELECT(ow_convert, &plan->cpu);
    state->kernels = OW_SIMD_SELECT(ow_pooling_kernels, &plan->cpu);
    const ow_float_problem problem = projection_of(&op, &windowing);
    ow_float_plan_blocks(&state->tiling, &problem, &plan->cpu,
                         ow_min(problem.m, MOST_CHUNK + windowing.slots - 1),
                         2 * op.coff * OW_MOST_CHANNELS);
    plan->threads =
        ow_threads_worth(plan->threads, estimate_cycles(&op, state->tiling.tier, problem.m));
    choose_channels(state, &windowing, plan->threads);
    state->chunk = choose_chunk(state, &problem, &windowing, plan->threads);

    const int64_t chunks = ow_ceil_div(problem.m, state->chunk);
    const int64_t tasks = chunks * state->channel_blocks;
    if (2 * tasks <
        3 * plan->threads) /* a thread for each task avoids a mostly idle second round */
        plan->threads = (int)ow_min(plan->pool_size, tasks);
    state->histories =
        op.state_cache && op.start_pos ? ow_min(windowing.batch.sequences.count, chunks - 1) : 0;

    lay_out(&plan->shared, state, &windowing);
    lay_out_scratch(&plan->scratch, state, windowing.slots);
    plan->kernel = state->tiling.uses_dots ? "compressor_few_rows" : "compressor_blocked";
    plan->isa = state->tiling.tier->isa;
    plan->describe = describe;
}
