/* Pruning many routes among as many experts as shared memory can count, in three launches:
 *
 *     count_tiles    A block for each tile of consecutive routes checks and counts its ids, and
 *                    keeps each as a code of one or two bytes, so that the ids are read only once.
 *     find_cutoffs   A block for each expert finds the tile where its quota runs out, and then the
 *                    route among that tile's codes.
 *     prune_tiles    A block for each tile turns the codes into results.
 *
 * In the first and the last, neighbouring lanes take neighbouring vectors of 16 bytes of ids. A
 * route's code is its id + 1, so those that are skipped need no branch. */
#include <cmath>

#include "cuda/warp.cuh"
#include "ops/moe/capacity/cuda/prune.cuh"

namespace {

constexpr int THREADS = 256, IN_FLIGHT = 4; /* vectors of a thread */
constexpr int MOST_EXPERTS = 8192;

/* The routes that a block takes at once. */
template <typename Id> constexpr int STEP = THREADS *IN_FLIGHT *ow_vector<Id>::length;

bool has_byte_codes(const ow_prune_job &job) {
    return job.experts <= UINT8_MAX;
}

struct tiling {
    int size, count;
    char *codes;      /* [count, size], with 0 after the last route */
    unsigned *counts; /* [experts, count] */
    int64_t *cutoffs; /* [experts] */

    /* An expert costs a count in every tile and a search of one, so the best size goes with the
     * root of the routes. */
    tiling(const ow_prune_job &job, ow_gpu_arena &arena)
        : size((int)ow_round_up((int64_t)(2 * sqrt((double)job.routes)), STEP<int32_t>)),
          count((int)ow_ceil_div(job.routes, size)),
          codes(arena.take<char>((int64_t)count * size * (has_byte_codes(job) ? 1 : 2))),
          counts(arena.take<unsigned>(job.experts * count)),
          cutoffs(arena.take<int64_t>(job.experts)) {}

    __device__ int64_t start(int tile) const { return (int64_t)tile * size; }

    template <typename Code, int N> __device__ ow_vector<Code, N> *codes_of(int tile) const {
        return reinterpret_cast<ow_vector<Code, N> *>(codes + start(tile) * sizeof(Code));
    }
};

bool is_in_vectors(const ow_view &ids) {
    return ids.rank == 1 && ow_rows_are_aligned(&ids);
}

/* ---- Counting ---- */

template <typename Id> __device__ ow_vector<Id> gather_ids(const ow_prune_job &job, int64_t first) {
    ow_vector<Id> ids;
    OW_UNROLL
    for (int i = 0; i < ids.length; i++)
        ids.at[i] = first + i < job.routes ? ow_at<Id>(ow_view_element(&job.ids, first + i)) : -1;
    return ids;
}

template <typename Id, typename Code>
__global__ void __launch_bounds__(THREADS)
    count_tiles(const __grid_constant__ ow_prune_job job, const tiling tiles, bool is_dense) {
    constexpr int N = ow_vector<Id>::length;
    const int tile = (int)blockIdx.x, experts = (int)job.experts;
    const int64_t start = tiles.start(tile);
    unsigned *const count_of_code = &ow_shared<unsigned>();
    for (int code = (int)threadIdx.x; code <= experts; code += THREADS)
        count_of_code[code] = 0;
    __syncthreads();

    int bad = -1;
    const auto tally = [&](int v, const ow_vector<Id> ids) {
        ow_vector<Code, N> codes;
        OW_UNROLL
        for (int i = 0; i < N; i++) {
            const bool is_allowed = job.allows(ids.at[i]);
            bad = is_allowed ? bad : v * N + i;
            codes.at[i] = is_allowed ? (Code)(ids.at[i] + 1) : 0;
            atomicAdd(&count_of_code[codes.at[i]], 1);
        }
        tiles.codes_of<Code, N>(tile)[v] = codes;
    };
    for (int step = 0; step < tiles.size; step += STEP<Id>) {
        const int first = step / N + (int)threadIdx.x;
        if (is_dense && start + step + STEP<Id> <= job.routes) {
            const auto *from = &ow_at<ow_vector<Id>>(job.ids.data + start * sizeof(Id)) + first;
            ow_vector<Id> ids[IN_FLIGHT];
            OW_UNROLL
            for (int u = 0; u < IN_FLIGHT; u++)
                ids[u] = from[u * THREADS];
            OW_UNROLL
            for (int u = 0; u < IN_FLIGHT; u++)
                tally(first + u * THREADS, ids[u]);
        } else {
            for (int v = first; v < (step + STEP<Id>) / N; v += THREADS)
                tally(v, gather_ids<Id>(job, start + v * N));
        }
    }
    __syncthreads();
    for (int expert = (int)threadIdx.x; expert < experts; expert += THREADS)
        tiles.counts[(int64_t)expert * tiles.count + tile] = count_of_code[expert + 1];
    if (bad >= 0)
        job.refuse(start + bad);
}

/* ---- Cutoffs ---- */

struct excess {
    int item;      /* the first whose count no longer fits the quota; past the last if all do */
    int64_t quota; /* what the items before it leave */
};

struct search_space {
    int64_t of_warp[THREADS / OW_WARP];
    excess found;
};

/* By the whole block. Each thread sums a share of the items, and the one in whose share the quota
 * runs out goes through it again. */
template <typename Count>
__device__ excess find_excess(search_space &space, int items, int64_t quota, Count count_of) {
    const int share = (items + THREADS - 1) / THREADS, first = (int)threadIdx.x * share;
    int64_t mine = 0;
    for (int item = first; item < min(first + share, items); item++)
        mine += count_of(item);
    const int64_t so_far = ow_warp_prefix_sum(mine);
    if (ow_lane() == OW_WARP - 1)
        space.of_warp[ow_warp()] = so_far;
    if (threadIdx.x == 0)
        space.found = {items, 0};
    __syncthreads();

    quota -= so_far - mine;
    for (int warp = 0; warp < ow_warp(); warp++)
        quota -= space.of_warp[warp];
    if (quota >= 0 && quota < mine) {
        int item = first;
        for (; count_of(item) <= quota; item++)
            quota -= count_of(item);
        space.found = {item, quota};
    }
    __syncthreads();
    return space.found;
}

using search_spaces = search_space[3];

/* A refused run has valid codes too, and this kernel writes only to the workspace. */
template <typename Code>
__global__ void __launch_bounds__(THREADS, 4)
    find_cutoffs(const __grid_constant__ ow_prune_job job, const tiling tiles) {
    constexpr int N = ow_vector<Code>::length;
    search_spaces &spaces = ow_shared<search_spaces>();
    const int expert = (int)blockIdx.x, code = expert + 1;
    const unsigned *counts = tiles.counts + (int64_t)expert * tiles.count;

    const excess tile =
        find_excess(spaces[0], tiles.count, job.quota(expert), [&](int t) { return counts[t]; });
    int64_t cutoff = tiles.start(tile.item);
    if (tile.item < tiles.count) {
        const ow_vector<Code> *vectors = tiles.codes_of<Code, N>(tile.item);
        const excess vector = find_excess(spaces[1], tiles.size / N, tile.quota, [&](int v) {
            const ow_vector<Code> codes = vectors[v];
            int count = 0;
            OW_UNROLL
            for (int i = 0; i < N; i++)
                count += codes.at[i] == code;
            return count;
        });
        const excess route = find_excess(spaces[2], N, vector.quota, [&](int i) {
            return (int)(vectors[vector.item].at[i] == code);
        });
        cutoff += vector.item * N + route.item;
    }
    if (threadIdx.x == 0)
        tiles.cutoffs[expert] = cutoff;
}

/* ---- Pruning ---- */

template <typename Id, typename Code>
__global__ void __launch_bounds__(THREADS)
    prune_tiles(const __grid_constant__ ow_prune_job job, const tiling tiles, bool is_dense) {
    constexpr int N = ow_vector<Id>::length;
    /* Backwards, since the last codes are the likeliest to be in L2 still. */
    const int tile = tiles.count - 1 - (int)blockIdx.x;
    const int64_t start = tiles.start(tile);
    int *const cutoff_of_code = &ow_shared<int>(); /* from the tile's start */
    for (int code = (int)threadIdx.x; code <= job.experts; code += THREADS)
        cutoff_of_code[code] =
            code ? (int)ow_min(ow_max(tiles.cutoffs[code - 1] - start, 0), tiles.size) : 0;
    if (job.verdict.is_refused())
        return;
    __syncthreads();

    const auto result = [&](int route, int code) {
        return route < cutoff_of_code[code] ? code - 1 : -1;
    };
    for (int step = 0; step < tiles.size; step += STEP<Id>) {
        if (is_dense && start + step + STEP<Id> <= job.routes) {
            const int first = step / N + (int)threadIdx.x;
            auto *to = &ow_at<ow_vector<Id>>(job.out.data + start * sizeof(Id)) + first;
            ow_vector<Code, N> codes[IN_FLIGHT];
            OW_UNROLL
            for (int u = 0; u < IN_FLIGHT; u++)
                codes[u] = tiles.codes_of<Code, N>(tile)[first + u * THREADS];
            OW_UNROLL
            for (int u = 0; u < IN_FLIGHT; u++) {
                ow_vector<Id> ids;
                OW_UNROLL
                for (int i = 0; i < N; i++)
                    ids.at[i] = result((first + u * THREADS) * N + i, codes[u].at[i]);
                to[u * THREADS] = ids;
            }
        } else {
            const int end = (int)ow_min(step + STEP<Id>, job.routes - start);
            for (int route = step + (int)threadIdx.x; route < end; route += THREADS)
                job.write(start + route, result(route, tiles.codes_of<Code, 1>(tile)[route].at[0]));
        }
    }
}

/* ---- Launching ---- */

template <typename Id, typename Code>
opw_status run_as(const ow_queue *queue, const ow_prune_job &job) {
    ow_gpu_arena arena = {queue->workspace};
    const tiling tiles(job, arena);
    const ow_grid by_tile = {tiles.count, THREADS, (job.experts + 1) * (int64_t)sizeof(int)};
    const ow_grid by_expert = {job.experts, THREADS, sizeof(search_spaces)};
    OW_TRY(ow_launch(queue, by_tile, count_tiles<Id, Code>, job, tiles, is_in_vectors(job.ids)));
    OW_TRY(ow_launch(queue, by_expert, find_cutoffs<Code>, job, tiles));
    return ow_launch(queue, by_tile, prune_tiles<Id, Code>, job, tiles, is_in_vectors(job.out));
}

template <typename Id> opw_status run_on(const ow_queue *queue, const ow_prune_job &job) {
    return has_byte_codes(job) ? run_as<Id, uint8_t>(queue, job) : run_as<Id, uint16_t>(queue, job);
}

opw_status run(const ow_queue *queue, const ow_prune_job &job) {
    return job.ids.dtype == OPW_INT32 ? run_on<int32_t>(queue, job) : run_on<int64_t>(queue, job);
}

int64_t workspace_bytes(const ow_prune_job &job) {
    ow_gpu_arena arena;
    const tiling tiles(job, arena);
    return arena.bytes;
}

} // namespace

const ow_prune_method ow_prune_in_tiles = {"tiles", INT64_MAX, MOST_EXPERTS, workspace_bytes, run};
