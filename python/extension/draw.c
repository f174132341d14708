/* The seeded inputs of a problem line, as opwright-bench makes them. */
#include "native.h"

#include "problem/instance.h"

static PyObject *input_at(const void *data, int i) {
    const buffer *input = &((const instance *)data)->tensor[i];
    const tensor_spec *spec = &input->spec;
    if (!input->tensor.data)
        return Py_NewRef(Py_None);
    return Py_BuildValue(
        "NsNNK", PyByteArray_FromStringAndSize(input->tensor.data, (Py_ssize_t)input->bytes),
        opw_dtype_name(spec->dtype), tuple_of_sizes(spec->shape, spec->rank),
        tuple_of_sizes(spec->strides, spec->rank), (unsigned long long)input->tensor.byte_offset);
}

PyObject *native_draw(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *line;
    unsigned long long seed;
    problem parsed;
    if (!PyArg_ParseTuple(arguments, "sK", &line, &seed) ||
        raise_on(problem_parse(&parsed, line)) || raise_on(instance_check(&parsed)))
        return NULL;
    const ow_op *op = parsed.args.op;
    for (int i = op->info.input_count; i < ow_tensor_count(op); i++)
        parsed.tensor[i].is_present = false;
    const recipe seeded = recipe_default(seed);
    instance data;
    PyObject *inputs = raise_on(instance_create(&data, &parsed, &seeded, true))
                           ? NULL
                           : tuple_of(&data, op->info.input_count, input_at);
    instance_destroy(&data);
    return inputs;
}
