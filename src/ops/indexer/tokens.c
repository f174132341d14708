#include "ops/indexer/tokens.h"

#include <inttypes.h>

#include "base/status.h"
#include "generated/attention.h"
#include "ops/ids.h"

ow_indexer_batch ow_indexer_batch_of(const ow_call *call) {
    const ow_view *q = &call->tensor[0], *k = &call->tensor[1];
    const int64_t B = q->shape[0], S = q->shape[1], n = k->shape[1];
    return (ow_indexer_batch){
        q,
        k,
        ow_sequences_of(ow_named_tensor(call, OW_ATTENTION_cu_seqlens_q), B, S),
        ow_sequences_of(ow_named_tensor(call, OW_ATTENTION_cu_seqlens_k), B, n),
        .B = B,
        .S = S,
        .H = q->shape[2],
        .D = q->shape[3],
        .n = n,
    };
}

static int64_t first_token(const void *queries, int64_t sequence) {
    return ow_sequence_start(queries, sequence);
}

ow_indexer_token ow_indexer_token_at(const ow_indexer_batch *batch, int64_t index) {
    const ow_sequences *queries = &batch->queries, *entries = &batch->entries;
    const int64_t row = index / batch->S, column = index % batch->S;
    if (!queries->cu_seqlens)
        return (ow_indexer_token){row, column, row, column, 0, batch->n};
    const int64_t sequence = ow_sequence_holding(queries, index, first_token, queries);
    return (ow_indexer_token){row,
                              column,
                              sequence,
                              index - ow_sequence_start(queries, sequence),
                              ow_sequence_start(entries, sequence),
                              ow_sequence_length(entries, sequence)};
}

opw_status ow_indexer_batch_infer(const ow_indexer_batch *batch, const ow_call *call) {
    const ow_view *edges = batch->queries.cu_seqlens;
    if (batch->H == 0 || batch->D == 0)
        return ow_fail_on_shape(call, batch->q, "[B, S, H, D] with H > 0 and D > 0");
    if (!edges != !batch->entries.cu_seqlens)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`cu_seqlens_q` and `cu_seqlens_k` need each other");
    if (batch->queries.count < 0)
        return ow_fail_on_shape(call, edges, "[N + 1]");
    if (edges && batch->B != 1)
        return ow_fail_on_shape(call, batch->q, "[1, S, H, D] with `cu_seqlens_q`");
    return OPW_OK;
}

opw_status ow_indexer_batch_check(const ow_indexer_batch *batch, const ow_call *call) {
    OW_TRY(ow_sequences_check_named(&batch->queries, call->op->info.name, "cu_seqlens_q"));
    return ow_sequences_check_named(&batch->entries, call->op->info.name, "cu_seqlens_k");
}

opw_status ow_indexer_check_indices(const ow_indexer_batch *batch, const ow_call *call,
                                    const ow_view *indices) {
    const char *op = call->op->info.name, *name = ow_call_name_of(call, indices);
    OW_TRY(ow_ids_check(indices, -1, batch->n - 1, op, name));
    for (int64_t t = 0; batch->queries.cu_seqlens && t < batch->S; t++) {
        const ow_indexer_token token = ow_indexer_token_at(batch, t);
        const ow_block row = ow_indexer_part(indices, &token);
        for (int64_t i = 0; i < indices->shape[3]; i++) {
            const int64_t entry = ow_load_index(ow_block_from(row, 0, i).data, row.dtype);
            if (entry >= token.entries)
                return ow_fail(OPW_ERROR_ARGUMENT, op,
                               "`%s` has %" PRId64 " for token %" PRId64
                               ", whose sequence has %" PRId64 " entries",
                               name, entry, t, token.entries);
        }
    }
    return OPW_OK;
}
