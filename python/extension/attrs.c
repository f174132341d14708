/* Python values as attributes. The core checks their ranges and choices. */
#include "native.h"

static int refuse(const ow_op *op, const ow_param *param, const char *expected, PyObject *value) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return -1; /* Ctrl-C in the Python code that converts the value */
    PyObject *type = PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_OverflowError)
                         ? PyExc_ValueError
                         : PyExc_TypeError;
    PyErr_Clear();
    PyErr_Format(type, "%s: `%s` must be %s, got %.80R", op->info.name, param->info.name, expected,
                 value);
    return -1;
}

static const char *text_of(PyObject *value) {
    Py_ssize_t length;
    const char *text = PyUnicode_Check(value) ? PyUnicode_AsUTF8AndSize(value, &length) : NULL;
    return text && strlen(text) == (size_t)length ? text : NULL;
}

int take_dtype(opw_dtype *dtype, PyObject *value, const ow_op *op, const ow_param *param) {
    PyObject *name = PyUnicode_Check(value)
                         ? Py_NewRef(value)
                         : PyObject_CallFunctionObjArgs(host.dtype_name, value, NULL);
    const char *text = name ? text_of(name) : NULL;
    *dtype = text ? ow_dtype_named(text) : 0;
    Py_XDECREF(name);
    if (*dtype)
        return 0;
    char expected[128];
    ow_text list = ow_text_in(expected, sizeof expected);
    ow_text_add_dtypes(&list, param->info.dtypes);
    return refuse(op, param, expected, value);
}

static int take_attr(opw_value *attr, PyObject *value, const ow_op *op, const ow_param *param) {
    if (value == Py_None && param->takes_none)
        return 0;
    switch (param->info.kind) {
    case OPW_KIND_INT:
        attr->integer = PyLong_AsLongLong(value);
        return PyErr_Occurred() ? refuse(op, param, "a 64-bit integer", value) : 0;
    case OPW_KIND_FLOAT:
        attr->real = PyFloat_AsDouble(value);
        return PyErr_Occurred() ? refuse(op, param, "a number", value) : 0;
    case OPW_KIND_BOOL:
        attr->integer = PyNumber_Check(value) ? PyObject_IsTrue(value) : -1;
        return attr->integer < 0 ? refuse(op, param, "a bool", value) : 0;
    case OPW_KIND_STRING:
        attr->string = text_of(value);
        return attr->string ? 0 : refuse(op, param, "a string", value);
    default:
        attr->integer = 0;
        if (value == Py_None || (PyObject *)Py_TYPE(value) == host.default_dtype_type)
            return 0;
        return take_dtype(&attr->dtype, value, op, param);
    }
}

int take_attrs(ow_args *args, PyObject *const *values) {
    const ow_op *op = args->op;
    for (int i = ow_tensor_count(op); i < ow_param_count(op); i++)
        if (take_attr(&args->value[i], *values++, op, &op->params[i]) < 0)
            return -1;
    return 0;
}
