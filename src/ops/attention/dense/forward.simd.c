#include "ops/attention/dense/strips.h"
#include "simd/convert.h"

static void attend_to_block(const ow_attention_task *task, const ow_attention_strip *strip,
                            ow_positions block) {
    const ow_positions keys = seen_in(strip, block);
    const int64_t count = ow_key_count(keys), offset = keys.first - block.first;
    if (count == 0)
        return;
    const float factor = compute_scores(task, strip, keys, offset);
    vf decay[STRIP_VECTORS], *scores = vf_row(task->scores, 0);
    vf *top = (vf *)strip->top, *total = (vf *)strip->total;
    for (int64_t v = 0; v < vf_count(strip->rows.count); v++)
        decay[v] = has_pairs(task->multiplier)
                       ? exponentiate(scores + v, count, factor, top + v, total + v, true)
                       : exponentiate(scores + v, count, factor, top + v, total + v, false);
    task->multiplier->multiply(
        &(ow_attention_product){task->op->Dv, strip->rows.count, words_of(task->multiplier, count),
                                ow_floats_from(task->v.pairs, words_of(task->multiplier, offset)),
                                task->scores, strip->sums, .a_is_transposed = true,
                                .accumulates = true, .factors = (const float *)decay});
}

static void attend(ow_attention_task *task, const ow_attention_rows *tile, ow_positions keys,
                   ow_attention_sums sums) {
    const ow_attention_call *op = task->op;
    const int64_t strips = ow_ceil_div(tile->count, OW_STRIP);
    for (int64_t i = 0; i < strips; i++) {
        ow_attention_strip *strip = &task->strip[i];
        open_strip(task, strip, ow_strip_of(*tile, i), (ow_floats){0});
        vf_fill((vf *)strip->top, OW_NO_TOP, STRIP_VECTORS);
        vf_fill((vf *)strip->total, 0, STRIP_VECTORS);
        vf_clear_rows(strip->sums, op->Dv);
    }
    const ow_positions seen = ow_common_keys(ow_keys_seen(op, tile), keys);
    for (ow_positions block = {.end = seen.first}; block.end < seen.end;) {
        block = block_of(block.end, OW_FORWARD_KEYS, keys, seen.end);
        load_keys(task, task->k, op->k, tile, block, false);
        load_keys(task, task->v, op->v, tile, block, true);
        for (int64_t i = 0; i < strips; i++)
            attend_to_block(task, &task->strip[i], block);
    }
    for (int64_t i = 0; i < strips; i++) {
        const ow_attention_strip *strip = &task->strip[i];
        const ow_attention_sums to = ow_attention_sums_from(sums, i * OW_STRIP);
        vf_transpose_block(to.values, strip->sums, op->Dv, strip->rows.count);
        memcpy(to.top, strip->top, (size_t)strip->rows.count * sizeof(float));
        memcpy(to.total, strip->total, (size_t)strip->rows.count * sizeof(float));
    }
}

/* What `finish` comes to where there is nothing to merge, and the rows lie one stride apart. */
static void divide_and_store(const ow_attention_call *op, const ow_attention_rows *tile,
                             ow_attention_sums sums) {
    for (int64_t row = 0; row < tile->count; row++) {
        vf *values = vf_row(sums.values, row);
        vf_scale_row(values, values, share_of(sums.total[row]), vf_count(op->Dv));
    }
    char *out = ow_attention_query(op->out, tile->sequence, tile->first, tile->head);
    vf_store_block(ow_block_at(op->out, out, 1), sums.values, tile->count, op->Dv);
}

static void finish(const ow_attention_call *op, const ow_attention_rows *tile,
                   ow_attention_sums sums, int64_t parts, int64_t stride) {
    if (parts == 1 && tile->heads == 1 && !op->sinks && !op->lse) {
        divide_and_store(op, tile, sums);
        return;
    }
    OW_FOR_EACH_ROW (row, tile) {
        const ow_attention_sums own = ow_attention_sums_from(sums, row.index);
        const float sink = op->sinks ? ow_element_f32(op->sinks, row.head) : -INFINITY;
        const float lse = merge_parts(own, parts, stride, sink, op->Dv);
        char *out = ow_attention_query(op->out, tile->sequence, row.query, row.head);
        vf_store_block(ow_block_at(op->out, out, 2), own.values, 1, op->Dv);
        if (op->lse)
            ow_store_f32(ow_attention_statistic(op->lse, tile->sequence, row.query, row.head),
                         OPW_FLOAT32, lse);
    }
}

const ow_attention_forward OW_SIMD_NAME(ow_attention_forward_kernel) = {attend, finish};
