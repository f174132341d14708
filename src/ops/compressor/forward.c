/* compressor. A task projects a block of tokens for a block of channels, pools the windows that end
 * in it while the projections are in cache, and then stores its tokens.
 *
 * The first of those windows may begin in an earlier block; its tokens are projected again.
 * The engine's columns are, for each block of channels, the 2c segments of a cache row:
 * V then Z, each with its c halves. */
#include <math.h>

#include "gemm/split.h"
#include "generated/compressor.h"
#include "ops/compressor/cache.h"
#include "ops/compressor/kernels.h"
#include "ops/compressor/tokens.h"
#include "simd/convert.h"

enum { MOST_CHANNELS = 64, MOST_TOKENS = 1024, FLOAT = sizeof(float) };

typedef struct forward_plan {
    ow_float_tiling tiling;
    int64_t channels, channel_blocks, block_tokens;
} forward_plan;

_Static_assert(sizeof(forward_plan) <= OW_PLAN_STATE_BYTES, "it must fit a plan");

typedef struct forward_job {
    ow_compressor op;
    ow_batch batch;
    ow_cache cache;
    ow_tokens tokens;
    const forward_plan *plan;
    const ow_converter *convert;
    const ow_pooling *kernels;
    int64_t slots;
    float *const *copied; /* for each sequence: a copy of its history, or NULL */
} forward_job;

typedef struct task {
    const forward_job *job;
    int64_t channel, channels;
    int64_t first_projected, first, end; /* tokens */
    float *sums, *gate, *value;
} task;

/* ---- The operands of the projection ---- */

static ow_block fetch_tokens(const void *source, int64_t first, int64_t count, int64_t k,
                             int64_t depth, char *buffer) {
    return ow_tokens_fetch(source, first, count, k, depth, buffer);
}

static ow_block fetch_weights(const void *source, int64_t first, int64_t count, int64_t k,
                              int64_t depth, char *buffer) {
    const forward_job *job = source;
    const int64_t halves = job->op.coff, channels = job->plan->channels;
    const int64_t segment = first / channels % (2 * halves);
    const int64_t channel = first / (2 * halves * channels) * channels + first % channels;
    const ow_view *weight = segment < halves ? job->op.wkv : job->op.wgate;
    const int64_t row = segment % halves * job->batch.width + channel;
    const int64_t size = ow_dtype_size(weight->dtype), real = job->batch.width - channel;
    const ow_block all = {weight->data, weight->dtype, weight->stride[0], weight->stride[1]};
    if (count <= real)
        return ow_block_from(all, row, k);
    for (int64_t i = 0; buffer && i < count; i++) {
        if (i < real)
            ow_copy_strided(buffer + i * depth * size, size, ow_block_from(all, row + i, k).data,
                            all.column_stride, depth, size);
        else
            memset(buffer + i * depth * size, 0, (size_t)(depth * size));
    }
    return (ow_block){buffer, weight->dtype, depth * size, size};
}

/* ---- One task ---- */

static float *projected(const task *work, const ow_sequence *s, int64_t position, int64_t segment) {
    const int64_t token = s->token + position - s->start;
    return work->sums + (token - work->first_projected) * work->job->plan->tiling.sums_stride +
           segment * work->job->plan->channels;
}

/* The column of a cache row at which the task's part of a segment starts. */
static int64_t cache_column(const task *work, int64_t segment) {
    return segment * work->job->batch.width + work->channel;
}

static void read_slot(const task *work, float *to, const ow_sequence *s, int64_t position,
                      int64_t segment) {
    const forward_job *job = work->job;
    const int64_t b = s - job->tokens.table, column = cache_column(work, segment);
    if (position >= s->start) {
        memcpy(to, projected(work, s, position, segment), (size_t)work->channels * FLOAT);
    } else if (job->copied[b]) {
        memcpy(to, job->copied[b] + (position - s->history) * 2 * job->op.C + column,
               (size_t)work->channels * FLOAT);
    } else {
        const int64_t stride = job->op.state_cache->stride[2];
        job->convert->widen(to, ow_cache_row(&job->cache, b, position, false) + column * stride,
                            stride, OPW_FLOAT32, work->channels);
    }
}

static void save_slots(const task *work, const ow_view *saved, int64_t row, const float *slots) {
    const int64_t stride = ow_view_column_stride(saved);
    char *to = ow_saved_row(saved, row) + work->channel * stride;
    for (int64_t slot = 0; slot < work->job->slots; slot++)
        work->job->convert->narrow(to + slot * saved->stride[saved->rank - 2], stride, OPW_FLOAT32,
                                   slots + slot * MOST_CHANNELS, work->channels);
}

static void pool_window(const task *work, const ow_sequence *s, int64_t window) {
    const forward_job *job = work->job;
    const int64_t ratio = job->op.cmp_ratio, halves = job->op.coff;
    for (int64_t h = 0; h < halves; h++)
        for (int64_t j = 0; j < ratio; j++) {
            const int64_t position = (window - (halves - 1) + h) * ratio + j;
            float *value = work->value + (j * halves + h) * MOST_CHANNELS;
            float *gate = work->gate + (j * halves + h) * MOST_CHANNELS;
            for (int64_t i = 0; position < 0 && i < work->channels; i++) {
                value[i] = 0;
                gate[i] = -INFINITY;
            }
            if (position >= 0) {
                read_slot(work, value, s, position, h);
                read_slot(work, gate, s, position, halves + h);
            }
        }
    float pooled[MOST_CHANNELS];
    job->kernels->pool(pooled, work->gate, work->value, job->slots, MOST_CHANNELS, work->channels);

    const int64_t row = s->out_row + window - s->window;
    ow_narrow(job->convert, ow_span_from(ow_span_of(job->op.cmp_kv, row), work->channel), pooled,
              work->channels);
    if (job->op.softmax_score)
        save_slots(work, job->op.softmax_score, row, work->gate);
    if (job->op.kv)
        save_slots(work, job->op.kv, row, work->value);
}

static void add_position_bias(const task *work, const ow_sequence *s, int64_t from, int64_t to) {
    const forward_job *job = work->job;
    const ow_view *ape = job->op.ape;
    for (int64_t position = from; position < to; position++)
        for (int64_t h = 0; h < job->op.coff; h++)
            ow_accumulate(
                job->convert, projected(work, s, position, job->op.coff + h), 1,
                ow_span_from(ow_span_of(ape, position % job->op.cmp_ratio), cache_column(work, h)),
                work->channels);
}

static void store_tokens(const task *work, const ow_sequence *s, int64_t from, int64_t to) {
    const forward_job *job = work->job;
    for (int64_t position = ow_max(from, ow_cache_first_stored(&job->cache, &job->batch, s));
         position < to; position++) {
        const int64_t stride = job->op.state_cache->stride[2];
        char *row = ow_cache_row(&job->cache, s - job->tokens.table, position, true);
        for (int64_t segment = 0; row && segment < 2 * job->op.coff; segment++)
            job->convert->narrow(row + cache_column(work, segment) * stride, stride, OPW_FLOAT32,
                                 projected(work, s, position, segment), work->channels);
    }
}

/* The position of a token, held to its sequence. */
static int64_t position_in(const ow_sequence *s, int64_t token) {
    return ow_min(s->start + ow_max(token - s->token, 0), s->end);
}

static void run_task(task *work, const ow_float_gemm *gemm, int64_t channel_block, char *scratch) {
    const forward_job *job = work->job;
    const int64_t ratio = job->op.cmp_ratio, columns = job->plan->tiling.nc;
    const ow_sequence *s = ow_tokens_find(&job->tokens, work->first);
    const int64_t first_window = position_in(s, work->first) / ratio;
    const int64_t needed = (first_window - (job->op.coff - 1)) * ratio;
    const bool ends_here = first_window < position_in(s, work->end) / ratio;
    work->first_projected = ends_here ? s->token + ow_max(needed - s->start, 0) : work->first;
    const ow_float_range block = {work->first_projected, work->end - work->first_projected,
                                  channel_block * columns, columns};
    work->sums = ow_float_block(gemm, block, job->op.H, scratch);

    for (; s->token < work->end; s++) {
        const int64_t from = position_in(s, work->first), to = position_in(s, work->end);
        if (job->op.ape)
            add_position_bias(work, s, position_in(s, work->first_projected), to);
        for (int64_t window = from / ratio; window < to / ratio; window++)
            pool_window(work, s, window);
        store_tokens(work, s, from, to);
    }
}

static void compress(const void *context, ow_worker *worker) {
    const forward_job *job = context;
    const forward_plan *plan = job->plan;
    const ow_float_gemm gemm = {.tiling = &plan->tiling,
                                .a = {.fetch = fetch_tokens, .source = &job->tokens},
                                .b = {.fetch = fetch_weights, .source = job}};
    task work = {.job = job, .gate = (float *)(worker->scratch + plan->tiling.scratch_bytes)};
    work.value = work.gate + job->slots * MOST_CHANNELS;
    if ((job->batch.width | plan->channels) % OW_FLOAT_PADDING) /* whole vectors are pooled */
        memset(work.gate, 0, (size_t)(2 * job->slots * MOST_CHANNELS) * FLOAT);
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        work.first = index / plan->channel_blocks * plan->block_tokens;
        work.end = ow_min(work.first + plan->block_tokens, job->tokens.count);
        work.channel = index % plan->channel_blocks * plan->channels;
        work.channels = ow_min(plan->channels, job->batch.width - work.channel);
        run_task(&work, &gemm, index % plan->channel_blocks, worker->scratch);
    }
}

/* ---- Around the tasks ---- */

/* A task reads before it writes. But a sequence that spans several could overwrite its history in
 * one before another has read it, so that history is copied first. */
static void copy_histories(const forward_job *job, float **copied, float *room) {
    const int64_t row_size = 2 * job->op.C, tokens = job->plan->block_tokens;
    for (int64_t b = 0; b < job->batch.sequences.count; b++) {
        const ow_sequence *s = &job->tokens.table[b];
        const bool spans_tasks =
            s->history < s->start && s->token / tokens != (s[1].token - 1) / tokens;
        OW_ASSUME(!spans_tasks || job->op.state_cache);
        copied[b] = spans_tasks ? room : NULL;
        for (int64_t position = s->history; spans_tasks && position < s->start; position++) {
            job->convert->widen(room, ow_cache_row(&job->cache, b, position, false),
                                job->op.state_cache->stride[2], OPW_FLOAT32, row_size);
            room += row_size;
        }
    }
}

static void zero_padding(const forward_job *job, int64_t first, int64_t end) {
    ow_zero_rows(job->op.cmp_kv, first, end);
    if (job->op.softmax_score)
        ow_zero_rows(job->op.softmax_score, first * job->slots, end * job->slots);
    if (job->op.kv)
        ow_zero_rows(job->op.kv, first * job->slots, end * job->slots);
}

static int64_t pointer_bytes(const ow_batch *batch) {
    return ow_round_up(batch->sequences.count * (int64_t)sizeof(float *), OW_CACHE_LINE);
}

void ow_compressor_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    forward_job job = {.op = ow_compressor_operands(call),
                       .plan = (const forward_plan *)plan->state};
    if (job.op.cmp_kv->numel == 0)
        return;
    job.batch = OW_BATCH_OF(job.op);
    job.cache = (ow_cache){job.op.state_cache, job.op.state_block_table,
                           (enum ow_cache_mode)job.op.cache_mode};
    job.tokens = ow_tokens_number(&job.batch, (ow_sequence *)team->shared, false);
    job.convert = OW_SIMD_SELECT(ow_convert, &plan->cpu);
    job.kernels = OW_SIMD_SELECT(ow_pooling_kernels, &plan->cpu);
    job.slots = job.op.coff * job.op.cmp_ratio;
    char *pointers = team->shared + ow_tokens_table_bytes(&job.batch);
    job.copied = (float **)pointers;
    copy_histories(&job, (float **)pointers, (float *)(pointers + pointer_bytes(&job.batch)));

    const int64_t token_blocks = ow_ceil_div(job.tokens.count, job.plan->block_tokens);
    ow_parallel(team, token_blocks * job.plan->channel_blocks, compress, &job);
    const ow_sequence *s = job.tokens.table, *totals = s + job.batch.sequences.count;
    for (; s < totals; s++)
        zero_padding(&job, s->out_row + s->windows, s[1].out_row);
    zero_padding(&job, totals->out_row, job.op.cmp_kv->numel / job.batch.width);
}

/* ---- The plan ---- */

/* Whole windows if they fit, so that aligned sequences project only the overlap again. */
static int64_t choose_block_tokens(const forward_plan *made, const ow_float_problem *problem,
                                   const ow_batch *batch, int threads) {
    const int64_t multiple = batch->ratio <= MOST_TOKENS ? batch->ratio : 1;
    int64_t best_tokens = problem->m;
    double best = INFINITY;
    for (int64_t most = MOST_TOKENS; most >= 32 && most >= multiple; most /= 2) {
        const int64_t tokens = even_part(problem->m, most / multiple * multiple, multiple);
        const int64_t blocks = ow_ceil_div(problem->m, tokens);
        const int64_t again =
            blocks > 1 ? (batch->overlap - 1 + (batch->start_pos != NULL)) * batch->ratio : 0;
        const double cycles =
            ow_float_cycles(&made->tiling, problem, ow_min(tokens + again, problem->m),
                            made->tiling.nc, blocks * made->channel_blocks, threads);
        if (cycles < best) {
            best = cycles;
            best_tokens = tokens;
        }
    }
    return best_tokens;
}

/* Few rows give few tasks, and dots lose nothing on narrow ones. */
static int channels_for_dots(int64_t width, int threads) {
    int channels = OW_FLOAT_PADDING;
    while (channels > OW_MOST_DOT_COLUMNS && width < 4 * threads * channels)
        channels /= 2;
    return channels;
}

static void describe(const opw_plan *plan, ow_text *text) {
    const forward_plan *made = (const forward_plan *)plan->state;
    ow_text_add(text, "%lld tokens x %lld channels a task, k in pieces of %lld",
                (long long)made->block_tokens, (long long)made->channels,
                (long long)made->tiling.kc);
}

void ow_compressor_plan(opw_plan *plan) {
    const ow_compressor op = ow_compressor_operands(&plan->call);
    const ow_batch batch = OW_BATCH_OF(op);
    plan->kernel = "compressor_empty";
    if (op.cmp_kv->numel == 0)
        return;

    int64_t row_stride;
    const bool gathers = batch.sequences.count > 1 &&
                         (op.seqused || !ow_view_merge_axes(op.x, op.x->rank - 1, &row_stride));
    const int64_t rows = ow_batch_rows(&batch), slots = op.coff * op.cmp_ratio;
    forward_plan *made = (forward_plan *)plan->state;
    ow_float_problem problem = {
        .m = rows,
        .k = op.H,
        .a = {op.x->dtype, ow_view_rows_are_dense(op.x), .uses_buffer = gathers,
              .row_stride = op.x->stride[op.x->rank - 2]},
        .b = {op.x->dtype, ow_view_rows_are_dense(op.wkv) && ow_view_rows_are_dense(op.wgate),
              .uses_buffer = batch.width % MOST_CHANNELS != 0},
    };
    const int64_t most_rows = ow_min(rows, MOST_TOKENS + slots - 1);
    ow_float_plan_blocks(&made->tiling, &problem, &plan->cpu, most_rows,
                         2 * op.coff * MOST_CHANNELS);
    const double per_weight = (double)rows / made->tiling.tier->macs_per_cycle + 0.15;
    plan->threads =
        ow_threads_worth(plan->threads, per_weight * 2 * (double)op.C * (double)(op.H + 64));

    if (made->tiling.uses_dots)
        made->tiling.fetch_width = channels_for_dots(batch.width, plan->threads);
    made->channels =
        made->tiling.uses_dots
            ? made->tiling.fetch_width
            : ow_min(ow_round_up(batch.width, made->tiling.fetch_width), MOST_CHANNELS);
    made->channel_blocks = ow_ceil_div(batch.width, made->channels);
    made->tiling.nc = 2 * op.coff * made->channels;
    made->tiling.n = made->channel_blocks * made->tiling.nc;
    made->block_tokens = choose_block_tokens(made, &problem, &batch, plan->threads);

    const int64_t token_blocks = ow_ceil_div(rows, made->block_tokens);
    const int64_t histories =
        op.state_cache && op.start_pos ? ow_min(batch.sequences.count, token_blocks - 1) : 0;
    plan->kernel = made->tiling.uses_dots ? "compressor_few_rows" : "compressor_blocked";
    plan->isa = made->tiling.tier->isa;
    const int64_t tasks = token_blocks * made->channel_blocks;
    if (2 * tasks < 3 * plan->threads) /* a few more threads spare a second round */
        plan->threads = (int)ow_min(plan->pool_size, tasks);
    plan->shared_bytes = ow_tokens_table_bytes(&batch) + pointer_bytes(&batch) +
                         histories * (slots - 1) * 2 * op.C * FLOAT;
    plan->scratch_bytes = made->tiling.scratch_bytes + 2 * slots * MOST_CHANNELS * FLOAT;
    plan->describe = describe;
}
