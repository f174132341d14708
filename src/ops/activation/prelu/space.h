/* The iteration space of a PReLU call, for every device: the axes of x, sorted by stride and merged
 * where all operands allow it. */
#ifndef OW_OPS_ACTIVATION_PRELU_SPACE_H
#define OW_OPS_ACTIVATION_PRELU_SPACE_H

#include "generated/activation.h"

/* The axes [first, end) of x index the slopes in row-major order. The other axes share them. */
typedef struct ow_slope_axes {
    int first, end;
} ow_slope_axes;

ow_slope_axes ow_slope_axes_of(const ow_view *x, ow_activation_data_format data_format,
                               ow_activation_mode mode);

/* Both ops compute result = x > 0 ? value : slope * value. */
enum {
    OW_PRELU_X,
    OW_PRELU_VALUE, /* x again, or out_grad */
    OW_PRELU_RESULT,
    OW_PRELU_SLOPE,
    OW_PRELU_SUM, /* a dense double per slope, for the sum of x * value where x is not positive */
    OW_PRELU_OPERANDS
};

typedef struct ow_prelu_axis {
    int64_t size;
    int64_t cuts; /* the boxes along this axis; 0 means 1 */
    int64_t stride[OW_PRELU_OPERANDS];
} ow_prelu_axis;

typedef struct ow_prelu_space {
    int rank; /* at least 2: the last two axes are the rows and columns of a plane */
    ow_prelu_axis axis[OPW_MAX_RANK];
    int64_t start[OW_PRELU_OPERANDS]; /* byte offsets; not 0 if an axis was reversed */
    int64_t boxes, parts;
    bool gathers_slopes; /* into a dense copy, because no strides can map them onto x */
} ow_prelu_space;

/* `result` may be NULL. x must not be empty. */
void ow_prelu_space_init(ow_prelu_space *space, const ow_view *x, const ow_view *value,
                         const ow_view *result, const ow_view *alpha, ow_slope_axes slopes);

/* Cuts the space into boxes, the CPU's tasks. Boxes that share slopes add to separate copies of the
 * sums, the parts, which are added in order at the end. The cuts follow from the shape alone, so
 * the thread count cannot change a bit. */
void ow_prelu_space_cut(ow_prelu_space *space, int64_t elements, int64_t slopes, bool sums);

#endif
