/* The parser of problem lines, for the words of `opwright case`. */
#include "native.h"

#include "problem/words.h"

enum { MAX_NUMBERS = 32 };

/* Takes over the reference to `item`, which may be NULL. Clears *list on an error. */
static void append(PyObject **list, PyObject *item) {
    if (!item || PyList_Append(*list, item) < 0)
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

PyObject *native_split_words(PyObject *module, PyObject *argument) {
    (void)module;
    const char *text;
    PyObject *words = PyArg_Parse(argument, "s", &text) ? PyList_New(0) : NULL;
    for (char word[WORD_SIZE]; words && next_word(&text, word);)
        append(&words, PyUnicode_FromString(word));
    return words;
}

PyObject *native_read_settings(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *numbers[MAX_NUMBERS + 1] = {0};
    setting_reader reader = {.numbers = numbers};
    PyObject *names_of_numbers;
    if (!PyArg_ParseTuple(arguments, "ssO!", &reader.op, &reader.rest, &PyTuple_Type,
                          &names_of_numbers))
        return NULL;
    for (int i = 0; i < PyTuple_Size(names_of_numbers) && i < MAX_NUMBERS; i++)
        if (!PyArg_Parse(PyTuple_GetItem(names_of_numbers, i), "s", &numbers[i]))
            return NULL;
    PyObject *settings = PyList_New(0);
    while (settings) {
        if (raise_on(next_setting(&reader)))
            Py_CLEAR(settings);
        else if (!reader.name)
            break;
        else
            append(&settings, Py_BuildValue("ss", reader.name, reader.value));
    }
    return settings;
}

PyObject *native_split_tensor(PyObject *module, PyObject *argument) {
    (void)module;
    const char *text;
    if (!PyArg_Parse(argument, "s", &text))
        return NULL;
    const tensor_parts parts = split_tensor(text);
    return Py_BuildValue("s#s#s", text, (Py_ssize_t)(parts.shape - text), parts.shape,
                         (Py_ssize_t)(parts.rest - parts.shape), parts.rest);
}

PyObject *native_parse_dims(PyObject *module, PyObject *argument) {
    (void)module;
    const char *text;
    int64_t dims[OPW_MAX_RANK];
    int rank;
    if (!PyArg_Parse(argument, "s", &text))
        return NULL;
    const char *end = parse_dims(text, &rank, dims);
    return end && !*end ? tuple_of_sizes(dims, rank) : Py_NewRef(Py_None);
}
