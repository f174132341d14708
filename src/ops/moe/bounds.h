/* Whether dense ids lie within bounds. Checks run on one thread, so this pass must be quick. */
#ifndef OW_OPS_MOE_BOUNDS_H
#define OW_OPS_MOE_BOUNDS_H

#include "simd/dispatch.h"

typedef struct ow_bounds {
    /* False also for an id that is 2^63 or more away from a bound. */
    bool (*surely_hold)(const char *ids, opw_dtype dtype, int64_t count, int64_t least,
                        int64_t most);
} ow_bounds;

OW_SIMD_DECLARE(ow_bounds, ow_moe_bounds);

#endif
