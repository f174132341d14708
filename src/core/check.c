#include "core/check.h"

#include <inttypes.h>

#include "base/status.h"

/* ---- Dtypes ---- */

/* Of a tensor or a dtype attribute; 0 if the tensor is absent. */
static opw_dtype dtype_of(const ow_call *call, const ow_param *param) {
    const int index = ow_param_index(call->op, param), tensors = ow_tensor_count(call->op);
    if (index >= tensors)
        return call->attr[index - tensors].dtype;
    return ow_call_tensor(call, index) ? call->tensor[index].dtype : 0;
}

static opw_status check_dtype_allowed(const ow_op *op, const ow_param *param, opw_dtype dtype) {
    const opw_dtype *allowed = param->info.dtypes;
    if (ow_dtype_in(dtype, allowed))
        return OPW_OK;
    ow_text text = ow_error_begin(op->info.name);
    ow_text_add(&text, "`%s` must be ", param->info.name);
    ow_text_add_dtypes(&text, allowed);
    if (param->packed_by)
        ow_text_add(&text, " or the result of `%s`", param->packed_by);
    ow_text_add(&text, ", got ");
    ow_text_add_dtype(&text, dtype);
    return OPW_ERROR_TYPE;
}

static opw_status check_dtype(const ow_call *call, const ow_param *param, opw_dtype dtype) {
    const ow_param *model = param->dtype_like;
    if (!model)
        return check_dtype_allowed(call->op, param, dtype);
    if (!dtype_of(call, model))
        return ow_fail(OPW_ERROR_TYPE, call->op->info.name, "`%s` needs `%s`, which is missing",
                       param->info.name, model->info.name);
    if (dtype == dtype_of(call, model))
        return OPW_OK;
    ow_text text = ow_error_begin(call->op->info.name);
    ow_text_add(&text, "`%s` must be %s like `%s`, got ", param->info.name,
                opw_dtype_name(dtype_of(call, model)), model->info.name);
    ow_text_add_dtype(&text, dtype);
    return OPW_ERROR_TYPE;
}

/* ---- Attributes ---- */

/* An unset dtype is that of the output it governs, if the caller gave that, else the default. */
static opw_status take_dtype(const ow_args *args, const ow_param *param, opw_value *value) {
    const ow_op *op = args->op;
    opw_dtype dtype = value->dtype;
    for (int i = op->info.input_count; !dtype && i < ow_tensor_count(op); i++)
        if (op->params[i].dtype_like == param && args->value[i].tensor) {
            dtype = args->value[i].tensor->dtype;
            OW_TRY(check_dtype_allowed(op, &op->params[i], dtype));
        }
    value->integer = 0;
    value->dtype = dtype ? dtype : param->info.default_value.dtype;
    return check_dtype_allowed(op, param, value->dtype);
}

static opw_status take_choice(const ow_op *op, const ow_param *param, opw_value *value) {
    const char *const *choices = param->info.choices;
    for (int i = 0; value->string && choices[i]; i++)
        if (strcmp(value->string, choices[i]) == 0) {
            value->integer = i;
            return OPW_OK;
        }
    ow_text text = ow_error_begin(op->info.name);
    ow_text_add(&text, "`%s` must be ", param->info.name);
    for (int i = 0; choices[i]; i++)
        ow_text_add_choice(&text, choices[i], i, !choices[i + 1]);
    if (value->string)
        ow_text_add(&text, ", got \"%.64s\"", value->string);
    else
        ow_text_add(&text, ", got NULL");
    return OPW_ERROR_ARGUMENT;
}

static opw_status check_range(const ow_op *op, const ow_param *param, double value) {
    if (value >= param->min && value <= param->max)
        return OPW_OK;
    if (value != value)
        return ow_fail(OPW_ERROR_ARGUMENT, op->info.name, "`%s` is NaN", param->info.name);
    const bool is_low = value < param->min;
    return ow_fail(OPW_ERROR_ARGUMENT, op->info.name, "`%s` must be at %s %.15g, got %.15g",
                   param->info.name, is_low ? "least" : "most", is_low ? param->min : param->max,
                   value);
}

static opw_status take_attr(ow_call *call, const ow_args *args, int index) {
    const ow_op *op = call->op;
    const ow_param *param = &op->params[index];
    opw_value *value = &call->attr[index - ow_tensor_count(op)];
    *value = args->value[index];
    switch (param->info.kind) {
    case OPW_KIND_INT: return check_range(op, param, (double)value->integer);
    case OPW_KIND_FLOAT: return check_range(op, param, value->real);
    case OPW_KIND_STRING: return take_choice(op, param, value);
    case OPW_KIND_DTYPE: return take_dtype(args, param, value);
    default: value->integer = value->integer != 0; return OPW_OK;
    }
}

/* ---- Devices ---- */

/* The first tensor gives the call its device, and the others must be there too. */
static opw_status take_device(ow_call *call, const char *name, opw_device device) {
    const ow_op *op = call->op;
    const uint32_t type = (uint32_t)device.device_type;
    if (type == OPW_DEVICE_CPU)
        device.device_id = 0;
    if (!call->present)
        call->device = device;
    const bool has_back_end = type < 32 && op->info.devices >> type & 1;
    if (has_back_end && ow_same_device(device, call->device))
        return OPW_OK;

    ow_text text = ow_error_begin(op->info.name);
    ow_text_add(&text, "`%s` must be on ", name);
    if (has_back_end) {
        ow_text_add_device(&text, call->device);
        ow_text_add(&text, " like `%s`", op->params[__builtin_ctzll(call->present)].info.name);
    } else {
        ow_text_add(&text, "the CPU%s", op->info.devices >> OPW_DEVICE_CUDA ? " or on CUDA" : "");
    }
    ow_text_add(&text, ", got ");
    ow_text_add_device(&text, device);
    if (!has_back_end && type == OPW_DEVICE_CUDA)
        ow_text_add(&text, "; this op has no CUDA back end");
    return OPW_ERROR_DEVICE;
}

/* ---- Tensors ---- */

static opw_status take_tensor(ow_call *call, const ow_args *args, int index) {
    const ow_param *param = &call->op->params[index];
    const char *op = call->op->info.name, *name = param->info.name;
    if (!args->value[index].tensor)
        return ow_param_is(param, OPW_PARAM_OPTIONAL)
                   ? OPW_OK
                   : ow_fail(OPW_ERROR_TYPE, op, "`%s` is missing", name);

    ow_view *view = &call->tensor[index];
    OW_TRY(take_device(call, name, args->value[index].tensor->device));
    OW_TRY(ow_view_init(view, args->value[index].tensor, op, name));
    call->present |= UINT64_C(1) << index;
    if (param->packed_by && ow_is_packed(view))
        return OPW_OK;
    if (args->is_wide && view->dtype == OPW_FLOAT64 && ow_dtype_is_float(param->info.dtypes[0]))
        return OPW_OK;
    if (!param->packed_only)
        return check_dtype(call, param, view->dtype);
    ow_text text = ow_error_begin(op);
    ow_text_add(&text, "`%s` must be the result of `%s`, a uint8 vector, got ", name,
                param->packed_by);
    ow_text_add_view(&text, view);
    return OPW_ERROR_TYPE;
}

opw_status ow_call_take_inputs(ow_call *call, const ow_args *args, ow_shapes *shapes) {
    const ow_op *op = call->op = args->op;
    call->present = 0;
    if (args->threads < 0)
        return ow_fail(OPW_ERROR_ARGUMENT, op->info.name,
                       "`threads` must be at least 0, got %" PRId64, args->threads);
    for (int i = ow_tensor_count(op); i < ow_param_count(op); i++)
        OW_TRY(take_attr(call, args, i));
    for (int i = 0; i < op->info.input_count; i++)
        OW_TRY(take_tensor(call, args, i));
    call->dtype = dtype_of(call, op->data_type);
    shapes->is_symbolic = args->is_symbolic;
    OW_TRY(ow_shapes_infer(shapes, call));
    for (int i = 0; i < op->info.output_count; i++) {
        const ow_param *param = &op->params[op->info.input_count + i];
        const opw_dtype dtype =
            param->dtype_like ? dtype_of(call, param->dtype_like) : param->info.dtypes[0];
        shapes->output[i].dtype = args->is_wide && ow_dtype_is_float(dtype) ? OPW_FLOAT64 : dtype;
    }
    return OPW_OK;
}

opw_status ow_call_take_outputs(ow_call *call, const ow_args *args, const ow_shapes *shapes) {
    const ow_op *op = call->op;
    for (int i = op->info.input_count; i < ow_tensor_count(op); i++) {
        OW_TRY(take_tensor(call, args, i));
        const ow_view *view = ow_call_tensor(call, i);
        const opw_shape want = ow_shapes_output(shapes, i - op->info.input_count);
        if (view && !ow_view_has_shape(view, want.ndim, want.dims)) {
            ow_text text = ow_error_begin(op->info.name);
            ow_text_add(&text, "`%s` must have shape ", op->params[i].info.name);
            ow_text_add_dims(&text, want.ndim, want.dims);
            ow_text_add(&text, ", got ");
            ow_text_add_dims(&text, view->rank, view->shape);
            return OPW_ERROR_ARGUMENT;
        }
    }
    return OPW_OK;
}

opw_status ow_call_init(ow_call *call, const ow_args *args) {
    ow_shapes shapes;
    OW_TRY(ow_call_take_inputs(call, args, &shapes));
    return ow_call_take_outputs(call, args, &shapes);
}
