/* `opwright bench`. */
#include "native.h"

#include "bench/command.h"

/* Takes a tuple of bytes, with the program's name first. */
PyObject *native_bench(PyObject *module, PyObject *arguments) {
    (void)module;
    const int count = (int)PyTuple_Size(arguments);
    char **words = (char **)PyMem_Calloc((size_t)count + 1, sizeof *words);
    if (!words)
        return PyErr_NoMemory();
    int taken = 0;
    while (taken < count && (words[taken] = PyBytes_AsString(PyTuple_GetItem(arguments, taken))))
        taken++;
    PyObject *status = taken == count ? PyLong_FromLong(bench_command(count, words)) : NULL;
    PyMem_Free((void *)words);
    return status;
}
