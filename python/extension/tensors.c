/* Borrowing the memory of arrays, and making new ones. */
#include "native.h"

typedef struct subject {
    const char *op, *name;
    bool is_written;
} subject;

static int refuse_read_only(subject of) {
    PyErr_Format(PyExc_ValueError, "%s: `%s` is written, but it is read-only", of.op, of.name);
    return -1;
}

/* ---- The buffer protocol ---- */

/* 0 if the format is none of ours. */
static opw_dtype dtype_of_format(const char *format, Py_ssize_t size) {
    format += strspn(format, "@=<");
    if (!format[0] || format[1])
        return 0;
    const int code = strchr("bhilq", *format)   ? 0
                     : strchr("BHILQ", *format) ? 1
                     : strchr("efd", *format)   ? 2
                                                : -1;
    return code < 0 ? 0 : (opw_dtype)(1 << 16 | size * 8 << 8 | code);
}

static bool is_bfloat16(PyObject *dtype) {
    static PyObject *known;
    if (dtype == known)
        return true;
    PyObject *name = PyObject_Str(dtype);
    const bool matches = name && PyUnicode_CompareWithASCIIString(name, "bfloat16") == 0;
    Py_XDECREF(name);
    PyErr_Clear();
    if (matches && !known)
        known = Py_NewRef(dtype);
    return matches;
}

/* NumPy has no format for bfloat16, but lends its bytes if none is asked for. */
static int get_buffer(borrowed *memory, subject of, opw_dtype *dtype) {
    Py_buffer *buffer = &memory->buffer;
    memory->has_buffer = PyObject_GetBuffer(memory->object, buffer, PyBUF_RECORDS_RO) == 0;
    *dtype = memory->has_buffer ? dtype_of_format(buffer->format, buffer->itemsize) : 0;
    if (*dtype)
        return 0;
    PyErr_Clear();
    PyObject *kind = PyObject_GetAttr(memory->object, names.dtype);
    if (kind && !memory->has_buffer && is_bfloat16(kind)) {
        *dtype = OPW_BFLOAT16;
        memory->has_buffer = PyObject_GetBuffer(memory->object, buffer, PyBUF_STRIDES) == 0;
    } else if (kind) {
        PyErr_Format(PyExc_TypeError, "%s: `%s` has dtype %S, which no op takes", of.op, of.name,
                     kind);
    } else {
        PyErr_Format(PyExc_TypeError, "%s: `%s` has the buffer format \"%s\", which no op takes",
                     of.op, of.name, memory->has_buffer ? buffer->format : "?");
    }
    Py_XDECREF(kind);
    return PyErr_Occurred() ? -1 : 0;
}

static int borrow_buffer(borrowed *memory, subject of) {
    const Py_buffer *buffer = &memory->buffer;
    opw_dtype dtype;
    if (get_buffer(memory, of, &dtype) < 0)
        return -1;
    if (of.is_written && buffer->readonly)
        return refuse_read_only(of);
    memory->tensor = opw_dense_tensor(buffer->buf, dtype, buffer->ndim, memory->shape);
    memory->tensor.strides = buffer->strides ? memory->strides : NULL;
    for (int axis = 0; axis < buffer->ndim && axis < OPW_MAX_RANK; axis++) {
        const Py_ssize_t stride = buffer->strides ? buffer->strides[axis] : 0;
        memory->shape[axis] = buffer->shape[axis];
        memory->strides[axis] = stride / buffer->itemsize;
        if (stride % buffer->itemsize && buffer->shape[axis] > 1) {
            PyErr_Format(PyExc_ValueError,
                         "%s: `%s` has a stride of %zd bytes, which is no whole number of "
                         "elements; pass a copy",
                         of.op, of.name, stride);
            return -1;
        }
    }
    return 0;
}

/* ---- DLPack ---- */

/* The capsule is not consumed: holding it keeps the memory, and dropping it gives that back. */
static int borrow_capsule(borrowed *memory, subject of) {
    PyObject *capsule = memory->capsule =
        PyObject_CallFunctionObjArgs(host.export_dlpack, memory->object, NULL);
    if (!capsule)
        return -1;
    if (PyCapsule_IsValid(capsule, "dltensor")) {
        memory->tensor = *(const opw_tensor *)PyCapsule_GetPointer(capsule, "dltensor");
        /* The old protocol cannot say whether writing is allowed. */
        return of.is_written && !memory->is_torch ? refuse_read_only(of) : 0;
    }
    const dl_versioned *managed = PyCapsule_IsValid(capsule, "dltensor_versioned")
                                      ? PyCapsule_GetPointer(capsule, "dltensor_versioned")
                                      : NULL;
    if (!managed || managed->version.major != 1) {
        PyErr_Format(PyExc_TypeError, "%s: `%s` gave no DLPack 1.x tensor", of.op, of.name);
        return -1;
    }
    memory->tensor = managed->tensor;
    return of.is_written && managed->flags & (DL_READ_ONLY | DL_IS_COPY) ? refuse_read_only(of) : 0;
}

/* ---- torch ---- */

bool is_torch_tensor(PyObject *object) {
    return torch.tensor_type && PyObject_TypeCheck(object, (PyTypeObject *)torch.tensor_type);
}

/* A tensor with the negation bit means minus what its memory holds. DLPack does not know. */
static int resolve_negation(borrowed *memory, subject of) {
    const int is_negated = truth_of(PyObject_CallMethodObjArgs(memory->object, names.is_neg, NULL));
    if (is_negated <= 0)
        return is_negated;
    if (of.is_written) {
        PyErr_Format(PyExc_ValueError, "%s: `%s` is written, but it is a lazily negated view",
                     of.op, of.name);
        return -1;
    }
    PyObject *resolved = PyObject_CallMethodObjArgs(memory->object, names.resolve_neg, NULL);
    Py_DECREF(memory->object);
    memory->object = resolved;
    return resolved ? 0 : -1;
}

static int borrow_torch(borrowed *memory, subject of) {
    const bool failed = torch.exchange ? torch.exchange->borrow(memory->object, &memory->tensor)
                                       : borrow_capsule(memory, of);
    const int32_t type = failed ? 0 : memory->tensor.device.device_type;
    if (type == OPW_DEVICE_CPU || type == OPW_DEVICE_CUDA)
        return 0;
    PyErr_Clear();
    Py_XDECREF(PyObject_CallFunction(torch.refuse, "ssO", of.op, of.name, memory->object));
    return -1;
}

/* ---- Any array ---- */

/* Only torch is asked for a stream and for memory. */
static int refuse_foreign_gpu(const borrowed *memory, subject of) {
    if (memory->tensor.device.device_type != OPW_DEVICE_CUDA)
        return 0;
    PyErr_Format(PyExc_TypeError,
                 "%s: `%s` is on CUDA, so it must be a torch tensor; use torch.from_dlpack", of.op,
                 of.name);
    return -1;
}

int borrow(borrowed *memory, PyObject *object, const ow_op *op, const ow_param *param,
           bool is_fresh) {
    const subject of = {op->info.name, param->info.name,
                        ow_param_is(param, OPW_PARAM_OUTPUT | OPW_PARAM_IN_PLACE)};
    memory->object = Py_NewRef(object);
    memory->capsule = NULL;
    memory->has_buffer = false;
    memory->is_torch = is_torch_tensor(object);
    if (memory->is_torch)
        return !is_fresh && resolve_negation(memory, of) < 0 ? -1 : borrow_torch(memory, of);
    if (PyObject_CheckBuffer(object))
        return borrow_buffer(memory, of);
    if (PyObject_HasAttrString(object, "__dlpack__"))
        return borrow_capsule(memory, of) < 0 ? -1 : refuse_foreign_gpu(memory, of);
    PyObject *type = PyType_GetName(Py_TYPE(object));
    if (type)
        PyErr_Format(PyExc_TypeError, "%s: `%s` must be an array or a tensor, got %U", of.op,
                     of.name, type);
    Py_XDECREF(type);
    return -1;
}

void release(borrowed *memory) {
    if (memory->has_buffer)
        PyBuffer_Release(&memory->buffer);
    Py_XDECREF(memory->capsule);
    Py_XDECREF(memory->object);
}

/* ---- New arrays ---- */

static PyObject *new_empty_of_dtype(PyObject *kin, PyObject *sizes, opw_dtype dtype) {
    PyObject *method = PyObject_GetAttr(kin, names.new_empty);
    PyObject *positional = method ? PyTuple_Pack(1, sizes) : NULL;
    PyObject *keywords =
        positional ? Py_BuildValue("{OO}", names.dtype,
                                   PyDict_GetItemString(torch.dtypes, opw_dtype_name(dtype)))
                   : NULL;
    PyObject *array = keywords ? PyObject_Call(method, positional, keywords) : NULL;
    Py_XDECREF(keywords);
    Py_XDECREF(positional);
    Py_XDECREF(method);
    return array;
}

PyObject *allocate(const opw_shape *shape, const borrowed *kin, const borrowed *model) {
    if (model && model->is_torch && model->tensor.dtype == shape->dtype)
        return PyObject_CallFunctionObjArgs(torch.empty_like, model->object, NULL);
    PyObject *sizes = tuple_of_sizes(shape->dims, shape->ndim), *array;
    if (!sizes)
        return NULL;
    if (!kin->is_torch)
        array = PyObject_CallFunction(host.empty, "OsO", sizes, opw_dtype_name(shape->dtype),
                                      model ? model->object : Py_None);
    else if (kin->tensor.dtype == shape->dtype)
        array = PyObject_CallMethodObjArgs(kin->object, names.new_empty, sizes, NULL);
    else
        array = new_empty_of_dtype(kin->object, sizes, shape->dtype);
    Py_DECREF(sizes);
    return array;
}
