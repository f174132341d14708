/* What calls and programs ask of torch, and tell it. */
#include "native.h"

#include "machine/pool.h"

int a_mode_is_active(bool autocasts) {
    int is_active = autocasts ? ask(&torch.is_autocasting) : 0;
    for (int i = 0; !is_active && i < OW_COUNT(torch.interceptors); i++)
        is_active = ask(&torch.interceptors[i]);
    if (is_active)
        return is_active;
    PyObject *level = PyDict_GetItemWithError(torch.forward_ad, names.current_level);
    return !level || PyLong_AsLong(level) >= 0;
}

/* torch's default ignores CPU quotas. A count that the user has given it is left alone. */
int torch_thread_count(void) {
    PyObject *count = PyObject_CallNoArgs(torch.get_num_threads);
    const int threads = count ? (int)PyLong_AsLong(count) : -1;
    Py_XDECREF(count);
    return threads > 1 && threads == PyLong_AsLong(torch.default_threads) ? ow_pool_fit(threads)
                                                                          : threads;
}

int note_write(PyObject *tensors) {
    return truth_of(PyObject_CallFunctionObjArgs(torch.increment_version, tensors, NULL)) < 0 ? -1
                                                                                              : 0;
}
