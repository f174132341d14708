#include "cuda/blas.cuh"

#include <cublasLt.h>
#include <dlfcn.h>

#include <mutex>

#include "cuda/copy.cuh"
#include "cuda/devices.cuh"

namespace {

/* ---- The library ----
 *
 * It is opened by its soname at first use, not linked. PyTorch brings a copy of its own, which only
 * works with its own cuBLAS; this way that copy is shared, whichever package is imported first.
 * The `_internal` functions are what the header's inline cublasLt...Init call. */

#define FOR_EACH_FUNCTION(DO)                                                                      \
    DO(cublasLtCreate)                                                                             \
    DO(cublasLtGetStatusString)                                                                    \
    DO(cublasLtMatmul)                                                                             \
    DO(cublasLtMatmulAlgoGetHeuristic)                                                             \
    DO(cublasLtMatmulDescInit_internal)                                                            \
    DO(cublasLtMatmulDescSetAttribute)                                                             \
    DO(cublasLtMatmulPreferenceInit_internal)                                                      \
    DO(cublasLtMatmulPreferenceSetAttribute)                                                       \
    DO(cublasLtMatrixLayoutInit_internal)                                                          \
    DO(cublasLtMatrixLayoutSetAttribute)

struct {
#define DECLARE(name) decltype(&::name) name;
    FOR_EACH_FUNCTION(DECLARE)
#undef DECLARE
} lt;

#define BLAS_TRY(op, function, ...)                                                                \
    do {                                                                                           \
        if (const cublasStatus_t status = lt.function(__VA_ARGS__))                                \
            return ow_fail(OPW_ERROR_CUDA, op, #function " failed: %s",                            \
                           lt.cublasLtGetStatusString(status));                                    \
    } while (0)

opw_status load(const char *op) {
    void *library = dlopen(OW_CUBLASLT_SONAME, RTLD_NOW);
#define FIND(name) &&(lt.name = reinterpret_cast<decltype(lt.name)>(dlsym(library, #name)))
    if (library FOR_EACH_FUNCTION(FIND))
        return OPW_OK;
#undef FIND
    return ow_fail(OPW_ERROR_CUDA, op, "cannot load cuBLASLt: %s", dlerror());
}

/* One for each device, which threads and streams may share. Kept until the process ends. */
opw_status handle_for(const ow_queue *queue, cublasLtHandle_t *handle) {
    static std::mutex lock;
    static bool is_loaded;
    static cublasLtHandle_t handles[OW_MAX_GPUS];
    const std::lock_guard held(lock);
    if (!handles[queue->device_id]) {
        const ow_outside_capture allowed;
        if (!is_loaded)
            OW_TRY(load(queue->op));
        is_loaded = true;
        BLAS_TRY(queue->op, cublasLtCreate, &handles[queue->device_id]);
    }
    *handle = handles[queue->device_id];
    return OPW_OK;
}

/* ---- Operands ---- */

/* cuBLAS's matrices are column-major. A row-major one is the transpose of what it sees. */
struct operand {
    const ow_view &view;
    bool is_row_major;
    int64_t inner, outer, pitch; /* in elements: cuBLAS's rows, columns and leading dimension */
    int32_t count;               /* of matrices in a batch */
    int64_t step;                /* bytes from one of them to the next */

    explicit operand(const ow_view &of, int32_t matrices = 1, int64_t apart = 0)
        : view(of), count(matrices), step(apart) {
        const int64_t size = ow_dtype_size(of.dtype);
        const bool rows_are_apart = of.shape[0] == 1 || of.stride[0] >= of.shape[1] * size;
        /* One column with gaps is many rows of one element, whatever its unused stride. */
        const bool is_one_column_with_gaps = of.shape[1] == 1 && of.stride[0] > size;
        is_row_major = rows_are_apart && (of.stride[1] == size || is_one_column_with_gaps);
        inner = of.shape[is_row_major];
        outer = of.shape[!is_row_major];
        const bool is_dense = inner == 1 || of.stride[is_row_major] == size;
        pitch = !is_dense ? 0 : outer == 1 ? inner : of.stride[!is_row_major] / size;
    }

    /* The largest power of two, up to 256, that divides the address of each column. */
    uint32_t alignment() const {
        const uintptr_t bits = (uintptr_t)view.data | (uintptr_t)step |
                               (uintptr_t)(pitch * ow_dtype_size(view.dtype)) | OW_GPU_ALIGNMENT;
        return (uint32_t)(bits & -bits);
    }
};

cudaDataType type_of(opw_dtype dtype) {
    switch (dtype) {
    case OPW_INT8: return CUDA_R_8I;
    case OPW_INT32: return CUDA_R_32I;
    case OPW_BFLOAT16: return CUDA_R_16BF;
    case OPW_FLOAT16: return CUDA_R_16F;
    default: return CUDA_R_32F;
    }
}

/* cuBLAS computes c^T = b^T . a^T, so its first operand is our b. c is row-major. */
struct product {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t first, second, result;
    cublasLtMatmulPreferenceOpaque_t wishes;

    opw_status describe(const ow_queue *queue, const operand &c, const operand &a,
                        const operand &b);
};

opw_status product::describe(const ow_queue *queue, const operand &c, const operand &a,
                             const operand &b) {
    const char *op = queue->op;
    const bool is_int8 = a.view.dtype == OPW_INT8;
    const auto lay_out = [&](cublasLtMatrixLayoutOpaque_t &layout, const operand &of) {
        BLAS_TRY(op, cublasLtMatrixLayoutInit_internal, &layout, sizeof layout,
                 type_of(of.view.dtype), (uint64_t)of.inner, (uint64_t)of.outer, of.pitch);
        if (of.count == 1)
            return OPW_OK;
        const int64_t step = of.step / ow_dtype_size(of.view.dtype);
        BLAS_TRY(op, cublasLtMatrixLayoutSetAttribute, &layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                 &of.count, sizeof of.count);
        BLAS_TRY(op, cublasLtMatrixLayoutSetAttribute, &layout,
                 CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &step, sizeof step);
        return OPW_OK;
    };
    const auto orient = [&](cublasLtMatmulDescAttributes_t which, const operand &of) {
        const int32_t turn = of.is_row_major ? CUBLAS_OP_N : CUBLAS_OP_T;
        BLAS_TRY(op, cublasLtMatmulDescSetAttribute, &operation, which, &turn, sizeof turn);
        return OPW_OK;
    };
    const auto wish = [&](cublasLtMatmulPreferenceAttributes_t which, auto value) {
        BLAS_TRY(op, cublasLtMatmulPreferenceSetAttribute, &wishes, which, &value, sizeof value);
        return OPW_OK;
    };
    BLAS_TRY(op, cublasLtMatmulDescInit_internal, &operation, sizeof operation,
             is_int8 ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F, is_int8 ? CUDA_R_32I : CUDA_R_32F);
    OW_TRY(orient(CUBLASLT_MATMUL_DESC_TRANSA, b));
    OW_TRY(orient(CUBLASLT_MATMUL_DESC_TRANSB, a));
    OW_TRY(lay_out(first, b));
    OW_TRY(lay_out(second, a));
    OW_TRY(lay_out(result, c));
    BLAS_TRY(op, cublasLtMatmulPreferenceInit_internal, &wishes, sizeof wishes);
    OW_TRY(wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                (uint64_t)ow_blas_workspace_bytes(queue->gpu)));
    /* Where k is split, the parts are added in a fixed order and before any narrowing. */
    OW_TRY(wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                (uint32_t)CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    OW_TRY(wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, b.alignment()));
    OW_TRY(wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, a.alignment()));
    OW_TRY(wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c.alignment()));
    return wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c.alignment());
}

opw_status multiply(const ow_queue *queue, const operand &c, const operand &a, const operand &b,
                    char *scratch, bool accumulates) {
    cublasLtHandle_t handle;
    product it;
    OW_TRY(handle_for(queue, &handle));
    OW_TRY(it.describe(queue, c, a, b));
    /* The choice depends on the addresses, which a plan lacks. cuBLAS caches it. */
    cublasLtMatmulHeuristicResult_t best;
    int found;
    BLAS_TRY(queue->op, cublasLtMatmulAlgoGetHeuristic, handle, &it.operation, &it.first,
             &it.second, &it.result, &it.result, &it.wishes, 1, &best, &found);
    if (!found)
        return ow_fail(OPW_ERROR_CUDA, queue->op, "cuBLASLt has no kernel for this product");

    const int32_t integers[] = {1, accumulates};
    const float reals[] = {1, accumulates ? 1.f : 0.f};
    const bool is_int8 = a.view.dtype == OPW_INT8;
    const void *alpha = is_int8 ? (const void *)&integers[0] : &reals[0];
    const void *beta = is_int8 ? (const void *)&integers[1] : &reals[1];
    BLAS_TRY(queue->op, cublasLtMatmul, handle, &it.operation, alpha, b.view.data, &it.first,
             a.view.data, &it.second, beta, c.view.data, &it.result, c.view.data, &it.result,
             &best.algo, scratch, (size_t)ow_blas_workspace_bytes(queue->gpu), queue->stream);
    return OPW_OK;
}

} // namespace

bool ow_blas_takes(const ow_view &matrix) {
    const operand it(matrix);
    return it.pitch >= it.inner && it.pitch <= INT32_MAX && it.outer <= INT32_MAX;
}

opw_status ow_blas_multiply(const ow_queue *queue, const ow_view &c, const ow_view &a,
                            const ow_view &b, char *scratch, bool accumulates) {
    if (operand(c).is_row_major)
        return multiply(queue, operand(c), operand(a), operand(b), scratch, accumulates);
    const ow_view c_t = ow_transposed(c), a_t = ow_transposed(a), b_t = ow_transposed(b);
    return multiply(queue, operand(c_t), operand(b_t), operand(a_t), scratch, accumulates);
}

opw_status ow_blas_multiply_pair(const ow_queue *queue, const ow_view (&c)[2], const ow_view &a,
                                 const ow_view (&b)[2], char *scratch, bool accumulates) {
    /* Hopper's tensor maps take only strides in [0, 2^40). */
    constexpr uint64_t STEP_LIMIT = UINT64_C(1) << 40;
    const int low = (uintptr_t)c[1].data < (uintptr_t)c[0].data;
    const auto step = [&](const ow_view *pair) -> uint64_t {
        return (uintptr_t)pair[1 - low].data - (uintptr_t)pair[low].data;
    };
    if (step(b) < STEP_LIMIT && step(c) < STEP_LIMIT && ow_view_same_layout(&b[0], &b[1]) &&
        ow_view_same_layout(&c[0], &c[1]))
        return multiply(queue, operand(c[low], 2, (int64_t)step(c)), operand(a, 2),
                        operand(b[low], 2, (int64_t)step(b)), scratch, accumulates);
    OW_TRY(ow_blas_multiply(queue, c[0], a, b[0], scratch, accumulates));
    return ow_blas_multiply(queue, c[1], a, b[1], scratch, accumulates);
}
