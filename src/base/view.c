#include "base/view.h"

#include <inttypes.h>

#include "base/half.h"
#include "base/status.h"

char ow_no_data[1];

/* *product *= factor, unless the result leaves [-OW_MAX_BYTES, OW_MAX_BYTES]. */
static bool multiply_within_limit(int64_t *product, int64_t factor) {
    return !__builtin_mul_overflow(*product, factor, product) && *product <= OW_MAX_BYTES &&
           *product >= -OW_MAX_BYTES;
}

static opw_status fail_on_shape(const opw_tensor *tensor, const char *op, const char *name,
                                const char *fault) {
    ow_text text = ow_error_begin(op);
    ow_text_add(&text, "`%s` %s: shape ", name, fault);
    ow_text_add_dims(&text, tensor->ndim, tensor->shape);
    if (tensor->strides) {
        ow_text_add(&text, ", strides ");
        ow_text_add_dims(&text, tensor->ndim, tensor->strides);
    }
    return OPW_ERROR_ARGUMENT;
}

static bool set_strides(ow_view *view, const int64_t *strides, int64_t element_size) {
    int64_t dense = element_size, span = 0;
    for (int axis = view->rank - 1; axis >= 0; axis--) {
        view->stride[axis] = dense;
        if (strides && view->shape[axis] > 1) {
            int64_t stride = element_size, reach = view->shape[axis] - 1;
            if (!multiply_within_limit(&stride, strides[axis]) ||
                !multiply_within_limit(&reach, stride))
                return false;
            view->stride[axis] = stride;
            span += ow_abs(reach);
        }
        dense *= ow_max(view->shape[axis], 1);
    }
    return span <= OW_MAX_BYTES;
}

opw_status ow_view_init(ow_view *view, const opw_tensor *tensor, const char *op, const char *name) {
    if (tensor->ndim < 0 || tensor->ndim > OPW_MAX_RANK)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`%s` must have 0 to %d axes, got %" PRId32, name,
                       OPW_MAX_RANK, tensor->ndim);
    if (tensor->ndim > 0 && !tensor->shape)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`%s` has %" PRId32 " axes but its shape is NULL",
                       name, tensor->ndim);
    if (tensor->byte_offset > OW_MAX_BYTES)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`%s` has a byte offset past 2^56: %" PRIu64, name,
                       tensor->byte_offset);

    view->data = ow_first_element(tensor);
    view->dtype = tensor->dtype;
    view->rank = tensor->ndim;
    view->numel = 1;
    const int64_t element_size = ow_max(ow_dtype_size(tensor->dtype), 1);
    int64_t bytes = element_size;
    for (int axis = 0; axis < view->rank; axis++) {
        const int64_t size = view->shape[axis] = tensor->shape[axis];
        if (size < 0)
            return fail_on_shape(tensor, op, name, "has a negative size");
        if (!multiply_within_limit(&bytes, ow_max(size, 1)))
            return fail_on_shape(tensor, op, name, "is larger than 2^56 bytes");
        view->numel *= size;
    }
    if (!set_strides(view, view->numel ? tensor->strides : NULL, element_size))
        return fail_on_shape(tensor, op, name, "spans more than 2^56 bytes");
    return OPW_OK;
}

bool ow_view_merge_axes(const ow_view *view, int axes, int64_t *stride) {
    int64_t count = 1;
    *stride = axes ? view->stride[axes - 1] : ow_dtype_size(view->dtype);
    for (int axis = axes - 1; axis >= 0 && view->numel; axis--) {
        if (count == 1 && view->shape[axis] > 1)
            *stride = view->stride[axis];
        else if (view->shape[axis] > 1 && view->stride[axis] != *stride * count)
            return false;
        count *= view->shape[axis];
    }
    return true;
}

bool ow_view_same_layout(const ow_view *a, const ow_view *b) {
    if (a->dtype != b->dtype || a->rank != b->rank)
        return false;
    for (int axis = 0; axis < a->rank; axis++)
        if (a->shape[axis] != b->shape[axis] || a->stride[axis] != b->stride[axis])
            return false;
    return true;
}

OW_INLINE void copy_each(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                         int64_t count, size_t size) {
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_stride, from + i * from_stride, size);
}

void ow_copy_strided(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                     int64_t count, int64_t size) {
    if (count > 0 && to_stride == size && from_stride == size) {
        memcpy(to, from, (size_t)(count * size));
        return;
    }
    switch (size) {
    case 1: copy_each(to, to_stride, from, from_stride, count, 1); break;
    case 2: copy_each(to, to_stride, from, from_stride, count, 2); break;
    case 4: copy_each(to, to_stride, from, from_stride, count, 4); break;
    default: copy_each(to, to_stride, from, from_stride, count, 8); break;
    }
}

void ow_view_sum_parts(const ow_view *total, const double *parts, int64_t count, int64_t stride) {
    enum { RUN = 512 };
    for (int64_t first = 0; total && first < total->numel; first += RUN) {
        const int64_t length = ow_min(RUN, total->numel - first);
        double sums[RUN] = {0};
        for (int64_t part = 0; part < count; part++)
            for (int64_t i = 0; i < length; i++)
                sums[i] += parts[part * stride + first + i];
        for (int64_t i = 0; i < length; i++)
            ow_store_f32(ow_view_element(total, first + i), total->dtype, (float)sums[i]);
    }
}
