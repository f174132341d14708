/* The projections of a decoding step, in one launch with the checks. */
#ifndef OW_OPS_COMPRESSOR_CUDA_FEW_TOKENS_CUH
#define OW_OPS_COMPRESSOR_CUDA_FEW_TOKENS_CUH

#include "ops/compressor/cuda/checks.cuh"
#include "ops/compressor/cuda/pool.cuh"

namespace ow_compress {

/* All three are matrices. The kernel needs 16-bit floats in rows of whole, aligned 16-byte vectors.
 */
bool has_few_tokens(const ow_view &x, const ow_view &wkv, const ow_view &wgate);

opw_status project_few_tokens(const ow_queue *queue, const ow_view &x, const ow_view &wkv,
                              const ow_view &wgate, inspection checks, const projections &to);

} // namespace ow_compress

#endif
