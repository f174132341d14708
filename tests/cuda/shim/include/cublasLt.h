/* The part of cuBLASLt that src/cuda/blas.cu calls. cublas.cpp enforces its manual's limits. */
#ifndef OW_SHIM_CUBLASLT_H
#define OW_SHIM_CUBLASLT_H

#include <cstdint>

#include "cuda_runtime_api.h"

enum cublasStatus_t {
    CUBLAS_STATUS_SUCCESS,
    CUBLAS_STATUS_INVALID_VALUE,
    CUBLAS_STATUS_NOT_SUPPORTED
};
enum cudaDataType { CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F, CUDA_R_8I, CUDA_R_32I };
enum cublasComputeType_t { CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32I };
enum { CUBLAS_OP_N, CUBLAS_OP_T };
enum { CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2 };
enum cublasLtMatmulDescAttributes_t { CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB };
enum cublasLtMatrixLayoutAttribute_t {
    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET
};
enum cublasLtMatmulPreferenceAttributes_t {
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK
};

using cublasLtHandle_t = struct shim_blas *;

struct cublasLtMatmulDescOpaque_t {
    cublasComputeType_t compute;
    int32_t transposes[2];
};

struct cublasLtMatrixLayoutOpaque_t {
    cudaDataType type;
    int64_t rows, columns, pitch;
    int32_t count;
    int64_t step;
};

struct cublasLtMatmulPreferenceOpaque_t {
    uint64_t value[CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK + 1];
};

/* An algorithm needs all that the preference allowed it. */
using cublasLtMatmulAlgo_t = cublasLtMatmulPreferenceOpaque_t;

struct cublasLtMatmulHeuristicResult_t {
    cublasLtMatmulAlgo_t algo;
};

using shim_operation = cublasLtMatmulDescOpaque_t *;
using shim_layout = cublasLtMatrixLayoutOpaque_t *;
using shim_preference = cublasLtMatmulPreferenceOpaque_t *;

/* Found with dlsym. */
#pragma GCC visibility push(default)
extern "C" {
const char *cublasLtGetStatusString(cublasStatus_t status);
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle);
cublasStatus_t cublasLtMatmulDescInit_internal(shim_operation operation, size_t size,
                                               cublasComputeType_t compute, cudaDataType scale);
cublasStatus_t cublasLtMatmulDescSetAttribute(shim_operation operation,
                                              cublasLtMatmulDescAttributes_t which,
                                              const void *value, size_t size);
cublasStatus_t cublasLtMatrixLayoutInit_internal(shim_layout layout, size_t size, cudaDataType type,
                                                 uint64_t rows, uint64_t columns, int64_t pitch);
cublasStatus_t cublasLtMatrixLayoutSetAttribute(shim_layout layout,
                                                cublasLtMatrixLayoutAttribute_t which,
                                                const void *value, size_t size);
cublasStatus_t cublasLtMatmulPreferenceInit_internal(shim_preference preference, size_t size);
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(shim_preference preference,
                                                    cublasLtMatmulPreferenceAttributes_t which,
                                                    const void *value, size_t size);
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, shim_operation operation,
                                              shim_layout a, shim_layout b, shim_layout c,
                                              shim_layout d, shim_preference preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t *results, int *found);
cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, shim_operation operation, const void *alpha,
                              const void *a_data, shim_layout a, const void *b_data, shim_layout b,
                              const void *beta, const void *c_data, shim_layout c, void *d_data,
                              shim_layout d, const cublasLtMatmulAlgo_t *algo, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream);
}
#pragma GCC visibility pop

#endif
