/* The order in which scores and weights compete. */
#ifndef OW_OPS_MOE_RANK_H
#define OW_OPS_MOE_RANK_H

#include "base/half.h"

/* Keys order as their values do. Both zeros are equal, NaN is above infinity, and no key is 0. */
static inline uint32_t ow_rank_key(float value) {
    const uint32_t bits = ow_f32_bits(ow_unify_nan(value) + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

#endif
