#include "ops/attention/dense/strips.h"
#include "simd/convert.h"

static float delta_of(const ow_attention_call *op, const ow_attention_sequence *s, int64_t query,
                      int64_t head) {
    const ow_view *out = op->out, *grad = op->out_grad;
    const float dot = ow_dot(
        &OW_SIMD_NAME(ow_convert),
        (ow_span){ow_attention_query(out, s, query, head), out->dtype, out->stride[3]},
        (ow_span){ow_attention_query(grad, s, query, head), grad->dtype, grad->stride[3]}, op->Dv);
    if (!op->lse_grad)
        return dot;
    return dot - ow_load_f32(ow_attention_statistic(op->lse_grad, s, query, head), OPW_FLOAT32);
}

/* A lane without a row, and a row that sees nothing, get an lse that makes every P zero. */
static void load_strip(const ow_attention_task *task, ow_attention_strip *strip,
                       ow_attention_rows rows, int wants) {
    const ow_attention_call *op = task->op;
    const ow_floats none = {0};
    open_strip(task, strip, rows, wants & OW_WANTS_KV ? strip->q_by_rows : none);
    load_rows(task, strip->grad, wants & OW_WANTS_KV ? strip->grad_by_rows : none, op->out_grad,
              &rows);
    vf_fill((vf *)strip->lse, INFINITY, STRIP_VECTORS);
    vf_fill((vf *)strip->delta, 0, STRIP_VECTORS);
    OW_FOR_EACH_ROW (row, &rows) {
        const float lse = ow_load_f32(
            ow_attention_statistic(op->lse, rows.sequence, row.query, row.head), OPW_FLOAT32);
        if (lse == -INFINITY)
            continue;
        strip->lse[row.index] = lse;
        strip->delta[row.index] = delta_of(op, rows.sequence, row.query, row.head);
    }
    if (wants & OW_WANTS_Q)
        vf_clear_rows(strip->sums, op->D);
}

static void add_to_queries(const ow_attention_task *task, const ow_attention_strip *strip,
                           int64_t keys, int64_t offset) {
    const ow_floats grads =
        pair_keys(task->multiplier, task->paired, task->grads, keys, strip->rows.count);
    task->multiplier->multiply(
        &(ow_attention_product){task->op->D, strip->rows.count, words_of(task->multiplier, keys),
                                ow_floats_from(task->k.pairs, words_of(task->multiplier, offset)),
                                grads, strip->sums, .a_is_transposed = true, .accumulates = true});
}

/* `origin` is the key of the first row of the task's sums. */
static void differentiate_block(const ow_attention_task *task, const ow_attention_strip *strip,
                                ow_positions block, int64_t origin, int wants) {
    const ow_attention_call *op = task->op;
    const ow_positions keys = seen_in(strip, block);
    const int64_t count = ow_key_count(keys), offset = keys.first - block.first;
    const int64_t rows = strip->rows.count, at = keys.first - origin;
    if (count == 0)
        return;
    const float factor = compute_scores(task, strip, keys, offset);
    task->multiplier->multiply(&(ow_attention_product){count, rows, task->value_words,
                                                       ow_floats_from(task->v.rows, offset),
                                                       strip->grad, .sums = task->grads});
    const bool is_for_bias = wants & OW_WANTS_BIAS;
    for (int64_t v = 0; v < vf_count(rows); v++)
        weigh(vf_row(task->scores, 0) + v, vf_row(task->grads, 0) + v,
              task->slopes.data && !is_for_bias ? vf_row(task->slopes, 0) + v : NULL, count, factor,
              is_for_bias ? 1 : (float)op->scale, ((const vf *)strip->lse)[v],
              ((const vf *)strip->delta)[v]);
    for (int64_t j = 0; is_for_bias && j < count; j++)
        vf_add_row(vf_row(task->bias_sums, at + j), vf_row(task->grads, j), vf_count(rows));
    if (wants & OW_WANTS_Q)
        add_to_queries(task, strip, count, offset);
    if (wants & OW_WANTS_KV && op->k_grad)
        sum_over_rows(task->multiplier, ow_floats_from(task->k_sums, at), task->grads,
                      strip->q_by_rows, count, rows, op->D, true);
    if (wants & OW_WANTS_KV && op->v_grad)
        sum_over_rows(task->multiplier, ow_floats_from(task->v_sums, at), task->scores,
                      strip->grad_by_rows, count, rows, op->Dv, true);
}

static void store_strip(const ow_attention_task *task, const ow_attention_strip *strip) {
    const ow_view *q_grad = task->op->q_grad;
    vf_transpose_block(task->rows, strip->sums, task->op->D, strip->rows.count);
    OW_FOR_EACH_ROW (row, &strip->rows) {
        char *to = ow_attention_query(q_grad, strip->rows.sequence, row.query, row.head);
        vf_store_block(ow_block_at(q_grad, to, 2), ow_floats_from(task->rows, row.index), 1,
                       task->op->D);
    }
}

static void differentiate(ow_attention_task *task, const ow_attention_rows *tile, ow_positions keys,
                          int wants) {
    const ow_attention_call *op = task->op;
    const int64_t strips = ow_ceil_div(tile->count, OW_STRIP);
    const ow_positions owned = ow_common_keys(tile->sequence->owned, keys);
    const ow_positions seen = ow_common_keys(ow_keys_seen(op, tile), keys);
    if (ow_key_count(seen) == 0 && !(wants & OW_WANTS_Q))
        return;
    for (int64_t i = 0; i < strips; i++)
        load_strip(task, &task->strip[i], ow_strip_of(*tile, i), wants);
    for (ow_positions block = {.end = seen.first}; block.end < seen.end;) {
        block = block_of(block.end, OW_BACKWARD_KEYS, owned, seen.end);
        load_keys(task, task->k, op->k, tile, block, wants & OW_WANTS_Q);
        load_keys(task, task->v, op->v, tile, block, false);
        for (int64_t i = 0; i < strips; i++)
            differentiate_block(task, &task->strip[i], block, keys.first, wants);
    }
    for (int64_t i = 0; wants & OW_WANTS_Q && i < strips; i++)
        store_strip(task, &task->strip[i]);
}

const ow_attention_backward OW_SIMD_NAME(ow_attention_backward_kernel) = {differentiate, delta_of};
