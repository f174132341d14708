/* Telling cheaply that nothing has changed. A decoder asks at every token, when its weights have
 * pushed all these objects out of the caches, so each one is prefetched, and then its contents. */
#include "native.h"

uint64_t fingerprint_of_layout(const opw_tensor *tensor) {
    uint64_t hash = mix(mix(0, tensor->dtype), (uintptr_t)tensor->data + tensor->byte_offset);
    for (int axis = 0; axis < tensor->ndim; axis++)
        hash = mix(mix(hash, (uint64_t)tensor->shape[axis]),
                   tensor->strides ? (uint64_t)tensor->strides[axis] : 0);
    return hash;
}

uint64_t fingerprint_of_tensor(PyObject *tensor) {
    borrowed memory;
    const bool is_dense = borrow(&memory, tensor, (subject){"", "", false}, true) == 0;
    const uint64_t hash = is_dense ? fingerprint_of_layout(&memory.tensor) : 0;
    release(&memory);
    if (!is_dense)
        PyErr_Clear();
    return hash;
}

static uint64_t fingerprint_of_dict(PyObject *dict) {
    const Py_ssize_t size = PyDict_Size(dict);
    uint64_t hash = (uint64_t)size;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; size && PyDict_Next(dict, &at, &key, &value);)
        hash = mix(mix(hash, (uintptr_t)key), (uintptr_t)value);
    return hash;
}

/* A dict points to its entries, and a tensor to its sizes, from one of the first words after its
 * header. Which one is private to them, but a prefetch of any other word does no harm. A dict has
 * exactly DICT_WORDS there, and a tensor more than TENSOR_WORDS. */
static void prefetch_contents(PyObject *object) {
    enum { DICT_WORDS = 4, TENSOR_WORDS = 2, LOWEST_ADDRESS = 1 << 24 };
    enum { CONTENT_BYTES = 6 * OW_CACHE_LINE }; /* about the entries of a module's __dict__ */
    const uintptr_t *words = (const uintptr_t *)(object + 1);
    const int count = PyDict_Check(object)      ? DICT_WORDS
                      : is_torch_tensor(object) ? TENSOR_WORDS
                                                : 0;
    for (int i = 0; i < count; i++)
        if (words[i] >= LOWEST_ADDRESS) /* neither a count nor NULL */
            ow_prefetch_span(words[i], CONTENT_BYTES);
}

PyObject *native_fingerprint(PyObject *module, PyObject *objects) {
    enum { LEAD = 16 };
    (void)module;
    const Py_ssize_t count = PyTuple_Size(objects);
    if (count < 0)
        return NULL;
    uint64_t hash = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *object = PyTuple_GetItem(objects, i);
        ow_prefetch_span((uintptr_t)PyTuple_GetItem(objects, ow_min(i + LEAD, count - 1)),
                         2 * OW_CACHE_LINE);
        prefetch_contents(PyTuple_GetItem(objects, ow_min(i + LEAD / 2, count - 1)));
        hash = mix(hash, (uintptr_t)Py_TYPE(object));
        if (PyDict_Check(object))
            hash = mix(hash, fingerprint_of_dict(object));
        else if (is_torch_tensor(object))
            hash = mix(hash, fingerprint_of_tensor(object));
    }
    return PyLong_FromUnsignedLongLong(hash);
}
