/* rmsnorm_rope_grad. With du = out_grad turned back, n = x * factor and dn = du * weight:
 *
 *     x_grad = factor * (dn - n * mean(dn * n))        weight_grad = the sum of du * n over rows
 *
 * Each team of a block takes several rows in turn (see rows.cuh), and keeps its sums for
 * the weight in shared memory. The block adds those into a *part* in the workspace; a second kernel
 * adds the parts, with a warp for each channel. */
#include "ops/norm/rope/cuda/rows.cuh"

extern "C" {
#include "generated/compressor.h"
}

using namespace ow_rope_cuda;

namespace {

/* ---- One row ---- */

template <typename Chunks> struct inputs { typename Chunks::held x, grad; };

template <typename Chunks>
__device__ inputs<Chunks> load_chunk(const row<Chunks> &mine, int64_t c) {
    return {mine.load(X, c), mine.load(GRAD, c)};
}

template <typename Chunks>
__device__ auto turned_back(const row<Chunks> &mine, int64_t c, typename Chunks::held grad) {
    auto du = widen(grad);
    if (mine.has_pairs(c))
        mine.rotate(c, du, -1);
    return du;
}

struct row_sums {
    double squares, along; /* of x * x and dn * x */
};

template <typename Chunks>
__device__ void sum_chunk(const row<Chunks> &mine, int64_t c, const inputs<Chunks> &in,
                          row_sums &sums) {
    auto dn = turned_back(mine, c, in.grad);
    const auto x = widen(in.x), weight = mine.weights(c);
    OW_UNROLL
    for (int i = 0; i < dn.length; i++)
        dn.at[i] *= weight.at[i];
    add_products(sums.squares, x, x);
    add_products(sums.along, dn, x);
}

/* Writes x_grad and adds to the weight's sums; either may be absent. */
template <typename Chunks>
__device__ void finish_chunk(const row<Chunks> &mine, int64_t c, const inputs<Chunks> &in,
                             inverse_rms factor, float along, bool writes,
                             floats<Chunks::LENGTH> *sums) {
    auto du = turned_back(mine, c, in.grad), n = widen(in.x);
    factor.scale(n);
    if (sums && mine.is_there) {
        auto total = *sums;
        OW_UNROLL
        for (int i = 0; i < n.length; i++)
            total.at[i] = fmaf(du.at[i], n.at[i], total.at[i]);
        *sums = total;
    }
    if (!writes)
        return;
    const auto weight = mine.weights(c);
    OW_UNROLL
    for (int i = 0; i < n.length; i++)
        du.at[i] = fmaf(-along, n.at[i], du.at[i] * weight.at[i]);
    factor.scale(du);
    Chunks::write(mine.find(RESULT, c), du);
}

/* ---- Kernels ---- */

/* A part is a row of floats, padded at its start to whole chunks of any kind. */
__host__ __device__ int64_t part_pitch(int64_t width) {
    return ow_round_up(width, dense_chunks<ow_f16>::LENGTH);
}

template <int N> struct part {
    float *end; /* NULL if the weight gets no gradient */

    __device__ floats<N> &operator[](int64_t c) const {
        return reinterpret_cast<floats<N> *>(end)[-1 - c];
    }
};

template <typename Chunks> struct block_memory {
    warp_sums per_warp;
    floats<Chunks::LENGTH> sums[HELD][THREADS];
};

/* Adds the teams' sums in order. */
template <typename Chunks>
__device__ void leave_sums(const division &work, part<Chunks::LENGTH> to) {
    constexpr int LENGTH = Chunks::LENGTH;
    const auto &shared = ow_shared<block_memory<Chunks>>().sums;
    __syncthreads();
    const auto channels = (int)ow_min(work.chunks, HELD * THREADS) * LENGTH;
    for (int channel = (int)threadIdx.x; channel < channels; channel += THREADS) {
        const int c = channel / LENGTH, element = channel % LENGTH;
        float sum = 0;
        for (int thread = c & (work.team_size() - 1); thread < THREADS; thread += work.team_size())
            sum += shared[c >> work.team_bits][thread].at[element];
        to[c].at[element] = sum;
    }
}

template <typename Chunks>
__global__ void __launch_bounds__(THREADS, 2)
    differentiate_rows(const __grid_constant__ layout it, const __grid_constant__ division work,
                       int rounds, float *parts) {
    constexpr int LENGTH = Chunks::LENGTH;
    auto &[per_warp, sums] = ow_shared<block_memory<Chunks>>();
    const part<LENGTH> own = {parts ? parts + (blockIdx.x + 1) * part_pitch(it.width) : nullptr};
    const bool writes = work.ends[RESULT];
    for (auto &of_threads : sums)
        of_threads[threadIdx.x] = {};
    for (int64_t c = work.chunk(HELD); parts && c < work.chunks; c += THREADS)
        own[c] = {};

    for (int round = 0; round < rounds; round++) {
        const int64_t first_row = ((int64_t)blockIdx.x * rounds + round) * work.teams();
        const row<Chunks> mine(it, work, first_row + (threadIdx.x >> work.team_bits));
        inputs<Chunks> held[HELD];
        OW_UNROLL
        for (int i = 0; i < HELD; i++)
            held[i] = load_chunk(mine, work.chunk(i));

        row_sums total = {};
        OW_UNROLL
        for (int i = 0; i < HELD; i++)
            sum_chunk(mine, work.chunk(i), held[i], total);
#pragma unroll 1
        for (int64_t c = work.chunk(HELD); c < work.chunks; c += THREADS)
            sum_chunk(mine, c, load_chunk(mine, c), total);
        const inverse_rms factor(it, team_sum(work, total.squares, per_warp));
        const auto along =
            (float)(team_sum(work, total.along, per_warp) * factor.exact * it.inverse_width);

        OW_UNROLL
        for (int i = 0; i < HELD; i++)
            finish_chunk(mine, work.chunk(i), held[i], factor, along, writes,
                         &sums[i][threadIdx.x]);
            /* Only a block of one team has further chunks, so it can sum them in its part. */
#pragma unroll 1
        for (int64_t c = work.chunk(HELD); c < work.chunks; c += THREADS)
            finish_chunk(mine, c, load_chunk(mine, c), factor, along, writes,
                         parts ? &own[c] : nullptr);
    }
    if (parts)
        leave_sums<Chunks>(work, own);
}

__global__ void add_parts(const float *parts, int64_t count,
                          const __grid_constant__ ow_view weight_grad) {
    const int64_t channel = ow_thread_in_grid() / OW_WARP, width = weight_grad.numel;
    if (channel >= width)
        return;
    double sum = 0;
#pragma unroll 8
    for (int64_t i = ow_lane(); i < count; i += OW_WARP)
        sum += parts[(i + 1) * part_pitch(width) - width + channel];
    sum = ow_warp_reduce(sum, ow_plus{});
    if (ow_lane() == 0)
        ow_write_float(weight_grad.data + channel * weight_grad.stride[0], weight_grad.dtype,
                       (float)sum);
}

/* ---- The op ---- */

struct choices {
    layout rows;
    int64_t blocks, rows_per_block;
};

views views_of(const ow_rmsnorm_rope_grad &op) {
    return {op.x, op.out_grad, op.x_grad, op.cos, op.sin, op.weight};
}

} // namespace

opw_status ow_rmsnorm_rope_grad_cuda_plan(opw_plan *plan) {
    /* The second bounds the error of the sums that are kept as floats. */
    constexpr int64_t USUAL_BLOCKS = 1024, MOST_ROUNDS = 64;
    const ow_rmsnorm_rope_grad op = ow_rmsnorm_rope_grad_operands(&plan->call);
    choices it = {lay_out_rows(views_of(op), op.eps)};
    /* Those of dense chunks; shorter chunks make teams of the same size, or twice that. */
    const int teams =
        division(views_of(op), it.rows, OW_WIDEST_ACCESS / (int)ow_dtype_size(op.x->dtype)).teams();
    const int64_t rounds = ow_ceil_div(it.rows.rows, teams * USUAL_BLOCKS);
    it.rows_per_block = teams * ow_min(ow_max(rounds, 1), MOST_ROUNDS);
    it.blocks = op.x_grad || op.weight_grad ? ow_ceil_div(it.rows.rows, it.rows_per_block) : 0;
    ow_plan_keep(plan, it);
    ow_gpu_arena arena;
    arena.take<float>(op.weight_grad ? ow_capped_product(it.blocks, part_pitch(op.D)) : 0);
    plan->kernel = "rmsnorm_rope_teams";
    plan->shared.used = arena.bytes;
    return OPW_OK;
}

opw_status ow_rmsnorm_rope_grad_cuda_run(const opw_plan *plan, const ow_call *call,
                                         const ow_queue *queue) {
    const ow_rmsnorm_rope_grad op = ow_rmsnorm_rope_grad_operands(call);
    const auto &it = ow_plan_kept<choices>(plan);
    float *parts = op.weight_grad ? reinterpret_cast<float *>(queue->workspace) : nullptr;
    const auto differentiate = [&]<typename Chunks>(Chunks) {
        const division work(views_of(op), it.rows, Chunks::LENGTH);
        return ow_launch(queue, {it.blocks, THREADS, sizeof(block_memory<Chunks>)},
                         differentiate_rows<Chunks>, it.rows, work,
                         (int)it.rows_per_block / work.teams(), parts);
    };
    OW_TRY(with_chunks(views_of(op), differentiate));
    if (!op.weight_grad)
        return OPW_OK;
    return ow_launch(queue, {ow_ceil_div(op.D, THREADS / OW_WARP), THREADS}, add_parts, parts,
                     it.blocks, *op.weight_grad);
}
