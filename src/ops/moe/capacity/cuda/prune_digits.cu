/* Pruning among any number of experts, by a radix selection of all cutoffs at once.
 *
 * An expert's cutoff is known to lie in a range of positions, at first all of them. In each round,
 * a thread for each route counts it into one of the PARTS parts of its expert's range, and a thread
 * for each expert moves on to the part where the quota runs out. So a round settles one digit of
 * every cutoff. The counts are integers, whose sums do not depend on the order of the atomics. */
#include "cuda/warp.cuh"
#include "ops/moe/capacity/cuda/prune.cuh"

namespace {

constexpr int THREADS = 256, DIGIT_BITS = 2, PARTS = 1 << DIGIT_BITS;

/* The last part needs no count: the cutoff is there if it is in no other. */
struct alignas(16) range {
    int64_t quota; /* what the routes before the range leave */
    unsigned long long counts[PARTS - 1];
};

struct selection {
    int64_t *starts; /* of the ranges, and in the end the cutoffs */
    range *ranges;

    selection(const ow_prune_job &job, ow_gpu_arena &arena)
        : starts(arena.take<int64_t>(job.experts)), ranges(arena.take<range>(job.experts)) {}
};

__global__ void open_ranges(const __grid_constant__ ow_prune_job job, const selection all) {
    for (int64_t e = ow_thread_in_grid(); e < job.experts; e += ow_threads_in_grid()) {
        all.starts[e] = 0;
        all.ranges[e] = {job.quota(e), {}};
    }
}

/* A part has 2^shift positions. Lanes that count into the same one share an atomic, or a popular
 * expert would serialize them all. */
__global__ void count_parts(const __grid_constant__ ow_prune_job job, const selection all,
                            int shift) {
    const int64_t end = ow_round_up(job.routes, OW_WARP);
    for (int64_t route = ow_thread_in_grid(); route < end; route += ow_threads_in_grid()) {
        const int64_t id = route < job.routes ? ow_read_index(job.ids, route) : -1;
        if (!job.allows(id))
            job.refuse(route);
        const int64_t part = id >= 0 && job.allows(id) ? (route - all.starts[id]) >> shift : -1;
        const bool counts = part >= 0 && part < PARTS - 1;
        const unsigned peers = __match_any_sync(OW_ALL_LANES, counts ? id * PARTS + part : -1);
        if (counts && peers >> ow_lane() == 1)
            atomicAdd(&all.ranges[id].counts[part], __popc(peers));
    }
}

__global__ void narrow_ranges(const selection all, int64_t experts, int shift) {
    for (int64_t e = ow_thread_in_grid(); e < experts; e += ow_threads_in_grid()) {
        range it = all.ranges[e];
        int64_t digit = 0;
        OW_UNROLL
        for (int part = 0; part < PARTS - 1; part++)
            if (digit == part && (int64_t)it.counts[part] <= it.quota) {
                it.quota -= (int64_t)it.counts[part];
                digit++;
            }
        all.starts[e] += digit << shift;
        all.ranges[e] = {it.quota, {}};
    }
}

__global__ void prune_at_cutoffs(const __grid_constant__ ow_prune_job job, const int64_t *cutoffs) {
    if (job.verdict.is_refused())
        return;
    for (int64_t route = ow_thread_in_grid(); route < job.routes; route += ow_threads_in_grid()) {
        const int64_t id = ow_read_index(job.ids, route);
        job.write(route, id >= 0 && route < cutoffs[id] ? id : -1);
    }
}

opw_status run(const ow_queue *queue, const ow_prune_job &job) {
    ow_gpu_arena arena = {queue->workspace};
    const selection all(job, arena);
    const auto grid_for = [&](int64_t items) {
        return ow_grid{ow_blocks_for(queue->gpu, ow_ceil_div(items, THREADS)), THREADS};
    };
    /* The first range includes the position after the last route, for quotas that never run out. */
    int shift = 0;
    while (job.routes >> shift >= PARTS)
        shift += DIGIT_BITS;
    OW_TRY(ow_launch(queue, grid_for(job.experts), open_ranges, job, all));
    for (; shift >= 0; shift -= DIGIT_BITS) {
        OW_TRY(ow_launch(queue, grid_for(job.routes), count_parts, job, all, shift));
        OW_TRY(ow_launch(queue, grid_for(job.experts), narrow_ranges, all, job.experts, shift));
    }
    return ow_launch(queue, grid_for(job.routes), prune_at_cutoffs, job, all.starts);
}

int64_t workspace_bytes(const ow_prune_job &job) {
    ow_gpu_arena arena;
    const selection all(job, arena);
    return arena.bytes;
}

} // namespace

const ow_prune_method ow_prune_by_digits = {"digits", INT64_MAX, INT64_MAX, workspace_bytes, run};
