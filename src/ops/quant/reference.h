/* The two definitions that references of other int8 ops build on. */
#ifndef OW_OPS_QUANT_REFERENCE_H
#define OW_OPS_QUANT_REFERENCE_H

#include "core/view.h"

/* b[k, j], plain or packed. */
int ow_reference_weight(const ow_view *b, int64_t k, int64_t j);

/* The code of x in a row whose largest magnitude is `peak`. */
double ow_reference_code(double x, double peak);

#endif
