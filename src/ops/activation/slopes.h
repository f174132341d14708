/* Which slope an element of x has. */
#ifndef OW_OPS_ACTIVATION_SLOPES_H
#define OW_OPS_ACTIVATION_SLOPES_H

#include "core/view.h"

/* The axes [first, end) of x count through the slopes in row-major order; others share them. */
typedef struct ow_slope_axes {
    int first, end;
} ow_slope_axes;

ow_slope_axes ow_slope_axes_of(const ow_view *x, const char *data_format, const char *mode);

#endif
