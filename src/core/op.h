/* An op's declaration as a table. The generator writes the tables; the core, the Python extension
 * and the tools walk them. */
#ifndef OW_CORE_OP_H
#define OW_CORE_OP_H

#include <opwright/by_name.h>

#include "base/text.h"

/* The generator holds declarations to these. */
enum { OW_MAX_TENSORS = 48, OW_MAX_ATTRS = 16, OW_MAX_SYMBOLS = 16 };

typedef struct ow_call ow_call;
typedef struct ow_shapes ow_shapes;
typedef struct ow_team ow_team;

typedef struct ow_axis_rule {
    enum { OW_AXIS_CONSTANT, OW_AXIS_SYMBOL, OW_AXIS_ATTR } kind;
    int64_t value; /* the size, or the index of the symbol or attribute */
} ow_axis_rule;

/* A shape such as [..., k]. "..." is the op's batch: any axes, the same wherever it stands. */
typedef struct ow_pattern {
    const char *text;
    bool has_batch;
    int rank; /* after the batch */
    const ow_axis_rule *axes;
} ow_pattern;

typedef struct ow_param {
    opw_param_info info;
    size_t offset, size; /* of its field in the public argument struct */

    /* Tensors. */
    const struct ow_param *dtype_like; /* a tensor or a dtype attribute */
    const struct ow_param *shape_like;
    const ow_pattern *pattern;        /* without either shape rule, the op's `infer` decides */
    const struct ow_param *may_alias; /* an input that may be this very output */
    const char *packed_by;            /* the op whose uint8 vector may stand for this input */
    bool packed_only;
    bool keeps_layout;       /* a binding allocates this output in the axis order of shape_like */
    bool autocasts;          /* PyTorch's autocast converts this input */
    const char *when;        /* Python's flag that asks for this output */
    const char *gradient_of; /* in a backward op: a tensor of the forward op */

    /* Attributes. */
    double min, max;
    const char *pair; /* Python's name for this one and its neighbour */
    bool takes_none;  /* Python's None stands for the default */
} ow_param;

typedef struct ow_symbol {
    const char *name;
    int64_t max;
} ow_symbol;

/* Which of an op's parameters has a name, which is the gradient of that, and which of its symbols
 * has it: counted from 1, or 0. */
typedef struct ow_name {
    uint8_t param, gradient, symbol;
} ow_name;

/* The subnormal floats that count as zero while an op runs on the CPU. */
typedef enum ow_flushing { OW_FLUSHES_NONE, OW_FLUSHES_RESULTS, OW_FLUSHES_ALL } ow_flushing;

typedef struct ow_op {
    opw_op_info info;
    const ow_param *params; /* inputs, outputs, attributes */
    size_t args_size;       /* of the public argument struct */
    const ow_param *data_type;
    const ow_name *names; /* by the family's constants, such as OW_MAMBA_dt_bias */
    const ow_symbol *symbols;
    int symbol_count;
    const char *const *ignored_legacy_attrs; /* ends with NULL */
    const uint8_t *call_order;               /* the inputs and attributes as Python takes them */

    /* Optional: shape rules that patterns cannot express. */
    opw_status (*infer)(const ow_call *call, ow_shapes *shapes);
    /* Optional: checks the values in inputs, before anything is written. It reads those of integer
     * dtypes, and floats only with `checks_floats`. */
    opw_status (*check)(const ow_call *call);
    bool checks_floats;
    /* Optional: adds the words of a problem line that lie in the data of checked inputs. */
    void (*describe)(const ow_call *call, ow_text *text);
    /* Chooses kernel, tiling and workspace from plan->call, whose data must not be read. */
    void (*plan)(opw_plan *plan);
    ow_flushing flushes;
    /* Neither fails nor allocates. */
    void (*run)(const opw_plan *plan, const ow_call *call, const ow_team *team);
    opw_status (*reference)(const ow_call *call);

    /* Optional: the arithmetic operations, a multiply-add as two. */
    double (*operations)(const ow_call *call);
} ow_op;

/* Generated. Ends with NULL. */
extern const ow_op *const ow_registry[];

/* Under its current or legacy name. NULL, with an error, if there is none. */
const ow_op *ow_op_find(const char *name);

/* Under its current or legacy name, else NULL. */
const ow_param *ow_param_find(const ow_op *op, const char *name);

static inline int ow_tensor_count(const ow_op *op) {
    return op->info.input_count + op->info.output_count;
}

static inline int ow_param_count(const ow_op *op) {
    return ow_tensor_count(op) + op->info.attr_count;
}

static inline int ow_param_index(const ow_op *op, const ow_param *param) {
    return (int)(param - op->params);
}

static inline bool ow_param_is(const ow_param *param, uint32_t any_of_flags) {
    return param->info.flags & any_of_flags;
}

#endif
