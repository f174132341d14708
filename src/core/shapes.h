/* Shape inference. Each size remembers how it follows from the sizes of the inputs, so that a
 * binding can redo the same arithmetic on symbolic sizes. */
#ifndef OW_CORE_SHAPES_H
#define OW_CORE_SHAPES_H

#include "core/call.h"

typedef enum ow_dim_origin {
    OW_DIM_CONSTANT,
    OW_DIM_INPUT,
    OW_DIM_STEP,
    OW_DIM_DATA
} ow_dim_origin;

typedef struct ow_dim {
    int64_t size;
    ow_dim_origin origin;
    int16_t index; /* of the input or the step */
    int16_t axis;  /* of the input */
} ow_dim;

typedef enum ow_dim_operator { OW_ADD, OW_MULTIPLY, OW_FLOOR_DIVIDE, OW_MINIMUM } ow_dim_operator;

typedef struct ow_dim_step {
    ow_dim_operator operation;
    ow_dim left, right;
} ow_dim_step;

typedef struct ow_inferred {
    opw_dtype dtype;
    int rank;
    ow_dim dims[OPW_MAX_RANK];
} ow_inferred;

enum { OW_MAX_OUTPUTS = 24, OW_MAX_DIM_STEPS = 32 };

struct ow_shapes {
    ow_call *call;
    bool is_symbolic; /* see ow_args */
    bool overflowed;
    uint32_t bound; /* a bit per symbol */
    ow_dim symbol[OW_MAX_SYMBOLS];
    ow_inferred batch; /* of rank -1 until bound */
    int step_count;
    ow_dim_step step[OW_MAX_DIM_STEPS];
    ow_inferred output[OW_MAX_OUTPUTS];
};

/* Matches the inputs to their rules, calls the op's `infer`, fills call->symbol and gives each
 * output its shape. */
opw_status ow_shapes_infer(ow_shapes *shapes, ow_call *call);

opw_shape ow_shapes_output(const ow_shapes *shapes, int output);

/* ---- For an op's `infer`. A name is one of its family's constants. ---- */

static inline ow_dim ow_dim_constant(int64_t size) {
    return (ow_dim){size, OW_DIM_CONSTANT, 0, 0};
}

/* A size that was read from a tensor's data. */
static inline ow_dim ow_dim_from_data(int64_t size) {
    return (ow_dim){size, OW_DIM_DATA, 0, 0};
}

static inline ow_dim ow_dim_of(const ow_call *call, const ow_view *input, int axis) {
    return (ow_dim){input->shape[axis], OW_DIM_INPUT, (int16_t)(input - call->tensor),
                    (int16_t)axis};
}

/* An overflow fails the call later. A divisor must be positive and a dividend not negative. */
ow_dim ow_dim_apply(ow_shapes *shapes, ow_dim left, ow_dim_operator operation, ow_dim right);
ow_dim ow_dim_ceil_div(ow_shapes *shapes, ow_dim dim, int64_t divisor);

/* Gives a symbol that no input binds its size, if the op has it. */
void ow_shapes_bind(ow_shapes *shapes, int symbol, ow_dim dim);

/* Gives an output that has no shape rule its shape. */
void ow_shapes_set(ow_shapes *shapes, int output, int rank, const ow_dim *dims);

/* Refuses an input: "`name` must have shape <want>, got ...". */
opw_status ow_fail_on_shape(const ow_call *call, const ow_view *input, const char *want);

/* Refuses an input that is present with other sizes. `axes`, such as "[b, S]", may be NULL. */
opw_status ow_expect_shape(const ow_call *call, const ow_view *input, const char *axes, int rank,
                           const int64_t *sizes);

#endif
