/* The differential test of any op. Each case draws sizes, dtypes, optional tensors, strides, cache
 * sizes and data, and runs on every tier of this machine, between guard pages, at several thread
 * counts. Results must match the reference and each other, and no other byte may change.
 *
 * OPWRIGHT_TEST_SEED is a number or "random"; OPWRIGHT_TEST_CASE runs one case of that seed, and
 * OPWRIGHT_TEST_MOST_CASES only the first few. */
#ifndef OW_TESTS_DIFFERENTIAL_H
#define OW_TESTS_DIFFERENTIAL_H

#include "draws/ops.h"

/* NULL takes the op's `small` problem, or else draws small values for its benchmark numbers. */
void check_against_reference(const char *name, draw_sizes *draw, int cases);

#endif
