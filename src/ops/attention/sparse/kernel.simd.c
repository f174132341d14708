#include "ops/attention/sparse/kernel.h"

#include "ops/attention/softmax.h"
#include "simd/convert.h"

static ow_block heads_of(const ow_view *view, ow_sparse_strip strip) {
    return ow_block_at(view, ow_sparse_row(view, strip.b, strip.query, strip.head), 2);
}

/* In softmax_lse or its gradient. */
static char *statistic_of(const ow_view *view, ow_sparse_strip strip, int64_t row) {
    return ow_sparse_row(view, strip.b, 0, strip.query) + (strip.head + row) * view->stride[3];
}

static float sink_of(const ow_sparse_call *op, int64_t head) {
    return op->sinks ? ow_element_f32(op->sinks, head) : -INFINITY;
}

/* It must not round to 0, since it multiplies -infinity. */
static float scale_of(const ow_sparse_call *op) {
    return fmaxf((float)op->scale, FLT_MIN);
}

static ow_block key_at(const ow_sparse_call *op, int64_t b, int64_t id) {
    const bool is_entry = id >= op->ori.rows;
    const ow_view *kv = is_entry ? op->cmp.kv : op->ori.kv;
    return ow_block_at(kv, ow_sparse_row(kv, b, is_entry ? id - op->ori.rows : id, 0), 1);
}

/* Loads the block of keys that starts at `first`, and returns their number. */
static int64_t gather(const ow_sparse_task *task, int64_t b, ow_key_list keys, int64_t first) {
    enum { AHEAD = 2 };
    const ow_sparse_call *op = task->op;
    const ow_key_list block = ow_some_keys(keys, first, OW_SPARSE_KEYS);
    for (int64_t j = 0; j < block.count; j++) {
        if (first + j + AHEAD < keys.count) {
            const ow_block later = key_at(op, b, block.ids[j + AHEAD]);
            if (later.column_stride == ow_dtype_size(later.dtype))
                ow_prefetch_span((uintptr_t)later.data, op->D * later.column_stride);
        }
        copy_as_words(task->multiplier, ow_floats_from(task->keys.rows, j),
                      key_at(op, b, block.ids[j]), 1, op->D);
    }
    if (has_pairs(task->multiplier))
        pair_rows(task->keys.pairs, task->keys.rows, block.count, op->D);
    return block.count;
}

static void load_transposed(const ow_sparse_task *task, ow_floats to, const ow_view *view,
                            ow_sparse_strip strip) {
    OW_SIMD_NAME(ow_float_pack)
        .pack((char *)to.data, to.stride * OW_WORD, false, task->multiplier->word_depth,
              heads_of(view, strip), strip.count, task->op->D);
}

/* dots [keys, heads] = K * transposed, in slices whose panels stay in L1. */
static void multiply_keys(const ow_sparse_task *task, ow_floats dots, ow_floats transposed,
                          int64_t keys, int64_t heads) {
    enum { SLICE = 128 };
    const int64_t words = words_of(task->multiplier, task->op->D);
    const ow_floats rows = task->keys.rows;
    for (int64_t word = 0; word < words; word += SLICE)
        task->multiplier->multiply(&(ow_attention_product){keys,
                                                           heads,
                                                           ow_min(words - word, SLICE),
                                                           {rows.data + word, rows.stride},
                                                           ow_floats_from(transposed, word),
                                                           dots,
                                                           .accumulates = word > 0});
}

/* sums [heads, D] += weights' * K, for weights [keys, heads] as words along the keys. */
static void sum_over_keys(const ow_sparse_task *task, ow_floats sums, ow_floats weights,
                          int64_t keys, int64_t heads, bool accumulates) {
    task->multiplier->multiply(&(ow_attention_product){
        heads, task->op->D, words_of(task->multiplier, keys), weights, task->keys.pairs, sums,
        .a_is_transposed = true, .accumulates = accumulates});
}

/* ---- Forward ---- */

static void attend(const ow_sparse_task *task, ow_sparse_strip strip, ow_key_list keys,
                   ow_attention_sums sums) {
    const ow_sparse_call *op = task->op;
    const float scale = scale_of(op);
    vf *scores = vf_row(task->scores, 0), *top = (vf *)task->top, *total = (vf *)task->total;
    vf_fill(top, OW_NO_TOP, STRIP_VECTORS);
    vf_fill(total, 0, STRIP_VECTORS);
    load_transposed(task, task->q, op->q, strip);
    if (keys.count == 0)
        vf_clear_rows(sums.values, strip.count);
    for (int64_t first = 0; first < keys.count; first += OW_SPARSE_KEYS) {
        const int64_t count = gather(task, strip.b, keys, first);
        multiply_keys(task, task->scores, task->q, count, strip.count);
        hide_spare_keys(task->scores, count);
        float decay[OW_STRIP];
        for (int64_t v = 0; v < vf_count(strip.count); v++)
            vf_store(decay + v * VF_LANES, OPW_FLOAT32,
                     has_pairs(task->multiplier)
                         ? exponentiate(scores + v, count, scale, top + v, total + v, true)
                         : exponentiate(scores + v, count, scale, top + v, total + v, false));
        for (int64_t row = 0; first && row < strip.count; row++)
            if (decay[row] != 1) /* ever more rarely, as the top settles */
                vf_scale_row(vf_row(sums.values, row), vf_row(sums.values, row), decay[row],
                             vf_count(op->D));
        sum_over_keys(task, sums.values, task->scores, count, strip.count, first > 0);
    }
    memcpy(sums.top, top, (size_t)strip.count * sizeof(float));
    memcpy(sums.total, total, (size_t)strip.count * sizeof(float));
}

static void finish(const ow_sparse_call *op, ow_sparse_strip strip, ow_attention_sums sums,
                   int64_t parts, int64_t stride) {
    for (int64_t row = 0; row < strip.count; row++) {
        const ow_attention_sums own = ow_attention_sums_from(sums, row);
        const float lse = merge_parts(own, parts, stride, sink_of(op, strip.head + row), op->D);
        vf_store_block(ow_block_from(heads_of(op->out, strip), row, 0), own.values, 1, op->D);
        ow_store_f32(statistic_of(op->lse, strip, row), OPW_FLOAT32, lse);
    }
}

/* ---- Backward ---- */

static ow_span span_of(const ow_view *view, ow_sparse_strip strip, int64_t row) {
    return (ow_span){ow_block_from(heads_of(view, strip), row, 0).data, view->dtype,
                     view->stride[3]};
}

/* A lane without a head, and a head without keys or a sink, get an lse that makes every P zero. */
static void load_statistics(const ow_sparse_task *task, ow_sparse_strip strip, float *sink_terms) {
    const ow_sparse_call *op = task->op;
    vf_fill((vf *)task->lse, INFINITY, STRIP_VECTORS);
    vf_fill((vf *)task->delta, 0, STRIP_VECTORS);
    for (int64_t row = 0; row < strip.count; row++) {
        const float lse = ow_load_f32(statistic_of(op->lse, strip, row), OPW_FLOAT32);
        if (lse != -INFINITY) {
            task->lse[row] = lse;
            task->delta[row] = ow_dot(&OW_SIMD_NAME(ow_convert), span_of(op->out, strip, row),
                                      span_of(op->out_grad, strip, row), op->D);
            if (op->lse_grad)
                task->delta[row] -=
                    ow_load_f32(statistic_of(op->lse_grad, strip, row), OPW_FLOAT32);
        }
        sink_terms[strip.head + row] =
            -expf(sink_of(op, strip.head + row) - task->lse[row]) * task->delta[row];
    }
}

/* As words along the heads. */
static void load_by_heads(const ow_sparse_task *task, ow_floats to, const ow_view *view,
                          ow_sparse_strip strip) {
    OW_SIMD_NAME(ow_float_pack)
        .pack((char *)to.data, to.stride * OW_WORD, false, task->multiplier->word_depth,
              ow_block_transposed(heads_of(view, strip)), task->op->D, strip.count);
}

static void differentiate(const ow_sparse_task *task, ow_sparse_strip strip, ow_key_list keys,
                          ow_floats key_terms, float *sink_terms) {
    const ow_sparse_call *op = task->op;
    const ow_attention_multiplier *multiplier = task->multiplier;
    const int64_t heads = strip.count;
    load_statistics(task, strip, sink_terms);
    if (!op->q_grad && !key_terms.data)
        return;
    load_transposed(task, task->q, op->q, strip);
    load_transposed(task, task->grad, op->out_grad, strip);
    if (key_terms.data) {
        load_by_heads(task, task->q_by_heads, op->q, strip);
        load_by_heads(task, task->grad_by_heads, op->out_grad, strip);
    }
    if (keys.count == 0)
        vf_clear_rows(task->q_sums, heads);
    for (int64_t first = 0; first < keys.count; first += OW_SPARSE_KEYS) {
        const int64_t count = gather(task, strip.b, keys, first);
        multiply_keys(task, task->scores, task->q, count, heads);
        multiply_keys(task, task->grads, task->grad, count, heads);
        hide_spare_keys(task->scores, count);
        for (int64_t v = 0; v < vf_count(heads); v++)
            weigh(vf_row(task->scores, 0) + v, vf_row(task->grads, 0) + v, NULL, count,
                  scale_of(op), scale_of(op), ((const vf *)task->lse)[v],
                  ((const vf *)task->delta)[v]);
        if (op->q_grad)
            sum_over_keys(task, task->q_sums,
                          pair_keys(multiplier, task->paired, task->grads, count, heads), count,
                          heads, first > 0);
        if (key_terms.data) {
            const ow_floats terms = ow_floats_from(key_terms, first);
            sum_over_rows(multiplier, terms, task->grads, task->q_by_heads, count, heads, op->D,
                          strip.head > 0);
            sum_over_rows(multiplier, terms, task->scores, task->grad_by_heads, count, heads, op->D,
                          true);
        }
    }
    if (op->q_grad)
        vf_store_block(heads_of(op->q_grad, strip), task->q_sums, heads, op->D);
}

const ow_sparse_kernels OW_SIMD_NAME(ow_sparse_attention) = {attend, finish, differentiate};
