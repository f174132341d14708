/* Few rows: b streams from memory straight into the operands of mma.
 *
 * A block takes 16 columns of b, which are mma's rows, and 8 or 16 rows of a. In each round its
 * eight warps share 2048 of k. A lane loads 16 neighbouring codes, not the words that mma means it
 * to have; that permutes k within a piece of 64, alike in a and b, and so changes no sum.
 *
 * The warps' sums meet in shared memory, where one thread for each result adds them: with scale
 * blocks after each round and in the order of k, otherwise once. */
#include "gemm/cuda/int8.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * OW_WARP, COLUMNS = 16;
constexpr int PIECE = 64, PIECES = 4, ROUND = WARPS * PIECES * PIECE;

using chunk = ow_vector<uint32_t>;
using fragment = ow_vector<int>;

/* A slot for each block of a round, or for each warp. Rows come in OCTETS of eight. */
template <int OCTETS, bool HAS_BLOCKS> struct meeting {
    static constexpr int SLOTS = HAS_BLOCKS ? ROUND / PIECE : WARPS;
    fragment sums[SLOTS][OCTETS * OW_WARP];
    float scales[SLOTS][OCTETS * 8];

    __device__ int sum_of_thread(int slot) const {
        return sums[slot][threadIdx.x / 4].at[threadIdx.x % 4];
    }
};

/* A lane's share of a round. */
template <int OCTETS> struct operands {
    chunk b[PIECES][2], a[PIECES][OCTETS];
    float scales[OCTETS]; /* of block `lane % 4` of the warp, and row `lane / 4` of each octet */

    /* Rows and columns past the end repeat the last. */
    template <bool HAS_BLOCKS>
    __device__ void load(const ow_i8_product &p, int64_t top, int64_t left, int start) {
        const int g = ow_lane() / 4, t = ow_lane() % 4;
        start += ow_warp() * PIECES * PIECE;
        OW_UNROLL
        for (int i = 0; i < PIECES; i++) {
            const int k = start + i * PIECE + t * OW_I8_CHUNK;
            OW_UNROLL
            for (int half = 0; half < 2; half++) {
                const char *column = p.b.data + ow_min(left + 8 * half + g, p.n - 1) * p.b.pitch;
                b[i][half] = k < p.depth ? ow_load_once(column + k) : chunk{};
            }
        }
        OW_UNROLL
        for (int o = 0; o < OCTETS; o++) {
            const int64_t row = ow_min(top + 8 * o + g, p.m - 1);
            OW_UNROLL
            for (int i = 0; i < PIECES; i++) {
                const int k = start + i * PIECE + t * OW_I8_CHUNK;
                a[i][o] = k < p.depth ? ow_at<chunk>(p.a.data + row * p.a.pitch + k) : chunk{};
            }
            if constexpr (HAS_BLOCKS) {
                const int k = start + t * p.block_size, block = k >> (p.block_size == 64 ? 6 : 7);
                scales[o] = k < p.depth ? p.block_scales[block * p.scales_pitch() + row] : 0;
            }
        }
    }

    __device__ void multiply(fragment (&sums)[OCTETS], int piece) const {
        const uint32_t *low = b[piece][0].at, *high = b[piece][1].at;
        OW_UNROLL
        for (int w = 0; w < chunk::length; w += 2)
            OW_UNROLL
        for (int o = 0; o < OCTETS; o++)
            ow_mma_int8(sums[o].at, {{low[w], high[w], low[w + 1], high[w + 1]}}, a[piece][o].at[w],
                        a[piece][o].at[w + 1]);
    }
};

/* Thread i finishes element i % 4 of the fragment of lane i / 4, counted on through the octets. */
__device__ int row_of_thread() {
    return (int)(threadIdx.x / 128 * 8 + threadIdx.x / 4 % 4 * 2 + threadIdx.x % 2);
}

__device__ int column_of_thread() {
    return (int)(threadIdx.x / 16 % 8 + threadIdx.x / 2 % 2 * 8);
}

template <int OCTETS>
__device__ float total_of_row(const ow_i8_product &p, int64_t top, int64_t left, bool has_result) {
    auto &met = ow_shared<meeting<OCTETS, false>>();
    fragment sums[OCTETS] = {};
    for (int start = 0; start < p.depth; start += ROUND) {
        operands<OCTETS> round;
        round.template load<false>(p, top, left, start);
        OW_UNROLL
        for (int i = 0; i < PIECES; i++)
            round.multiply(sums, i);
    }
    OW_UNROLL
    for (int o = 0; o < OCTETS; o++)
        met.sums[ow_warp()][o * OW_WARP + ow_lane()] = sums[o];
    __syncthreads();
    int sum = 0;
    for (int warp = 0; has_result && warp < WARPS; warp++)
        sum += met.sum_of_thread(warp);
    return (float)sum;
}

template <int OCTETS>
__device__ void share_blocks(meeting<OCTETS, true> &met, const operands<OCTETS> &round,
                             int block_size) {
    const int count = block_size == PIECE ? PIECES : PIECES / 2, first = ow_warp() * count;
    fragment sums[OCTETS] = {};
    OW_UNROLL
    for (int i = 0, slot = first; i < PIECES; i++) {
        round.multiply(sums, i);
        if (block_size != PIECE && i % 2 == 0)
            continue;
        OW_UNROLL
        for (int o = 0; o < OCTETS; o++) {
            met.sums[slot][o * OW_WARP + ow_lane()] = sums[o];
            sums[o] = {};
        }
        slot++;
    }
    OW_UNROLL
    for (int o = 0; o < OCTETS; o++)
        if (ow_lane() % 4 < count)
            met.scales[first + ow_lane() % 4][8 * o + ow_lane() / 4] = round.scales[o];
}

/* A block past the end adds 0 * 0, which changes no total, since none is -0. */
template <int OCTETS>
__device__ float total_of_blocks(const ow_i8_product &p, int64_t top, int64_t left,
                                 bool has_result) {
    constexpr int AT_ONCE = ROUND / 128;
    auto &met = ow_shared<meeting<OCTETS, true>>();
    const int slots = p.block_size == 128 ? AT_ONCE : 2 * AT_ONCE;
    float total = 0;
    operands<OCTETS> round;
    round.template load<true>(p, top, left, 0);
    for (int start = 0; start < p.depth; start += ROUND) {
        __syncthreads();
        share_blocks(met, round, p.block_size);
        if (start + ROUND < p.depth)
            round.template load<true>(p, top, left, start + ROUND);
        __syncthreads();
        for (int first = 0; has_result && first < slots; first += AT_ONCE)
            OW_UNROLL
        for (int slot = first; slot < first + AT_ONCE; slot++)
            total = fmaf((float)met.sum_of_thread(slot), met.scales[slot][row_of_thread()], total);
    }
    return total;
}

template <int OCTETS, bool HAS_BLOCKS>
__global__ void __launch_bounds__(THREADS, 2)
    multiply_streams(const __grid_constant__ ow_i8_product p, unsigned row_groups) {
    const int64_t top = blockIdx.x % row_groups * OCTETS * 8;
    const int64_t left = (int64_t)(blockIdx.x / row_groups) * COLUMNS;
    /* b is on its way while the kernel that makes `a` still runs. */
    if (threadIdx.x < COLUMNS && left + threadIdx.x < p.n)
        ow_prefetch_to_l2(p.b.data + (left + threadIdx.x) * p.b.pitch, min(p.depth, 2 * ROUND));
    ow_await_earlier_kernels();

    const int64_t row = top + row_of_thread(), column = left + column_of_thread();
    const bool has_result = row_of_thread() < OCTETS * 8 && row < p.m && column < p.n;
    const uint32_t b_scale = has_result ? p.b_scale.fetch(column) : 0;
    const uint32_t a_scale = has_result ? p.a_scale.fetch(row) : 0;
    const uint32_t bias = has_result ? p.bias.fetch(column) : 0;
    const float total = HAS_BLOCKS ? total_of_blocks<OCTETS>(p, top, left, has_result)
                                   : total_of_row<OCTETS>(p, top, left, has_result);
    if (has_result)
        ow_write_float(p.out.at(row, column), p.out.dtype,
                       ow_i8_result(total, p.b_scale.widen(b_scale), p.a_scale.widen(a_scale),
                                    p.bias.widen(bias)));
}

template <int OCTETS, bool HAS_BLOCKS>
opw_status launch(const ow_queue *queue, const ow_i8_product &p) {
    const int64_t row_groups = ow_ceil_div(p.m, OCTETS * 8);
    const ow_grid grid = {row_groups * ow_ceil_div(p.n, COLUMNS), THREADS,
                          sizeof(meeting<OCTETS, HAS_BLOCKS>), true};
    return ow_launch(queue, grid, multiply_streams<OCTETS, HAS_BLOCKS>, p, (unsigned)row_groups);
}

} // namespace

opw_status ow_i8_multiply_streams(const ow_queue *queue, const ow_i8_product &product) {
    static_assert(OW_I8_STREAM_ROWS == 2 * 8);
    if (product.m <= 8)
        return product.block_size ? launch<1, true>(queue, product)
                                  : launch<1, false>(queue, product);
    return product.block_size ? launch<2, true>(queue, product) : launch<2, false>(queue, product);
}
