#ifndef OW_TOOLS_BENCH_MEDIAN_H
#define OW_TOOLS_BENCH_MEDIAN_H

#include <stdlib.h>

static inline int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Sorts the values. */
static inline double median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, ascending);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

#endif
