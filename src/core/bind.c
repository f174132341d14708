/* Arguments that are plainly the planned ones need no checks again. Any others go through all of
 * them, which either name the fault or find that they were only spelled differently. */
#include "core/bind.h"

#include "base/status.h"

/* ---- The same arguments ---- */

static bool is_same_tensor(const opw_tensor *given, const ow_view *planned, opw_device device) {
    if (given->dtype != planned->dtype || given->ndim != planned->rank ||
        !ow_same_device(given->device, device) || (given->ndim && !given->shape) ||
        given->byte_offset > OW_MAX_BYTES)
        return false;
    const int64_t size = ow_dtype_size(planned->dtype);
    int64_t dense = size;
    for (int axis = planned->rank - 1; axis >= 0; axis--) {
        const int64_t length = planned->shape[axis];
        int64_t stride = dense;
        if (given->shape[axis] != length)
            return false;
        if (length > 1 &&
            ((given->strides && __builtin_mul_overflow(given->strides[axis], size, &stride)) ||
             stride != planned->stride[axis]))
            return false;
        dense *= length;
    }
    return true;
}

static bool is_given_by_output(const ow_args *args, const ow_param *attr) {
    const ow_op *op = args->op;
    for (int i = op->info.input_count; i < ow_tensor_count(op); i++)
        if (op->params[i].dtype_like == attr && args->value[i].tensor)
            return true;
    return false;
}

/* An unset dtype is that of the output that it governs, which is compared as a tensor, or else the
 * default. */
static bool is_same_attr(const ow_args *args, const ow_param *attr, opw_value given,
                         opw_value was) {
    if (attr->info.kind == OPW_KIND_STRING)
        return given.string && strcmp(given.string, attr->info.choices[was.integer]) == 0;
    if (attr->info.kind == OPW_KIND_DTYPE)
        return given.dtype
                   ? given.dtype == was.dtype
                   : was.dtype == attr->info.default_value.dtype || is_given_by_output(args, attr);
    return given.integer == was.integer;
}

bool ow_bind_attrs_if_same(ow_call *call, const ow_call *planned, const ow_args *args) {
    const ow_op *op = planned->op;
    const int tensors = ow_tensor_count(op);
    for (int i = 0; i < op->info.attr_count; i++)
        if (!is_same_attr(args, &op->params[tensors + i], args->value[tensors + i],
                          planned->attr[i]))
            return false;
    ow_call_copy_attrs(call, planned);
    return args->threads >= 0;
}

bool ow_bind_tensors_if_same(ow_call *call, const ow_call *planned, const ow_args *args,
                             uint64_t tensors) {
    const ow_op *op = planned->op;
    OW_FOR_EACH_BIT (i, tensors & ((UINT64_C(1) << ow_tensor_count(op)) - 1)) {
        const opw_tensor *given = args->value[i].tensor;
        const ow_view *was = ow_call_tensor(planned, i);
        if (!given && !was)
            continue;
        /* The shapes that follow from a packed tensor lie in its data. */
        if (!given || !was || op->params[i].packed_only ||
            !is_same_tensor(given, was, planned->device))
            return false;
        call->tensor[i] = *was;
        call->tensor[i].data = ow_first_element(given);
    }
    return true;
}

/* ---- Others ---- */

static void add_view_or_absent(ow_text *text, const ow_view *view) {
    if (view)
        ow_text_add_view(text, view);
    else
        ow_text_add(text, "absent");
}

static opw_status check_as_planned(const ow_call *planned, const ow_call *call) {
    const ow_op *op = call->op;
    if (!ow_same_device(planned->device, call->device)) {
        ow_text text = ow_error_begin(op->info.name);
        ow_text_add(&text, "`plan` was made for ");
        ow_text_add_device(&text, planned->device);
        ow_text_add(&text, ", but the tensors are on ");
        ow_text_add_device(&text, call->device);
        return OPW_ERROR_DEVICE;
    }
    for (int i = 0; i < ow_tensor_count(op); i++) {
        const ow_view *was = ow_call_tensor(planned, i), *is = ow_call_tensor(call, i);
        if (was && is ? ow_view_same_layout(was, is) : was == is)
            continue;
        ow_text text = ow_error_begin(op->info.name);
        ow_text_add(&text, "`%s` was planned as ", op->params[i].info.name);
        add_view_or_absent(&text, was);
        ow_text_add(&text, " but is ");
        add_view_or_absent(&text, is);
        return OPW_ERROR_ARGUMENT;
    }
    for (int i = 0; i < op->info.attr_count; i++)
        if (planned->attr[i].integer != call->attr[i].integer)
            return ow_fail(OPW_ERROR_ARGUMENT, op->info.name, "`%s` is not what was planned",
                           op->params[ow_tensor_count(op) + i].info.name);
    return OPW_OK;
}

opw_status ow_bind(ow_call *call, const opw_plan *plan, const ow_args *args) {
    if (ow_bind_attrs_if_same(call, &plan->call, args) &&
        ow_bind_tensors_if_same(call, &plan->call, args, UINT64_MAX))
        return OPW_OK;
    OW_TRY(ow_call_init(call, args));
    return check_as_planned(&plan->call, call);
}
