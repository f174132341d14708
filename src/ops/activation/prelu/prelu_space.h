/* The elements of a PReLU call in the order of memory, for every device. */
#ifndef OW_OPS_ACTIVATION_PRELU_PRELU_SPACE_H
#define OW_OPS_ACTIVATION_PRELU_PRELU_SPACE_H

#include "ops/activation/prelu/slopes.h"

/* The value is x forward, and the gradient backward. The sums are dense doubles, one per slope. */
enum {
    OW_PRELU_X,
    OW_PRELU_VALUE,
    OW_PRELU_RESULT,
    OW_PRELU_SLOPE,
    OW_PRELU_SUM,
    OW_PRELU_OPERANDS
};

typedef struct ow_prelu_axis {
    int64_t size;
    int64_t cuts; /* 0 or 1: none */
    int64_t stride[OW_PRELU_OPERANDS];
} ow_prelu_axis;

typedef struct ow_prelu_space {
    int rank; /* at least 2: the last axes are a tile's rows and columns */
    ow_prelu_axis axis[OPW_MAX_RANK];
    int64_t start[OW_PRELU_OPERANDS]; /* not 0 where an axis was turned round */
    int64_t boxes, parts;
    bool gathers_slopes; /* into a dense copy, because no strides can map them onto x */
} ow_prelu_space;

/* `result` may be NULL. x must not be empty. */
void ow_prelu_space_init(ow_prelu_space *space, const ow_view *x, const ow_view *value,
                         const ow_view *result, const ow_view *alpha, ow_slope_axes slopes);

/* Into the CPU's tasks, by shape alone. Boxes that differ on an axis which shares its slopes sum
 * into separate *parts*; the parts are added up in order at the end, so that threads cannot change
 * a bit. */
void ow_prelu_space_cut(ow_prelu_space *space, int64_t elements, int64_t slopes, bool sums);

#endif
