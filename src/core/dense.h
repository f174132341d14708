/* Dense matrices of doubles, for the references that multiply matrices. No kernel uses this. */
#ifndef OW_CORE_DENSE_H
#define OW_CORE_DENSE_H

#include "core/base.h"

/* rows x columns zeros, to be freed; NULL if there is no memory. */
double *ow_dense_zeros(int64_t rows, int64_t columns);

/* c [m, n] += a [m, k] * b [k, n]. a[i, k] is at i * a_row + k * a_column; b and c are row-major.
 */
void ow_dense_multiply(double *c, const double *a, int64_t a_row, int64_t a_column, const double *b,
                       int64_t m, int64_t n, int64_t k);

#endif
