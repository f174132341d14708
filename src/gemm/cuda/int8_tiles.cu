/* Many rows with mma.sync, for any GPU, and for operands at any address.
 *
 * A block makes a tile of 128 x 128, and each of its eight warps 32 x 64 of that. Steps of 64 in k
 * pass through a ring of stages in shared memory, which cp.async fills three steps ahead. */
#include "gemm/cuda/int8_store.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * OW_WARP, TILE = 128, STEP = 64, STAGES = 4;
constexpr int STRIPS = 2, WARP_ROWS = 16 * STRIPS, WARP_COLUMNS = 64, PER_STRIP = WARP_COLUMNS / 2;

/* A block's sum is at most 2^21 in magnitude. Added to the bits of 1.5 * 2^23 it is a float
 * already, which spares a conversion that sm_80 does at a quarter of the rate of an addition. */
constexpr int OFFSET_BITS = 0x4b400000;
constexpr float OFFSET = 0x1.8p23f;

struct panel {
    char bytes[TILE * STEP];

    /* Swizzled, so that a chunk of each of eight rows covers all banks. */
    __device__ char *chunk(int row, int index) {
        return bytes + row * STEP + (index ^ row / 2 % 4) * OW_I8_CHUNK;
    }

    /* Rows past the end repeat the last. */
    __device__ void load(const ow_i8_product &p, const ow_i8_codes &from, int64_t top, int64_t rows,
                         int start) {
        constexpr int CHUNKS = STEP / OW_I8_CHUNK;
        const int index = (int)threadIdx.x % CHUNKS, k = start + index * OW_I8_CHUNK;
        const bool is_inside = k < p.depth;
        OW_UNROLL
        for (int first = 0; first < TILE; first += THREADS / CHUNKS) {
            const int r = first + (int)threadIdx.x / CHUNKS;
            const char *codes =
                from.data + ow_min(top + r, rows - 1) * from.pitch + (is_inside ? k : 0);
            if (p.codes_are_aligned())
                ow_copy_async(chunk(r, index), codes, is_inside);
            else
#pragma unroll 1
                for (int i = 0; i < OW_I8_CHUNK; i++)
                    chunk(r, index)[i] = is_inside ? codes[i] : char{};
        }
    }
};

struct stage {
    panel a, b;
};

struct shared_tile {
    stage stages[STAGES];
    ow_i8_terms<TILE, TILE> terms;
    ow_i8_lines lines[WARPS];
};

using warp_sums = int[STRIPS][PER_STRIP];

__device__ int top_of_warp() {
    return ow_warp() / 2 * WARP_ROWS;
}

__device__ int left_of_warp() {
    return ow_warp() % 2 * WARP_COLUMNS;
}

__device__ void multiply_step(warp_sums &sums, stage &from) {
    const int lane = ow_lane();
    ow_vector<uint32_t> a[STRIPS][2];
    OW_UNROLL
    for (int s = 0; s < STRIPS; s++)
        OW_UNROLL
    for (int half = 0; half < 2; half++)
        a[s][half] = ow_load_matrices(
            from.a.chunk(top_of_warp() + 16 * s + lane % 16, 2 * half + lane / 16));
    OW_UNROLL
    for (int c = 0; c < WARP_COLUMNS; c += 8) {
        const auto b = ow_load_matrices(from.b.chunk(left_of_warp() + c + lane % 8, lane / 8));
        OW_UNROLL
        for (int half = 0; half < 2; half++)
            OW_UNROLL
        for (int s = 0; s < STRIPS; s++)
            ow_mma_int8(&sums[s][c / 2], a[s][half], b.at[2 * half], b.at[2 * half + 1]);
    }
}

/* Calls visit(strip, i) for each element that a lane holds. */
template <typename Visit> __device__ void for_each_element(Visit visit) {
    OW_UNROLL
    for (int s = 0; s < STRIPS; s++)
        OW_UNROLL
    for (int i = 0; i < PER_STRIP; i++)
        visit(s, i);
}

__global__ void __launch_bounds__(THREADS, 1)
    multiply_tiles(const __grid_constant__ ow_i8_product p, ow_i8_tiling<TILE, TILE> tiling) {
    shared_tile &shared = ow_shared<shared_tile>();
    const ow_i8_corner at = tiling.corner(blockIdx.x);
    const int64_t top = at.top + top_of_warp();
    const bool has_results = top < p.m && at.left + left_of_warp() < p.n;
    const auto load = [&](int start) {
        if (start < p.depth) {
            stage &to = shared.stages[start / STEP % STAGES];
            to.a.load(p, p.a, at.top, p.m, start);
            to.b.load(p, p.b, at.left, p.n, start);
        }
        ow_commit_copies();
    };
    for (int step = 0; step < STAGES - 1; step++)
        load(step * STEP);
    shared.terms.load(p, at, (int)threadIdx.x, THREADS);

    warp_sums sums;
    float totals[STRIPS][PER_STRIP] = {};
    for_each_element([&](int s, int i) { sums[s][i] = p.block_size ? OFFSET_BITS : 0; });
    const float *block_scales = p.block_scales;
    for (int start = 0; start < p.depth; start += STEP) {
        ow_await_copies<STAGES - 2>();
        __syncthreads();
        load(start + (STAGES - 1) * STEP);
        if (!has_results)
            continue;
        const int end = start + STEP;
        const bool ends_block = p.block_size && (!(end & (p.block_size - 1)) || end >= p.depth);
        float scales[2 * STRIPS];
        OW_UNROLL
        for (int i = 0; i < 2 * STRIPS; i++)
            scales[i] = ends_block ? block_scales[ow_min(top + 8 * i + ow_lane() / 4, p.m - 1)] : 0;
        multiply_step(sums, shared.stages[start / STEP % STAGES]);
        if (!ends_block)
            continue;
        for_each_element([&](int s, int i) {
            const float sum = __uint_as_float((unsigned)sums[s][i]) - OFFSET;
            totals[s][i] = fmaf(sum, scales[2 * s + i / 2 % 2], totals[s][i]);
            sums[s][i] = OFFSET_BITS;
        });
        block_scales += p.scales_pitch();
    }
    if (!p.block_size)
        for_each_element([&](int s, int i) { totals[s][i] = (float)sums[s][i]; });

    __syncthreads();
    OW_UNROLL
    for (int s = 0; s < STRIPS; s++)
        if (has_results)
            ow_i8_store(p, totals[s], shared.terms.rows + top_of_warp() + 16 * s,
                        shared.terms.columns, left_of_warp(), at.left, shared.lines[ow_warp()]);
}

} // namespace

opw_status ow_i8_multiply_tiles(const ow_queue *queue, const ow_i8_product &product) {
    const ow_i8_tiling<TILE, TILE> tiling(product);
    return ow_launch(queue, {tiling.count, THREADS, sizeof(shared_tile)}, multiply_tiles, product,
                     tiling);
}
