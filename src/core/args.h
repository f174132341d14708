/* The unchecked arguments of a call, in the order of the op's parameters. Typed structs, by-name
 * lists and Python calls all become this. */
#ifndef OW_CORE_ARGS_H
#define OW_CORE_ARGS_H

#include "core/op.h"

typedef struct ow_progress ow_progress;

typedef struct ow_args {
    const ow_op *op;
    int64_t threads;
    int host_threads; /* see ow_thread_count */
    bool has_crew;    /* see ow_cpu */
    bool is_symbolic; /* inference alone: a size that needs data may stay unknown */
    bool is_wide;     /* a reference alone: float outputs are float64, and float inputs may be */
    ow_progress *progress;
    /* On CUDA, for a binding whose users may never ask for the status: a run that its kernels
     * refuse fills its results with NaN or the lowest integer. */
    bool marks_refusal;
    opw_value value[OW_MAX_TENSORS + OW_MAX_ATTRS];
} ow_args;

/* No tensors; attributes at their defaults, or zero if they have none. */
void ow_args_init(ow_args *args, const ow_op *op);

/* From an opw_<op>_args of any release. */
opw_status ow_args_from_struct(ow_args *args, const ow_op *op, const void *fields);

opw_status ow_args_from_list(ow_args *args, const ow_op *op, const opw_arg *list, size_t count);

/* Checks the leading size of a public struct. One from a newer header passes if the fields that
 * this library does not know are zero. */
opw_status ow_check_struct_size(const void *fields, size_t least, size_t known, const char *op,
                                const char *name);

#endif
