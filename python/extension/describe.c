/* The op table and shape inference as plain Python values. */
#include "native.h"
#include "problem/test_data.h"

static PyObject *string_at(const void *strings, int i) {
    return PyUnicode_FromString(((const char *const *)strings)[i]);
}

static PyObject *tuple_of_strings(const char *const *strings) {
    int count = 0;
    while (strings && strings[count])
        count++;
    return tuple_of((const void *)strings, count, string_at);
}

static PyObject *flag(bool value) {
    return value ? Py_True : Py_False;
}

/* ---- The table ---- */

static PyObject *dtype_at(const void *dtypes, int i) {
    return PyUnicode_FromString(opw_dtype_name(((const opw_dtype *)dtypes)[i]));
}

static PyObject *symbol_at(const void *symbols, int i) {
    return PyUnicode_FromString(((const ow_symbol *)symbols)[i].name);
}

static PyObject *default_of(const opw_param_info *param) {
    const opw_value value = param->default_value;
    switch (param->flags & OPW_PARAM_OPTIONAL ? param->kind : OPW_KIND_TENSOR) {
    case OPW_KIND_INT: return PyLong_FromLongLong(value.integer);
    case OPW_KIND_FLOAT: return PyFloat_FromDouble(value.real);
    case OPW_KIND_BOOL: return PyBool_FromLong(value.integer);
    case OPW_KIND_STRING: return PyUnicode_FromString(value.string);
    case OPW_KIND_DTYPE: return dtype_at(&value.dtype, 0);
    default: return Py_NewRef(Py_None);
    }
}

static const char *name_of(const ow_param *param) {
    return param ? param->info.name : NULL;
}

static PyObject *param_at(const void *params, int i) {
    static const char *const kinds[] = {"tensor", "int", "float", "bool", "string", "dtype"};
    const ow_param *param = (const ow_param *)params + i;
    const opw_param_info *info = &param->info;
    int dtypes = 0;
    while (info->dtypes && info->dtypes[dtypes])
        dtypes++;
    // clang-format off
    return Py_BuildValue("{ss sz ss ss sN sN sN sz sz sz sz sz sz sz sd si sO sO sO sO sO sO sO sO sO}",
        "name", info->name,
        "legacy_name", info->legacy_name,
        "doc", info->doc,
        "kind", kinds[info->kind],
        "dtypes", tuple_of(info->dtypes, dtypes, dtype_at),
        "choices", tuple_of_strings(info->choices),
        "default", default_of(info),
        "pattern", param->pattern ? param->pattern->text : NULL,
        "shape_like", name_of(param->shape_like),
        "dtype_like", name_of(param->dtype_like),
        "gradient_of", param->gradient_of,
        "may_alias", name_of(param->may_alias),
        "when", param->when,
        "pair", param->pair,
        "tolerance", tensor_test_data_of(param)->tolerance,
        "roundings", tensor_test_data_of(param)->roundings,
        "packable", flag(param->packed_by),
        "packed_only", flag(param->packed_only),
        "optional", flag(ow_param_is(param, OPW_PARAM_OPTIONAL)),
        "in_place", flag(ow_param_is(param, OPW_PARAM_IN_PLACE)),
        "intermediate", flag(ow_param_is(param, OPW_PARAM_INTERMEDIATE)),
        "shape_only", flag(ow_param_is(param, OPW_PARAM_SHAPE_ONLY)),
        "keeps_layout", flag(param->keeps_layout),
        "takes_none", flag(param->takes_none),
        "autocasts", flag(param->autocasts));
    // clang-format on
}

static PyObject *argument_name_at(const void *op, int i) {
    const ow_op *entry = op;
    return PyUnicode_FromString(entry->params[entry->call_order[i]].info.name);
}

static PyObject *op_entry_at(const void *registry, int i) {
    const ow_op *op = ((const ow_op *const *)registry)[i];
    const opw_op_info *info = &op->info;
    const op_test_data *bench = test_data_of(op);
    // clang-format off
    return Py_BuildValue("{ss sz ss ss ss sz sO ss sN sN sN sN sN sN sN ss sN sN sz ss}",
        "name", info->name,
        "legacy_name", info->legacy_name,
        "family", info->family,
        "signature", info->signature,
        "doc", info->doc,
        "backward", info->backward,
        "runs_on_cuda", flag(info->devices >> OPW_DEVICE_CUDA & 1),
        "data_type", name_of(op->data_type),
        "inputs", tuple_of(op->params, info->input_count, param_at),
        "outputs", tuple_of(op->params + info->input_count, info->output_count, param_at),
        "attrs", tuple_of(op->params + ow_tensor_count(op), info->attr_count, param_at),
        "call_order", tuple_of(op, info->input_count + info->attr_count, argument_name_at),
        "ignored_attrs", tuple_of_strings(op->ignored_legacy_attrs),
        "symbols", tuple_of(op->symbols, op->symbol_count, symbol_at),
        "numbers", tuple_of_strings(bench->numbers),
        "case", bench->case_sizes ? bench->case_sizes : bench->small ? bench->small : *bench->cases,
        "scenarios", tuple_of_strings(bench->scenarios),
        "variants", tuple_of_strings(bench->variants),
        "timed", bench->timed,
        "data", bench->data ? bench->data : "{}");
    // clang-format on
}

PyObject *native_describe(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    int count = 0;
    while (ow_registry[count])
        count++;
    return tuple_of((const void *)ow_registry, count, op_entry_at);
}

/* ---- Inference ---- */

static PyObject *dim_at(const void *dims, int i) {
    static const char *const origins[] = {"constant", "input", "step", "data"};
    const ow_dim dim = ((const ow_dim *)dims)[i];
    return Py_BuildValue("Lsii", (long long)dim.size, origins[dim.origin], dim.index, dim.axis);
}

static PyObject *step_at(const void *steps, int i) {
    static const char *const operators[] = {"+", "*", "//", "min"};
    const ow_dim_step *step = (const ow_dim_step *)steps + i;
    return Py_BuildValue("sNN", operators[step->operation], dim_at(&step->left, 0),
                         dim_at(&step->right, 0));
}

static PyObject *output_at(const void *outputs, int i) {
    const ow_inferred *output = (const ow_inferred *)outputs + i;
    return Py_BuildValue("zN", opw_dtype_name(output->dtype),
                         tuple_of(output->dims, output->rank, dim_at));
}

/* A tensor without data, from (dtype, shape), with the index of a CUDA device after them if it is
 * on one. */
static int take_spec(opw_tensor *tensor, int64_t *shape, PyObject *given, const ow_op *op,
                     const ow_param *param) {
    PyObject *dtype, *sizes;
    int gpu = -1;
    if (!PyArg_ParseTuple(given, "OO!|i", &dtype, &PyTuple_Type, &sizes, &gpu))
        return -1;
    *tensor = opw_dense_tensor(NULL, 0, (int32_t)PyTuple_Size(sizes), shape);
    if (gpu >= 0)
        tensor->device = (opw_device){OPW_DEVICE_CUDA, gpu};
    for (int axis = 0; axis < tensor->ndim && axis < OPW_MAX_RANK; axis++) {
        shape[axis] = PyNumber_AsSsize_t(PyTuple_GetItem(sizes, axis), PyExc_ValueError);
        if (PyErr_Occurred())
            return -1;
    }
    return take_dtype(&tensor->dtype, dtype, op, param);
}

PyObject *native_infer(PyObject *module, PyObject *const *values, Py_ssize_t count) {
    (void)module;
    const ow_op *op = count > 0 ? op_at(values[0]) : NULL;
    if (!op || count != 1 + op->info.input_count + op->info.attr_count)
        return PyErr_Format(PyExc_TypeError, "expected an op, its inputs and its attributes");
    ow_args args;
    opw_tensor tensors[OW_MAX_TENSORS];
    int64_t sizes[OW_MAX_TENSORS][OPW_MAX_RANK];
    ow_args_init(&args, op);
    args.is_symbolic = true;
    for (int i = 0; i < op->info.input_count; i++) {
        if (values[1 + i] == Py_None)
            continue;
        if (take_spec(&tensors[i], sizes[i], values[1 + i], op, &op->params[i]) < 0)
            return NULL;
        args.value[i].tensor = &tensors[i];
    }
    ow_call call;
    ow_shapes shapes;
    if (take_attrs(&args, values + 1 + op->info.input_count) < 0 ||
        raise_on(ow_call_take_inputs(&call, &args, &shapes)) < 0)
        return NULL;
    return Py_BuildValue("NNd", tuple_of(shapes.output, op->info.output_count, output_at),
                         tuple_of(shapes.step, shapes.step_count, step_at),
                         op->operations ? op->operations(&call) : 0.0);
}
