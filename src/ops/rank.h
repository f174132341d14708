/* The order of scores and weights: larger first, NaN before any number, then the lower id. */
#ifndef OW_OPS_RANK_H
#define OW_OPS_RANK_H

#include <math.h>

#include "base/half.h"

/* The definition, for references: whether value a with id i ranks before value b with id j. */
static inline bool ow_ranks_before(double a, int64_t i, double b, int64_t j) {
    if (isnan(a) || isnan(b))
        return isnan(a) && (!isnan(b) || i < j);
    return a > b || (a == b && i < j);
}

/* For kernels: keys compare as their values do. Both zeros are equal, NaN is above infinity, and no
 * key is 0. */
static inline uint32_t ow_rank_key(float value) {
    const uint32_t bits = ow_f32_bits(ow_unify_nan(value) + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

#endif
