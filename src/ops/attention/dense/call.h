/* The operands of attention or its gradient, and where a sequence lies in them. */
#ifndef OW_OPS_ATTENTION_DENSE_CALL_H
#define OW_OPS_ATTENTION_DENSE_CALL_H

#include "core/call.h"
#include "sequence/cache.h"
#include "sequence/packed.h"

/* Tensors that the call lacks are NULL. */
typedef struct ow_attention_call {
    const ow_view *q, *k, *v, *sinks, *mask, *bias, *seqused, *leftpad, *table, *out, *lse;
    const ow_view *out_grad, *lse_grad, *q_grad, *k_grad, *v_grad, *sinks_grad, *bias_grad;
    ow_sequences queries, keys;
    int64_t H, G, D, Dv;
    int64_t heads;  /* of a group */
    int64_t window; /* without one, longer than any sequence */
    double scale, softcap;
    bool is_causal;
} ow_attention_call;

ow_attention_call ow_attention_call_of(const ow_call *call);

typedef struct ow_attention_sequence {
    int64_t index;
    int64_t batch, token, queries;    /* its row of q, its first token there, and how many */
    int64_t key_batch, key, capacity; /* the same in k and v, unless they are paged */
    ow_positions owned;
} ow_attention_sequence;

ow_attention_sequence ow_attention_sequence_at(const ow_attention_call *op, int64_t index);

static inline int64_t ow_attention_position(const ow_attention_sequence *s, int64_t query) {
    return s->owned.end - s->queries + query;
}

/* In q, out or their gradients. */
static inline char *ow_attention_query(const ow_view *view, const ow_attention_sequence *s,
                                       int64_t query, int64_t head) {
    return view->data + s->batch * view->stride[0] + (s->token + query) * view->stride[1] +
           head * view->stride[2];
}

/* In lse or its gradient. */
static inline char *ow_attention_statistic(const ow_view *view, const ow_attention_sequence *s,
                                           int64_t query, int64_t head) {
    return view->data + s->batch * view->stride[0] + head * view->stride[1] +
           (s->token + query) * view->stride[2];
}

/* In k, v or their gradients. */
static inline char *ow_attention_key(const ow_attention_call *op, const ow_view *view,
                                     const ow_attention_sequence *s, int64_t key, int64_t group) {
    char *row =
        op->table ? ow_cache_row(&(ow_cache){.blocks = view, .table = op->table}, s->index, key)
                  : view->data + s->key_batch * view->stride[0] + (s->key + key) * view->stride[1];
    return row + group * view->stride[2];
}

/* Where the keys from `key` on stop being one stride apart, or `end`. */
static inline int64_t ow_attention_page_end(const ow_attention_call *op, int64_t key, int64_t end) {
    return op->table ? ow_min(ow_round_up(key + 1, op->k->shape[1]), end) : end;
}

/* In mask, bias or its gradient. */
static inline char *ow_attention_pair(const ow_view *view, int64_t batch, int64_t head,
                                      int64_t query, int64_t key) {
    return view->data + (view->shape[0] > 1 ? batch * view->stride[0] : 0) +
           (view->shape[1] > 1 ? head * view->stride[1] : 0) + query * view->stride[2] +
           key * view->stride[3];
}

#endif
