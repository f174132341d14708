/* dV = g * P and dZ = dV * (K - sum of P * K), with P and K read once.
 *
 * A thread holds 4 slots; see slots.cuh. It keeps those slots and its channels through many
 * windows, so its share of d_ape stays in registers, in float64. Each group of blocks leaves one
 * partial d_ape, and a last kernel adds those in order.
 *
 * A window of over 256 slots is shared by several blocks, so its sum of P * K is made first. */
#include "ops/compressor/cuda/slot_gradients.cuh"

namespace ow_compress {
namespace {

constexpr int HELD = 4, THREAD_BITS = 8, THREADS = 1 << THREAD_BITS, BLOCKS_PER_MULTIPROCESSOR = 2;

template <int L> using doubles = ow_vector<double, L>;

struct spreading : slot_gradients {
    ow_view to;
    chunk rows;
    int64_t channel_blocks;
    ow_verdict verdict;
};

/* A thread's slots and channels, and their sums for d_ape. */
template <int L> struct share {
    const spreading &job;
    int first;
    int64_t channel;
    doubles<L> sums[HELD] = {};

    __device__ bool has(int slot) const {
        return slot < job.batch.slots && channel < job.batch.width;
    }

    __device__ int64_t column_of(int slot) const {
        return job.batch.half_of(slot) * job.batch.width + channel;
    }

    /* The whole block calls it. Rows of padding are read like the others, so that no load waits for
     * the search of the window. */
    __device__ void take(int64_t out_row, bool exists) {
        floats<L> score[HELD] = {}, value[HELD] = {}, grad = {}, pooled = {};
        window it = {.later = -1};
        if (exists && has(first)) {
            const saved_slots<L> scores(job.batch, job.scores, out_row, channel),
                values(job.batch, job.values, out_row, channel);
            OW_UNROLL
            for (int k = 0; k < HELD; k++)
                if (has(first + k)) {
                    score[k] = scores[first + k];
                    value[k] = values[first + k];
                }
            grad = widen_from<L>(job.grad, job.batch.row_in(job.grad, out_row), channel);
            it = job.batch.window_at(out_row);
        }
        if (!job.pooled) {
            OW_UNROLL
            for (int k = 0; k < HELD; k++)
                pooled = each<L>(
                    [&](int i) { return fmaf(score[k].at[i], value[k].at[i], pooled.at[i]); });
            pooled = job.team.across_parts(pooled, ow_plus{});
        } else if (it.is_emitted()) {
            pooled =
                each<L>([&](int i) { return job.pooled[out_row * job.batch.width + channel + i]; });
        }

        OW_UNROLL
        for (int k = 0; k < HELD; k++) {
            const int token = job.batch.token_of(first + k);
            const int64_t row = it.row + token;
            if (!it.is_emitted() || !has(first + k) || it.position + token < it.start ||
                row < job.rows.first || row >= job.rows.end)
                continue;
            const floats<L> d_value = grad * score[k];
            const floats<L> d_gate =
                each<L>([&](int i) { return d_value.at[i] * (value[k].at[i] - pooled.at[i]); });
            sums[k] = sums[k] + d_gate;
            write(row, column_of(first + k), d_value, d_gate);
            /* In the last window, a token's first half serves one that is not complete yet. */
            if (it.later == 0 && job.batch.half_of(first + k))
                write(row, channel, {}, {});
        }
    }

    __device__ void write(int64_t row, int64_t column, const floats<L> &d_value,
                          const floats<L> &d_gate) const {
        if (!job.to.data)
            return;
        char *to = job.to.data + (row - job.rows.first) * job.to.stride[0];
        narrow_to(job.to, to, column, d_value);
        narrow_to(job.to, to, job.batch.columns + column, d_gate);
    }

    __device__ void leave_sums(int64_t group) const {
        OW_UNROLL
        for (int k = 0; k < HELD; k++) {
            const doubles<L> sum = job.team.across_layers(sums[k], ow_plus{});
            if (!has(first + k) || job.team.layer() > 0)
                continue;
            const int64_t row = group * job.batch.ratio + job.batch.phase_of(first + k);
            auto &kept = *reinterpret_cast<doubles<L> *>(job.ape_sums + row * job.batch.columns +
                                                         column_of(first + k));
            kept = job.rows.first == 0 ? sum : kept + sum;
        }
    }
};

template <int L>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
    spread_windows(const __grid_constant__ spreading job) {
    if (job.verdict.is_refused())
        return;
    const team &team = job.team;
    const unsigned across = job.channel_blocks, down = job.slot_blocks;
    const int64_t channel_block = blockIdx.x % across, group = blockIdx.x / across / down;
    const int slot_block = (int)(blockIdx.x / across % down);
    share<L> mine = {job, (slot_block * team.parts() + team.part()) * HELD,
                     (channel_block * team.lanes() + team.lane()) * L};
    /* The chunk's last token serves windows that end up to N - 1 rows after it. */
    const int64_t end = job.batch.out_rows_before(job.rows.end + job.batch.slots - 1);
    for (int64_t first = job.batch.out_rows_before(job.rows.first) + group * team.layers();
         first < end; first += job.groups * team.layers())
        mine.take(first + team.layer(), first + team.layer() < end);
    if (job.ape_sums)
        mine.leave_sums(group);
}

/* ---- Sums down columns. A block takes 32 of them, and its warps take turns at the terms. ---- */

constexpr team COLUMN_TEAM = {5, THREAD_BITS - 5, 0};
constexpr ow_grid column_grid(int64_t blocks) {
    return {blocks, THREADS, THREADS * sizeof(double)};
}

template <typename Term> __device__ double column_sum(int64_t terms, Term term) {
    constexpr team team = COLUMN_TEAM;
    doubles<1> sum = {};
    for (int64_t i = team.part(); i < terms; i += team.parts())
        sum.at[0] += term(i);
    return team.across_parts(sum, ow_plus{}).at[0];
}

__global__ void pool_long_windows(const __grid_constant__ slot_gradients job) {
    const int64_t width = job.batch.width, item = (int64_t)blockIdx.x * OW_WARP + ow_lane();
    const bool exists = item < job.batch.out_rows * width;
    const int64_t out_row = exists ? item / width : 0;
    const saved_slots<1> scores(job.batch, job.scores, out_row, item % width),
        values(job.batch, job.values, out_row, item % width);
    const double sum = column_sum(job.batch.slots, [&](int64_t slot) {
        return scores[(int)slot].at[0] * values[(int)slot].at[0];
    });
    if (exists && ow_warp() == 0)
        job.pooled[item] = (float)sum;
}

__global__ void add_ape_sums(const __grid_constant__ slot_gradients job, ow_verdict verdict) {
    if (verdict.is_refused())
        return;
    const int64_t count = job.d_ape.numel, item = (int64_t)blockIdx.x * OW_WARP + ow_lane();
    const double sum = column_sum(item < count ? job.groups : 0, [&](int64_t group) {
        return job.ape_sums[group * count + item];
    });
    if (item < count && ow_warp() == 0)
        ow_at<float>(ow_view_element(&job.d_ape, item)) = (float)sum;
}

template <int L> opw_status enqueue(const ow_queue *queue, spreading job) {
    job.channel_blocks = ow_ceil_div(job.batch.width / L, job.team.lanes());
    const int64_t blocks = job.groups * job.slot_blocks * job.channel_blocks;
    return ow_launch(queue, {blocks, THREADS, THREADS * sizeof(doubles<L>)}, spread_windows<L>,
                     job);
}

} // namespace

slot_gradients::slot_gradients(const ow_compressor_grad &op, const ow_compress::batch &of,
                               const ow_gpu &gpu, ow_gpu_arena &arena)
    : batch(of), grad(*op.d_cmp_kv), scores(*op.softmax_score), values(*op.kv),
      d_ape(or_none(op.d_ape)) {
    constexpr int MOST_PART_BITS = 6, MOST_LANE_BITS = 4;
    const int64_t parts = ow_ceil_div(batch.slots, HELD), vectors = ow_ceil_div(batch.width, WIDE);
    team.part_bits = bits_for(parts, MOST_PART_BITS);
    team.lane_bits = min(THREAD_BITS - team.part_bits, MOST_LANE_BITS);
    team.layer_bits = THREAD_BITS - team.part_bits - team.lane_bits;
    slot_blocks = ow_ceil_div(parts, team.parts());
    /* One wave of blocks, since each group more is another partial d_ape. */
    const int64_t in_group = ow_max(slot_blocks * ow_ceil_div(vectors, team.lanes()), 1);
    groups = ow_max(ow_min(gpu.multiprocessors * BLOCKS_PER_MULTIPROCESSOR / in_group,
                           ow_ceil_div(batch.out_rows, team.layers())),
                    1);
    ape_sums = op.d_ape ? arena.take<double>(ow_capped_product(groups, d_ape.numel)) : nullptr;
    pooled = slot_blocks > 1 ? arena.take<float>(grad.numel) : nullptr;
}

opw_status slot_gradients::spread(const ow_queue *queue, const ow_view &to, chunk rows) const {
    if (pooled && rows.first == 0)
        OW_TRY(ow_launch(queue, column_grid(ow_ceil_div(grad.numel, OW_WARP)), pool_long_windows,
                         *this));
    const spreading job = {*this, to, rows, 0, queue->verdict};
    return allow_wide_accesses(batch, {&grad, &scores, &values}) ? enqueue<WIDE>(queue, job)
                                                                 : enqueue<1>(queue, job);
}

opw_status slot_gradients::finish_d_ape(const ow_queue *queue) const {
    return ow_launch(queue, column_grid(ow_ceil_div(d_ape.numel, OW_WARP)), add_ape_sums, *this,
                     queue->verdict);
}

} // namespace ow_compress
