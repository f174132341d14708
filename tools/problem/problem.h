/* A problem is one call without its data, written as a line of text:
 *
 *     OP [NUMBER...] [NAME=VALUE...]
 *
 * docs/bench.md gives the grammar, and words.h parses it. opwright-bench and the tests both start
 * from it. */
#ifndef OW_TOOLS_PROBLEM_H
#define OW_TOOLS_PROBLEM_H

#include "core/call.h"
#include "core/trace.h"
#include "problem/test_data.h"

/* The layout of a low-bit matrix; see groups.h. */
typedef struct groups_spec {
    int kind; /* an ow_lowbit_kind */
    opw_dtype scale_dtype;
    int64_t k, group_size;
    bool is_one_group, has_zero, has_table, is_fp4, has_channel_scale, has_order;
} groups_spec;

#define GROUPS_DEFAULT ((groups_spec){.scale_dtype = OPW_FLOAT32, .group_size = 32})

typedef struct tensor_spec {
    bool is_present;
    bool is_packed; /* the rest then describes the plain tensor that it is made from */
    opw_dtype dtype;
    int rank;
    int64_t shape[OPW_MAX_RANK], strides[OPW_MAX_RANK];
    int value_count; /* 0: random */
    int64_t values[OW_TRACED_VALUES];
    int64_t below;      /* the value of the parameter's `sample_below` */
    groups_spec groups; /* if it has `groups_of` */
} tensor_spec;

typedef struct problem {
    ow_args args; /* the op, its attributes and the threads; no tensors */
    tensor_spec tensor[OW_MAX_TENSORS];
} problem;

/* Gives a problem that the op accepts, or fails with a message in opw_last_error(). */
opw_status problem_parse(problem *result, const char *text);

/* Skips the prefix of an OPWRIGHT_VERBOSE line, and whatever a log has put before that. */
const char *problem_line_start(const char *line);

/* "quant_matmul m n k layoutA layoutB" */
void problem_usage(ow_text *text, const ow_op *op);

/* The line of a small problem of any op. */
void problem_small(ow_text *line, const ow_op *op);

/* Its arguments with tensors that have no data. They point into `source` and `tensors`. */
ow_args problem_describe(const problem *source, opw_tensor *tensors);

enum { OW_MAX_ARGS = OW_MAX_TENSORS + OW_MAX_ATTRS + 1 };

/* For the by-name API: argument i is parameter i, and the last is `threads`. Returns the count. */
size_t args_as_list(opw_arg *list, const ow_args *args);

/* Gives the low-bit inputs the widths that fit the other sizes. */
opw_status problem_fit_groups(problem *source);

/* The value of a symbol or of an attribute that is no float. */
int64_t size_named(const ow_call *call, const char *name);

/* The pattern that a tensor has, itself or by being like another; or NULL. */
const ow_pattern *pattern_of(const ow_param *param);

/* Dense strides with the axes in this order, outermost first; NULL is row-major. */
void tensor_spec_make_dense(tensor_spec *spec, const int *order);

/* Points into `spec`. */
opw_tensor tensor_spec_describe(const tensor_spec *spec, void *data);

#endif
