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
} host_hooks;

typedef struct torch_hooks {
    PyObject *tensor_type, *parameter_type, *dtypes, *empty_like, *dispatch, *refuse;
    PyObject *is_grad_enabled, *is_autocasting, *get_num_threads, *increment_version;
    PyObject *current_stream; /* of a CUDA device, as an integer */
    PyObject *interceptors;   /* functions that are true while a mode must see each op */
    PyObject *forward_ad;     /* the module, for its current level */
    const dl_exchange *exchange;
} torch_hooks;

extern host_hooks host;
extern torch_hooks torch; /* all NULL until torch is imported */

typedef struct interned_names {
    PyObject *requires_grad, *is_neg, *resolve_neg, *new_empty, *dtype, *current_level;
} interned_names;

extern interned_names names;

/* ---- values.c ---- */

/* Raises the exception for a status, with opw_last_error(). Returns -1, or 0 for OPW_OK. */
int raise_on(opw_status status);

/* The op of a Python index into the registry. */
const ow_op *op_at(PyObject *index);

/* Takes over the reference to `result`, which may be NULL. Returns 0, 1 or -1. */
int truth_of(PyObject *result);

/* A tuple of make(items, 0), make(items, 1), ... */
PyObject *tuple_of(const void *items, int count, PyObject *(*make)(const void *, int));

PyObject *tuple_of_sizes(const int64_t *sizes, int count);

/* The stream on which torch would queue an op for this CUDA device. */
int take_current_stream(int device_id, void **stream);

/* ---- tensors.c ---- */

/* A Python object's memory, for as long as one call. */
typedef struct borrowed {
    PyObject *object; /* a strong reference */
    PyObject *capsule;
    Py_buffer buffer;
    bool has_buffer, is_torch;
    opw_tensor tensor;
    int64_t shape[OPW_MAX_RANK], strides[OPW_MAX_RANK];
} borrowed;

bool is_torch_tensor(PyObject *object);

/* Release it even if this fails. `is_fresh` skips the checks that a new array cannot fail. */
int borrow(borrowed *memory, PyObject *object, const ow_op *op, const ow_param *param,
           bool is_fresh);
void release(borrowed *memory);

/* A new array of the kind of `kin`, in the axis order of `model` if that is not NULL. */
PyObject *allocate(const opw_shape *shape, const borrowed *kin, const borrowed *model);

/* ---- attrs.c ---- */

/* The strings of `args` borrow from `values`. */
int take_attrs(ow_args *args, PyObject *const *values);
int take_dtype(opw_dtype *dtype, PyObject *value, const ow_op *op, const ow_param *param);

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
PyObject *native_tolerance_bounds(PyObject *module, PyObject *arguments);
PyObject *native_infer(PyObject *module, PyObject *const *values, Py_ssize_t count);
PyObject *native_describe(PyObject *module, PyObject *unused);

#endif
