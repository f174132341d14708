#include "base/element.h"
#include "generated/attention.h"

static void write_tokens(const ow_kv_cache_update *op, const ow_view *cache, const ow_view *fresh) {
    for (int64_t i = 0; i < fresh->numel; i++) {
        const int64_t width = op->G * fresh->shape[3];
        const int64_t b = i / width / op->n, token = i / width % op->n;
        const int64_t j = ow_view_index(op->seqused_k, b) - op->n + token;
        const int64_t block =
            op->block_table ? ow_view_index(op->block_table, b * op->pages + j / op->Sk) : b;
        ow_set(cache, (block * op->Sk + j % op->Sk) * width + i % width, ow_get(fresh, i));
    }
}

opw_status ow_kv_cache_update_reference(const ow_call *call) {
    const ow_kv_cache_update op = ow_kv_cache_update_operands(call);
    write_tokens(&op, op.k_cache, op.k);
    write_tokens(&op, op.v_cache, op.v);
    return OPW_OK;
}
