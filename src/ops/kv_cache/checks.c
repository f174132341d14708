#include <inttypes.h>

#include "base/status.h"
#include "generated/attention.h"
#include "sequence/cache.h"

opw_status ow_kv_cache_update_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_kv_cache_update op = ow_kv_cache_update_operands(call);
    (void)shapes;
    if (!op.block_table && op.Bk != op.B)
        return ow_fail_on_shape(call, op.k_cache, "[B, Sk, G, D], with a row for each sequence");
    return OPW_OK;
}

static ow_cache_access access_of(const void *context, int64_t b) {
    const ow_kv_cache_update *op = context;
    const int64_t end = ow_view_index(op->seqused_k, b);
    return (ow_cache_access){.written = {end - op->n, end}};
}

opw_status ow_kv_cache_update_check(const ow_call *call) {
    const ow_kv_cache_update op = ow_kv_cache_update_operands(call);
    const char *name = call->op->info.name;
    const int64_t capacity = op.block_table ? ow_capped_product(op.pages, op.Sk) : op.Sk;
    for (int64_t b = 0; b < op.B; b++) {
        const int64_t length = ow_view_index(op.seqused_k, b);
        if (length < op.n || length > capacity)
            return ow_fail(OPW_ERROR_ARGUMENT, name,
                           "`seqused_k` must lie between the %" PRId64 " new tokens and the cache's"
                           " capacity of %" PRId64 ", got %" PRId64 " for sequence %" PRId64,
                           op.n, capacity, length, b);
    }
    if (!op.block_table)
        return OPW_OK;
    const ow_cache cache = {op.k_cache, op.block_table, .has_unset_pages = true};
    return ow_cache_check(&cache, access_of, &op, name, "block_table");
}
