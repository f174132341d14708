#include <inttypes.h>
#include <math.h>

#include "base/element.h"
#include "base/status.h"
#include "generated/attention.h"
#include "ops/attention/dense/call.h"

ow_attention_call ow_attention_call_of(const ow_call *call) {
    const int64_t window = ow_named_attr(call, OW_ATTENTION_window).integer;
    const double scale = ow_named_attr(call, OW_ATTENTION_scale).real;
    ow_attention_call op = {
        .q = &call->tensor[0],
        .k = &call->tensor[1],
        .v = &call->tensor[2],
        .sinks = ow_named_tensor(call, OW_ATTENTION_sinks),
        .mask = ow_named_tensor(call, OW_ATTENTION_mask),
        .bias = ow_named_tensor(call, OW_ATTENTION_bias),
        .seqused = ow_named_tensor(call, OW_ATTENTION_seqused_k),
        .leftpad = ow_named_tensor(call, OW_ATTENTION_leftpad_k),
        .table = ow_named_tensor(call, OW_ATTENTION_block_table),
        .out = ow_named_tensor(call, OW_ATTENTION_out),
        .lse = ow_named_tensor(call, OW_ATTENTION_lse),
        .out_grad = ow_named_gradient(call, OW_ATTENTION_out),
        .lse_grad = ow_named_gradient(call, OW_ATTENTION_lse),
        .q_grad = ow_named_gradient(call, OW_ATTENTION_q),
        .k_grad = ow_named_gradient(call, OW_ATTENTION_k),
        .v_grad = ow_named_gradient(call, OW_ATTENTION_v),
        .sinks_grad = ow_named_gradient(call, OW_ATTENTION_sinks),
        .bias_grad = ow_named_gradient(call, OW_ATTENTION_bias),
        .window = window ? ow_min(window, 2 * OW_MAX_BYTES) : 2 * OW_MAX_BYTES,
        .softcap = ow_named_attr(call, OW_ATTENTION_softcap).real,
        .is_causal = ow_named_attr(call, OW_ATTENTION_causal).integer,
    };
    op.H = op.q->shape[2];
    op.G = op.k->shape[2];
    op.D = op.q->shape[3];
    op.Dv = op.v->shape[3];
    op.heads = op.G ? op.H / op.G : 0;
    op.scale = scale != 0 ? scale : 1 / sqrt((double)op.D);
    op.queries = ow_sequences_of(ow_named_tensor(call, OW_ATTENTION_cu_seqlens_q), op.q->shape[0],
                                 op.q->shape[1]);
    op.keys = ow_sequences_of(ow_named_tensor(call, OW_ATTENTION_cu_seqlens_k), op.queries.count,
                              op.table ? ow_capped_product(op.table->shape[1], op.k->shape[1])
                                       : op.k->shape[1]);
    return op;
}

ow_attention_sequence ow_attention_sequence_at(const ow_attention_call *op, int64_t index) {
    ow_attention_sequence s = {index, .batch = index, .queries = op->queries.row_length,
                               .key_batch = index, .capacity = op->keys.row_length};
    if (op->queries.cu_seqlens) {
        s.batch = 0;
        s.token = ow_sequence_start(&op->queries, index);
        s.queries = ow_sequence_length(&op->queries, index);
    }
    if (op->keys.cu_seqlens) {
        s.key_batch = 0;
        s.key = ow_sequence_start(&op->keys, index);
        s.capacity = ow_sequence_length(&op->keys, index);
    }
    s.owned.first = op->leftpad ? ow_view_index(op->leftpad, index) : 0;
    s.owned.end = op->seqused ? ow_view_index(op->seqused, index) : s.capacity;
    return s;
}

/* ---- Shapes ---- */

static opw_status expect_pairs(const ow_call *call, const ow_attention_call *op,
                               const ow_view *view) {
    if (!view)
        return OPW_OK;
    if (op->queries.cu_seqlens)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`%s` does not go with `cu_seqlens_q`", ow_call_name_of(call, view));
    const int64_t sizes[] = {view->rank == 4 && view->shape[0] == 1 ? 1 : op->queries.count,
                             view->rank == 4 && view->shape[1] == 1 ? 1 : op->H,
                             op->queries.row_length, op->keys.row_length};
    return ow_expect_shape(call, view, "[B or 1, H or 1, Sq, Sk]", 4, sizes);
}

opw_status ow_attention_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_attention_call op = ow_attention_call_of(call);
    const int64_t count = op.queries.count;
    (void)shapes;
    if (op.G == 0 || op.heads * op.G != op.H || op.D == 0)
        return ow_fail_on_shape(call, op.k, "[.., .., G, D] with G a divisor of H, and D > 0");
    if (op.Dv == 0)
        return ow_fail_on_shape(call, op.v, "[.., .., G, Dv] with Dv > 0");
    if (count < 0)
        return ow_fail_on_shape(call, op.queries.cu_seqlens, "[N + 1]");
    if (op.queries.cu_seqlens && op.q->shape[0] != 1)
        return ow_fail_on_shape(call, op.q, "[1, Sq, H, D] with `cu_seqlens_q`");
    if (op.keys.cu_seqlens && (op.table || !op.queries.cu_seqlens))
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`cu_seqlens_k` needs `cu_seqlens_q`, and no `block_table`");
    if (!op.table && op.k->shape[0] != (op.keys.cu_seqlens ? 1 : count))
        return ow_fail_on_shape(call, op.k,
                                op.keys.cu_seqlens ? "[1, T, G, D] with `cu_seqlens_k`"
                                                   : "[N, Sk, G, D], with a row for each sequence");
    if (op.table && op.table->shape[0] != count)
        return ow_fail_on_shape(call, op.table, "[N, pages], with a row for each sequence");
    OW_TRY(ow_expect_shape(call, op.seqused, "[N]", 1, &count));
    OW_TRY(ow_expect_shape(call, op.leftpad, "[N]", 1, &count));
    OW_TRY(expect_pairs(call, &op, op.mask));
    return expect_pairs(call, &op, op.bias);
}

/* ---- Values ---- */

static opw_status check_pages(const ow_attention_call *op, const ow_attention_sequence *s,
                              const char *name) {
    const ow_view *table = op->table;
    const int64_t size = op->k->shape[1], end = ow_ceil_div(s->owned.end, size);
    for (int64_t page = s->owned.first / size; page < end; page++) {
        const int64_t block = ow_load_index(
            table->data + s->index * table->stride[0] + page * table->stride[1], table->dtype);
        if (block < 0 || block >= op->k->shape[0])
            return ow_fail(OPW_ERROR_ARGUMENT, name,
                           "`block_table` must hold blocks in [0, %" PRId64 "), got %" PRId64
                           " at page %" PRId64 " of sequence %" PRId64,
                           op->k->shape[0], block, page, s->index);
    }
    return OPW_OK;
}

/* The gradient takes P = exp(s - lse). A float32 lse is off by up to |lse| / 2^24, so a bias of
 * -1e9 on a whole row leaves nothing of the softmax's divisor in it. That is harmless only if no
 * gradient comes to the row, as with padding. */
static opw_status check_lse(const ow_attention_call *op, const char *name) {
    const double largest = 0x1p16;
    const int64_t Sq = op->q->shape[1];
    for (int64_t i = 0; i < op->lse->numel; i++) {
        const double lse = ow_get(op->lse, i);
        if (!isfinite(lse) || fabs(lse) <= largest)
            continue;
        const int64_t query = i % Sq, head = i / Sq % op->H, batch = i / Sq / op->H;
        const int64_t row = (batch * Sq + query) * op->H + head;
        bool has_grad = op->lse_grad && ow_get(op->lse_grad, i) != 0;
        for (int64_t c = 0; c < op->Dv && !has_grad; c++)
            has_grad = ow_get(op->out_grad, row * op->Dv + c) != 0;
        if (has_grad)
            return ow_fail(OPW_ERROR_ARGUMENT, name,
                           "with this `bias`, query %" PRId64 " has an `lse` of %g, which is too "
                           "large for its gradient; hide keys with `mask` or -infinity",
                           query, lse);
    }
    return OPW_OK;
}

opw_status ow_attention_check(const ow_call *call) {
    const ow_attention_call op = ow_attention_call_of(call);
    const char *name = call->op->info.name;
    if (op.table && (op.k_grad || op.v_grad))
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "with a `block_table`, `k` and `v` have no gradient");
    OW_TRY(ow_sequences_check_named(&op.queries, name, "cu_seqlens_q"));
    OW_TRY(ow_sequences_check_named(&op.keys, name, "cu_seqlens_k"));
    const bool has_indices = op.seqused || op.leftpad || (op.table && op.table->numel);
    for (int64_t b = 0; has_indices && b < op.queries.count; b++) {
        const ow_attention_sequence s = ow_attention_sequence_at(&op, b);
        if (s.owned.first < 0 || s.owned.first > s.owned.end || s.owned.end > s.capacity)
            return ow_fail(OPW_ERROR_ARGUMENT, name,
                           "sequence %" PRId64 " needs 0 <= `leftpad_k` <= `seqused_k` <= %" PRId64
                           ", got %" PRId64 " and %" PRId64,
                           b, s.capacity, s.owned.first, s.owned.end);
        if (op.table && s.owned.first < s.owned.end)
            OW_TRY(check_pages(&op, &s, name));
    }
    return op.bias && op.out_grad ? check_lse(&op, name) : OPW_OK;
}
