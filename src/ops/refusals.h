/* Shorthands for an op's checks. */
#ifndef OW_OPS_REFUSALS_H
#define OW_OPS_REFUSALS_H

#include <inttypes.h>

#include "base/status.h"
#include "core/shapes.h"

/* The rank and sizes of a shape, as two arguments. */
#define OW_SIZES(...) OW_COUNT(((int64_t[]){__VA_ARGS__})), ((const int64_t[]){__VA_ARGS__})
#define ow_refuse(call, ...) ow_fail(OPW_ERROR_ARGUMENT, (call)->op->info.name, __VA_ARGS__)

/* `cu_seqlens`, which may be absent, cuts the only row of a batch into n sequences. */
static inline opw_status ow_expect_packed(const ow_call *call, const ow_view *cu_seqlens,
                                          int64_t rows) {
    if (cu_seqlens && cu_seqlens->numel == 0)
        return ow_fail_on_shape(call, cu_seqlens, "[n + 1]");
    if (cu_seqlens && rows != 1)
        return ow_refuse(call, "`cu_seqlens` needs a batch of 1, got %" PRId64, rows);
    return OPW_OK;
}

#endif
