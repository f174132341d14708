#include "ops/attention/sparse/keys.h"

int64_t ow_sparse_most_keys(const ow_sparse_call *op) {
    if (op->q->numel == 0)
        return 0;
    const int64_t window = ow_min(op->left + op->right + 1, op->ori.rows);
    return (op->ori.indices ? op->ori.indices->shape[3] : window) +
           (op->cmp.indices ? op->cmp.indices->shape[3] : op->cmp.rows);
}

/* A radix sort, since comparisons would take longer than a step's share of the products. */
static void sort(int64_t *ids, int64_t count, int64_t largest, int64_t *spare) {
    enum { BITS = 7, DIGITS = 1 << BITS };
    for (int shift = 0; shift < 63 && largest >> shift; shift += BITS) {
        int64_t place[DIGITS + 1] = {0};
        for (int64_t i = 0; i < count; i++)
            place[(ids[i] >> shift) % DIGITS + 1]++;
        for (int digit = 1; digit < DIGITS; digit++)
            place[digit] += place[digit - 1];
        for (int64_t i = 0; i < count; i++)
            spare[place[(ids[i] >> shift) % DIGITS]++] = ids[i];
        memcpy(ids, spare, (size_t)count * sizeof *ids);
    }
}

static void append_range(ow_key_list *keys, int64_t first, int64_t end) {
    for (int64_t id = first; id < end; id++)
        keys->ids[keys->count++] = id;
}

static void append_indices(ow_key_list *keys, const ow_view *indices, int64_t b, int64_t query,
                           int64_t most, int64_t first_id) {
    for (int64_t column = 0; column < ow_min(indices->shape[3], most); column++) {
        const int64_t j = ow_sparse_index(indices, b, query, column);
        if (j >= 0)
            keys->ids[keys->count++] = first_id + j;
    }
}

static bool ascends(ow_key_list keys) {
    for (int64_t i = 1; i < keys.count; i++)
        if (keys.ids[i] < keys.ids[i - 1])
            return false;
    return true;
}

ow_key_list ow_sparse_list_keys(const ow_sparse_call *op, int64_t token, int64_t *ids,
                                int64_t *spare) {
    const int64_t b = token / op->Sq, query = token % op->Sq, Sk = op->ori.rows;
    const ow_positions owned = ow_sparse_owned(&op->ori, b);
    const int64_t p = owned.end - op->Sq + query;
    ow_key_list keys = {ids, 0};
    if (op->ori.indices)
        append_indices(&keys, op->ori.indices, b, query, INT64_MAX, 0);
    else
        append_range(&keys, ow_max(p - op->left, owned.first),
                     ow_min(p + op->right + 1, owned.end));

    const int64_t entries = ow_sparse_owned(&op->cmp, b).end;
    int64_t most = INT64_MAX;
    if (op->topk_length)
        most = ow_view_index(op->topk_length, token);
    else if (!op->cmp.indices && op->residual) /* later tokens may have completed some */
        most =
            entries - (op->Sq - query + op->ratio - 2 - ow_view_index(op->residual, b)) / op->ratio;
    else if (!op->cmp.indices)
        most = (p + 1 - owned.first) / op->ratio;
    if (op->cmp.indices)
        append_indices(&keys, op->cmp.indices, b, query, most, Sk);
    else
        append_range(&keys, Sk, Sk + ow_min(most, entries));
    if (!ascends(keys))
        sort(ids, keys.count, Sk + entries, spare);
    return keys;
}
