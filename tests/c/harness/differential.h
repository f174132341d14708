/* The differential test of any op. Each case draws sizes, dtypes, optional tensors, strides, cache
 * sizes and data, and runs on every tier of this machine, between guard pages, at several thread
 * counts. Results must match the reference and each other, and no other byte may change.
 *
 * OPWRIGHT_TEST_SEED is a number or "random"; OPWRIGHT_TEST_CASE runs one case of that seed, and
 * OPWRIGHT_TEST_MOST_CASES only the first few. */
#ifndef OW_TESTS_DIFFERENTIAL_H
#define OW_TESTS_DIFFERENTIAL_H

#include "core/text.h"
#include "problem/random.h"

/* Appends what follows the op's name in a problem line. */
typedef void draw_sizes(ow_text *line, rng *source);

/* NULL takes the op's `small` problem, or else draws small values for its benchmark numbers. */
void check_against_reference(const char *name, draw_sizes *draw, int cases);

/* In [0, most], favouring the sizes next to a vector's or a tile's edge. */
int draw_size(rng *source, int most);

/* Appends "{values}", one by one or all at once. */
void add_value(ow_text *line, int64_t value, int index, int count);
void add_values(ow_text *line, const int *values, int count);

/* Appends " name=DTYPE[count]{values}", as int32 or int64. */
void add_indices(ow_text *line, const char *name, const int *values, int count, rng *source);

#endif
