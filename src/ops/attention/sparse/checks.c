#include <inttypes.h>
#include <math.h>

#include "base/status.h"
#include "generated/attention.h"
#include "ops/attention/sparse/call.h"
#include "ops/ids.h"

static int64_t reach_of(const ow_call *call, int name) {
    const int64_t keys = ow_named_attr(call, name).integer;
    return keys < 0 ? OW_MAX_BYTES : ow_min(keys, OW_MAX_BYTES);
}

ow_sparse_call ow_sparse_call_of(const ow_call *call) {
    const ow_view *q = &call->tensor[0], *ori_kv = &call->tensor[1];
    const ow_view *cmp_kv = ow_named_tensor(call, OW_ATTENTION_cmp_kv);
    const double scale = ow_named_attr(call, OW_ATTENTION_softmax_scale).real;
    return (ow_sparse_call){
        .q = q,
        .sinks = ow_named_tensor(call, OW_ATTENTION_sinks),
        .residual = ow_named_tensor(call, OW_ATTENTION_cmp_residual_kv),
        .topk_length = ow_named_tensor(call, OW_ATTENTION_cmp_topk_length),
        .out = ow_named_tensor(call, OW_ATTENTION_out),
        .lse = ow_named_tensor(call, OW_ATTENTION_softmax_lse),
        .out_grad = ow_named_gradient(call, OW_ATTENTION_out),
        .lse_grad = ow_named_gradient(call, OW_ATTENTION_softmax_lse),
        .q_grad = ow_named_gradient(call, OW_ATTENTION_q),
        .sinks_grad = ow_named_gradient(call, OW_ATTENTION_sinks),
        .ori = {ori_kv, ow_named_gradient(call, OW_ATTENTION_ori_kv),
                ow_named_tensor(call, OW_ATTENTION_ori_sparse_indices),
                ow_named_tensor(call, OW_ATTENTION_leftpad_ori_kv),
                ow_named_tensor(call, OW_ATTENTION_seqused_ori_kv), ori_kv->shape[1]},
        .cmp = {cmp_kv, ow_named_gradient(call, OW_ATTENTION_cmp_kv),
                ow_named_tensor(call, OW_ATTENTION_cmp_sparse_indices), NULL,
                ow_named_tensor(call, OW_ATTENTION_seqused_cmp_kv), cmp_kv ? cmp_kv->shape[1] : 0},
        .B = q->shape[0],
        .Sq = q->shape[1],
        .H = q->shape[2],
        .D = q->shape[3],
        .left = reach_of(call, OW_ATTENTION_ori_win_left),
        .right = reach_of(call, OW_ATTENTION_ori_win_right),
        .ratio = ow_named_attr(call, OW_ATTENTION_cmp_ratio).integer,
        .scale = scale != 0 ? scale : 1 / sqrt((double)q->shape[3]),
    };
}

opw_status ow_sparse_flash_mla_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_sparse_call op = ow_sparse_call_of(call);
    const ow_view *const of_entries[] = {op.cmp.indices, op.cmp.seqused, op.residual,
                                         op.topk_length};
    (void)shapes;
    if (op.D == 0)
        return ow_fail_on_shape(call, op.q, "[B, Sq, H, D] with D > 0");
    for (int i = 0; !op.cmp.kv && i < OW_COUNT(of_entries); i++)
        if (of_entries[i])
            return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name, "`%s` needs `cmp_kv`",
                           ow_call_name_of(call, of_entries[i]));
    return OPW_OK;
}

/* ---- Values ---- */

static opw_status check_ids(const ow_call *call, const ow_view *ids, int64_t least, int64_t most) {
    return ids ? ow_ids_check(ids, least, most, call->op->info.name, ow_call_name_of(call, ids))
               : OPW_OK;
}

static opw_status check_owned(const ow_call *call, const ow_sparse_source *source, int64_t b) {
    const ow_positions owned = ow_sparse_owned(source, b);
    const ow_view *indices = source->indices;
    if (owned.first > owned.end)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "sequence %" PRId64
                       " needs `leftpad_ori_kv` <= `seqused_ori_kv`, got %" PRId64 " and %" PRId64,
                       b, owned.first, owned.end);
    for (int64_t i = 0; indices && indices->numel && i < indices->shape[1]; i++)
        for (int64_t column = 0; column < indices->shape[3]; column++) {
            const int64_t j = ow_sparse_index(indices, b, i, column);
            if (j != -1 && (j < owned.first || j >= owned.end))
                return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                               "`%s` has %" PRId64 " for query %" PRId64 " of sequence %" PRId64
                               ", which owns the rows [%" PRId64 ", %" PRId64 ")",
                               ow_call_name_of(call, indices), j, i, b, owned.first, owned.end);
        }
    return OPW_OK;
}

static opw_status check_source(const ow_call *call, const ow_sparse_source *source) {
    OW_TRY(check_ids(call, source->leftpad, 0, source->rows));
    OW_TRY(check_ids(call, source->seqused, 0, source->rows));
    OW_TRY(check_ids(call, source->indices, -1, source->rows - 1));
    for (int64_t b = 0; (source->leftpad || source->seqused) && b < source->kv->shape[0]; b++)
        OW_TRY(check_owned(call, source, b));
    return OPW_OK;
}

/* If the entries stand for more tokens than `ori_kv` has room for, its rows do not tell the length,
 * and a query would silently miss the later entries. If they are far too few for the default ratio,
 * the caller has forgotten it, and a query would see entries of later tokens. */
static opw_status check_length_is_known(const ow_call *call, const ow_sparse_call *op) {
    if (op->cmp.indices || op->topk_length || op->residual || op->q->numel == 0)
        return OPW_OK;
    for (int64_t b = 0; b < op->B; b++) {
        const ow_positions owned = ow_sparse_owned(&op->ori, b);
        const int64_t entries = ow_sparse_owned(&op->cmp, b).end, tokens = owned.end - owned.first;
        if (op->ratio == 1 && entries && entries <= tokens / 2)
            return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                           "%" PRId64 " entries are too few for %" PRId64
                           " tokens with a `cmp_ratio` of 1; give the tokens of an entry",
                           entries, tokens);
        if (entries > ow_ceil_div(op->ori.rows, op->ratio))
            return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                           "%" PRId64 " entries with a `cmp_ratio` of %" PRId64
                           " are more than the %" PRId64 " tokens of `ori_kv` make; if it holds "
                           "only the recent ones, give `cmp_residual_kv`",
                           entries, op->ratio, op->ori.rows);
    }
    return OPW_OK;
}

opw_status ow_sparse_flash_mla_check(const ow_call *call) {
    const ow_sparse_call op = ow_sparse_call_of(call);
    OW_TRY(check_source(call, &op.ori));
    OW_TRY(check_source(call, &op.cmp));
    OW_TRY(check_ids(call, op.residual, 0, op.ratio - 1));
    OW_TRY(check_ids(call, op.topk_length, 0, INT64_MAX));
    return check_length_is_known(call, &op);
}
