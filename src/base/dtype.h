#ifndef OW_BASE_DTYPE_H
#define OW_BASE_DTYPE_H

#include "base/base.h"

/* The dtype that opw_dtype_name calls so, else OPW_DTYPE_AUTO. */
opw_dtype ow_dtype_named(const char *name);

static inline int64_t ow_dtype_size(opw_dtype dtype) {
    return (int64_t)opw_dtype_size(dtype);
}

static inline bool ow_dtype_is_float(opw_dtype dtype) {
    return dtype == OPW_FLOAT32 || dtype == OPW_BFLOAT16 || dtype == OPW_FLOAT16 ||
           dtype == OPW_FLOAT64;
}

/* `list` ends with 0. */
static inline bool ow_dtype_in(opw_dtype dtype, const opw_dtype *list) {
    while (*list && *list != dtype)
        list++;
    return *list != 0;
}

#endif
