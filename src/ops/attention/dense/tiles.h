/* How the queries and the keys are cut up.
 *
 * A *row* is one head of one token. A group's heads follow each other, so they share each pass over
 * its keys. A *tile* is the rows of a task, and a *strip* 64 of them. Strips and blocks of keys
 * start at fixed multiples, so the height of a tile changes no bit. */
#ifndef OW_OPS_ATTENTION_DENSE_TILES_H
#define OW_OPS_ATTENTION_DENSE_TILES_H

#include "ops/attention/dense/call.h"
#include "ops/attention/scratch.h"

enum { OW_MAX_STRIPS = 8 };

/* Row r is head `head` + r % heads of query r / heads. */
typedef struct ow_attention_rows {
    const ow_attention_sequence *sequence;
    int64_t group, head, heads;
    int64_t first, count;
} ow_attention_rows;

/* Up to `most` rows of a group, from `first` on. The count is negative past the last. */
static inline ow_attention_rows ow_rows_of_group(const ow_attention_call *op,
                                                 const ow_attention_sequence *s, int64_t group,
                                                 int64_t first, int64_t most) {
    const int64_t count = ow_min(s->queries * op->heads - first, most);
    return (ow_attention_rows){s, group, group * op->heads, op->heads, first, count};
}

static inline ow_attention_rows ow_strip_of(ow_attention_rows tile, int64_t index) {
    tile.first += index * OW_STRIP;
    tile.count = ow_min(tile.count - index * OW_STRIP, OW_STRIP);
    return tile;
}

/* for (ow_attention_row r = ow_first_row(rows); r.index < rows->count; ow_next_row(rows, &r)) */
typedef struct ow_attention_row {
    int64_t index, query, head;
} ow_attention_row;

static inline ow_attention_row ow_first_row(const ow_attention_rows *rows) {
    OW_ASSUME(rows->heads > 0);
    return (ow_attention_row){0, rows->first / rows->heads, rows->head + rows->first % rows->heads};
}

static inline void ow_next_row(const ow_attention_rows *rows, ow_attention_row *row) {
    row->index++;
    if (++row->head == rows->head + rows->heads) {
        row->head = rows->head;
        row->query++;
    }
}

#define OW_FOR_EACH_ROW(row, rows)                                                                 \
    for (ow_attention_row row = ow_first_row(rows); (row).index < (rows)->count;                   \
         ow_next_row(rows, &(row)))

static inline ow_positions ow_common_keys(ow_positions a, ow_positions b) {
    return (ow_positions){ow_max(a.first, b.first), ow_min(a.end, b.end)};
}

static inline int64_t ow_key_count(ow_positions keys) {
    return ow_max(keys.end - keys.first, 0);
}

/* From the first key that query `first` sees to the last that query `last` sees, masks aside. */
static inline ow_positions ow_keys_between(const ow_attention_call *op,
                                           const ow_attention_sequence *s, int64_t first,
                                           int64_t last) {
    return (ow_positions){ow_max(ow_attention_position(s, first) - op->window + 1, s->owned.first),
                          op->is_causal ? ow_attention_position(s, last) + 1 : s->owned.end};
}

static inline ow_positions ow_keys_seen(const ow_attention_call *op,
                                        const ow_attention_rows *rows) {
    return ow_keys_between(op, rows->sequence, ow_first_row(rows).query,
                           (rows->first + rows->count - 1) / rows->heads);
}

/* ---- Numbering the pieces of all sequences ---- */

/* Each token has `items`, and a piece up to `size` of one sequence. Packed sequences get the most
 * pieces that their place allows, so the last may be empty. */
typedef struct ow_pieces {
    const ow_sequences *all;
    int64_t items, size;
} ow_pieces;

static inline int64_t ow_first_piece(const void *pieces, int64_t sequence) {
    const ow_pieces *it = pieces;
    if (it->all->cu_seqlens)
        return ow_sequence_start(it->all, sequence) * it->items / it->size + sequence;
    return sequence * ow_ceil_div(it->all->row_length * it->items, it->size);
}

/* It reads no data. */
static inline int64_t ow_piece_count(const ow_pieces *it) {
    const int64_t items = ow_capped_product(it->all->row_length, it->items);
    return it->all->cu_seqlens ? items / it->size + it->all->count
                               : ow_capped_product(it->all->count, ow_ceil_div(items, it->size));
}

/* Returns the first item of a piece, within the sequence that it finds. */
static inline int64_t ow_find_piece(const ow_attention_call *op, const ow_pieces *it, int64_t piece,
                                    ow_attention_sequence *s) {
    *s = ow_attention_sequence_at(op, ow_sequence_holding(it->all, piece, ow_first_piece, it));
    return (piece - ow_first_piece(it, s->index)) * it->size;
}

#endif
