/* Which slope an element of x has. */
#ifndef OW_OPS_ACTIVATION_PRELU_SLOPES_H
#define OW_OPS_ACTIVATION_PRELU_SLOPES_H

#include "generated/activation.h"

/* The axes [first, end) of x count through the slopes in row-major order; others share them. */
typedef struct ow_slope_axes {
    int first, end;
} ow_slope_axes;

ow_slope_axes ow_slope_axes_of(const ow_view *x, ow_activation_data_format data_format,
                               ow_activation_mode mode);

#endif
