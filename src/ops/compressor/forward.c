/* One task of the compressor: a chunk of tokens times a block of channels.
 *
 *     project the chunk, from the start of the first window that ends in it
 *     for each sequence in the chunk
 *         add the position bias to Z
 *         for each window that ends in the chunk: gather its slots, softmax, pool
 *         store the new tokens in the cache
 *
 * The projections stay in the CPU's caches throughout. Their columns are the task's channels in
 * each of the 2c segments of a cache row: the c halves of V, then those of Z. */
#include "ops/compressor/forward.h"

#include <math.h>

typedef struct pooling_task {
    const ow_compress_job *job;
    int64_t channel, channels;
    int64_t first, end;      /* the tokens of its chunk */
    int64_t first_projected; /* before `first`, if a window begins in an earlier chunk */
    float *sums;             /* the projections, from that token on */
    float *gate, *value;
} pooling_task;

/* ---- The operands of the projection ---- */

static ow_block fetch_tokens(const void *source, int64_t first, int64_t count, int64_t k,
                             int64_t depth, char *buffer) {
    return ow_tokens_fetch(source, first, count, k, depth, buffer);
}

/* Channels past D are zeros. */
static ow_block fetch_weights(const void *source, int64_t first, int64_t count, int64_t k,
                              int64_t depth, char *buffer) {
    const ow_compress_job *job = source;
    const int64_t halves = job->op.coff, channels = job->plan->channels;
    const int64_t segment = first / channels % (2 * halves);
    const int64_t channel = first / (2 * halves * channels) * channels + first % channels;
    const ow_view *weight = segment < halves ? job->op.wkv : job->op.wgate;
    const int64_t row = segment % halves * job->windowing.width + channel;
    const int64_t size = ow_dtype_size(weight->dtype),
                  channels_left = job->windowing.width - channel;
    const ow_block matrix = {weight->data, weight->dtype, weight->stride[0], weight->stride[1]};
    if (count <= channels_left)
        return ow_block_from(matrix, row, k);
    for (int64_t i = 0; buffer && i < count; i++) {
        if (i < channels_left)
            ow_copy_strided(buffer + i * depth * size, size, ow_block_from(matrix, row + i, k).data,
                            matrix.column_stride, depth, size);
        else
            memset(buffer + i * depth * size, 0, (size_t)(depth * size));
    }
    return (ow_block){buffer, weight->dtype, depth * size, size};
}

/* ---- Pooling ---- */

static float *projected(const pooling_task *task, const ow_windowed_sequence *s, int64_t position,
                        int64_t segment) {
    const int64_t token = s->token + position - s->start;
    return task->sums + (token - task->first_projected) * task->job->plan->tiling.sums_stride +
           segment * task->job->plan->channels;
}

/* The column of a cache row at which the task's part of a segment starts. */
static int64_t cache_column(const pooling_task *task, int64_t segment) {
    return segment * task->job->windowing.width + task->channel;
}

/* A segment of V or Z at a position: from the projections if it is new, else from the history. */
static void read_slot(const pooling_task *task, float *to, const ow_windowed_sequence *s,
                      int64_t position, int64_t segment) {
    const ow_compress_job *job = task->job;
    const int64_t b = s - job->tokens.table, column = cache_column(task, segment);
    if (position >= s->start) {
        memcpy(to, projected(task, s, position, segment), (size_t)task->channels * sizeof(float));
    } else if (job->history[b]) {
        memcpy(to, job->history[b] + (position - s->history) * 2 * job->op.C + column,
               (size_t)task->channels * sizeof(float));
    } else {
        const int64_t stride = job->op.state_cache->stride[2];
        job->plan->convert->widen(to, ow_cache_row(&job->cache, b, position) + column * stride,
                                  stride, OPW_FLOAT32, task->channels);
    }
}

static void save_slots(const pooling_task *task, const ow_view *saved, int64_t row,
                       const float *slots) {
    const int64_t stride = ow_view_column_stride(saved);
    char *to = ow_saved_row(saved, row) + task->channel * stride;
    for (int64_t slot = 0; slot < task->job->windowing.slots; slot++)
        task->job->plan->convert->narrow(to + slot * saved->stride[saved->rank - 2], stride,
                                         OPW_FLOAT32, slots + slot * OW_MOST_CHANNELS,
                                         task->channels);
}

static void pool_window(const pooling_task *task, const ow_windowed_sequence *s, int64_t window) {
    const ow_compress_job *job = task->job;
    const int64_t ratio = job->op.cmp_ratio, halves = job->op.coff;
    for (int64_t h = 0; h < halves; h++)
        for (int64_t j = 0; j < ratio; j++) {
            const int64_t position = (window - (halves - 1) + h) * ratio + j;
            float *value = task->value + (j * halves + h) * OW_MOST_CHANNELS;
            float *gate = task->gate + (j * halves + h) * OW_MOST_CHANNELS;
            for (int64_t i = 0; position < 0 && i < task->channels; i++) {
                value[i] = 0;
                gate[i] = -INFINITY;
            }
            if (position >= 0) {
                read_slot(task, value, s, position, h);
                read_slot(task, gate, s, position, halves + h);
            }
        }
    float pooled[OW_MOST_CHANNELS];
    job->plan->kernels->pool(pooled, task->gate, task->value, job->windowing.slots,
                             OW_MOST_CHANNELS, task->channels);

    const int64_t row = s->out_row + window - s->window;
    ow_narrow(job->plan->convert, ow_span_from(ow_span_of(job->op.cmp_kv, row), task->channel),
              pooled, task->channels);
    if (job->op.softmax_score)
        save_slots(task, job->op.softmax_score, row, task->gate);
    if (job->op.kv)
        save_slots(task, job->op.kv, row, task->value);
}

static void add_position_bias(const pooling_task *task, const ow_windowed_sequence *s, int64_t from,
                              int64_t to) {
    const ow_compress_job *job = task->job;
    const ow_view *ape = job->op.ape;
    for (int64_t position = from; position < to; position++)
        for (int64_t h = 0; h < job->op.coff; h++)
            ow_accumulate(
                job->plan->convert, projected(task, s, position, job->op.coff + h), 1,
                ow_span_from(ow_span_of(ape, position % job->op.cmp_ratio), cache_column(task, h)),
                task->channels);
}

static void store_tokens(const pooling_task *task, const ow_windowed_sequence *s, int64_t from,
                         int64_t to) {
    const ow_compress_job *job = task->job;
    for (int64_t position = ow_max(from, ow_stored_positions(&job->op, s).first); position < to;
         position++) {
        const int64_t stride = job->op.state_cache->stride[2];
        char *row = ow_cache_row(&job->cache, s - job->tokens.table, position);
        for (int64_t segment = 0; row && segment < 2 * job->op.coff; segment++)
            job->plan->convert->narrow(row + cache_column(task, segment) * stride, stride,
                                       OPW_FLOAT32, projected(task, s, position, segment),
                                       task->channels);
    }
}

/* The position of a token, clamped to [start, end] of a sequence. */
static int64_t position_in(const ow_windowed_sequence *s, int64_t token) {
    return ow_min(s->start + ow_max(token - s->token, 0), s->end);
}

static void project_and_pool(pooling_task *task, int64_t channel_block, char *scratch) {
    const ow_compress_job *job = task->job;
    const int64_t ratio = job->op.cmp_ratio, columns = job->plan->tiling.nc;
    const ow_float_gemm gemm = {.tiling = &job->plan->tiling,
                                .a = {.fetch = fetch_tokens, .source = &job->tokens},
                                .b = {.fetch = fetch_weights, .source = job}};
    const ow_windowed_sequence *s = ow_tokens_find(&job->tokens, task->first);
    const int64_t first_window = position_in(s, task->first) / ratio;
    const int64_t needed = (first_window - (job->op.coff - 1)) * ratio;
    const bool ends_here = first_window < position_in(s, task->end) / ratio;
    task->first_projected = ends_here ? s->token + ow_max(needed - s->start, 0) : task->first;
    const ow_float_range block = {task->first_projected, task->end - task->first_projected,
                                  channel_block * columns, columns};
    task->sums = ow_float_block(&gemm, block, job->op.H, scratch);

    for (; s->token < task->end; s++) {
        const int64_t from = position_in(s, task->first), to = position_in(s, task->end);
        if (job->op.ape)
            add_position_bias(task, s, position_in(s, task->first_projected), to);
        for (int64_t window = from / ratio; window < to / ratio; window++)
            pool_window(task, s, window);
        store_tokens(task, s, from, to);
    }
}

void ow_compress_task(const ow_compress_job *job, const ow_compress_scratch *scratch,
                      int64_t index) {
    const ow_compress_plan *plan = job->plan;
    const int64_t channel_block = index % plan->channel_blocks;
    pooling_task task = {job, .channel = channel_block * plan->channels,
                         .first = index / plan->channel_blocks * plan->chunk, .gate = scratch->gate,
                         .value = scratch->value};
    task.channels = ow_min(plan->channels, job->windowing.width - task.channel);
    task.end = ow_min(task.first + plan->chunk, job->tokens.count);
    project_and_pool(&task, channel_block, scratch->gemm);
}
