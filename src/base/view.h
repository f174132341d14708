/* A checked tensor as the ops see it. */
#ifndef OW_BASE_VIEW_H
#define OW_BASE_VIEW_H

#include "base/dtype.h"

/* No tensor spans more bytes than this, so sums of a few offsets cannot overflow. */
#define OW_MAX_BYTES (INT64_C(1) << 56)

typedef struct ow_view {
    char *data; /* the first element, at any alignment */
    opw_dtype dtype;
    int rank;
    int64_t numel;
    int64_t shape[OPW_MAX_RANK];
    /* In bytes. A stride that is never taken (its axis has size 1, or the tensor is empty) is
     * replaced by the one that a dense tensor would have. */
    int64_t stride[OPW_MAX_RANK];
} ow_view;

/* Stands for NULL data, to which C lets nothing be added, not even 0. */
extern char ow_no_data[1];

static inline bool ow_view_has_data(const ow_view *view) {
    return view->data != ow_no_data;
}

static inline char *ow_first_element(const opw_tensor *tensor) {
    return tensor->data ? (char *)tensor->data + tensor->byte_offset : ow_no_data;
}

/* Checks all of a tensor but its data pointer and its device. `op` and `name` are for the message.
 */
opw_status ow_view_init(ow_view *view, const opw_tensor *tensor, const char *op, const char *name);

/* The byte offset of item `index` when axes [0, axes) are counted through in row-major order. */
OW_HOST_DEVICE int64_t ow_view_offset(const ow_view *view, int axes, int64_t index) {
    if (axes == 0)
        return 0;
    int64_t offset = 0;
    for (int axis = axes - 1; axis > 0; axis--) {
        offset += index % view->shape[axis] * view->stride[axis];
        index /= view->shape[axis];
    }
    return offset + index * view->stride[0];
}

/* Element `index` in row-major order. */
OW_HOST_DEVICE char *ow_view_element(const ow_view *view, int64_t index) {
    return view->data + ow_view_offset(view, view->rank, index);
}

/* The value of an int32 or int64 element. */
static inline int64_t ow_load_index(const char *from, opw_dtype dtype) {
    int32_t narrow;
    int64_t wide;
    if (dtype == OPW_INT32)
        return memcpy(&narrow, from, sizeof narrow), narrow;
    return memcpy(&wide, from, sizeof wide), wide;
}

static inline int64_t ow_view_index(const ow_view *view, int64_t index) {
    return ow_load_index(ow_view_element(view, index), view->dtype);
}

/* A tensor [..., columns] seen as a matrix. */
OW_HOST_DEVICE char *ow_view_row(const ow_view *view, int64_t row) {
    return view->data + ow_view_offset(view, view->rank - 1, row);
}

OW_HOST_DEVICE int64_t ow_view_column_stride(const ow_view *view) {
    return view->stride[view->rank - 1];
}

static inline bool ow_view_rows_are_dense(const ow_view *view) {
    return ow_view_column_stride(view) == ow_dtype_size(view->dtype);
}

static inline int64_t ow_view_bytes(const ow_view *view) {
    return view->numel * ow_dtype_size(view->dtype);
}

static inline bool ow_view_has_shape(const ow_view *view, int rank, const int64_t *shape) {
    return view->rank == rank && memcmp(view->shape, shape, (size_t)rank * sizeof *shape) == 0;
}

/* Whether one stride steps through axes [0, axes) in row-major order. */
bool ow_view_merge_axes(const ow_view *view, int axes, int64_t *stride);

/* Row-major, without gaps. */
static inline bool ow_view_is_dense(const ow_view *view) {
    int64_t stride;
    return ow_view_merge_axes(view, view->rank, &stride) && stride == ow_dtype_size(view->dtype);
}

/* Equal in dtype, shape and strides. */
bool ow_view_same_layout(const ow_view *a, const ow_view *b);

/* Element i of `total`, which may be NULL, becomes the sum of parts[p * stride + i] over p. */
void ow_view_sum_parts(const ow_view *total, const double *parts, int64_t count, int64_t stride);

/* Copies `count` elements of `size` bytes (1, 2, 4 or 8). Strides are in bytes. */
void ow_copy_strided(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                     int64_t count, int64_t size);

#endif
