#include "ops/bounds.h"

#include "base/view.h"
#include "simd/simd.h"

/* The top bit is set if id i is out of bounds. The compiler vectorises the loops that OR these. */
OW_INLINE uint64_t signs_of(const char *ids, opw_dtype dtype, int64_t i, int64_t least,
                            int64_t most) {
    const uint64_t id = (uint64_t)ow_load_index(ids + i * ow_dtype_size(dtype), dtype);
    return (id - (uint64_t)least) | ((uint64_t)most - id);
}

OW_INLINE bool hold_for(const char *ids, opw_dtype dtype, int64_t count, int64_t least,
                        int64_t most) {
    enum { STREAMS = 4 }; /* a core reads memory faster as several streams than as one */
    const int64_t length = count / STREAMS;
    uint64_t signs = 0;
    for (int64_t i = 0; i < length; i++) {
        OW_UNROLL
        for (int stream = 0; stream < STREAMS; stream++)
            signs |= signs_of(ids, dtype, stream * length + i, least, most);
    }
    for (int64_t i = STREAMS * length; i < count; i++)
        signs |= signs_of(ids, dtype, i, least, most);
    return signs >> 63 == 0;
}

static bool surely_hold(const char *ids, opw_dtype dtype, int64_t count, int64_t least,
                        int64_t most) {
    return dtype == OPW_INT32 ? hold_for(ids, OPW_INT32, count, least, most)
                              : hold_for(ids, OPW_INT64, count, least, most);
}

const ow_bounds OW_SIMD_NAME(ow_id_bounds) = {surely_hold};
