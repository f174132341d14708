/* Many rows with mma.sync, for any GPU, and for operands at any address.
 *
 * A block makes a tile of 128 x 128, and each of its eight warps 32 x 64 of that. Steps of 128 in k
 * pass through a ring of stages in shared memory, which cp.async fills two steps ahead. A warp
 * holds its rows of a for a whole scale block. So a block's sums are done eight columns at a time,
 * and are added to the totals while the tensor cores work on the next eight. */
#include <type_traits>

#include "gemm/cuda/int8_store.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * OW_WARP, TILE = 128, STEP = 128, STAGES = 3;
constexpr int STRIPS = 2, WARP_ROWS = 16 * STRIPS, WARP_COLUMNS = 64, MMA_DEPTH = 32;

/* A block's sum is at most 2^21 in magnitude. Added to the bits of 1.5 * 2^23 it is a float
 * already, which spares a conversion that sm_80 does at a quarter of the rate of an addition. */
constexpr int OFFSET_BITS = 0x4b400000;
constexpr float OFFSET = 0x1.8p23f;

struct panel {
    char bytes[TILE * STEP];

    /* Swizzled, so that a chunk of each of eight rows covers all banks. */
    __device__ char *chunk(unsigned row, unsigned index) {
        return bytes + row * STEP + (index ^ row % 8) * OW_I8_CHUNK;
    }
};

struct stage {
    panel a, b;
};

struct shared_tile {
    union {
        stage stages[STAGES];
        ow_i8_lines lines[WARPS];
    };
    ow_i8_terms<TILE, TILE> terms;
};

static_assert(sizeof(shared_tile) <= 99 << 10, "all that a block gets on sm_86 and sm_89");

/* A thread copies one chunk of every 32nd row of a panel, or zeros outside the matrix. */
struct source {
    static constexpr int CHUNKS = STEP / OW_I8_CHUNK, SPACING = THREADS / CHUNKS;
    const char *first;
    int64_t pitch;
    int rows, depth; /* from `first` on */

    static __device__ source of(const ow_i8_codes &codes, int64_t top, int64_t rows, int depth) {
        const int row = (int)(threadIdx.x / CHUNKS), k = (int)(threadIdx.x % CHUNKS) * OW_I8_CHUNK;
        return {codes.data + (top + row) * codes.pitch + k, codes.pitch,
                (int)ow_min(rows - top, TILE) - row, depth - k};
    }

    __device__ void copy(panel &to, int k, bool is_aligned) const {
        char *chunk = to.chunk(threadIdx.x / CHUNKS, threadIdx.x % CHUNKS);
        if (is_aligned) {
            OW_UNROLL
            for (int r = 0; r < TILE; r += SPACING)
                ow_copy_async(chunk + r * STEP, first + r * pitch + k, r < rows && k < depth);
            return;
        }
#pragma unroll 1
        for (int r = 0; r < TILE; r += SPACING)
            for (int i = 0; i < OW_I8_CHUNK; i++)
                chunk[r * STEP + i] = r < rows && k < depth ? first[r * pitch + k + i] : char{};
    }
};

/* A warp's share of a tile. A span is a scale block, or else a step. */
template <int BLOCK> struct patch {
    static constexpr int SPAN = BLOCK ? BLOCK : STEP, SPANS = STEP / SPAN, MMAS = SPAN / MMA_DEPTH;
    int top, left;
    std::conditional_t<BLOCK == 0, int, float> totals[STRIPS][WARP_COLUMNS / 2];
    float scales[SPANS][2 * STRIPS]; /* of this step's blocks, for each row of this lane */

    __device__ void load_scales(const ow_i8_product &p, int64_t tile_top, int k) {
        const int64_t row = tile_top + top + ow_lane() / 4;
        const int rows = (int)ow_min(p.m - row, WARP_ROWS);
        OW_UNROLL
        for (int span = 0; span < SPANS; span++) {
            const float *first = p.block_scales + (k / SPAN + span) * p.scales_pitch() + row;
            OW_UNROLL
            for (int i = 0; i < 2 * STRIPS; i++)
                scales[span][i] = 8 * i < rows && k + span * SPAN < p.depth ? first[8 * i] : 0;
        }
    }

    /* Adds a span of a strip's rows times eight columns. */
    __device__ void add(int strip, int column, const ow_vector<uint32_t> (&a)[MMAS],
                        const ow_vector<uint32_t> (&b)[MMAS / 2], const float *of_rows) {
        auto *total = &totals[strip][column / 2];
        int sums[4];
        OW_UNROLL
        for (int i = 0; i < 4; i++)
            sums[i] = BLOCK ? OFFSET_BITS : (int)total[i];
        OW_UNROLL
        for (int j = 0; j < MMAS; j++)
            ow_mma_int8(sums, a[j], b[j / 2].at[j % 2 * 2], b[j / 2].at[j % 2 * 2 + 1]);
        OW_UNROLL
        for (int i = 0; i < 4; i++)
            if constexpr (BLOCK == 0)
                total[i] = sums[i];
            else
                total[i] = fmaf(__uint_as_float((unsigned)sums[i]) - OFFSET,
                                of_rows[2 * strip + i / 2], total[i]);
    }

    __device__ void multiply(stage &from, int span) {
        const unsigned lane = threadIdx.x % OW_WARP, first = span * SPAN / OW_I8_CHUNK;
        ow_vector<uint32_t> a[STRIPS][MMAS], b[MMAS / 2];
        OW_UNROLL
        for (int j = 0; j < MMAS; j++)
            OW_UNROLL
        for (int s = 0; s < STRIPS; s++)
            a[s][j] = ow_load_matrices(from.a.chunk(lane % 16, first + 2 * j + lane / 16) +
                                       (top + 16 * s) * STEP);
        OW_UNROLL
        for (int c = 0; c < WARP_COLUMNS; c += 8) {
            OW_UNROLL
            for (int j = 0; j < MMAS / 2; j++)
                b[j] = ow_load_matrices(from.b.chunk(lane % 8, first + 4 * j + lane / 8) +
                                        (left + c) * STEP);
            OW_UNROLL
            for (int s = 0; s < STRIPS; s++)
                add(s, c, a[s], b, scales[span]);
        }
    }
};

template <int BLOCK>
__global__ void __launch_bounds__(THREADS, 1)
    multiply_tiles(const __grid_constant__ ow_i8_product p, ow_i8_tile_order<TILE, TILE> order) {
    shared_tile &shared = ow_shared<shared_tile>();
    const ow_i8_corner at = order.corner(blockIdx.x);
    const source a = source::of(p.a, at.top, p.m, p.depth);
    const source b = source::of(p.b, at.left, p.n, p.depth);
    const auto load = [&](int step) {
        if (step * STEP < p.depth) {
            a.copy(shared.stages[step % STAGES].a, step * STEP, p.codes_are_aligned());
            b.copy(shared.stages[step % STAGES].b, step * STEP, p.codes_are_aligned());
        }
        ow_commit_copies();
    };
    for (int step = 0; step < STAGES - 1; step++)
        load(step);
    shared.terms.load(p, at, (int)threadIdx.x, THREADS);

    patch<BLOCK> mine = {ow_warp() / 2 * WARP_ROWS, ow_warp() % 2 * WARP_COLUMNS};
    const bool has_results = at.top + mine.top < p.m && at.left + mine.left < p.n;
    for (int step = 0; step * STEP < p.depth; step++) {
        if constexpr (BLOCK > 0)
            mine.load_scales(p, at.top, step * STEP);
        ow_await_copies<STAGES - 2>();
        __syncthreads();
        load(step + STAGES - 1);
        OW_UNROLL
        for (int span = 0; span < patch<BLOCK>::SPANS; span++)
            if (has_results && step * STEP + span * patch<BLOCK>::SPAN < p.depth)
                mine.multiply(shared.stages[step % STAGES], span);
    }

    __syncthreads();
    OW_UNROLL
    for (int s = 0; s < STRIPS; s++)
        if (has_results)
            ow_i8_store(p, mine.totals[s], shared.terms.rows + mine.top + 16 * s,
                        shared.terms.columns, mine.left, at.left, shared.lines[ow_warp()]);
}

} // namespace

opw_status ow_i8_multiply_tiles(const ow_queue *queue, const ow_i8_product &product) {
    const ow_i8_tile_order<TILE, TILE> order(product);
    const auto kernel = product.block_size == 0    ? multiply_tiles<0>
                        : product.block_size == 64 ? multiply_tiles<64>
                                                   : multiply_tiles<128>;
    return ow_launch(queue, {order.count, THREADS, sizeof(shared_tile)}, kernel, product, order);
}
