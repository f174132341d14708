/* Whether dense ids lie within bounds. Value checks use one thread, so this one is vectorised. */
#ifndef OW_OPS_BOUNDS_H
#define OW_OPS_BOUNDS_H

#include "simd/dispatch.h"

typedef struct ow_bounds {
    /* Conservative: also false for an id inside the bounds that is 2^63 or more away from one. */
    bool (*surely_hold)(const char *ids, opw_dtype dtype, int64_t count, int64_t least,
                        int64_t most);
} ow_bounds;

OW_SIMD_DECLARE(ow_bounds, ow_id_bounds);

#endif
