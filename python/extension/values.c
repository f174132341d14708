/* What the other files share: the hooks, and small conversions between C and Python. */
#include "native.h"

host_hooks host;
torch_hooks torch;
interned_names names;

int raise_on(opw_status status) {
    PyObject *type = PyExc_ValueError;
    switch (status) {
    case OPW_OK: return 0;
    case OPW_ERROR_TYPE: type = PyExc_TypeError; break;
    case OPW_ERROR_OUT_OF_MEMORY: type = PyExc_MemoryError; break;
    case OPW_ERROR_CUDA: type = PyExc_RuntimeError; break;
    default: break;
    }
    PyErr_Format(type, "%s", opw_last_error());
    return -1;
}

const ow_op *op_at(PyObject *index) {
    const opw_op_info *op = opw_op_at(PyLong_AsSize_t(index));
    if (!op && !PyErr_Occurred())
        PyErr_SetString(PyExc_IndexError, "no op has this index");
    return (const ow_op *)op;
}

PyObject *tuple_of(const void *items, int count, PyObject *(*make)(const void *, int)) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *item = make(items, i);
        if (!item || PyTuple_SetItem(tuple, i, item) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *size_at(const void *sizes, int i) {
    return PyLong_FromLongLong(((const int64_t *)sizes)[i]);
}

PyObject *tuple_of_sizes(const int64_t *sizes, int count) {
    return tuple_of(sizes, count, size_at);
}

int take_current_stream(int device_id, void **stream) {
    PyObject *address = PyObject_CallFunction(torch.current_stream, "i", device_id);
    if (!address)
        return -1;
    *stream = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
    return PyErr_Occurred() ? -1 : 0;
}
