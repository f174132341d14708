/* The list of the keys that a token takes.
 *
 * A key's *id* is its row in `ori_kv`, or Sk plus its row in `cmp_kv`. A list ascends, so the order
 * of the indices changes no sum. */
#ifndef OW_OPS_ATTENTION_SPARSE_KEYS_H
#define OW_OPS_ATTENTION_SPARSE_KEYS_H

#include "ops/attention/sparse/call.h"

typedef struct ow_key_list {
    int64_t *ids, count;
} ow_key_list;

/* The length of the longest list. It reads no data. */
int64_t ow_sparse_most_keys(const ow_sparse_call *op);

/* `ids` and `spare` have room for the longest. */
ow_key_list ow_sparse_list_keys(const ow_sparse_call *op, int64_t token, int64_t *ids,
                                int64_t *spare);

static inline ow_key_list ow_some_keys(ow_key_list keys, int64_t first, int64_t most) {
    return (ow_key_list){keys.ids + first, ow_min(keys.count - first, most)};
}

#endif
