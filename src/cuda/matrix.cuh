/* A view [..., columns] as a matrix. Unlike ow_view_row it needs no division, which in a kernel
 * takes many instructions and registers. */
#ifndef OW_CUDA_MATRIX_CUH
#define OW_CUDA_MATRIX_CUH

#include "cuda/divisor.cuh"

struct ow_matrix {
    char *data;
    int64_t step; /* between columns, in bytes */
    int row_axes;
    int64_t strides[OPW_MAX_RANK];
    ow_divisor sizes[OPW_MAX_RANK];

    /* Rows count through the view's first `axes` axes. */
    static ow_matrix of(const ow_view &view, int axes, int64_t step) {
        ow_matrix it = {view.data, step, axes};
        for (int axis = 0; axis < axes; axis++) {
            it.strides[axis] = view.stride[axis];
            it.sizes[axis] = ow_max(view.shape[axis], 1);
        }
        return it;
    }

    static ow_matrix of(const ow_view &view) {
        return of(view, view.rank - 1, ow_view_column_stride(&view));
    }

    __device__ char *at(int64_t row, int64_t column) const {
        int64_t offset = column * step;
#pragma unroll 1
        for (int axis = row_axes - 1; axis > 0; axis--)
            offset += sizes[axis].split(row) * strides[axis];
        return data + offset + row * strides[0];
    }
};

#endif
