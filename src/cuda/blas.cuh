/* Matrix products by cuBLASLt, which is loaded when the first one runs. */
#ifndef OW_CUDA_BLAS_CUH
#define OW_CUDA_BLAS_CUH

#include "cuda/queue.cuh"

/* The scratch memory that cuBLAS's manual recommends for each architecture. It holds the partial
 * sums of a split k, which gain nothing once they outgrow L2. */
inline int64_t ow_blas_workspace_bytes(const ow_gpu &gpu) {
    return ow_min(gpu.capability >= 90 ? 32 << 20 : 4 << 20, gpu.l2_bytes);
}

/* Whether cuBLAS can address a view of rank 2: it is dense along one axis, does not overlap itself,
 * and its sizes and strides fit an int. Any address will do, but multiples of 16 bytes, in the
 * stride too, are several times as fast. */
bool ow_blas_takes(const ow_view &matrix);

/* c [m, n] = a [m, k] . b [k, n], added to c if `accumulates`; none of m, n and k may be 0.
 *
 * Floats: a and b have one dtype, c has that or float32, and all sums are float32, never TF32.
 * int8: c is int32. a and c must be row-major and b column-major; n, k, the addresses and the
 * strides must be multiples of 4.
 *
 * The same operands give the same bits. cuBLAS knows nothing of the verdict, so in a run that may
 * be refused, c must lie in the workspace. `scratch` has ow_blas_workspace_bytes. */
opw_status ow_blas_multiply(const ow_queue *queue, const ow_view &c, const ow_view &a,
                            const ow_view &b, char *scratch, bool accumulates = false);

/* The same for c[0] and b[0], and for c[1] and b[1]; c is row-major. If the b have one layout and
 * lie in memory in the same order as the c, this is one batched launch, whose products share their
 * reads of a. */
opw_status ow_blas_multiply_pair(const ow_queue *queue, const ow_view (&c)[2], const ow_view &a,
                                 const ow_view (&b)[2], char *scratch, bool accumulates = false);

#endif
