#include "sequence/state_rows.h"

#include <inttypes.h>

#include "base/status.h"

/* A check cannot allocate, so it marks the rows in a bitmap on the stack, with a pass over the
 * indices for each window of rows that they touch. */
opw_status ow_state_rows_check(const ow_view *indices, int64_t rows, const char *op,
                               const char *name) {
    enum { WINDOW = 1 << 15 };
    for (int64_t first = 0, next; indices && first < INT64_MAX; first = next) {
        uint64_t taken[WINDOW / 64] = {0};
        next = INT64_MAX;
        for (int64_t i = 0; i < indices->numel; i++) {
            const int64_t row = ow_view_index(indices, i), bit = ow_max(row, -1) - first;
            if (row >= rows)
                return ow_fail(OPW_ERROR_ARGUMENT, op,
                               "`%s`[%" PRId64 "] must be below %" PRId64 ", got %" PRId64, name, i,
                               rows, row);
            if (bit >= WINDOW)
                next = ow_min(next, row);
            else if (bit >= 0 && taken[bit / 64] >> bit % 64 & 1)
                return ow_fail(OPW_ERROR_ARGUMENT, op, "`%s` names row %" PRId64 " twice", name,
                               row);
            else if (bit >= 0)
                taken[bit / 64] |= UINT64_C(1) << bit % 64;
        }
    }
    return OPW_OK;
}
