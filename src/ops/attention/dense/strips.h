/* What the forward and the backward pass both do to strips and blocks. For a *.simd.c file. */
#ifndef OW_OPS_ATTENTION_DENSE_STRIPS_H
#define OW_OPS_ATTENTION_DENSE_STRIPS_H

#include "ops/attention/dense/scores.h"
#include "ops/attention/words.h"

/* ---- Loading ---- */

/* A block of k or v. */
static inline void load_keys(const ow_attention_task *task, ow_word_matrix to, const ow_view *view,
                             const ow_attention_rows *tile, ow_positions keys, bool needs_pairs) {
    for (int64_t key = keys.first, end; key < keys.end; key = end) {
        char *row = ow_attention_key(task->op, view, tile->sequence, key, tile->group);
        end = ow_attention_page_end(task->op, key, keys.end);
        copy_as_words(task->multiplier, ow_floats_from(to.rows, key - keys.first),
                      ow_block_at(view, row, 1), end - key, view->shape[3]);
    }
    if (needs_pairs && has_pairs(task->multiplier))
        pair_rows(to.pairs, to.rows, ow_key_count(keys), view->shape[3]);
}

/* A strip of q or out_grad: transposed, and as words along its rows if `by_rows` has data. */
static inline void load_rows(const ow_attention_task *task, ow_floats transposed, ow_floats by_rows,
                             const ow_view *view, const ow_attention_rows *rows) {
    if (rows->heads == 1 && !by_rows.data && !has_pairs(task->multiplier)) { /* one stride apart */
        char *first = ow_attention_query(view, rows->sequence, rows->first, rows->head);
        vf_load_block(transposed, ow_block_transposed(ow_block_at(view, first, 1)), view->shape[3],
                      rows->count);
        return;
    }
    const ow_floats words = by_rows.data && !has_pairs(task->multiplier) ? by_rows : task->rows;
    OW_FOR_EACH_ROW (row, rows) {
        char *from = ow_attention_query(view, rows->sequence, row.query, row.head);
        copy_as_words(task->multiplier, ow_floats_from(words, row.index),
                      ow_block_at(view, from, 2), 1, view->shape[3]);
    }
    vf_transpose_block(transposed, words, rows->count, words_of(task->multiplier, view->shape[3]));
    if (by_rows.data && has_pairs(task->multiplier))
        pair_rows(by_rows, words, rows->count, view->shape[3]);
}

static inline void open_strip(const ow_attention_task *task, ow_attention_strip *strip,
                              ow_attention_rows rows, ow_floats q_by_rows) {
    const int64_t first = ow_first_row(&rows).query;
    strip->rows = rows;
    strip->seen = ow_keys_seen(task->op, &rows);
    vf_fill((vf *)strip->queries, 0, STRIP_VECTORS);
    OW_FOR_EACH_ROW (row, &rows)
        strip->queries[row.index] = (float)(row.query - first);
    load_rows(task, strip->q, q_by_rows, task->op->q, &rows);
}

/* ---- Blocks ---- */

/* The part of `keys` that shares a block of `size` with `key`, for a tile that sees up to `end`.
 * One key more completes the last word, whichever strip ends there. */
OW_INLINE ow_positions block_of(int64_t key, int64_t size, ow_positions keys, int64_t end) {
    const int64_t first = key - key % size;
    return ow_common_keys(keys, (ow_positions){first, ow_min(first + size, end + 1)});
}

/* What a strip sees of a block, from the start of a word. */
OW_INLINE ow_positions seen_in(const ow_attention_strip *strip, ow_positions block) {
    ow_positions keys = ow_common_keys(strip->seen, block);
    if (keys.first < keys.end)
        keys.first -= (keys.first - block.first) % 2;
    return keys;
}

/* ---- Scores ---- */

/* Scales, caps, adds the terms and hides. */
static inline void adjust_scores(const ow_attention_task *task, const ow_attention_strip *strip,
                                 ow_positions keys) {
    const ow_attention_call *op = task->op;
    const ow_attention_rows *rows = &strip->rows;
    const bool has_terms = op->mask || op->bias;
    if (has_terms) {
        OW_FOR_EACH_ROW (row, rows)
            load_terms(op, ow_floats_row(task->terms_by_rows, row.index), rows->sequence->batch,
                       row, keys);
        vf_transpose_block(task->terms, task->terms_by_rows, rows->count, ow_key_count(keys));
    }
    const scoring how = scoring_of(op);
    const int64_t position = ow_attention_position(rows->sequence, ow_first_row(rows).query);
    const int64_t vectors = vf_count(rows->count), count = ow_key_count(keys);
    for (int64_t j = 0; j < count; j++) {
        /* The strip's queries in [first, last] see this key. */
        const int64_t ahead = keys.first + j - position;
        const vf first = vf_splat(op->is_causal ? (float)ahead : 0);
        const vf last = vf_splat((float)(ahead + op->window - 1));
        vf *scores = vf_row(task->scores, j);
        const vf *terms = has_terms ? vf_row(task->terms, j) : NULL;
        vf *slopes = task->slopes.data ? vf_row(task->slopes, j) : NULL;
        for (int64_t v = 0; v < vectors; v++) {
            const vf query = ((const vf *)strip->queries)[v], hidden = vf_splat(-INFINITY);
            const vf score =
                score_of(how, scores[v], terms ? terms + v : NULL, slopes ? slopes + v : NULL);
            scores[v] = vf_select(vf_greater(first, query), hidden,
                                  vf_select(vf_greater(query, last), hidden, score));
        }
    }
}

/* Fills task->scores for `keys`, which lie `offset` into the block, and hides further rows up to a
 * multiple of VF_CHAINS. Returns a positive factor that the scores still lack. */
static inline float compute_scores(const ow_attention_task *task, const ow_attention_strip *strip,
                                   ow_positions keys, int64_t offset) {
    const ow_attention_call *op = task->op;
    const ow_attention_rows *rows = &strip->rows;
    const int64_t count = ow_key_count(keys);
    task->multiplier->multiply(&(ow_attention_product){count, rows->count, task->key_words,
                                                       ow_floats_from(task->k.rows, offset),
                                                       strip->q, .sums = task->scores});
    hide_spare_keys(task->scores, count);
    const ow_positions by_all =
        ow_keys_between(op, rows->sequence, (rows->first + rows->count - 1) / rows->heads,
                        ow_first_row(rows).query);
    if (by_all.first <= keys.first && keys.end <= by_all.end && !op->mask && !op->bias &&
        op->softcap == 0 && (float)op->scale > 0)
        return (float)op->scale;
    adjust_scores(task, strip, keys);
    return 1;
}

#endif
