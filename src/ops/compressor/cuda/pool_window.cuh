/* The softmax over one window, by a block that has some of its channels; see slots.cuh.
 *
 * A thread holds 8 slots, so a window of up to 8 needs no exchange between threads, and one that
 * fits the block's registers is read once. Longer ones keep a running maximum, and are read again
 * if their slots are saved. */
#ifndef OW_OPS_COMPRESSOR_CUDA_POOL_WINDOW_CUH
#define OW_OPS_COMPRESSOR_CUDA_POOL_WINDOW_CUH

#include <cfloat>

#include "ops/compressor/cuda/pool.cuh"
#include "ops/compressor/cuda/slots.cuh"

namespace ow_compress {

constexpr int HELD_SLOTS = 8;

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
    step steps[HELD_SLOTS];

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

template <int L> struct held_slots {
    floats<L> value[HELD_SLOTS], gate[HELD_SLOTS];

    /* All loads are issued before the first is used. Slots that do not exist get no weight. */
    __device__ void fetch(const pooling &job, const window &it, int first, int64_t channel) {
        const batch &batch = job.batch;
        const int earlier = (int)ow_max(it.start - it.position, 0); /* tokens that are not new */
        const int token = batch.token_of(first);
        const int64_t at = job.offset_of(it.row + token, channel),
                      in_ape = job.ape_offset_of(token, channel);
        floats<L> bias[HELD_SLOTS];
        OW_UNROLL
        for (int k = 0; k < HELD_SLOTS; k++) {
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
        for (int k = 0; k < HELD_SLOTS; k++)
            gate[k] = gate[k] + bias[k];
    }

    __device__ void recall(const pooling &job, const window &it, int first, int64_t channel,
                           int earlier) {
        const batch &batch = job.batch;
        const cache &cache = job.cache;
        OW_UNROLL
        for (int k = 0; k < HELD_SLOTS; k++) {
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

__device__ inline float weight_of(float gate, float largest) {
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
            for (int k = 0; k < HELD_SLOTS; k++)
                larger = fmaxf(larger, held.gate[k].at[i]);
            return larger;
        }));
        OW_UNROLL
        for (int i = 0; i < L; i++) {
            float weights = 0, weighted = 0;
            OW_UNROLL
            for (int k = 0; k < HELD_SLOTS; k++) {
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
                     int first, const floats<L> (&held)[HELD_SLOTS]) {
    if (!saved.data)
        return;
    const saved_slots<L> to(job.batch, saved, out_row, channel);
    OW_UNROLL
    for (int k = 0; k < HELD_SLOTS; k++)
        if (first + k < job.batch.slots)
            to[first + k] = held[k];
}

template <int L>
__device__ void pool_window(const pooling &job, const window &it, int64_t out_row,
                            int64_t channel) {
    const bool has_channels = channel < job.batch.width;
    const int mine = job.team.part() * HELD_SLOTS, step = job.team.parts() * HELD_SLOTS;
    const int end = has_channels ? job.batch.slots : 0;
    held_slots<L> held;
    softmax<L> all;
    for (int first = mine; first < end; first += step) {
        held.fetch(job, it, first, channel);
        all.add(held);
    }
    if (step > HELD_SLOTS)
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
    const floats<L> zeros[HELD_SLOTS] = {};
    for (int first = job.team.part() * HELD_SLOTS; first < job.batch.slots;
         first += job.team.parts() * HELD_SLOTS) {
        save(job, job.scores, out_row, channel, first, zeros);
        save(job, job.values, out_row, channel, first, zeros);
    }
}

} // namespace ow_compress

#endif
