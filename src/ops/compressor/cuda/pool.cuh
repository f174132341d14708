/* From the projections of a chunk to the results and the cache. */
#ifndef OW_OPS_COMPRESSOR_CUDA_POOL_CUH
#define OW_OPS_COMPRESSOR_CUDA_POOL_CUH

#include "ops/compressor/cuda/batch.cuh"

namespace ow_compress {

/* Tensor cores truncate as they accumulate, so their error grows with the number of terms. Longer
 * sums are made in slices, which are added with rounding. */
constexpr int64_t LONGEST_SUM = 4096;

/* x . wkv^T and x . wgate^T, as dense rows of C for the rows of x from `first_row` on. */
struct projections {
    float *value, *gate;
    int64_t first_row;
};

/* Pools the windows that end in the chunk, and stores its tokens. The projections must begin N - 1
 * rows before it, or at row 0. Chunks must come in order. */
opw_status pool_and_store(const ow_queue *queue, const ow_compressor &op, const batch &batch,
                          const cache &cache, const projections &projected, chunk rows);

} // namespace ow_compress

#endif
