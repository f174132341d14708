/* opwright._native: one extension for all ops, on CPython's stable ABI.
 * As in Python's own API, a function fails with an exception set and returns NULL or -1. */
#ifndef OW_PYTHON_NATIVE_H
#define OW_PYTHON_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* The headers of Python 3.12 and later make these return without a new reference, whatever
 * Py_LIMITED_API says. Python 3.11, which runs the same wheel, still counts references to them. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#undef Py_RETURN_RICHCOMPARE

#include "core/launch.h"
#include "core/shapes.h"
#include "dlpack_abi.h"

/* ---- What opwright._host and opwright._torch hand over. Kept until the process ends. ---- */

typedef struct host_hooks {
    PyObject *default_dtype_type, *dtype_name, *empty, *export_dlpack;
    PyObject *symbol_type, *stale_error;
} host_hooks;

/* A callable that every call on tensors needs. If it is a builtin, we call its C function: the
 * interpreter's dispatch would be a twentieth of a tiny call. */
typedef struct builtin {
    PyObject *callable, *self;
    int convention; /* METH_NOARGS and so on, or 0 if it is no builtin */
    PyCFunction function;
} builtin;

typedef struct torch_hooks {
    PyObject *tensor_type, *parameter_type, *dtypes, *dispatch, *refuse;
    PyObject *get_num_threads, *default_threads, *increment_version;
    PyObject *current_stream; /* of a CUDA device, as an integer */
    PyObject *forward_ad;     /* the module's dict, for its current level */
    builtin is_grad_enabled, is_autocasting, is_in_backward, empty_like;
    builtin interceptors[3];   /* each is true while a mode must see every op */
    builtin is_neg;            /* the method, bound to any tensor */
    PyObject *requires_grad;   /* the property */
    descrgetfunc get_property; /* its `__get__` */
    const dl_exchange *exchange;
} torch_hooks;

extern host_hooks host;
extern torch_hooks torch; /* all NULL until torch is imported */

typedef struct interned_names {
    PyObject *is_neg, *resolve_neg, *new_empty, *dtype, *current_level, *origin, *stand_in;
} interned_names;

extern interned_names names;

/* ---- values.c ---- */

/* Raises the exception for a status, with opw_last_error(). Returns -1, or 0 for OPW_OK. */
int raise_on(opw_status status);

/* The op of a Python index into the registry. */
const ow_op *op_at(PyObject *index);

/* Takes over the reference to `result`, which may be NULL. Returns 0, 1 or -1. */
static inline int truth_of(PyObject *result) {
    const int truth = !result ? -1 : result == Py_False ? 0 : PyObject_IsTrue(result);
    Py_XDECREF(result);
    return truth;
}

/* The truth of query(): 0, 1 or -1. */
static inline int ask(const builtin *query) {
    typedef PyObject *fast_function(PyObject *, PyObject *const *, Py_ssize_t, PyObject *);
    if (query->convention == METH_NOARGS)
        return truth_of(query->function(query->self, NULL));
    if (query->convention == (METH_FASTCALL | METH_KEYWORDS))
        return truth_of(
            ((fast_function *)(void (*)(void))query->function)(query->self, NULL, 0, NULL));
    return truth_of(PyObject_CallNoArgs(query->callable));
}

/* A tuple of make(items, 0), make(items, 1), ... */
PyObject *tuple_of(const void *items, int count, PyObject *(*make)(const void *, int));

PyObject *tuple_of_sizes(const int64_t *sizes, int count);

/* The stream on which torch would queue an op for this CUDA device. */
int take_current_stream(int device_id, void **stream);

/* A rotation and a multiplication by 2^64 divided by the golden ratio. */
static inline uint64_t mix(uint64_t hash, uint64_t word) {
    return ((hash << 23 | hash >> 41) ^ word) * UINT64_C(0x9e3779b97f4a7c15);
}

/* ---- torch.c. Each returns -1 on failure. ---- */

/* Whether a dispatch mode, a tracer or a transform must see every op; or autocast, if `autocasts`.
 */
int a_mode_is_active(bool autocasts);

/* Through the property's descriptor, which spares the search of the tensor's class and dict. */
static inline int requires_grad(PyObject *tensor) {
    return truth_of(torch.get_property(torch.requires_grad, tensor, torch.tensor_type));
}

int torch_thread_count(void);

/* Tells autograd that a tensor which it may have saved has changed, or each of a list. */
int note_write(PyObject *tensors);

/* ---- tensors.c ---- */

/* What a tensor is to the op that gets it. */
typedef struct subject {
    const char *op, *name;
    bool is_written;
} subject;

static inline subject subject_of(const ow_op *op, const ow_param *param) {
    return (subject){op->info.name, param->info.name,
                     ow_param_is(param, OPW_PARAM_OUTPUT | OPW_PARAM_IN_PLACE)};
}

/* A Python object's memory, for as long as one call. */
typedef struct borrowed {
    PyObject *object;  /* a strong reference */
    PyObject *capsule; /* DLPack's, or the program of a symbol */
    Py_buffer buffer;
    bool has_buffer, is_torch, is_symbol;
    int symbol_id; /* in its program. Its `tensor` is on the CPU, without data */
    opw_tensor tensor;
    int64_t shape[OPW_MAX_RANK], strides[OPW_MAX_RANK];
} borrowed;

static inline bool is_torch_tensor(PyObject *object) {
    return torch.tensor_type && PyObject_TypeCheck(object, (PyTypeObject *)torch.tensor_type);
}

static inline bool is_symbol(PyObject *object) {
    return (PyObject *)Py_TYPE(object) == host.symbol_type;
}

/* Release it even if this fails. `is_fresh` skips the checks that a new array cannot fail. */
int borrow(borrowed *memory, PyObject *object, subject argument, bool is_fresh);
void release(borrowed *memory);

/* A new array of the library and device of `peer`, in the axis order of `model` if there is one. */
PyObject *allocate(const opw_shape *shape, const borrowed *peer, const borrowed *model);

/* ---- attrs.c ---- */

/* The strings of `args` borrow from `values`. */
int take_attrs(ow_args *args, PyObject *const *values);
int take_dtype(opw_dtype *dtype, PyObject *value, const ow_op *op, const ow_param *param);

/* ---- plans.c ---- */

typedef struct cached_plan {
    int references;
    opw_shape outputs[OW_MAX_OUTPUTS];
    opw_plan plan; /* the addresses in its call are stale */
} cached_plan;

/* A hash of the op, its attributes, the layouts of the given tensors, and which outputs will be
 * allocated. It only finds a candidate: core/bind.h decides whether that fits. */
uint64_t key_of_call(const ow_args *args, uint64_t new_outputs);

/* A new reference, or NULL without an exception. */
cached_plan *find_plan(uint64_t key, const ow_op *op);

/* Plans a checked call, in place of the plan that has this key or else of the least recently used.
 * Returns a new reference. */
cached_plan *add_plan(uint64_t key, const ow_call *call, const ow_args *args,
                      const opw_shape *outputs);

/* `plan` may be NULL. */
void release_plan(cached_plan *plan);

/* ---- fingerprint.c ---- */

/* A hash of the address, dtype, shape and strides. */
uint64_t fingerprint_of_layout(const opw_tensor *tensor);

/* That of a torch tensor, or 0 if it has no such memory. It raises nothing. */
uint64_t fingerprint_of_tensor(PyObject *tensor);

/* ---- program.c ---- */

/* Appends a checked call to the program of `symbol`. `tensors` are those of `given`. */
int record_call(const ow_args *given, const borrowed *tensors, const borrowed *symbol);

/* Tells the unfinished programs of a call that has run. `given` has a bit per tensor that the call
 * did not allocate. */
void note_unrecorded_call(const ow_call *call, uint64_t given);

/* ---- The module's functions; _native.pyi has their signatures. ---- */

PyObject *native_run(PyObject *module, PyObject *const *values, Py_ssize_t count);
PyObject *native_run_kernel(PyObject *module, PyObject *const *values, Py_ssize_t count);
PyObject *native_reference(PyObject *module, PyObject *const *values, Py_ssize_t count);
PyObject *native_golden(PyObject *module, PyObject *const *values, Py_ssize_t count);
PyObject *native_draw(PyObject *module, PyObject *arguments);
PyObject *native_split_words(PyObject *module, PyObject *argument);
PyObject *native_read_settings(PyObject *module, PyObject *arguments);
PyObject *native_split_tensor(PyObject *module, PyObject *argument);
PyObject *native_parse_dims(PyObject *module, PyObject *argument);
PyObject *native_bench(PyObject *module, PyObject *arguments);
PyObject *native_tolerance_bounds(PyObject *module, PyObject *arguments);
PyObject *native_infer(PyObject *module, PyObject *const *values, Py_ssize_t count);
PyObject *native_program_create(PyObject *module, PyObject *arguments);
PyObject *native_program_tensor(PyObject *module, PyObject *arguments);
PyObject *native_program_finish(PyObject *module, PyObject *arguments);
PyObject *native_program_run(PyObject *module, PyObject *arguments);
PyObject *native_fingerprint(PyObject *module, PyObject *objects);
PyObject *native_groups_layout(PyObject *module, PyObject *packed);
PyObject *native_count_plans(PyObject *module, PyObject *unused);
PyObject *native_describe(PyObject *module, PyObject *unused);

#endif
