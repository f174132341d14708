/* rmsnorm_rope. A block takes one row for each of its teams; see rows.cuh. */
#include "ops/norm/rope/cuda/rows.cuh"

extern "C" {
#include "generated/compressor.h"
}

using namespace ow_rope_cuda;

namespace {

template <typename Chunks>
__device__ void finish_chunk(const row<Chunks> &mine, int64_t c, typename Chunks::held x,
                             inverse_rms factor) {
    auto u = widen(x);
    const auto weight = mine.weights(c);
    factor.scale(u);
    OW_UNROLL
    for (int i = 0; i < u.length; i++)
        u.at[i] *= weight.at[i];
    if (mine.has_pairs(c)) {
        u = Chunks::round(u, mine.it.dtype[X]);
        mine.rotate(c, u, 1);
    }
    Chunks::write(mine.find(RESULT, c), u);
}

template <typename Chunks>
__global__ void __launch_bounds__(THREADS)
    normalize_rows(const __grid_constant__ layout it, const __grid_constant__ division work) {
    const row<Chunks> mine(it, work, ow_thread_in_grid() >> work.team_bits);
    typename Chunks::held x[HELD];
    OW_UNROLL
    for (int i = 0; i < HELD; i++)
        x[i] = mine.load(X, work.chunk(i));

    double squares = 0;
    OW_UNROLL
    for (const typename Chunks::held &held : x)
        add_products(squares, widen(held), widen(held));
#pragma unroll 1
    for (int64_t c = work.chunk(HELD); c < work.chunks; c += THREADS) {
        const auto further = widen(mine.load(X, c));
        add_products(squares, further, further);
    }
    const inverse_rms factor(it, team_sum(work, squares, ow_shared<warp_sums>()));

    OW_UNROLL
    for (int i = 0; i < HELD; i++)
        finish_chunk(mine, work.chunk(i), x[i], factor);
#pragma unroll 1
    for (int64_t c = work.chunk(HELD); c < work.chunks; c += THREADS)
        finish_chunk(mine, c, mine.load(X, c), factor);
}

views views_of(const ow_rmsnorm_rope &op) {
    return {op.x, nullptr, op.out, op.cos, op.sin, op.weight};
}

} // namespace

opw_status ow_rmsnorm_rope_cuda_plan(opw_plan *plan) {
    const ow_rmsnorm_rope op = ow_rmsnorm_rope_operands(&plan->call);
    ow_plan_keep(plan, lay_out_rows(views_of(op), op.eps));
    plan->kernel = "rmsnorm_rope_teams";
    return OPW_OK;
}

opw_status ow_rmsnorm_rope_cuda_run(const opw_plan *plan, const ow_call *call,
                                    const ow_queue *queue) {
    const ow_rmsnorm_rope op = ow_rmsnorm_rope_operands(call);
    const auto &it = ow_plan_kept<layout>(plan);
    return with_chunks(views_of(op), [&]<typename Chunks>(Chunks) {
        const division work(views_of(op), it, Chunks::LENGTH);
        return ow_launch(queue, {ow_ceil_div(it.rows, work.teams()), THREADS, sizeof(warp_sums)},
                         normalize_rows<Chunks>, it, work);
    });
}
