/* Moving a matrix of any layout into or out of the workspace. */
#ifndef OW_CUDA_COPY_CUH
#define OW_CUDA_COPY_CUH

#include "cuda/queue.cuh"

/* A row-major matrix whose rows lie `pitch` elements apart. */
inline ow_view ow_matrix_view(void *data, opw_dtype dtype, int64_t rows, int64_t columns,
                              int64_t pitch) {
    const int64_t size = ow_dtype_size(dtype);
    return {static_cast<char *>(data), dtype, 2, rows * columns, {rows, columns},
            {pitch * size, size}};
}

/* A tensor as [rows, last axis], if one stride steps through its rows; else the tensor itself. */
inline ow_view ow_as_matrix(const ow_view &tensor) {
    const int last = tensor.rank - 1;
    int64_t rows = 1, stride;
    if (!ow_view_merge_axes(&tensor, last, &stride))
        return tensor;
    for (int axis = 0; axis < last; axis++)
        rows *= tensor.shape[axis];
    return {tensor.data,
            tensor.dtype,
            2,
            tensor.numel,
            {rows, tensor.shape[last]},
            {stride, tensor.stride[last]}};
}

inline ow_view ow_transposed(const ow_view &matrix) {
    return {matrix.data,
            matrix.dtype,
            2,
            matrix.numel,
            {matrix.shape[1], matrix.shape[0]},
            {matrix.stride[1], matrix.stride[0]}};
}

/* Both views have one dtype, and are seen as [rows, last axis]. Where `to` is the larger, it gets
 * zeros. A refused run copies nothing. */
opw_status ow_copy_matrix(const ow_queue *queue, const ow_view &to, const ow_view &from);

#endif
