/* The definitions that references of other int8 ops build on. */
#ifndef OW_OPS_QUANT_REFERENCE_H
#define OW_OPS_QUANT_REFERENCE_H

#include "reference/dense.h"

/* Replaces the values of a row by their codes. Returns their largest magnitude, or NaN. */
double ow_reference_quantize(double *row, int64_t length);

/* Weights become doubles this many rows at a time. */
enum { OW_REFERENCE_SLAB = 512 };

/* c [m, n] += a [m, k] . b, for plain or packed weights b: [k, n], or with `transposes` [n, k].
 * `slab` has n x OW_REFERENCE_SLAB doubles. Sums of codes are exact. */
void ow_reference_multiply_int8(const ow_dense *dense, double *c, const double *a, const ow_view *b,
                                bool transposes, double *slab, int64_t m, int64_t n, int64_t k);

#endif
