/* Quantizing on CUDA, for quantize_per_token and for quant_linear. */
#ifndef OW_GEMM_CUDA_QUANTIZE_CUH
#define OW_GEMM_CUDA_QUANTIZE_CUH

#include "cuda/queue.cuh"

/* x and q are [..., k], and `scale` has an element for each row. With a `block_size`, the scale of
 * block t lies t * `block_stride` bytes after its row's. */
opw_status ow_quantize_rows(const ow_queue *queue, const ow_view &q, const ow_view &scale,
                            const ow_view &x, int block_size = 0, int64_t block_stride = 0);

#endif
