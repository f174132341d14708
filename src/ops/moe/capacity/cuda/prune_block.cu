/* Pruning a few routes in one launch of one block.
 *
 * A warp takes ROUNDS * 32 consecutive routes, a lane one in each round, and ranks each among the
 * warp's routes to the same expert. A thread for each expert then hands the quota from warp to
 * warp, and a route stays if its rank is below what its warp was handed. */
#include "cuda/warp.cuh"
#include "ops/moe/capacity/cuda/prune.cuh"

namespace {

constexpr int MOST_WARPS = 32, ROUNDS = 4, WARP_ROUTES = ROUNDS * OW_WARP;
constexpr int MOST_ROUTES = MOST_WARPS * WARP_ROUTES, MOST_EXPERTS = 512;

using tally = uint16_t; /* shared memory is [warps, experts] of these */

/* How many routes to the lane's expert came before, in this round and in those that `seen` counts.
 */
__device__ int rank_in_warp(tally *seen, int id) {
    const unsigned peers = __match_any_sync(OW_ALL_LANES, id);
    const int rank = id < 0 ? 0 : seen[id] + __popc(peers & ((1u << ow_lane()) - 1));
    __syncwarp();
    if (id >= 0 && peers >> ow_lane() == 1)
        seen[id] = (tally)(rank + 1);
    __syncwarp();
    return rank;
}

/* Replaces each warp's count by the quota that earlier warps leave it. */
__device__ void hand_on(tally *counts, int experts, int warps, int quota) {
    for (int warp = 0; warp < warps; warp++, counts += experts) {
        const int count = *counts;
        *counts = (tally)quota;
        quota = max(quota - count, 0);
    }
}

__global__ void __launch_bounds__(MOST_WARPS *OW_WARP)
    prune_in_one_block(const __grid_constant__ ow_prune_job job) {
    const int experts = (int)job.experts, expert = (int)threadIdx.x;
    const int warps = (int)ow_ceil_div(job.routes, WARP_ROUTES);
    const int first = ow_warp() * WARP_ROUTES + ow_lane();
    tally *const all = &ow_shared<tally>(), *const mine = all + ow_warp() * experts;

    int64_t id[ROUNDS];
    OW_UNROLL
    for (int r = 0; r < ROUNDS; r++)
        id[r] = first + r * OW_WARP < job.routes ? ow_read_index(job.ids, first + r * OW_WARP) : -1;
    const int quota = expert < experts ? (int)ow_min(job.quota(expert), MOST_ROUTES) : 0;
    for (int i = (int)threadIdx.x; i < warps * experts; i += (int)blockDim.x)
        all[i] = 0;

    int bad = -1;
    OW_UNROLL
    for (int r = 0; r < ROUNDS; r++)
        bad = job.allows(id[r]) ? bad : first + r * OW_WARP;
    if (__syncthreads_or(bad >= 0)) {
        if (bad >= 0)
            job.refuse(bad);
        return;
    }

    int rank[ROUNDS];
    OW_UNROLL
    for (int r = 0; r < ROUNDS; r++)
        rank[r] = rank_in_warp(mine, (int)id[r]);
    __syncthreads();
    if (expert < experts)
        hand_on(all + expert, experts, warps, quota);
    __syncthreads();
    OW_UNROLL
    for (int r = 0; r < ROUNDS; r++)
        if (first + r * OW_WARP < job.routes)
            job.write(first + r * OW_WARP, id[r] >= 0 && rank[r] < mine[id[r]] ? id[r] : -1);
}

opw_status run(const ow_queue *queue, const ow_prune_job &job) {
    const int64_t warps = ow_ceil_div(job.routes, WARP_ROUTES);
    const int threads = (int)ow_max(warps * OW_WARP, ow_round_up(job.experts, OW_WARP));
    return ow_launch(queue, {1, threads, warps * job.experts * (int64_t)sizeof(tally)},
                     prune_in_one_block, job);
}

} // namespace

const ow_prune_method ow_prune_in_one_block = {
    "one_block", MOST_ROUTES, MOST_EXPERTS, [](const ow_prune_job &) { return int64_t{0}; }, run};
