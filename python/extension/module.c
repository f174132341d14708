#include "native.h"

#include "machine/tuning.h"

/* ---- Hooks ---- */

typedef struct hook {
    const char *name;
    PyObject **slot;
} hook;

static PyObject *take_hooks(PyObject *source, const hook *hooks, int count) {
    for (int i = 0; i < count; i++) {
        *hooks[i].slot = Py_XNewRef(PyDict_GetItemString(source, hooks[i].name));
        if (!*hooks[i].slot)
            return PyErr_Format(PyExc_KeyError, "%s", hooks[i].name);
    }
    return Py_NewRef(Py_None);
}

static PyObject *bind_host(PyObject *module, PyObject *source) {
    const hook hooks[] = {
        {"default_dtype_type", &host.default_dtype_type},
        {"dtype_name", &host.dtype_name},
        {"empty", &host.empty},
        {"export_dlpack", &host.export_dlpack},
    };
    (void)module;
    return take_hooks(source, hooks, OW_COUNT(hooks));
}

static PyObject *bind_programs(PyObject *module, PyObject *source) {
    const hook hooks[] = {{"symbol_type", &host.symbol_type}, {"stale_error", &host.stale_error}};
    (void)module;
    return take_hooks(source, hooks, OW_COUNT(hooks));
}

static int take_builtin(builtin *slot, PyObject *source, const char *name) {
    PyObject *callable = PyMapping_GetItemString(source, name);
    *slot = (builtin){.callable = callable};
    if (callable && PyCFunction_Check(callable)) {
        slot->convention = PyCFunction_GetFlags(callable) & ~METH_STATIC;
        slot->function = PyCFunction_GetFunction(callable);
        slot->self = PyCFunction_GetSelf(callable);
    }
    return callable ? 0 : -1;
}

static PyObject *bind_torch(PyObject *module, PyObject *source) {
    const hook hooks[] = {
        {"parameter_type", &torch.parameter_type},
        {"dtypes", &torch.dtypes},
        {"dispatch", &torch.dispatch},
        {"refuse", &torch.refuse},
        {"get_num_threads", &torch.get_num_threads},
        {"default_threads", &torch.default_threads},
        {"increment_version", &torch.increment_version},
        {"current_stream", &torch.current_stream},
        {"forward_ad", &torch.forward_ad},
        {"requires_grad", &torch.requires_grad},
        {"tensor_type", &torch.tensor_type}, /* last: it says that the others are set */
    };
    const struct {
        const char *name;
        builtin *slot;
    } builtins[] = {
        {"is_grad_enabled", &torch.is_grad_enabled},     {"is_autocasting", &torch.is_autocasting},
        {"is_in_backward", &torch.is_in_backward},       {"empty_like", &torch.empty_like},
        {"dispatch_mode_count", &torch.interceptors[0]}, {"is_jit_tracing", &torch.interceptors[1]},
        {"is_in_functorch", &torch.interceptors[2]},     {"is_neg", &torch.is_neg},
    };
    (void)module;
    for (int i = 0; i < OW_COUNT(builtins); i++)
        if (take_builtin(builtins[i].slot, source, builtins[i].name) < 0)
            return NULL;
    PyObject *capsule = PyDict_GetItemString(source, "exchange_api");
    const dl_exchange *api = capsule && PyCapsule_IsValid(capsule, "dlpack_exchange_api")
                                 ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
                                 : NULL;
    while (api && api->version.major != 1)
        api = api->older;
    torch.exchange = api && api->borrow ? api : NULL;
    PyObject *property = PyDict_GetItemString(source, "requires_grad");
    void *get = property ? PyType_GetSlot(Py_TYPE(property), Py_tp_descr_get) : NULL;
    if (!get)
        return PyErr_Format(PyExc_TypeError, "`requires_grad` must be a descriptor");
    memcpy(&torch.get_property, &get, sizeof get);
    return take_hooks(source, hooks, OW_COUNT(hooks));
}

/* ---- The machine ---- */

static PyObject *set_num_threads(PyObject *module, PyObject *argument) {
    (void)module;
    const Py_ssize_t threads = PyNumber_AsSsize_t(argument, NULL);
    if (PyErr_Occurred() ||
        raise_on(opw_set_num_threads((int)ow_max(ow_min(threads, INT_MAX), INT_MIN))))
        return NULL;
    return Py_NewRef(Py_None);
}

static PyObject *get_num_threads(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    return PyLong_FromLong(opw_get_num_threads());
}

static PyObject *machine(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    ow_cpu cpu;
    if (raise_on(ow_cpu_get(&cpu, "opwright")))
        return NULL;
    return Py_BuildValue("ssLL", ow_cpu_model(), opw_isa(), (long long)cpu.l1_bytes,
                         (long long)cpu.l2_bytes);
}

static PyObject *mkl_is_slow(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    ow_cpu cpu;
    if (raise_on(ow_cpu_get(&cpu, "opwright")))
        return NULL;
    return PyBool_FromLong(ow_tuning_of(&cpu)->mkl_is_slow);
}

/* ---- GPUs ---- */

static PyObject *gpu_name(PyObject *module, PyObject *arguments) {
    (void)module;
    opw_device device = {OPW_DEVICE_CUDA, 0};
    if (!PyArg_ParseTuple(arguments, "i", &device.device_id))
        return NULL;
    const char *name = opw_device_name(device);
    return raise_on(name ? OPW_OK : OPW_ERROR_DEVICE) ? NULL : PyUnicode_FromString(name);
}

static PyObject *synchronize(PyObject *module, PyObject *arguments) {
    (void)module;
    opw_device device = {OPW_DEVICE_CUDA, 0};
    void *stream;
    if (!PyArg_ParseTuple(arguments, "i", &device.device_id) ||
        raise_on(opw_device_name(device) ? OPW_OK : OPW_ERROR_DEVICE) ||
        take_current_stream(device.device_id, &stream))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const opw_status status = opw_synchronize(device, stream);
    PyEval_RestoreThread(thread);
    return raise_on(status) ? NULL : Py_NewRef(Py_None);
}

/* ---- The module ---- */

#define FAST_CALL(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

static PyMethodDef methods[] = {
    {"run", FAST_CALL(native_run), NULL},
    {"run_kernel", FAST_CALL(native_run_kernel), NULL},
    {"reference", FAST_CALL(native_reference), NULL},
    {"golden", FAST_CALL(native_golden), NULL},
    {"draw", native_draw, METH_VARARGS, NULL},
    {"split_words", native_split_words, METH_O, NULL},
    {"read_settings", native_read_settings, METH_VARARGS, NULL},
    {"split_tensor", native_split_tensor, METH_O, NULL},
    {"parse_dims", native_parse_dims, METH_O, NULL},
    {"bench", native_bench, METH_VARARGS, NULL},
    {"tolerance_bounds", native_tolerance_bounds, METH_VARARGS, NULL},
    {"infer", FAST_CALL(native_infer), NULL},
    {"program_create", native_program_create, METH_VARARGS, NULL},
    {"program_tensor", native_program_tensor, METH_VARARGS, NULL},
    {"program_finish", native_program_finish, METH_VARARGS, NULL},
    {"program_run", native_program_run, METH_VARARGS, NULL},
    {"fingerprint", native_fingerprint, METH_O, NULL},
    {"groups_layout", native_groups_layout, METH_O, NULL},
    {"count_plans", native_count_plans, METH_NOARGS, NULL},
    {"describe", native_describe, METH_NOARGS, NULL},
    {"bind_host", bind_host, METH_O, NULL},
    {"bind_programs", bind_programs, METH_O, NULL},
    {"bind_torch", bind_torch, METH_O, NULL},
    {"set_num_threads", set_num_threads, METH_O, NULL},
    {"get_num_threads", get_num_threads, METH_NOARGS, NULL},
    {"machine", machine, METH_NOARGS, NULL},
    {"mkl_is_slow", mkl_is_slow, METH_NOARGS, NULL},
    {"gpu_name", gpu_name, METH_VARARGS, NULL},
    {"synchronize", synchronize, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "opwright._native", .m_size = -1,
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void); // NOLINT(bugprone-reserved-identifier)

PyMODINIT_FUNC PyInit__native(void) {
    const hook strings[] = {
        {"is_neg", &names.is_neg},
        {"resolve_neg", &names.resolve_neg},
        {"new_empty", &names.new_empty},
        {"dtype", &names.dtype},
        {"_origin", &names.origin},
        {"_stand_in", &names.stand_in},
        {"_current_level", &names.current_level},
    };
    for (int i = 0; i < OW_COUNT(strings); i++)
        if (!(*strings[i].slot = PyUnicode_InternFromString(strings[i].name)))
            return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "version", opw_version()) < 0)
        Py_CLEAR(module);
    return module;
}
