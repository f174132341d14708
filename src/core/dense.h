/* Dense arrays of doubles, for the references. No kernel uses this. */
#ifndef OW_CORE_DENSE_H
#define OW_CORE_DENSE_H

#include "core/call.h"

/* rows x columns zeros, to be freed; NULL if there is no memory. */
double *ow_dense_zeros(int64_t rows, int64_t columns);

/* c [m, n] += a [m, k] * b [k, n]. a[i, k] is at i * a_row + k * a_column; b and c are row-major.
 */
void ow_dense_multiply(double *c, const double *a, int64_t a_row, int64_t a_column, const double *b,
                       int64_t m, int64_t n, int64_t k);

/* Runs `body` on a copy of the call whose outputs are doubles that start as zero, so that it can
 * add to them. Then rounds them into the real outputs. */
opw_status ow_dense_accumulate(const ow_call *call, opw_status (*body)(const ow_call *call));

#endif
