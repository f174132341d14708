/* The softmax over each window, and the cache's update.
 *
 * A block takes some channels of one window; see slots.cuh. A thread holds 8 slots, so a window of
 * up to 8 needs no exchange between threads, and one of up to 1,024 is read once. Longer ones keep
 * a running maximum, and are read again if their scores are wanted.
 *
 * New tokens may replace the history that a window needs, so a second kernel stores them. In
 * decoding, where launches are the cost, a block instead takes its channels through a whole
 * sequence, and stores after a barrier. */
#include "ops/compressor/cuda/pool.cuh"

#include <cfloat>

#include "ops/compressor/cuda/slots.cuh"

namespace ow_compress {
namespace {

constexpr int HELD = 8, THREAD_BITS = 7, THREADS = 1 << THREAD_BITS;

/* From the first slot that a thread holds to another. The first is even, so this is the same for
 * all threads. */
struct step {
    int tokens;
    int64_t projected, ape; /* elements, and bytes */
};

struct pooling {
    ow_compress::batch batch;
    ow_compress::cache cache;
    projections projected;
    chunk rows;
    ow_view ape, pooled, scores, values;
    ow_verdict verdict;
    ow_compress::team team;
    int64_t channel_blocks;
    step steps[HELD];

    /* A block's task is an item (a window or a sequence) and some channels. */
    __device__ int64_t item() const { return blockIdx.x / (unsigned)channel_blocks; }

    template <int L> __device__ int64_t channel() const {
        return ((int64_t)(blockIdx.x % (unsigned)channel_blocks) * team.lanes() + team.lane()) * L;
    }

    /* In either plane of the projections. */
    __device__ int64_t offset_of(int64_t row, int64_t column) const {
        return (row - projected.first_row) * batch.columns + column;
    }

    __host__ __device__ int64_t ape_offset_of(int64_t phase, int64_t column) const {
        return phase * ape.stride[0] + column * ape.stride[1];
    }

    template <int L> __device__ floats<L> bias(int64_t offset) const {
        return ape.data ? ow_at<floats<L>>(ape.data + offset) : splat<L>(0);
    }
};

template <int L> __device__ floats<L> read(const float *plane, int64_t offset) {
    return *reinterpret_cast<const floats<L> *>(plane + offset);
}

/* ---- Pooling ---- */

template <int L> struct held_slots {
    floats<L> value[HELD], gate[HELD];

    /* All loads are issued before the first is used. Slots that do not exist get no weight. */
    __device__ void fetch(const pooling &job, const window &it, int first, int64_t channel) {
        const batch &batch = job.batch;
        const int earlier = (int)ow_max(it.start - it.position, 0); /* tokens that are not new */
        const int token = batch.token_of(first);
        const int64_t at = job.offset_of(it.row + token, channel),
                      in_ape = job.ape_offset_of(token, channel);
        floats<L> bias[HELD];
        OW_UNROLL
        for (int k = 0; k < HELD; k++) {
            const step &to = job.steps[k];
            value[k] = bias[k] = splat<L>(0);
            gate[k] = splat<L>(-INFINITY);
            if (k < batch.slots - first && to.tokens >= earlier - token) {
                value[k] = read<L>(job.projected.value, at + to.projected);
                gate[k] = read<L>(job.projected.gate, at + to.projected);
                bias[k] = job.bias<L>(in_ape + to.ape);
            }
        }
        if (earlier > 0 && it.start > 0)
            recall(job, it, first, channel, earlier);
        OW_UNROLL
        for (int k = 0; k < HELD; k++)
            gate[k] = gate[k] + bias[k];
    }

    __device__ void recall(const pooling &job, const window &it, int first, int64_t channel,
                           int earlier) {
        const batch &batch = job.batch;
        const cache &cache = job.cache;
        OW_UNROLL
        for (int k = 0; k < HELD; k++) {
            const int slot = first + k, token = batch.token_of(slot);
            const int64_t position = it.position + token;
            if (slot >= batch.slots || token >= earlier || position < 0)
                continue;
            const int64_t column = batch.half_of(slot) * batch.width + channel;
            char *row =
                cache.row_in(cache.block_of(it.sequence, cache.page_of(position)), position);
            value[k] = in_row<L>(cache.state, row, column);
            gate[k] = in_row<L>(cache.state, row, batch.columns + column);
        }
    }
};

__device__ float weight_of(float gate, float largest) {
    constexpr float LOG2_E = 1.44269504f;
    return exp2f((gate - largest) * LOG2_E);
}

/* The sums of weight and of weight * value, where the largest gate so far has the weight 1. That
 * starts finite, so that gates of -infinity weigh 0 and not NaN. */
template <int L> struct softmax {
    floats<L> largest = splat<L>(-FLT_MAX), total = splat<L>(0), sum = splat<L>(0);

    __device__ void rescale(const floats<L> &larger) {
        OW_UNROLL
        for (int i = 0; i < L; i++) {
            const float scale = weight_of(largest.at[i], larger.at[i]);
            total.at[i] *= scale;
            sum.at[i] *= scale;
        }
        largest = larger;
    }

    __device__ void add(const held_slots<L> &held) {
        rescale(each<L>([&](int i) {
            float larger = largest.at[i];
            OW_UNROLL
            for (int k = 0; k < HELD; k++)
                larger = fmaxf(larger, held.gate[k].at[i]);
            return larger;
        }));
        OW_UNROLL
        for (int i = 0; i < L; i++) {
            float weights = 0, weighted = 0;
            OW_UNROLL
            for (int k = 0; k < HELD; k++) {
                const float weight = weight_of(held.gate[k].at[i], largest.at[i]);
                weights += weight;
                weighted = fmaf(weight, held.value[k].at[i], weighted);
            }
            total.at[i] += weights;
            sum.at[i] += weighted;
        }
    }

    __device__ void join(const team &team) {
        rescale(team.across_parts(largest, [](float a, float b) { return fmaxf(a, b); }));
        total = team.across_parts(total, ow_plus{});
        sum = team.across_parts(sum, ow_plus{});
    }
};

template <int L>
__device__ void save(const pooling &job, const ow_view &saved, int64_t out_row, int64_t channel,
                     int first, const floats<L> (&held)[HELD]) {
    if (!saved.data)
        return;
    const saved_slots<L> to(job.batch, saved, out_row, channel);
    OW_UNROLL
    for (int k = 0; k < HELD; k++)
        if (first + k < job.batch.slots)
            to[first + k] = held[k];
}

template <int L>
__device__ void pool_window(const pooling &job, const window &it, int64_t out_row,
                            int64_t channel) {
    const bool has_channels = channel < job.batch.width;
    const int mine = job.team.part() * HELD, step = job.team.parts() * HELD;
    const int end = has_channels ? job.batch.slots : 0;
    held_slots<L> held;
    softmax<L> all;
    for (int first = mine; first < end; first += step) {
        held.fetch(job, it, first, channel);
        all.add(held);
    }
    if (step > HELD)
        all.join(job.team);
    const floats<L> inverse = each<L>([&](int i) { return 1 / all.total.at[i]; });
    if (has_channels && mine == 0)
        narrow_to(job.pooled, job.batch.row_in(job.pooled, out_row), channel, all.sum * inverse);

    for (int first = mine; first < end && (job.scores.data || job.values.data); first += step) {
        if (end > step)
            held.fetch(job, it, first, channel);
        OW_UNROLL
        for (floats<L> &gate : held.gate)
            gate = each<L>(
                [&](int i) { return weight_of(gate.at[i], all.largest.at[i]) * inverse.at[i]; });
        save(job, job.scores, out_row, channel, first, held.gate);
        save(job, job.values, out_row, channel, first, held.value);
    }
}

template <int L> __device__ void clear_row(const pooling &job, int64_t out_row, int64_t channel) {
    if (channel >= job.batch.width)
        return;
    if (job.team.part() == 0)
        narrow_to(job.pooled, job.batch.row_in(job.pooled, out_row), channel, splat<L>(0));
    const floats<L> zeros[HELD] = {};
    for (int first = job.team.part() * HELD; first < job.batch.slots;
         first += job.team.parts() * HELD) {
        save(job, job.scores, out_row, channel, first, zeros);
        save(job, job.values, out_row, channel, first, zeros);
    }
}

template <int L>
__global__ void __launch_bounds__(THREADS, 3) pool_windows(const __grid_constant__ pooling job) {
    if (job.verdict.is_refused())
        return;
    const int64_t channel = job.channel<L>(), end = job.batch.out_rows_before(job.rows.end);
    for (int64_t out_row = job.batch.out_rows_before(job.rows.first) + job.item(); out_row < end;
         out_row += gridDim.x / (unsigned)job.channel_blocks) {
        if (const window it = job.batch.window_at(out_row); it.is_emitted())
            pool_window<L>(job, it, out_row, channel);
        else
            clear_row<L>(job, out_row, channel);
    }
}

/* ---- Storing ---- */

template <int L>
__device__ void store(const pooling &job, int64_t b, const ow_sequence &s, int64_t position,
                      int64_t column) {
    const cache &cache = job.cache;
    const int64_t block = cache.block_of(b, cache.page_of(position));
    const int64_t at = job.offset_of(s.row + (position - s.start), column);
    const floats<L> value = read<L>(job.projected.value, at);
    const floats<L> gate = read<L>(job.projected.gate, at) +
                           job.bias<L>(job.ape_offset_of(position % job.batch.ratio, column));
    if (cache.is_unallocated(block))
        return;
    char *to = cache.row_in(block, position);
    in_row<L>(cache.state, to, column) = value;
    in_row<L>(cache.state, to, job.batch.columns + column) = gate;
}

/* A block takes a token. Only windows that end in a sequence's first N rows read its history, so
 * tokens among those wait for the chunk that has the last of them. */
template <int L> __global__ void store_tokens(const __grid_constant__ pooling job) {
    if (job.verdict.is_refused())
        return;
    const batch &batch = job.batch;
    for (int64_t row = job.projected.first_row + blockIdx.x; row < job.rows.end; row += gridDim.x) {
        const int64_t b = batch.holding(row);
        const ow_sequence s = batch.at(b);
        const int64_t position = s.start + (row - s.row);
        const int64_t due = ow_max(row, s.row + ow_min(batch.slots, s.length) - 1);
        if (position < job.cache.first_stored(batch, s) || position >= s.end ||
            due < job.rows.first || due >= job.rows.end)
            continue;
        for (int64_t column = threadIdx.x * L; column < batch.columns; column += THREADS * L)
            store<L>(job, b, s, position, column);
    }
}

/* ---- Decoding ---- */

template <int L>
__global__ void __launch_bounds__(THREADS, 2)
    advance_sequences(const __grid_constant__ pooling job) {
    const batch &batch = job.batch;
    const int64_t b = job.item(), channel = job.channel<L>();
    const ow_sequence s = batch.table[b];
    const int64_t emitted = batch.table[batch.count].out_row;
    if (job.verdict.is_refused())
        return;
    for (int64_t index = 0; index < s.windows; index++)
        pool_window<L>(job, batch.window_of(b, s, index), s.out_row + index, channel);

    /* Packed sequences share the padding at the end of the results. */
    const chunk padding = batch.is_packed
                              ? chunk{emitted + b, batch.out_rows}
                              : chunk{s.out_row + s.windows, s.out_row + batch.out_rows_each};
    for (int64_t row = padding.first; row < padding.end; row += batch.is_packed ? batch.count : 1)
        clear_row<L>(job, row, channel);

    __syncthreads();
    for (int64_t position = job.cache.first_stored(batch, s) + job.team.part();
         position < s.end && channel < batch.width; position += job.team.parts())
        for (int half = 0; half < batch.overlap; half++)
            store<L>(job, b, s, position, half * batch.width + channel);
}

/* Whether each sequence has few tokens. Of packed ones, only the mean is known. */
bool is_decoding(const pooling &job) {
    constexpr int FEW = 8, FEW_IN_THE_MEAN = 2;
    const batch &batch = job.batch;
    return job.cache.state.data && job.rows.end - job.rows.first == batch.rows &&
           (batch.first.length <= FEW || batch.rows <= FEW_IN_THE_MEAN * batch.count);
}

template <int L> opw_status enqueue(const ow_queue *queue, pooling job) {
    constexpr int WARP_BITS = 5;
    const batch &batch = job.batch;
    team &team = job.team;
    team.part_bits = bits_for(ow_ceil_div(batch.slots, HELD), THREAD_BITS);
    team.lane_bits = bits_for(batch.width / L, THREAD_BITS - team.part_bits);
    team.lane_bits = max(team.lane_bits, WARP_BITS - team.part_bits);
    job.channel_blocks = ow_ceil_div(batch.width / L, team.lanes());
    const auto for_items = [&](int64_t items) {
        return ow_grid{items * job.channel_blocks, team.threads(),
                       team.threads() * (int64_t)sizeof(floats<L>)};
    };
    if (is_decoding(job))
        return ow_launch(queue, for_items(batch.count), advance_sequences<L>, job);

    /* The chunk's windows are known only on the device, so the blocks stride over them. */
    const int64_t chunks = batch.rows / (job.rows.end - job.rows.first);
    const int64_t windows =
        ow_min(ow_ceil_div(batch.out_rows, chunks), ow_ceil_div(INT32_MAX / 2, job.channel_blocks));
    OW_TRY(ow_launch(queue, for_items(windows), pool_windows<L>, job));
    const int64_t tokens = job.cache.state.data ? job.rows.end - job.projected.first_row : 0;
    return ow_launch(queue, {ow_blocks_for(queue->gpu, tokens), THREADS}, store_tokens<L>, job);
}

} // namespace

opw_status pool_and_store(const ow_queue *queue, const ow_compressor &op, const batch &batch,
                          const cache &cache, const projections &projected, chunk rows) {
    pooling job = {batch,
                   cache,
                   projected,
                   rows,
                   or_none(op.ape),
                   *op.cmp_kv,
                   or_none(op.softmax_score),
                   or_none(op.kv),
                   queue->verdict};
    for (int slot = 0; slot < HELD; slot++) {
        const int64_t column = batch.half_of(slot) * batch.width;
        job.steps[slot] = {batch.token_of(slot), batch.token_of(slot) * batch.columns + column,
                           job.ape_offset_of(batch.phase_of(slot), column)};
    }
    return allow_wide_accesses(batch,
                               {&cache.state, &job.ape, &job.pooled, &job.scores, &job.values})
               ? enqueue<WIDE>(queue, job)
               : enqueue<1>(queue, job);
}

} // namespace ow_compress
