/* Listing, describing and calling ops by name, for runtimes and bindings. */
#ifndef OPWRIGHT_BY_NAME_H
#define OPWRIGHT_BY_NAME_H

#include "core.h"

OPW_BEGIN_DECLS

/* ---- Describing. All pointers stay valid while the library is loaded. ---- */

typedef enum opw_kind {
    OPW_KIND_TENSOR = 0,
    OPW_KIND_INT = 1,
    OPW_KIND_FLOAT = 2,
    OPW_KIND_BOOL = 3,
    OPW_KIND_STRING = 4,
    OPW_KIND_DTYPE = 5
} opw_kind;

typedef union opw_value {
    const opw_tensor *tensor;
    int64_t integer; /* also a bool, as 0 or 1 */
    double real;
    const char *string;
    opw_dtype dtype;
} opw_value;

enum {
    OPW_PARAM_OUTPUT = 1 << 0,
    OPW_PARAM_OPTIONAL = 1 << 1,     /* a tensor that may be absent, an attribute with a default */
    OPW_PARAM_IN_PLACE = 1 << 2,     /* an input that the op also writes */
    OPW_PARAM_INTERMEDIATE = 1 << 3, /* an output that only the backward op needs */
    OPW_PARAM_SHAPE_ONLY = 1 << 4    /* an input whose data is never read and may be NULL */
};

/* The library owns these two structs, and they only grow at the end. */
typedef struct opw_param_info {
    const char *name;
    const char *legacy_name; /* or NULL */
    const char *doc;
    opw_kind kind;
    uint32_t flags;             /* OPW_PARAM_* */
    const opw_dtype *dtypes;    /* allowed for a tensor or dtype attribute; ends with 0 */
    const char *const *choices; /* allowed for a string; ends with NULL */
    opw_value default_value;    /* of an optional attribute */
} opw_param_info;

typedef struct opw_op_info {
    const char *name;
    const char *legacy_name; /* or NULL */
    const char *family;
    const char *signature; /* as Python spells it */
    const char *doc;
    const char *backward; /* the op that gives the gradients, or NULL */
    int32_t input_count;
    int32_t output_count;
    int32_t attr_count;
    OPW_FIELD uint32_t devices; /* 1 << OPW_DEVICE_* for each back end, even one not built */
} opw_op_info;

/* The ops in order of family; NULL past the last. */
OPW_API const opw_op_info *opw_op_at(size_t index);

/* The op of this current or legacy name. NULL, with an error, if there is none. */
OPW_API const opw_op_info *opw_op_find(const char *name);

/* The inputs, then the outputs, then the attributes; NULL past the last. */
OPW_API const opw_param_info *opw_op_param(const opw_op_info *op, size_t index);

/* ---- Calling ---- */

/* One argument under its current or legacy name. The integer "threads" is that of the typed
 * argument structs. */
typedef struct opw_arg {
    const char *name;
    opw_kind kind;
    opw_value value;
} opw_arg;

static inline opw_arg opw_tensor_arg(const char *name, const opw_tensor *tensor) {
    opw_arg arg = {name, OPW_KIND_TENSOR, {tensor}};
    return arg;
}

static inline opw_arg opw_int_arg(const char *name, int64_t value) {
    opw_arg arg = {name, OPW_KIND_INT, {NULL}};
    arg.value.integer = value;
    return arg;
}

static inline opw_arg opw_float_arg(const char *name, double value) {
    opw_arg arg = {name, OPW_KIND_FLOAT, {NULL}};
    arg.value.real = value;
    return arg;
}

static inline opw_arg opw_bool_arg(const char *name, bool value) {
    opw_arg arg = {name, OPW_KIND_BOOL, {NULL}};
    arg.value.integer = value;
    return arg;
}

static inline opw_arg opw_string_arg(const char *name, const char *value) {
    opw_arg arg = {name, OPW_KIND_STRING, {NULL}};
    arg.value.string = value;
    return arg;
}

static inline opw_arg opw_dtype_arg(const char *name, opw_dtype value) {
    opw_arg arg = {name, OPW_KIND_DTYPE, {NULL}};
    arg.value.dtype = value;
    return arg;
}

/* These five match opw_<op>, _reference, _infer, _plan and _run. */
OPW_API opw_status opw_call(const char *op, const opw_arg *args, size_t count);
OPW_API opw_status opw_call_reference(const char *op, const opw_arg *args, size_t count);
OPW_API opw_status opw_call_infer(const char *op, const opw_arg *args, size_t count,
                                  opw_shape *shapes, size_t shape_count);
OPW_API opw_status opw_call_plan(const char *op, const opw_arg *args, size_t count,
                                 opw_plan **plan);
OPW_API opw_status opw_call_run(const opw_plan *plan, const opw_arg *args, size_t count,
                                const opw_exec *exec);

OPW_END_DECLS

#endif
