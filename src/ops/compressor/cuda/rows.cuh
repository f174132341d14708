/* Getting the compressor's operands to and from cuBLAS. */
#ifndef OW_OPS_COMPRESSOR_CUDA_ROWS_CUH
#define OW_OPS_COMPRESSOR_CUDA_ROWS_CUH

#include "cuda/blas.cuh"
#include "cuda/copy.cuh"
#include "ops/compressor/cuda/batch.cuh"

namespace ow_compress {

/* ---- Matrices ---- */

/* A tensor seen as [rows, last axis]. The result has rank 0 if cuBLAS cannot address it so. */
inline ow_view for_blas(const ow_view &tensor) {
    const ow_view matrix = ow_as_matrix(tensor);
    return matrix.rank == 2 && ow_blas_takes(matrix) ? matrix : ow_view{};
}

/* Part of a matrix: the items [first, first + count) of an axis. */
inline ow_view cut(ow_view matrix, int axis, int64_t first, int64_t count) {
    matrix.data += first * matrix.stride[axis];
    matrix.shape[axis] = count;
    matrix.numel = matrix.shape[0] * matrix.shape[1];
    return matrix;
}

/* A matrix in the workspace. Each row starts at a multiple of 16 bytes. */
inline ow_view take_matrix(ow_gpu_arena &arena, opw_dtype dtype, int64_t rows, int64_t columns) {
    const int64_t size = ow_dtype_size(dtype),
                  pitch = ow_round_up(columns, OW_WIDEST_ACCESS / size);
    return ow_matrix_view(arena.take<char>(ow_capped_product(rows, pitch * size)), dtype, rows,
                          columns, pitch);
}

inline opw_status clear(const ow_queue *queue, const ow_view &matrix) {
    return ow_copy_matrix(queue, matrix, cut(matrix, 0, 0, 0));
}

/* ow_blas_multiply, with empty axes too. */
opw_status multiply(const ow_queue *queue, const ow_view &c, const ow_view &a, const ow_view &b,
                    char *scratch, bool accumulates = false);

/* ---- Copies ---- */

/* The rows of a tensor [..., columns] from `first` on. */
struct rows_of {
    ow_view view;
    int64_t first = 0;
};

/* `from` has the dtype of `to`, or float32. Without it, nothing is copied. */
struct transfer {
    static constexpr int64_t UNMASKED = -1;
    rows_of to, from;
    int64_t count = 0;
    /* The row of x that the first row belongs to. Rows in no emitted window then become zeros. */
    int64_t masked_as = UNMASKED;
};

/* One launch for up to two transfers of the same dtypes. A refused run copies nothing. */
opw_status copy_rows(const ow_queue *queue, const batch &batch, const transfer &first,
                     const transfer &second = {});

/* Makes `stack` [wkv; wgate]. */
opw_status stack_weights(const ow_queue *queue, const batch &batch, const ow_view &stack,
                         const ow_view &wkv, const ow_view &wgate);

} // namespace ow_compress

#endif
