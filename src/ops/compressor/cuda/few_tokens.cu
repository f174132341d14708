/* With up to 32 tokens, the projections take as long as reading the weights once.
 *
 * A block takes 16 rows of [wkv; wgate], and its 16 warps each take 256 of every 4,096 columns. A
 * lane has sixteen 16-byte loads of weights in flight, which feed the tensor cores from registers.
 * The warps' sums are added in order through shared memory.
 *
 * Only the workspace is written, so nothing waits for the verdict: the grid's first blocks make the
 * checks meanwhile. */
#include "ops/compressor/cuda/few_tokens.cuh"

#include "cuda/ptx.cuh"

namespace ow_compress {
namespace {

constexpr int THREADS = inspection::THREADS, WARPS = THREADS / OW_WARP;
constexpr int ROWS = 16, TILE_TOKENS = 8, TILES = 4, MOST_TOKENS = TILES * TILE_TOKENS;
constexpr int IN_VECTOR = 8, QUAD = 4, STEP = QUAD * IN_VECTOR, STEPS = 8;

using pairs = ow_vector<uint32_t>; /* eight 16-bit floats */
using partial_sums = float[WARPS][MOST_TOKENS][ROWS];

struct projecting {
    ow_view x, wkv, wgate;
    projections to;
};

/* A lane's vectors of a row, from column k on; zeros from `end` on. The tensor cores expect other
 * columns in each lane, but a dot product may take its terms in any order. */
struct stretch {
    pairs at[STEPS];

    __device__ stretch(const char *row, int64_t k, int64_t end) {
        const pairs *first = &ow_at<pairs>(row + k * sizeof(uint16_t)) + ow_lane() % QUAD;
        const int left = (int)ow_min(end - k, STEPS * STEP) - ow_lane() % QUAD * IN_VECTOR;
        OW_UNROLL
        for (int step = 0; step < STEPS; step++)
            at[step] = step * STEP < left ? first[step * QUAD] : pairs{};
    }
};

template <typename T>
__device__ void sum_columns(const projecting &job, int64_t top, int tokens, partial_sums &partial) {
    const int64_t columns = job.wkv.shape[0], depth = job.wkv.shape[1];
    const int g = ow_lane() / QUAD, q = ow_lane() % QUAD;
    /* Rows and tokens past the last repeat it. */
    const auto weights = [&](int64_t row) {
        return row < columns
                   ? job.wkv.data + row * job.wkv.stride[0]
                   : job.wgate.data + ow_min(row - columns, columns - 1) * job.wgate.stride[0];
    };
    float sums[TILES][4] = {};
    for (int64_t k = ow_warp() * STEPS * STEP; k < depth; k += WARPS * STEPS * STEP) {
        const stretch upper(weights(top + g), k, depth),
            lower(weights(top + g + ROWS / 2), k, depth);
        OW_UNROLL
        for (int tile = 0; tile < TILES; tile++) {
            if (tile > 0 && tile * TILE_TOKENS >= tokens)
                break;
            const stretch x(job.x.data + min(tile * TILE_TOKENS + g, tokens - 1) * job.x.stride[0],
                            k, depth);
            OW_UNROLL
            for (int i = 0; i < 2 * STEPS; i++) {
                const int step = i / 2, half = i % 2 * 2;
                const uint32_t *a = upper.at[step].at + half, *b = lower.at[step].at + half,
                               *c = x.at[step].at + half;
                ow_mma_halves<T>(sums[tile], {{a[0], b[0], a[1], b[1]}}, c[0], c[1]);
            }
        }
    }
    OW_UNROLL
    for (int i = 0; i < TILES * 4; i++)
        partial[ow_warp()][i / 4 * TILE_TOKENS + 2 * q + i % 2][g + i % 4 / 2 * ROWS / 2] =
            sums[i / 4][i % 4];
}

template <typename T>
__global__ void __launch_bounds__(THREADS, 1)
    project_and_inspect(const __grid_constant__ projecting job,
                        const __grid_constant__ inspection checks) {
    ow_let_next_kernel_start();
    if ((int)blockIdx.x < checks.blocks) {
        checks.run();
        return;
    }
    const int64_t top = (int64_t)(blockIdx.x - checks.blocks) * ROWS, columns = job.wkv.shape[0];
    const int tokens = (int)job.x.shape[0];
    partial_sums &partial = ow_shared<partial_sums>();
    sum_columns<T>(job, top, tokens, partial);
    __syncthreads();

    static_assert(THREADS == MOST_TOKENS * ROWS);
    const int token = (int)threadIdx.x / ROWS, in_block = (int)threadIdx.x % ROWS;
    const int64_t row = top + in_block;
    if (token >= tokens || row >= 2 * columns)
        return;
    float sum = 0;
    for (const auto &of_warp : partial)
        sum += of_warp[token][in_block];
    if (row < columns)
        job.to.value[token * columns + row] = sum;
    else
        job.to.gate[token * columns + row - columns] = sum;
}

} // namespace

bool has_few_tokens(const ow_view &x, const ow_view &wkv, const ow_view &wgate) {
    return x.dtype != OPW_FLOAT32 && x.shape[0] <= MOST_TOKENS && x.shape[1] % IN_VECTOR == 0 &&
           x.shape[1] <= WARPS * LONGEST_SUM && ow_rows_are_aligned(&x) &&
           ow_rows_are_aligned(&wkv) && ow_rows_are_aligned(&wgate);
}

opw_status project_few_tokens(const ow_queue *queue, const ow_view &x, const ow_view &wkv,
                              const ow_view &wgate, inspection checks, const projections &to) {
    static_assert(sizeof(partial_sums) >= sizeof(inspection::shared));
    checks.verdict = queue->verdict;
    const int64_t blocks = checks.blocks + ow_ceil_div(2 * wkv.shape[0], ROWS);
    return ow_launch(queue, {blocks, THREADS, sizeof(partial_sums)},
                     x.dtype == OPW_BFLOAT16 ? project_and_inspect<ow_bf16>
                                             : project_and_inspect<ow_f16>,
                     projecting{x, wkv, wgate, to}, checks);
}

} // namespace ow_compress
