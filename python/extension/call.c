/* One call from Python: borrow the inputs, infer and allocate the outputs, run without the GIL. */
#include "native.h"

#include "core/progress.h"
#include "machine/os.h"

typedef enum entry {
    PUBLIC,    /* opwright.<op>, which leaves to torch's dispatcher what needs it */
    KERNEL,    /* under the dispatcher: all outputs are results */
    REFERENCE, /* opwright.reference.<op> */
    GOLDEN     /* the reference with all outputs, as float64 */
} entry;

typedef struct request {
    entry way;
    const ow_op *op;
    PyObject *const *values; /* the inputs, then the attributes */
    PyObject *out, *mask;
    ow_progress *progress;
    bool keeps_layouts, returns_all;
    uint64_t held; /* a bit per borrowed tensor */
    borrowed tensor[OW_MAX_TENSORS];
    ow_args args;
    ow_shapes shapes;
    opw_plan plan;
} request;

static bool holds(const request *call, int index) {
    return call->held >> index & 1;
}

static int hold(request *call, int index, PyObject *object, bool is_fresh) {
    call->held |= UINT64_C(1) << index;
    call->args.value[index].tensor = &call->tensor[index].tensor;
    return borrow(&call->tensor[index], object, call->op, &call->op->params[index], is_fresh);
}

/* ---- Whether torch's dispatcher must see the call ---- */

static int call_for_truth(PyObject *function) {
    return truth_of(PyObject_CallNoArgs(function));
}

static int a_mode_is_active(bool autocasts) {
    int is_active = autocasts ? call_for_truth(torch.is_autocasting) : 0;
    for (Py_ssize_t i = PyTuple_Size(torch.interceptors) - 1; !is_active && i >= 0; i--)
        is_active = call_for_truth(PyTuple_GetItem(torch.interceptors, i));
    if (is_active)
        return is_active;
    PyObject *level = PyObject_GetAttr(torch.forward_ad, names.current_level);
    if (!level)
        return -1;
    is_active = PyLong_AsLong(level) >= 0;
    Py_DECREF(level);
    return is_active;
}

static int needs_dispatcher(const request *call) {
    const ow_op *op = call->op;
    bool has_tensors = false, autocasts = false;
    int grad_is_enabled = -2; /* not asked yet */
    for (int i = 0; i <= op->info.input_count; i++) {
        PyObject *value = i < op->info.input_count ? call->values[i] : call->out;
        if (!is_torch_tensor(value))
            continue;
        const PyObject *type = (PyObject *)Py_TYPE(value);
        if (type != torch.tensor_type && type != torch.parameter_type)
            return 1;
        has_tensors = true;
        autocasts |= op->params[i].autocasts;
        int wants_grad =
            grad_is_enabled ? truth_of(PyObject_GetAttr(value, names.requires_grad)) : 0;
        if (wants_grad > 0)
            wants_grad = grad_is_enabled = call_for_truth(torch.is_grad_enabled);
        if (wants_grad)
            return wants_grad;
    }
    return has_tensors ? a_mode_is_active(autocasts && call->out == Py_None) : 0;
}

static PyObject *call_with(PyObject *function, PyObject *const *values, Py_ssize_t count) {
    PyObject *tuple = PyTuple_New(count);
    if (!tuple)
        return NULL;
    for (Py_ssize_t i = 0; i < count; i++)
        PyTuple_SetItem(tuple, i, Py_NewRef(values[i]));
    PyObject *result = PyObject_CallObject(function, tuple);
    Py_DECREF(tuple);
    return result;
}

/* ---- Outputs ---- */

static bool is_result(const request *call, int index) {
    return call->returns_all || !ow_param_is(&call->op->params[index], OPW_PARAM_INTERMEDIATE);
}

static int count_results(const request *call) {
    int count = 0;
    for (int i = call->op->info.input_count; i < ow_tensor_count(call->op); i++)
        count += is_result(call, i);
    return count;
}

static int check_mask(const request *call) {
    const int count = count_results(call);
    if (call->mask == Py_None || ((PyList_Check(call->mask) || PyTuple_Check(call->mask)) &&
                                  PySequence_Size(call->mask) == count))
        return 0;
    PyErr_Format(PyExc_ValueError,
                 "%s: `output_mask` must be a list or tuple of %d bools, got %.80R",
                 call->op->info.name, count, call->mask);
    return -1;
}

static bool is_row_major(const ow_view *view) {
    int64_t stride;
    return ow_view_merge_axes(view, view->rank, &stride) && stride == ow_dtype_size(view->dtype);
}

/* Results are torch tensors if any input is one. */
static const borrowed *kin_of_results(const request *call) {
    const borrowed *kin = NULL;
    for (int i = 0; i < call->op->info.input_count; i++)
        if (holds(call, i) && (!kin || (call->tensor[i].is_torch && !kin->is_torch)))
            kin = &call->tensor[i];
    return kin;
}

static int make_output(request *call, int index, const opw_shape *shape) {
    const ow_param *param = &call->op->params[index];
    const borrowed *kin = kin_of_results(call), *model = NULL;
    if (param->shape_like) {
        const int like = ow_param_index(call->op, param->shape_like);
        const bool keeps_layout = (param->keeps_layout || call->keeps_layouts) &&
                                  !ow_param_is(param->shape_like, OPW_PARAM_SHAPE_ONLY);
        /* Imitating a row-major array is the quickest way to get one. */
        if (call->tensor[like].tensor.dtype == shape->dtype &&
            (keeps_layout || is_row_major(&call->plan.call.tensor[like])))
            model = &call->tensor[like];
    }
    PyObject *array = allocate(shape, kin, model);
    const int status = array ? hold(call, index, array, true) : -1;
    Py_XDECREF(array);
    return status;
}

static int make_outputs(request *call) {
    const ow_op *op = call->op;
    for (int i = op->info.input_count, position = 0; i < ow_tensor_count(op); i++) {
        if (!is_result(call, i))
            continue;
        const opw_shape shape = ow_shapes_output(&call->shapes, i - op->info.input_count);
        const int is_wanted =
            call->mask == Py_None || !ow_param_is(&op->params[i], OPW_PARAM_OPTIONAL)
                ? 1
                : truth_of(PySequence_GetItem(call->mask, position));
        position++;
        if (is_wanted < 0 ||
            (is_wanted && shape.dtype && !holds(call, i) && make_output(call, i, &shape) < 0))
            return -1;
    }
    return 0;
}

static PyObject *collect_results(const request *call) {
    const int count = count_results(call);
    const bool is_single = count == 1;
    PyObject *tuple = is_single ? NULL : PyTuple_New(count);
    for (int i = call->op->info.input_count, position = 0;
         (is_single || tuple) && i < ow_tensor_count(call->op); i++) {
        if (!is_result(call, i))
            continue;
        PyObject *result = Py_NewRef(holds(call, i) ? call->tensor[i].object : Py_None);
        if (is_single)
            return result;
        PyTuple_SetItem(tuple, position++, result);
    }
    return tuple;
}

/* ---- Running ---- */

/* Asking torch for its count would be a fair share of a tiny call, which uses one thread anyway. */
static int take_torch_threads(request *call) {
    enum { TINY = 2048 };
    int64_t elements = 0;
    for (int i = 0; i < ow_tensor_count(call->op); i++)
        elements += holds(call, i) ? call->plan.call.tensor[i].numel : 0;
    if (!kin_of_results(call)->is_torch)
        return 0;
    call->args.host_threads = 1;
    if (elements < TINY)
        return 0;
    PyObject *count = PyObject_CallNoArgs(torch.get_num_threads);
    if (!count)
        return -1;
    call->args.host_threads = (int)PyLong_AsLong(count);
    Py_DECREF(count);
    return 0;
}

static opw_status execute(request *call) {
    ow_call *checked = &call->plan.call;
    for (int i = call->op->info.input_count; i < ow_tensor_count(call->op); i++)
        if (holds(call, i) && call->tensor[i].object != call->out)
            ow_advise_huge_pages(checked->tensor[i].data, ow_view_bytes(&checked->tensor[i]));
    return call->way >= REFERENCE ? ow_call_reference(checked, &call->args)
                                  : ow_plan_execute(&call->plan, &call->args);
}

static int run_on_cpu(request *call) {
    if (take_torch_threads(call))
        return -1;
    PyThreadState *thread = PyEval_SaveThread();
    const opw_status status = execute(call);
    PyEval_RestoreThread(thread);
    return raise_on(status);
}

/* The workspace goes back to torch while kernels still use it. As with torch's own temporaries,
 * that is safe because its allocator gives it only to later work on the same stream. */
static int queue_on_gpu(request *call) {
    opw_exec exec = opw_exec_defaults();
    if (raise_on(ow_plan_choose(&call->plan, &call->args)) ||
        take_current_stream(call->plan.call.device.device_id, &exec.stream))
        return -1;
    exec.workspace_size = opw_plan_workspace_size(&call->plan);
    borrowed workspace = {0};
    int failed = 0;
    if (exec.workspace_size) {
        const opw_shape bytes = {OPW_UINT8, 1, {(int64_t)exec.workspace_size}};
        PyObject *array = allocate(&bytes, kin_of_results(call), NULL);
        failed = array ? borrow(&workspace, array, call->op, call->op->params, true) : -1;
        Py_XDECREF(array);
    }
    if (!failed) {
        exec.workspace = workspace.tensor.data;
        call->args.marks_refusal = true;
        PyThreadState *thread = PyEval_SaveThread(); /* a launch waits while the queue is full */
        const opw_status status = ow_plan_enqueue(&call->plan, &call->args, &exec);
        PyEval_RestoreThread(thread);
        failed = raise_on(status);
    }
    release(&workspace);
    return failed;
}

/* Tells autograd that tensors which it may have saved have changed. */
static int note_writes(const request *call) {
    for (int i = 0; i < ow_tensor_count(call->op); i++) {
        const ow_param *param = &call->op->params[i];
        const borrowed *tensor = &call->tensor[i];
        if (holds(call, i) && tensor->is_torch &&
            (ow_param_is(param, OPW_PARAM_IN_PLACE) ||
             (ow_param_is(param, OPW_PARAM_OUTPUT) && tensor->object == call->out)) &&
            truth_of(PyObject_CallFunctionObjArgs(torch.increment_version, tensor->object, NULL)) <
                0)
            return -1;
    }
    return 0;
}

static int hold_given(request *call) {
    const ow_op *op = call->op;
    for (int i = 0; i < op->info.input_count; i++)
        if (call->values[i] != Py_None && hold(call, i, call->values[i], false) < 0)
            return -1;
    int result = op->info.input_count;
    while (ow_param_is(&op->params[result], OPW_PARAM_INTERMEDIATE))
        result++;
    return call->out == Py_None ? 0 : hold(call, result, call->out, false);
}

static PyObject *serve(request *call) {
    ow_call *checked = &call->plan.call;
    ow_args_init(&call->args, call->op);
    call->args.is_wide = call->way == GOLDEN;
    call->args.progress = call->progress;
    if (hold_given(call) || take_attrs(&call->args, call->values + call->op->info.input_count) ||
        check_mask(call) || raise_on(ow_call_take_inputs(checked, &call->args, &call->shapes)) ||
        make_outputs(call) || raise_on(ow_call_take_outputs(checked, &call->args, &call->shapes)))
        return NULL;
    const bool uses_gpu = ow_call_is_cuda(checked) && call->way < REFERENCE;
    return (uses_gpu ? queue_on_gpu(call) : run_on_cpu(call)) || note_writes(call)
               ? NULL
               : collect_results(call);
}

/* values: the op's index, its inputs and attributes, `out` (for KERNEL: whether results keep the
 * layouts of their inputs; for GOLDEN: the progress) and the output mask. */
static PyObject *enter(entry way, ow_progress *progress, PyObject *const *values,
                       Py_ssize_t count) {
    const ow_op *op = count > 0 ? op_at(values[0]) : NULL;
    if (!op || count != op->info.input_count + op->info.attr_count + 3)
        return PyErr_Format(PyExc_TypeError, "opwright's Python files and extension do not match");
    request call; /* large, and mostly unused: not cleared */
    call.way = way;
    call.op = op;
    call.values = values + 1;
    call.progress = progress;
    call.out = way == KERNEL || way == GOLDEN ? Py_None : values[count - 2];
    call.keeps_layouts = way == KERNEL && values[count - 2] == Py_True;
    call.returns_all = way == KERNEL || way == GOLDEN || values[count - 1] == Py_Ellipsis;
    call.mask = values[count - 1] == Py_Ellipsis ? Py_None : values[count - 1];
    call.held = 0;

    const int detour = way == PUBLIC && torch.tensor_type ? needs_dispatcher(&call) : 0;
    if (detour)
        return detour < 0 ? NULL : call_with(torch.dispatch, values, count);
    PyObject *results = serve(&call);
    for (int i = 0; i < ow_tensor_count(op); i++)
        if (holds(&call, i))
            release(&call.tensor[i]);
    return results;
}

PyObject *native_run(PyObject *module, PyObject *const *values, Py_ssize_t count) {
    (void)module;
    return enter(PUBLIC, NULL, values, count);
}

PyObject *native_run_kernel(PyObject *module, PyObject *const *values, Py_ssize_t count) {
    (void)module;
    return enter(KERNEL, NULL, values, count);
}

PyObject *native_reference(PyObject *module, PyObject *const *values, Py_ssize_t count) {
    (void)module;
    return enter(REFERENCE, NULL, values, count);
}

PyObject *native_golden(PyObject *module, PyObject *const *values, Py_ssize_t count) {
    (void)module;
    Py_buffer progress;
    if (PyObject_GetBuffer(count > 1 ? values[count - 2] : Py_None, &progress, PyBUF_WRITABLE) < 0)
        return NULL;
    PyObject *results = progress.len == sizeof(ow_progress)
                            ? enter(GOLDEN, progress.buf, values, count)
                            : PyErr_Format(PyExc_TypeError, "the progress must be two int64");
    PyBuffer_Release(&progress);
    return results;
}
