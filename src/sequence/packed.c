#include "sequence/packed.h"

#include <inttypes.h>

#include "base/status.h"

opw_status ow_sequences_check_named(const ow_sequences *all, const char *op, const char *name) {
    const ow_view *cu_seqlens = all->cu_seqlens;
    if (!cu_seqlens)
        return OPW_OK;
    const int64_t first = ow_sequence_start(all, 0), last = ow_sequence_start(all, all->count);
    if (first != 0 || last != all->row_length)
        return ow_fail(OPW_ERROR_ARGUMENT, op,
                       "`%s` must run from 0 to the %" PRId64 " tokens, got %" PRId64
                       " to %" PRId64,
                       name, all->row_length, first, last);
    return ow_check_ascending(cu_seqlens, 0, cu_seqlens->numel, op, name);
}

opw_status ow_check_ascending(const ow_view *view, int64_t first, int64_t count, const char *op,
                              const char *name) {
    for (int64_t i = first + 1; i < first + count; i++)
        if (ow_view_index(view, i) < ow_view_index(view, i - 1))
            return ow_fail(OPW_ERROR_ARGUMENT, op,
                           "`%s` must not decrease, got %" PRId64 " after %" PRId64
                           " at index %" PRId64,
                           name, ow_view_index(view, i), ow_view_index(view, i - 1), i);
    return OPW_OK;
}
