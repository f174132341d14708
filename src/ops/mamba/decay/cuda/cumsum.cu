/* bwd_dadt_cumsum_fused: two segmented scans over all tokens of all rows. The terms of the `_rev`
 * tensors rise to later tokens, the others fall to earlier ones, and neither passes a chunk's end.
 *
 * A thread takes a group of 8 tokens and a block a tile of 256 groups, wherever the chunks lie. The
 * scans go through a thread's registers, then across lanes by shuffles, then across warps in shared
 * memory. Where a chunk straddles an edge of the tile, the warp at that edge adds up what flows in:
 * from the tokens themselves if chunks are short, and else from the outflows of whole tiles, which
 * a first launch has left in the workspace. So no block waits for another.
 *
 * Terms are only added or selected, never subtracted or multiplied by a mask, so a NaN or an
 * infinity reaches just the sums that it belongs to. */
#include <cfloat>

#include "cuda/offsets.cuh"
#include "cuda/warp.cuh"
#include "ops/mamba/decay/cuda/tokens.cuh"

extern "C" {
#include "generated/mamba.h"
}

namespace {

constexpr int THREADS = 256, WARPS = THREADS / OW_WARP, TILE = THREADS * OW_GROUP;

/* Up to here, reading a straddling chunk's tokens again costs less than a launch that reads all. */
constexpr int LONGEST_SHORT_CHUNK = 1024;

/* The sums that cross the edges of some tokens. */
struct flow {
    float rising, falling;
};

/* The terms grad * exp(exponent) of one direction. */
struct term_source {
    ow_tokens grad, exponent;

    struct fetched {
        ow_group grad, exponent;
    };

    template <bool IS_WIDE> __device__ fetched fetch(int64_t first) const {
        return {grad.fetch<IS_WIDE>(first), exponent.fetch<IS_WIDE>(first)};
    }

    template <bool IS_WIDE> __device__ ow_group terms(const fetched &bits) const {
        ow_group products = grad.widen<IS_WIDE>(bits.grad);
        const ow_group exponents = exponent.widen<IS_WIDE>(bits.exponent);
        OW_UNROLL
        for (int i = 0; i < OW_GROUP; i++)
            products.at[i] *= expf(exponents.at[i]);
        return products;
    }
};

struct cumsum_job {
    term_source rising, falling;
    ow_tokens result;
    ow_chunking chunks;
    flow *outflows; /* of each tile; NULL for short chunks */
    ow_verdict verdict;
};

/* ---- What flows into a tile. The whole warp calls these. ---- */

template <bool IS_WIDE>
__device__ float sum_of_tokens(const term_source &source, int64_t from, int64_t to) {
    float sum = 0;
    for (int64_t first = (from & -OW_GROUP) + ow_lane() * OW_GROUP; first < to;
         first += OW_WARP * OW_GROUP) {
        const ow_group terms = source.terms<IS_WIDE>(source.fetch<IS_WIDE>(first));
        const int skipped = (int)(from - first), count = (int)(to - first);
        OW_UNROLL
        for (int i = 0; i < OW_GROUP; i++)
            sum += i >= skipped && i < count ? terms.at[i] : 0;
    }
    return ow_warp_reduce(sum, ow_plus{});
}

/* Over the tokens [from, to) of one chunk, which lie just outside the tile. */
template <bool IS_WIDE>
__device__ float inflow(const cumsum_job &job, bool is_rising, int64_t from, int64_t to) {
    if (from == to || from >= job.result.view.numel)
        return 0;
    if (!job.outflows)
        return sum_of_tokens<IS_WIDE>(is_rising ? job.rising : job.falling, from, to);
    double sum = 0;
    for (int64_t tile = from / TILE + ow_lane(); tile * TILE < to; tile += OW_WARP)
        sum += is_rising ? job.outflows[tile].rising : job.outflows[tile].falling;
    return (float)ow_warp_reduce(sum, ow_plus{});
}

/* The first warp notes what rises into the tile, the last what falls into it. */
template <bool IS_WIDE>
__device__ void note_inflow(const cumsum_job &job, const ow_group_chunks &chunks, int64_t first,
                            flow &into_tile) {
    const bool is_rising = ow_warp() == 0;
    const int lane = is_rising ? 0 : OW_WARP - 1;
    const int64_t from =
        __shfl_sync(OW_ALL_LANES, is_rising ? chunks.first : first + OW_GROUP, lane);
    const int64_t to = __shfl_sync(OW_ALL_LANES, is_rising ? first : chunks.end, lane);
    const float sum = inflow<IS_WIDE>(job, is_rising, from, to);
    if (ow_lane() == 0)
        (is_rising ? into_tile.rising : into_tile.falling) = sum;
}

/* ---- The scans ---- */

struct group_scan {
    ow_group rising, falling;
    unsigned ends;

    /* Gives the group's outflow, and each token's result in `sums`. */
    __device__ flow run(flow in, ow_group &sums) const {
        OW_UNROLL
        for (int i = 0; i < OW_GROUP; i++) {
            sums.at[i] = in.rising;
            in.rising = ends >> i & 1 ? 0 : in.rising + rising.at[i];
        }
        OW_UNROLL
        for (int i = OW_GROUP - 1; i >= 0; i--) {
            in.falling = ends >> i & 1 ? falling.at[i] : in.falling + falling.at[i];
            sums.at[i] += in.falling;
        }
        return in;
    }
};

/* From the outflow of each lane alone to that of the lane with all before it (rising) or after it
 * (falling). `stops` has the lanes in which a chunk ends, and which nothing passes. */
__device__ flow scan_lanes(flow out, unsigned stops) {
    const unsigned below = (stops | 1) << (OW_WARP - 1 - ow_lane());
    const unsigned above = (stops | 1u << (OW_WARP - 1)) >> ow_lane();
    const int reach_below = __clz((int)below), reach_above = __ffs((int)above) - 1;
    OW_UNROLL
    for (int distance = 1; distance < OW_WARP; distance *= 2) {
        const float rising = __shfl_up_sync(OW_ALL_LANES, out.rising, distance);
        const float falling = __shfl_down_sync(OW_ALL_LANES, out.falling, distance);
        out.rising = distance <= reach_below ? out.rising + rising : out.rising;
        out.falling = distance <= reach_above ? out.falling + falling : out.falling;
    }
    return out;
}

/* In shared memory. */
struct warp_flows {
    flow into_tile, out_of[WARPS];
    bool stops[WARPS];

    /* Warps -1 and WARPS stand for the neighbouring tiles. */
    __device__ float rising_into(int warp) const {
        float sum = 0;
        while (--warp >= 0) {
            sum += out_of[warp].rising;
            if (stops[warp])
                return sum;
        }
        return sum + into_tile.rising;
    }

    __device__ float falling_into(int warp) const {
        float sum = 0;
        while (++warp < WARPS) {
            sum += out_of[warp].falling;
            if (stops[warp])
                return sum;
        }
        return sum + into_tile.falling;
    }
};

/* With `is_survey`, nothing flows in, and the tile's outflow is all that is written. */
template <bool IS_WIDE>
__global__ void __launch_bounds__(THREADS, IS_WIDE ? 4 : 2)
    scan_tiles(const __grid_constant__ cumsum_job job, int64_t first_tile, bool is_survey) {
    if (job.verdict.is_refused())
        return;
    warp_flows &warps = ow_shared<warp_flows>();
    const int64_t tile = first_tile + blockIdx.x, first = tile * TILE + threadIdx.x * OW_GROUP;
    /* Nothing flows back from past the last token, so any group will do there. */
    const bool exists = first < job.result.view.numel;
    const auto rising = job.rising.fetch<IS_WIDE>(exists ? first : 0);
    const auto falling = job.falling.fetch<IS_WIDE>(exists ? first : 0);
    const ow_group_chunks chunks = job.chunks.of_group(first);
    const group_scan mine = {job.rising.terms<IS_WIDE>(rising), job.falling.terms<IS_WIDE>(falling),
                             chunks.ends};
    if (is_survey && threadIdx.x == 0)
        warps.into_tile = {0, 0};
    else if (!is_survey && (ow_warp() == 0 || ow_warp() == WARPS - 1))
        note_inflow<IS_WIDE>(job, chunks, first, warps.into_tile);

    ow_group sums;
    const unsigned stops = __ballot_sync(OW_ALL_LANES, mine.ends != 0);
    const flow out = scan_lanes(mine.run({0, 0}, sums), stops);
    if (ow_lane() == OW_WARP - 1)
        warps.out_of[ow_warp()].rising = out.rising;
    if (ow_lane() == 0) {
        warps.out_of[ow_warp()].falling = out.falling;
        warps.stops[ow_warp()] = stops != 0;
    }
    __syncthreads();
    if (is_survey) {
        if (threadIdx.x == 0)
            job.outflows[tile] = {warps.rising_into(WARPS), warps.falling_into(-1)};
        return;
    }

    const flow into_warp = {warps.rising_into(ow_warp()), warps.falling_into(ow_warp())};
    const float from_below = __shfl_up_sync(OW_ALL_LANES, out.rising, 1);
    const float from_above = __shfl_down_sync(OW_ALL_LANES, out.falling, 1);
    const bool stops_below = stops & ((1u << ow_lane()) - 1), stops_above = stops >> ow_lane() >> 1;
    mine.run({(stops_below ? 0 : into_warp.rising) + (ow_lane() > 0 ? from_below : 0),
              (stops_above ? 0 : into_warp.falling) + (ow_lane() < OW_WARP - 1 ? from_above : 0)},
             sums);
    OW_UNROLL
    for (int i = 0; i < OW_GROUP; i++)
        sums.at[i] = fabsf(sums.at[i]) < FLT_MIN ? 0 : sums.at[i];
    if (exists)
        job.result.store<IS_WIDE>(first, sums);
}

/* ---- Launching ---- */

int64_t tiles_of(const ow_bwd_dadt_cumsum_fused &op) {
    return ow_ceil_div(op.ddt_out->numel, TILE);
}

/* The leading tiles that reach only aligned vectors. A ragged last group is none, and the tile
 * before its own may read it too. */
int64_t wide_tiles_of(const ow_bwd_dadt_cumsum_fused &op) {
    static_assert(LONGEST_SHORT_CHUNK <= TILE);
    for (const ow_view *view : {op.ddA_cs, op.ddA_cs_rev, op.dA_cs, op.dA_cs_rev, op.ddt_out})
        if (!ow_tokens{*view}.has_vectors())
            return 0;
    return ow_max(tiles_of(op) - (op.ddt_out->numel % OW_GROUP ? 2 : 0), 0);
}

bool needs_survey(const ow_bwd_dadt_cumsum_fused &op) {
    const int64_t L = ow_min(op.chunk_size, op.S);
    const bool chunks_fit_tiles = !op.cu_seqlens && TILE % L == 0 && op.S % L == 0;
    return L > LONGEST_SHORT_CHUNK && !chunks_fit_tiles;
}

} // namespace

opw_status ow_bwd_dadt_cumsum_fused_cuda_plan(opw_plan *plan) {
    const ow_bwd_dadt_cumsum_fused op = ow_bwd_dadt_cumsum_fused_operands(&plan->call);
    plan->kernel = needs_survey(op) ? "long_chunks" : "short_chunks";
    plan->shared.used = needs_survey(op) ? tiles_of(op) * (int64_t)sizeof(flow) : 0;
    plan->checks_values = op.cu_seqlens;
    return OPW_OK;
}

opw_status ow_bwd_dadt_cumsum_fused_cuda_run(const opw_plan * /*plan*/, const ow_call *call,
                                             const ow_queue *queue) {
    const ow_bwd_dadt_cumsum_fused op = ow_bwd_dadt_cumsum_fused_operands(call);
    OW_ASSUME(op.S > 0 && op.chunk_size > 0); /* a call without results is never run */
    const cumsum_job job = {
        .rising = {{*op.ddA_cs_rev}, {*op.dA_cs_rev}},
        .falling = {{*op.ddA_cs}, {*op.dA_cs}},
        .result = {*op.ddt_out},
        .chunks = {op.S, ow_min(op.chunk_size, op.S), op.cu_seqlens ? *op.cu_seqlens : ow_view{}},
        .outflows = needs_survey(op) ? reinterpret_cast<flow *>(queue->workspace) : nullptr,
        .verdict = queue->verdict,
    };
    const int64_t wide = wide_tiles_of(op), rest = tiles_of(op) - wide;
    const auto scan = [&](bool is_survey) {
        OW_TRY(ow_launch(queue, {wide, THREADS, sizeof(warp_flows)}, scan_tiles<true>, job, 0,
                         is_survey));
        return ow_launch(queue, {rest, THREADS, sizeof(warp_flows)}, scan_tiles<false>, job, wide,
                         is_survey);
    };
    OW_TRY(ow_check_offsets(queue, call, op.cu_seqlens, op.S));
    if (job.outflows)
        OW_TRY(scan(true));
    return scan(false);
}
