#include <inttypes.h>

#include "base/status.h"
#include "ops/ids.h"
#include "ops/indexer/topk/call.h"

static int64_t value_or(const ow_view *view, int64_t sequence, int64_t otherwise) {
    return view ? ow_view_index(view, sequence) : otherwise;
}

ow_indexer_token ow_indexer_query_at(const ow_indexer_call *op, int64_t index) {
    const ow_lightning_indexer *args = &op->args;
    ow_indexer_token token = ow_indexer_token_at(&op->batch, index);
    const int64_t b = token.sequence, ratio = args->cmp_ratio;
    const int64_t queries = value_or(args->seqused_q, b, ow_sequence_length(&op->batch.queries, b));
    const int64_t entries = value_or(args->seqused_k, b, token.entries);
    const int64_t length = entries * ratio + value_or(args->cmp_residual_k, b, queries % ratio);
    const int64_t position = value_or(args->positions, index, length - queries + token.query);
    if (token.query >= queries || (args->positions && position < 0))
        token.entries = 0;
    else if (args->mask_mode == OW_MASK_CAUSAL && position < entries * ratio)
        token.entries = ow_max(position + 1, 0) / ratio;
    else
        token.entries = entries;
    return token;
}

opw_status ow_lightning_indexer_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_indexer_call op = ow_indexer_call_of(call);
    const ow_lightning_indexer *args = &op.args;
    const int64_t *count = &op.batch.queries.count;
    OW_TRY(ow_indexer_batch_infer(&op.batch, call));
    if (args->mask_mode != OW_MASK_NONE && args->mask_mode != OW_MASK_CAUSAL)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`mask_mode` must be 0 or 3, got %" PRId64, args->mask_mode);
    if (args->positions && (args->seqused_q || args->cmp_residual_k))
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`positions` goes with neither `seqused_q` nor `cmp_residual_k`");
    OW_TRY(ow_expect_shape(call, args->seqused_q, "[N]", 1, count));
    OW_TRY(ow_expect_shape(call, args->seqused_k, "[N]", 1, count));
    OW_TRY(ow_expect_shape(call, args->cmp_residual_k, "[N]", 1, count));
    ow_shapes_bind(shapes, OW_ATTENTION_values,
                   ow_dim_constant(args->return_value ? args->topk : 0));
    return OPW_OK;
}

static opw_status check_used(const ow_call *call, const ow_view *used, const ow_sequences *all) {
    for (int64_t b = 0; used && b < all->count; b++) {
        const int64_t count = ow_view_index(used, b), most = ow_sequence_length(all, b);
        if (count < 0 || count > most)
            return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                           "`%s`[%" PRId64 "] must be in [0, %" PRId64 "], got %" PRId64,
                           ow_call_name_of(call, used), b, most, count);
    }
    return OPW_OK;
}

opw_status ow_lightning_indexer_check(const ow_call *call) {
    const ow_indexer_call op = ow_indexer_call_of(call);
    OW_TRY(ow_indexer_batch_check(&op.batch, call));
    OW_TRY(check_used(call, op.args.seqused_q, &op.batch.queries));
    OW_TRY(check_used(call, op.args.seqused_k, &op.batch.entries));
    if (!op.args.cmp_residual_k)
        return OPW_OK;
    return ow_ids_check(op.args.cmp_residual_k, 0, op.args.cmp_ratio - 1, call->op->info.name,
                        "cmp_residual_k");
}
