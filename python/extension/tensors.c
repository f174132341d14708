/* Borrowing the memory of arrays, and making new ones. */
#include "native.h"

static int refuse_read_only(subject argument) {
    PyErr_Format(PyExc_ValueError, "%s: `%s` is written, but it is read-only", argument.op,
                 argument.name);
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
static int get_buffer(borrowed *memory, subject argument, opw_dtype *dtype) {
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
        PyErr_Format(PyExc_TypeError, "%s: `%s` has dtype %S, which no op takes", argument.op,
                     argument.name, kind);
    } else {
        PyErr_Format(PyExc_TypeError, "%s: `%s` has the buffer format \"%s\", which no op takes",
                     argument.op, argument.name, memory->has_buffer ? buffer->format : "?");
    }
    Py_XDECREF(kind);
    return PyErr_Occurred() ? -1 : 0;
}

static int borrow_buffer(borrowed *memory, subject argument) {
    const Py_buffer *buffer = &memory->buffer;
    opw_dtype dtype;
    if (get_buffer(memory, argument, &dtype) < 0)
        return -1;
    if (argument.is_written && buffer->readonly)
        return refuse_read_only(argument);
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
                         argument.op, argument.name, stride);
            return -1;
        }
    }
    return 0;
}

/* ---- DLPack ---- */

/* The capsule is not consumed: holding it keeps the memory, and dropping it gives that back. */
static int borrow_capsule(borrowed *memory, subject argument) {
    PyObject *capsule = memory->capsule =
        PyObject_CallFunctionObjArgs(host.export_dlpack, memory->object, NULL);
    if (!capsule)
        return -1;
    if (PyCapsule_IsValid(capsule, "dltensor")) {
        memory->tensor = *(const opw_tensor *)PyCapsule_GetPointer(capsule, "dltensor");
        /* The old protocol cannot say whether writing is allowed. */
        return argument.is_written && !memory->is_torch ? refuse_read_only(argument) : 0;
    }
    const dl_versioned *managed = PyCapsule_IsValid(capsule, "dltensor_versioned")
                                      ? PyCapsule_GetPointer(capsule, "dltensor_versioned")
                                      : NULL;
    if (!managed || managed->version.major != 1) {
        PyErr_Format(PyExc_TypeError, "%s: `%s` gave no DLPack 1.x tensor", argument.op,
                     argument.name);
        return -1;
    }
    memory->tensor = managed->tensor;
    return argument.is_written && managed->flags & (DL_READ_ONLY | DL_IS_COPY)
               ? refuse_read_only(argument)
               : 0;
}

/* ---- torch ---- */

/* A tensor with the negation bit means minus what its memory holds. DLPack does not know. */
static int resolve_negation(borrowed *memory, subject argument) {
    const int is_negated =
        truth_of(torch.is_neg.convention == METH_NOARGS
                     ? torch.is_neg.function(memory->object, NULL)
                     : PyObject_CallMethodObjArgs(memory->object, names.is_neg, NULL));
    if (is_negated <= 0)
        return is_negated;
    if (argument.is_written) {
        PyErr_Format(PyExc_ValueError, "%s: `%s` is written, but it is a lazily negated view",
                     argument.op, argument.name);
        return -1;
    }
    PyObject *resolved = PyObject_CallMethodObjArgs(memory->object, names.resolve_neg, NULL);
    Py_DECREF(memory->object);
    memory->object = resolved;
    return resolved ? 0 : -1;
}

static int borrow_torch(borrowed *memory, subject argument) {
    const bool failed = torch.exchange ? torch.exchange->borrow(memory->object, &memory->tensor)
                                       : borrow_capsule(memory, argument);
    const int32_t type = failed ? 0 : memory->tensor.device.device_type;
    if (type == OPW_DEVICE_CPU || type == OPW_DEVICE_CUDA)
        return 0;
    PyErr_Clear();
    Py_XDECREF(
        PyObject_CallFunction(torch.refuse, "ssO", argument.op, argument.name, memory->object));
    return -1;
}

/* ---- The tensors of a program: see _symbol.py ---- */

static int borrow_symbol(borrowed *memory, subject argument) {
    PyObject *symbol = memory->object, *program;
    PyObject *origin = PyObject_GetAttr(symbol, names.origin);
    opw_dtype dtype;
    unsigned long long start;
    const bool is_read =
        origin && PyArg_ParseTuple(origin, "OiIK", &program, &memory->symbol_id, &dtype, &start);
    memory->capsule = is_read ? Py_NewRef(program) : NULL;
    Py_XDECREF(origin);
    memory->object = is_read ? PyObject_GetAttr(symbol, names.stand_in) : NULL;
    const int failed = memory->object ? borrow_buffer(memory, argument) : -1;
    Py_XDECREF(memory->object);
    memory->object = symbol;
    if (failed)
        return -1;
    memory->tensor.byte_offset = (uintptr_t)memory->tensor.data - start;
    memory->tensor.data = NULL;
    memory->tensor.dtype = dtype;
    return 0;
}

/* ---- Any array ---- */

/* Only torch is asked for a stream and for memory. */
static int refuse_foreign_gpu(const borrowed *memory, subject argument) {
    if (memory->tensor.device.device_type != OPW_DEVICE_CUDA)
        return 0;
    PyErr_Format(PyExc_TypeError,
                 "%s: `%s` is on CUDA, so it must be a torch tensor; use torch.from_dlpack",
                 argument.op, argument.name);
    return -1;
}

int borrow(borrowed *memory, PyObject *object, subject argument, bool is_fresh) {
    memory->object = Py_NewRef(object);
    memory->capsule = NULL;
    memory->has_buffer = false;
    memory->is_torch = is_torch_tensor(object);
    memory->is_symbol = is_symbol(object);
    if (memory->is_symbol)
        return borrow_symbol(memory, argument);
    if (memory->is_torch)
        return !is_fresh && resolve_negation(memory, argument) < 0 ? -1
                                                                   : borrow_torch(memory, argument);
    if (PyObject_CheckBuffer(object))
        return borrow_buffer(memory, argument);
    if (PyObject_HasAttrString(object, "__dlpack__"))
        return borrow_capsule(memory, argument) < 0 ? -1 : refuse_foreign_gpu(memory, argument);
    PyObject *type = PyType_GetName(Py_TYPE(object));
    if (type)
        PyErr_Format(PyExc_TypeError, "%s: `%s` must be an array or a tensor, got %U", argument.op,
                     argument.name, type);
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

static PyObject *empty_like(PyObject *model) {
    const builtin *make = &torch.empty_like;
    PyObject *positional = PyTuple_Pack(1, model);
    if (!positional)
        return NULL;
    PyObject *array = make->convention == (METH_VARARGS | METH_KEYWORDS)
                          ? ((PyCFunctionWithKeywords)(void (*)(void))make->function)(
                                make->self, positional, NULL)
                          : PyObject_CallObject(make->callable, positional);
    Py_DECREF(positional);
    return array;
}

/* torch parses `new_empty(2, 3)` much faster than `new_empty((2, 3))`. */
static PyObject *new_empty(const borrowed *peer, PyObject *sizes, opw_dtype dtype) {
    PyObject *keywords = NULL;
    if (dtype != peer->tensor.dtype &&
        !(keywords = Py_BuildValue("{OO}", names.dtype,
                                   PyDict_GetItemString(torch.dtypes, opw_dtype_name(dtype)))))
        return NULL;
    PyObject *positional = PyTuple_Size(sizes) ? Py_NewRef(sizes) : PyTuple_Pack(1, sizes);
    PyObject *method = positional ? PyObject_GetAttr(peer->object, names.new_empty) : NULL;
    PyObject *array = method ? PyObject_Call(method, positional, keywords) : NULL;
    Py_XDECREF(method);
    Py_XDECREF(positional);
    Py_XDECREF(keywords);
    return array;
}

PyObject *allocate(const opw_shape *shape, const borrowed *peer, const borrowed *model) {
    if (model && model->is_torch && model->tensor.dtype == shape->dtype && !peer->is_symbol)
        return empty_like(model->object);
    PyObject *sizes = tuple_of_sizes(shape->dims, shape->ndim);
    if (!sizes)
        return NULL;
    const char *dtype = opw_dtype_name(shape->dtype);
    PyObject *array = peer->is_torch ? new_empty(peer, sizes, shape->dtype)
                      : peer->is_symbol
                          ? PyObject_CallMethod(peer->object, "new_empty", "Os", sizes, dtype)
                          : PyObject_CallFunction(host.empty, "OsO", sizes, dtype,
                                                  model ? model->object : Py_None);
    Py_DECREF(sizes);
    return array;
}
