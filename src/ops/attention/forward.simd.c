#include "ops/attention/strips.h"
#include "simd/convert.h"

/* The online softmax of one vector of rows. It turns their scores into words of probabilities, and
 * returns the factor for their earlier sums. */
OW_INLINE vf exponentiate(vf *scores, int64_t count, float factor, vf *top, vf *total, bool pairs) {
    vf tops[VF_CHAINS], totals[VF_CHAINS];
    OW_UNROLL
    for (int c = 0; c < VF_CHAINS; c++)
        tops[c] = vf_splat(-INFINITY), totals[c] = vf_splat(0);
    for (int64_t j = 0; j < count; j += VF_CHAINS) {
        OW_UNROLL
        for (int c = 0; c < VF_CHAINS; c++)
            tops[c] = vf_max(scores[(j + c) * STRIP_VECTORS], tops[c]);
    }
    const vf largest = vf_max(vf_max(tops[0], tops[1]), vf_max(tops[2], tops[3]));
    const vf new_top = vf_max(largest * factor, *top), decay = vf_exp(*top - new_top);
    for (int64_t j = 0; j < count; j += VF_CHAINS) {
        vf p[VF_CHAINS];
        OW_UNROLL
        for (int c = 0; c < VF_CHAINS; c++)
            p[c] = scores[(j + c) * STRIP_VECTORS] * factor - new_top;
        vf_exp_each(p, VF_CHAINS);
        OW_UNROLL
        for (int c = 0; c < VF_CHAINS; c++) {
            totals[c] += p[c];
            if (!pairs)
                scores[(j + c) * STRIP_VECTORS] = p[c];
            else if (c % 2)
                scores[(j / 2 + c / 2) * STRIP_VECTORS] = pair_of(p[c - 1], p[c]);
        }
    }
    *top = new_top;
    *total = vf_fma(*total, decay, (totals[0] + totals[1]) + (totals[2] + totals[3]));
    return decay;
}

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
        decay[v] = has_pairs(task)
                       ? exponentiate(scores + v, count, factor, top + v, total + v, true)
                       : exponentiate(scores + v, count, factor, top + v, total + v, false);
    task->multiplier->multiply(&(ow_attention_product){
        task->op->Dv, strip->rows.count, words_of(task, count),
        ow_floats_from(task->v.pairs, words_of(task, offset)), task->scores, strip->sums,
        .a_is_transposed = true, .accumulates = true, .factors = (const float *)decay});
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

OW_INLINE float weight_of(float part_top, float top) {
    return part_top == top ? 1 : expf(part_top - top);
}

static void finish(const ow_attention_call *op, const ow_attention_rows *tile,
                   ow_attention_sums sums, int64_t parts, int64_t stride) {
    const int64_t vectors = vf_count(op->Dv);
    OW_FOR_EACH_ROW (row, tile) {
        const ow_attention_sums own = ow_attention_sums_from(sums, row.index);
        const float sink = op->sinks ? ow_element_f32(op->sinks, row.head) : -INFINITY;
        float top = sink;
        for (int64_t p = 0; p < parts; p++)
            top = own.top[p * stride] > top ? own.top[p * stride] : top;
        float total = op->sinks ? weight_of(sink, top) : 0;
        for (int64_t p = 0; p < parts; p++) {
            own.top[p * stride] = weight_of(own.top[p * stride], top);
            total += own.top[p * stride] * own.total[p * stride];
        }
        const float share = total == 0 ? 0 : 1 / total;
        vf *values = vf_row(own.values, 0);
        vf_scale_row(values, values, own.top[0] * share, vectors);
        for (int64_t p = 1; p < parts; p++)
            vf_add_scaled(values, vf_row(own.values, p * stride), own.top[p * stride] * share,
                          vectors);
        char *out = ow_attention_query(op->out, tile->sequence, row.query, row.head);
        vf_store_block(block_at(op->out, out, 2), own.values, 1, op->Dv);
        if (op->lse)
            ow_store_f32(ow_attention_statistic(op->lse, tile->sequence, row.query, row.head),
                         OPW_FLOAT32, total == 0 ? -INFINITY : top + logf(total));
    }
}

const ow_attention_forward OW_SIMD_NAME(ow_attention_forward_kernel) = {attend, finish};
