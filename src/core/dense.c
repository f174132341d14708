#include "core/dense.h"

#include <stdlib.h>

double *ow_dense_zeros(int64_t rows, int64_t columns) {
    size_t count;
    if (__builtin_mul_overflow((size_t)rows, (size_t)columns, &count))
        return NULL;
    return calloc(count ? count : 1, sizeof(double));
}

static void add_multiple(double *restrict to, double factor, const double *restrict from,
                         int64_t count) {
    for (int64_t j = 0; j < count; j++)
        to[j] += factor * from[j];
}

void ow_dense_multiply(double *c, const double *a, int64_t a_row, int64_t a_column, const double *b,
                       int64_t m, int64_t n, int64_t k) {
    enum { COLUMNS = 512, DEPTH = 48 }; /* a block of b that stays in L2 */
    for (int64_t j = 0; j < n; j += COLUMNS)
        for (int64_t first = 0; first < k; first += DEPTH)
            for (int64_t i = 0; i < m; i++)
                for (int64_t at = first; at < ow_min(first + DEPTH, k); at++)
                    add_multiple(c + i * n + j, a[i * a_row + at * a_column], b + at * n + j,
                                 ow_min(COLUMNS, n - j));
}
