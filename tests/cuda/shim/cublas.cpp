/* d = alpha * op(a) . op(b) + beta * c on column-major matrices, summed in double. */
#include <algorithm>
#include <numeric>
#include <vector>

#include "base/half.h"
#include "cublasLt.h"
#include "shim/memory.h"

struct shim_blas {};

namespace {

constexpr opw_dtype DTYPES[] = {OPW_FLOAT32, OPW_BFLOAT16, OPW_FLOAT16, OPW_INT8, OPW_INT32};

int64_t size_of(cudaDataType type) {
    return (int64_t)opw_dtype_size(DTYPES[type]);
}

double read(const void *data, cudaDataType type, int64_t index) {
    const char *at = static_cast<const char *>(data) + index * size_of(type);
    return type == CUDA_R_8I    ? *reinterpret_cast<const int8_t *>(at)
           : type == CUDA_R_32I ? *reinterpret_cast<const int32_t *>(at)
                                : (double)ow_load_f32(at, DTYPES[type]);
}

void write(void *data, cudaDataType type, int64_t index, double value) {
    char *at = static_cast<char *>(data) + index * size_of(type);
    if (type == CUDA_R_32I)
        *reinterpret_cast<int32_t *>(at) = (int32_t)value;
    else
        ow_store_f32(at, DTYPES[type], (float)value);
}

/* Its columns one after another, or with `by_rows` its rows. */
std::vector<double> unpacked(const void *data, shim_layout of, bool by_rows) {
    std::vector<double> values((size_t)(of->rows * of->columns));
    for (int64_t j = 0; j < of->columns; j++)
        for (int64_t i = 0; i < of->rows; i++)
            values[by_rows ? i * of->columns + j : j * of->rows + i] =
                read(data, of->type, j * of->pitch + i);
    return values;
}

int64_t depth_of(shim_operation operation, shim_layout a) {
    return operation->transposes[0] ? a->rows : a->columns;
}

cublasStatus_t check(shim_operation operation, shim_layout a, shim_layout b, shim_layout d) {
    const bool a_turns = operation->transposes[0], b_turns = operation->transposes[1];
    const int64_t k = depth_of(operation, a);
    if (d->rows != (a_turns ? a->columns : a->rows) || k != (b_turns ? b->columns : b->rows) ||
        d->columns != (b_turns ? b->rows : b->columns))
        return CUBLAS_STATUS_INVALID_VALUE;
    for (shim_layout it : {a, b, d})
        if (it->rows < 1 || it->columns < 1 || it->pitch < it->rows || it->count != d->count ||
            it->step < 0 || std::max(it->pitch, it->columns) > INT32_MAX)
            return CUBLAS_STATUS_INVALID_VALUE;
    /* Integer tensor cores take only "TN", with m, k and the leading dimensions multiples of 4. */
    const bool is_supported =
        operation->compute == CUBLAS_COMPUTE_32I
            ? a->type == CUDA_R_8I && d->type == CUDA_R_32I && a_turns && !b_turns &&
                  (d->rows | k | a->pitch | b->pitch | d->pitch) % 4 == 0
            : a->type <= CUDA_R_16F && (d->type == a->type || d->type == CUDA_R_32F);
    return is_supported && a->type == b->type ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

/* A matrix of a batch. */
char *member(const void *data, shim_layout of, int index) {
    return static_cast<char *>(const_cast<void *>(data)) + index * of->step * size_of(of->type);
}

bool is_usable(const void *data, shim_layout of, uint64_t promised_alignment) {
    const int64_t elements = (of->columns - 1) * of->pitch + of->rows;
    const auto least = (uint64_t)(of->type == CUDA_R_8I ? 4 : size_of(of->type));
    for (int i = 0; i < of->count; i++)
        if ((uintptr_t)member(data, of, i) % std::max(promised_alignment, least) ||
            !shim::is_on_device(member(data, of, i), (size_t)(elements * size_of(of->type))))
            return false;
    return true;
}

} // namespace

const char *cublasLtGetStatusString(cublasStatus_t status) {
    static const char *const words[] = {"success", "invalid value", "not supported"};
    return words[status];
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    *handle = new shim_blas;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescInit_internal(shim_operation operation, size_t /*size*/,
                                               cublasComputeType_t compute, cudaDataType scale) {
    *operation = {compute, {CUBLAS_OP_N, CUBLAS_OP_N}};
    return scale == (compute == CUBLAS_COMPUTE_32I ? CUDA_R_32I : CUDA_R_32F)
               ? CUBLAS_STATUS_SUCCESS
               : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(shim_operation operation,
                                              cublasLtMatmulDescAttributes_t which,
                                              const void *value, size_t size) {
    if (size != sizeof(int32_t))
        return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(&operation->transposes[which], value, size);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(shim_layout layout, size_t /*size*/,
                                                 cudaDataType type, uint64_t rows, uint64_t columns,
                                                 int64_t pitch) {
    *layout = {type, (int64_t)rows, (int64_t)columns, pitch, 1, 0};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(shim_layout layout,
                                                cublasLtMatrixLayoutAttribute_t which,
                                                const void *value, size_t size) {
    const bool is_count = which == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT;
    if (size != (is_count ? sizeof layout->count : sizeof layout->step))
        return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(is_count ? (void *)&layout->count : &layout->step, value, size);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(shim_preference preference, size_t /*size*/) {
    *preference = {{256, 256, 256, 256, 0, 7}};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(shim_preference preference,
                                                    cublasLtMatmulPreferenceAttributes_t which,
                                                    const void *value, size_t size) {
    if (size != (which == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4))
        return CUBLAS_STATUS_INVALID_VALUE;
    preference->value[which] = 0;
    memcpy(&preference->value[which], value, size);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, shim_operation operation,
                                              shim_layout a, shim_layout b, shim_layout /*c*/,
                                              shim_layout d, shim_preference preference,
                                              int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t *results,
                                              int *found) {
    results->algo = *preference;
    *found = 1;
    return check(operation, a, b, d);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, shim_operation operation,
                              const void *alpha, const void *a_data, shim_layout a,
                              const void *b_data, shim_layout b, const void *beta,
                              const void *c_data, shim_layout c, void *d_data, shim_layout d,
                              const cublasLtMatmulAlgo_t *algo, void *workspace,
                              size_t workspace_bytes, cudaStream_t /*stream*/) {
    if (const cublasStatus_t status = check(operation, a, b, d))
        return status;
    const uint64_t *needs = algo->value;
    if (!is_usable(a_data, a, needs[0]) || !is_usable(b_data, b, needs[1]) ||
        !is_usable(c_data, c, needs[2]) || !is_usable(d_data, d, needs[3]) ||
        workspace_bytes < needs[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES] ||
        (uintptr_t)workspace % 256 || !shim::is_on_device(workspace, workspace_bytes))
        return CUBLAS_STATUS_INVALID_VALUE;

    const shim::device_at_work reachable;
    const cudaDataType scale = operation->compute == CUBLAS_COMPUTE_32I ? CUDA_R_32I : CUDA_R_32F;
    const double times = read(alpha, scale, 0), keeps = read(beta, scale, 0);
    for (int at = 0; at < d->count; at++) {
        const auto rows = unpacked(member(a_data, a, at), a, !operation->transposes[0]);
        const auto columns = unpacked(member(b_data, b, at), b, operation->transposes[1]);
        const int64_t k = depth_of(operation, a);
        for (int64_t j = 0; j < d->columns; j++)
            for (int64_t i = 0; i < d->rows; i++) {
                const double *row = &rows[i * k];
                const double sum = std::transform_reduce(row, row + k, &columns[j * k], 0.0);
                const double old =
                    keeps != 0 ? keeps * read(member(c_data, c, at), c->type, j * c->pitch + i) : 0;
                write(member(d_data, d, at), d->type, j * d->pitch + i, times * sum + old);
            }
    }
    return CUBLAS_STATUS_SUCCESS;
}
