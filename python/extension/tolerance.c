/* Declared tolerances, for `opwright verify`. */
#include "native.h"

#include "base/dtype.h"
#include "problem/tolerance.h"

PyObject *native_tolerance_bounds(PyObject *module, PyObject *arguments) {
    (void)module;
    Py_buffer buffer;
    const char *name;
    double tolerance;
    int roundings;
    if (!PyArg_ParseTuple(arguments, "w*sdi", &buffer, &name, &tolerance, &roundings))
        return NULL;
    const opw_dtype dtype = ow_dtype_named(name);
    double *values = buffer.buf;
    for (size_t i = 0; i < (size_t)buffer.len / sizeof *values; i++)
        values[i] = tolerance_bound(values[i], dtype, tolerance, roundings);
    PyBuffer_Release(&buffer);
    return Py_NewRef(Py_None);
}
