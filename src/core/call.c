#include "core/call.h"

#include <inttypes.h>

#include <opwright/program.h>

void ow_text_add_device(ow_text *text, opw_device device) {
    switch (device.device_type) {
    case OPW_DEVICE_CPU: ow_text_add(text, "the CPU"); break;
    case OPW_DEVICE_PROGRAM: ow_text_add(text, "a program's tensor"); break;
    case OPW_DEVICE_CUDA: ow_text_add(text, "cuda:%" PRId32, device.device_id); break;
    default: ow_text_add(text, "device type %" PRId32, device.device_type); break;
    }
}

void ow_text_add_view(ow_text *text, const ow_view *view) {
    ow_text_add_dtype(text, view->dtype);
    ow_text_add_dims(text, view->rank, view->shape);
    int64_t strides[OPW_MAX_RANK], dense = 1;
    bool is_dense = true;
    for (int axis = view->rank - 1; axis >= 0; axis--) {
        strides[axis] = view->stride[axis] / ow_max(ow_dtype_size(view->dtype), 1);
        is_dense &= strides[axis] == dense;
        dense *= ow_max(view->shape[axis], 1);
    }
    if (!is_dense) {
        ow_text_add(text, ":");
        ow_text_add_dims(text, view->rank, strides);
    }
}

static void add_attr(ow_text *text, const opw_param_info *attr, opw_value value) {
    switch (attr->kind) {
    case OPW_KIND_INT: ow_text_add(text, "%" PRId64, value.integer); break;
    case OPW_KIND_FLOAT: ow_text_add(text, "%.17g", value.real); break;
    case OPW_KIND_BOOL: ow_text_add(text, "%s", value.integer ? "true" : "false"); break;
    case OPW_KIND_STRING: ow_text_add(text, "%s", attr->choices[value.integer]); break;
    default: ow_text_add_dtype(text, value.dtype); break;
    }
}

static void add_indices(ow_text *text, const ow_view *view) {
    if ((view->dtype != OPW_INT32 && view->dtype != OPW_INT64) || !ow_view_has_data(view) ||
        !view->numel || view->numel > OW_TRACED_VALUES)
        return;
    for (int64_t i = 0; i < view->numel; i++)
        ow_text_add(text, "%c%" PRId64, i ? ',' : '{', ow_view_index(view, i));
    ow_text_add(text, "}");
}

void ow_text_add_call(ow_text *text, const ow_call *call) {
    const ow_op *op = call->op;
    const int tensors = ow_tensor_count(op);
    ow_text_add(text, "%s", op->info.name);
    for (int i = 0; i < ow_param_count(op); i++) {
        if (i < op->info.input_count && !ow_call_tensor(call, i))
            continue;
        ow_text_add(text, " %s=", op->params[i].info.name);
        if (i >= tensors)
            add_attr(text, &op->params[i].info, call->attr[i - tensors]);
        else if (ow_call_tensor(call, i))
            ow_text_add_view(text, &call->tensor[i]);
        else
            ow_text_add(text, "none");
        if (i < op->info.input_count && !ow_param_is(&op->params[i], OPW_PARAM_SHAPE_ONLY) &&
            !ow_call_is_cuda(call))
            add_indices(text, &call->tensor[i]);
    }
    if (op->describe)
        op->describe(call, text);
}
