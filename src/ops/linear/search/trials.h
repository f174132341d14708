/* The constants that define the search, for the kernel and the reference. */
#ifndef OW_OPS_LINEAR_SEARCH_TRIALS_H
#define OW_OPS_LINEAR_SEARCH_TRIALS_H

#include "base/dtype.h"

/* A trial cuts a group's range into this many more steps than the codes span. So it clips the
 * extremes, which pays the more, the longer the group is. Of equal trials the first wins. */
static const float ow_extra_steps[] = {0,     -1,    -0.5f, 0.5f, 1,     -0.75f, -0.25f,
                                       0.25f, 0.75f, 1.25f, 1.5f, 1.75f, 2,      2.5f,
                                       3,     3.5f,  4,     5,    6,     8};

/* 8 bits gain nothing by clipping. */
static inline int ow_trial_count(int64_t bits) {
    return bits == 8 ? 5 : OW_COUNT(ow_extra_steps);
}

/* Of the largest in a group. An input that never mattered is still not clipped for nothing. */
#define OW_LEAST_IMPORTANCE 0x1p-16f

/* A normal float32, so that it has a reciprocal. */
static inline float ow_least_scale(opw_dtype dtype) {
    return dtype == OPW_FLOAT16 ? 0x1p-24f : 0x1p-126f;
}

/* The dtype's largest number; for float32 a little less, to leave room for a rounding. */
static inline float ow_largest_weight(opw_dtype dtype) {
    return dtype == OPW_FLOAT16    ? 0x1.ffcp15f
           : dtype == OPW_BFLOAT16 ? 0x1.fep127f
                                   : 0x1.fffffp127f;
}

#endif
