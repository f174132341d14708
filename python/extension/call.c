/* One call from Python: borrow the inputs, find or make a plan, allocate the outputs, and run. */
#include "native.h"

#include "core/bind.h"
#include "core/progress.h"
#include "machine/os.h"

typedef enum entry_point {
    PUBLIC,    /* opwright.<op>, which leaves to torch's dispatcher what needs it */
    KERNEL,    /* under the dispatcher: all outputs are results */
    REFERENCE, /* opwright.reference.<op> */
    GOLDEN     /* the reference with all outputs, as float64 */
} entry_point;

typedef struct request {
    entry_point entry;
    const ow_op *op;
    PyObject *const *values; /* the inputs, then the attributes */
    PyObject *out, *mask;
    ow_progress *progress;
    bool keeps_layouts, returns_all, is_tiny;
    uint64_t held;        /* a bit per borrowed tensor */
    uint64_t new_outputs; /* a bit per output to allocate, unless it gets no dtype */
    borrowed tensor[OW_MAX_TENSORS];
    const borrowed *peer; /* the first symbol, else torch tensor, else array: results are like it */
    ow_args args;
    opw_shape outputs[OW_MAX_OUTPUTS];
    opw_plan plan;       /* on the CPU, only its call is used */
    cached_plan *cached; /* a reference, or NULL */
} request;

static bool holds(const request *call, int index) {
    return call->held >> index & 1;
}

static int hold(request *call, int index, PyObject *object, bool is_fresh) {
    call->held |= UINT64_C(1) << index;
    call->args.value[index].tensor = &call->tensor[index].tensor;
    return borrow(&call->tensor[index], object, subject_of(call->op, &call->op->params[index]),
                  is_fresh);
}

/* ---- Whether torch's dispatcher must see the call ---- */

static int needs_dispatcher(const request *call) {
    const ow_op *op = call->op;
    bool has_tensors = false, autocasts = false, updates_state = false;
    int grad_is_enabled = -2; /* not asked yet */
    for (int i = 0; i <= op->info.input_count; i++) {
        PyObject *value = i < op->info.input_count ? call->values[i] : call->out;
        if (value == Py_None)
            continue;
        updates_state |= ow_param_is(&op->params[i], OPW_PARAM_IN_PLACE);
        if (!is_torch_tensor(value))
            continue;
        const PyObject *type = (PyObject *)Py_TYPE(value);
        if (type != torch.tensor_type && type != torch.parameter_type)
            return 1;
        has_tensors = true;
        autocasts |= op->params[i].autocasts;
        int wants_grad = grad_is_enabled ? requires_grad(value) : 0;
        if (wants_grad > 0)
            wants_grad = grad_is_enabled = ask(&torch.is_grad_enabled);
        if (wants_grad)
            return wants_grad;
    }
    if (!has_tensors)
        return 0;
    /* The dispatcher refuses to update a state again when checkpointing recomputes the call. */
    const int is_recomputed = updates_state ? ask(&torch.is_in_backward) : 0;
    return is_recomputed ? is_recomputed : a_mode_is_active(autocasts && call->out == Py_None);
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

/* The results that the mask asks for and that were not given. */
static int choose_new_outputs(request *call) {
    const ow_op *op = call->op;
    if (call->mask != Py_None && !((PyList_Check(call->mask) || PyTuple_Check(call->mask)) &&
                                   PySequence_Size(call->mask) == count_results(call))) {
        PyErr_Format(PyExc_ValueError,
                     "%s: `output_mask` must be a list or tuple of %d bools, got %.80R",
                     op->info.name, count_results(call), call->mask);
        return -1;
    }
    call->new_outputs = 0;
    for (int i = op->info.input_count, position = 0; i < ow_tensor_count(op); i++) {
        if (!is_result(call, i))
            continue;
        const int is_wanted =
            call->mask == Py_None || !ow_param_is(&op->params[i], OPW_PARAM_OPTIONAL)
                ? 1
                : truth_of(PySequence_GetItem(call->mask, position));
        position++;
        if (is_wanted < 0)
            return -1;
        call->new_outputs |= (uint64_t)(is_wanted && !holds(call, i)) << i;
    }
    return 0;
}

static int make_output(request *call, int index, const opw_shape *shape) {
    const ow_param *param = &call->op->params[index];
    const borrowed *model = NULL;
    if (param->shape_like) {
        const int like = ow_param_index(call->op, param->shape_like);
        const bool keeps_layout = (param->keeps_layout || call->keeps_layouts) &&
                                  !ow_param_is(param->shape_like, OPW_PARAM_SHAPE_ONLY);
        /* Imitating a row-major array is the quickest way to get one. */
        if (call->tensor[like].tensor.dtype == shape->dtype &&
            (keeps_layout || ow_view_is_dense(&call->plan.call.tensor[like])))
            model = &call->tensor[like];
    }
    PyObject *array = allocate(shape, call->peer, model);
    const int status = array ? hold(call, index, array, true) : -1;
    Py_XDECREF(array);
    return status;
}

static int make_outputs(request *call, const opw_shape *shapes) {
    OW_FOR_EACH_BIT (i, call->new_outputs & ~call->held) {
        const opw_shape *shape = &shapes[i - call->op->info.input_count];
        if (shape->dtype && make_output(call, i, shape) < 0)
            return -1;
    }
    return 0;
}

static PyObject *collect_results(const request *call) {
    const int count = count_results(call);
    if (count == 0)
        return Py_NewRef(Py_None);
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

/* ---- Checking and planning ---- */

/* All checks of dtypes and shapes. It makes the outputs that are not made yet. */
static int check_call(request *call) {
    ow_shapes shapes;
    if (raise_on(ow_call_take_inputs(&call->plan.call, &call->args, &shapes)))
        return -1;
    for (int i = 0; i < call->op->info.output_count; i++)
        call->outputs[i] = ow_shapes_output(&shapes, i);
    return make_outputs(call, call->outputs)
               ? -1
               : raise_on(ow_call_take_outputs(&call->plan.call, &call->args, &shapes));
}

/* A tiny call takes about a microsecond, on one thread. Asking for the thread count, or
 * releasing the GIL, would be a fair share of that. */
static int choose_threading(request *call) {
    enum { TINY_ELEMENTS = 2048 };
    int64_t elements = 0;
    OW_FOR_EACH_BIT (i, call->held)
        elements += call->plan.call.tensor[i].numel;
    call->is_tiny = elements < TINY_ELEMENTS;
    call->args.host_threads = call->is_tiny ? 1 : call->peer->is_torch ? torch_thread_count() : 0;
    return call->args.host_threads < 0 ? -1 : 0;
}

/* Binds the call to call->cached, if that was planned for the same arguments and thread count.
 * Returns 1, 0 or -1. The plan has the shapes of the outputs, but not every array library lays them
 * out alike, so they are compared once they are made. */
static int reuse_plan(request *call) {
    ow_call *bound = &call->plan.call;
    const opw_plan *plan = &call->cached->plan;
    if (!ow_bind_attrs_if_same(bound, &plan->call, &call->args) ||
        !ow_bind_tensors_if_same(bound, &plan->call, &call->args, ~call->new_outputs))
        return 0;
    if (make_outputs(call, call->cached->outputs))
        return -1;
    if (!ow_bind_tensors_if_same(bound, &plan->call, &call->args, call->new_outputs))
        return 0;
    if (choose_threading(call))
        return -1;
    return plan->pool_size == ow_thread_count(0, call->args.host_threads);
}

/* ---- Running ---- */

static int run_on_cpu(request *call) {
    ow_call *checked = &call->plan.call;
    const bool is_reference = call->entry >= REFERENCE;
    if (!is_reference && call->is_tiny)
        return raise_on(ow_plan_execute_on_cpu(&call->cached->plan, checked));
    PyThreadState *thread = PyEval_SaveThread();
    OW_FOR_EACH_BIT (i, call->new_outputs & call->held)
        ow_advise_huge_pages(checked->tensor[i].data, ow_view_bytes(&checked->tensor[i]));
    const opw_status status = is_reference ? ow_call_reference(checked, &call->args)
                                           : ow_plan_execute_on_cpu(&call->cached->plan, checked);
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
        PyObject *array = allocate(&bytes, call->peer, NULL);
        failed =
            array ? borrow(&workspace, array, subject_of(call->op, call->op->params), true) : -1;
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

static int run_reference(request *call) {
    return check_call(call) || choose_threading(call) ? -1 : run_on_cpu(call);
}

/* Only plans for the CPU are cached. */
static int run_kernel(request *call) {
    const uint64_t key = key_of_call(&call->args, call->new_outputs);
    call->cached = find_plan(key, call->op);
    const int is_reused = call->cached ? reuse_plan(call) : 0;
    if (is_reused)
        return is_reused < 0 ? -1 : run_on_cpu(call);
    if (check_call(call))
        return -1;
    if (ow_call_is_cuda(&call->plan.call))
        return queue_on_gpu(call);
    if (choose_threading(call))
        return -1;
    release_plan(call->cached);
    call->cached = add_plan(key, &call->plan.call, &call->args, call->outputs);
    return call->cached ? run_on_cpu(call) : -1;
}

static int note_writes(const request *call) {
    OW_FOR_EACH_BIT (i, call->held & ~call->new_outputs) {
        const borrowed *tensor = &call->tensor[i];
        if (tensor->is_torch &&
            ow_param_is(&call->op->params[i], OPW_PARAM_IN_PLACE | OPW_PARAM_OUTPUT) &&
            note_write(tensor->object))
            return -1;
    }
    return 0;
}

static int rank_as_peer(const borrowed *tensor) {
    return !tensor ? 0 : tensor->is_symbol ? 3 : tensor->is_torch ? 2 : 1;
}

static int hold_given(request *call) {
    const ow_op *op = call->op;
    call->peer = NULL;
    for (int i = 0; i < op->info.input_count; i++) {
        if (call->values[i] == Py_None)
            continue;
        if (hold(call, i, call->values[i], false) < 0)
            return -1;
        if (rank_as_peer(&call->tensor[i]) > rank_as_peer(call->peer))
            call->peer = &call->tensor[i];
    }
    if (call->out == Py_None)
        return 0;
    int result = op->info.input_count;
    while (ow_param_is(&op->params[result], OPW_PARAM_INTERMEDIATE))
        result++;
    if (is_symbol(call->out))
        call->peer = &call->tensor[result];
    return hold(call, result, call->out, false);
}

static bool has_symbols(const request *call) {
    for (int i = 0; i < call->op->info.input_count; i++)
        if (is_symbol(call->values[i]))
            return true;
    return is_symbol(call->out);
}

static int run_at_once(request *call) {
    if (call->entry >= REFERENCE ? run_reference(call) : run_kernel(call))
        return -1;
    note_unrecorded_call(&call->plan.call, call->held & ~call->new_outputs);
    return note_writes(call);
}

/* Borrowing copies a lazily negated view, and a program would keep the values of that copy. */
static int refuse_copies(const request *call) {
    OW_FOR_EACH_BIT (i, call->held)
        if (i < call->op->info.input_count && call->tensor[i].object != call->values[i]) {
            PyErr_Format(PyExc_ValueError,
                         "%s: `%s` is a lazily negated view, which a program cannot borrow",
                         call->op->info.name, call->op->params[i].info.name);
            return -1;
        }
    return 0;
}

static int run_or_record(request *call) {
    if (!call->peer || !call->peer->is_symbol)
        return run_at_once(call);
    if (call->entry == PUBLIC)
        return refuse_copies(call) || check_call(call) ||
               record_call(&call->args, call->tensor, call->peer);
    PyErr_Format(PyExc_TypeError, "%s: a reference cannot be recorded in a program",
                 call->op->info.name);
    return -1;
}

static PyObject *serve(request *call) {
    ow_args_init(&call->args, call->op);
    call->args.is_wide = call->entry == GOLDEN;
    call->args.progress = call->progress;
    if (hold_given(call) || take_attrs(&call->args, call->values + call->op->info.input_count) ||
        choose_new_outputs(call) || run_or_record(call))
        return NULL;
    return collect_results(call);
}

/* values: the op's index, its inputs and attributes, `out` (for KERNEL: whether results keep the
 * layouts of their inputs; for GOLDEN: the progress) and the output mask. */
static PyObject *enter(entry_point entry, ow_progress *progress, PyObject *const *values,
                       Py_ssize_t count) {
    const ow_op *op = count > 0 ? op_at(values[0]) : NULL;
    if (!op || count != op->info.input_count + op->info.attr_count + 3)
        return PyErr_Format(PyExc_TypeError, "opwright's Python files and extension do not match");
    request call; /* large, and mostly unused: not cleared */
    call.entry = entry;
    call.op = op;
    call.values = values + 1;
    call.progress = progress;
    call.out = entry == KERNEL || entry == GOLDEN ? Py_None : values[count - 2];
    call.keeps_layouts = entry == KERNEL && values[count - 2] == Py_True;
    call.returns_all = entry == KERNEL || entry == GOLDEN || values[count - 1] == Py_Ellipsis;
    call.mask = values[count - 1] == Py_Ellipsis ? Py_None : values[count - 1];
    call.held = 0;
    call.cached = NULL;

    const int detour =
        entry == PUBLIC && torch.tensor_type && !has_symbols(&call) ? needs_dispatcher(&call) : 0;
    if (detour)
        return detour < 0 ? NULL : call_with(torch.dispatch, values, count);
    PyObject *results = serve(&call);
    release_plan(call.cached);
    OW_FOR_EACH_BIT (i, call.held)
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
