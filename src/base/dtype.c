#include "base/dtype.h"

static const struct {
    opw_dtype dtype;
    const char *name;
} names[] = {
    {OPW_FLOAT32, "float32"}, {OPW_BFLOAT16, "bfloat16"}, {OPW_FLOAT16, "float16"},
    {OPW_FLOAT64, "float64"}, {OPW_INT8, "int8"},         {OPW_UINT8, "uint8"},
    {OPW_INT32, "int32"},     {OPW_INT64, "int64"},
};

const char *opw_dtype_name(opw_dtype dtype) {
    for (int i = 0; i < OW_COUNT(names); i++)
        if (names[i].dtype == dtype)
            return names[i].name;
    return NULL;
}

opw_dtype ow_dtype_named(const char *name) {
    for (int i = 0; i < OW_COUNT(names); i++)
        if (strcmp(names[i].name, name) == 0)
            return names[i].dtype;
    return OPW_DTYPE_AUTO;
}
