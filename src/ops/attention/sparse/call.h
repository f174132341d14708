/* The operands of sparse_flash_mla or its gradient. */
#ifndef OW_OPS_ATTENTION_SPARSE_CALL_H
#define OW_OPS_ATTENTION_SPARSE_CALL_H

#include "core/call.h"
#include "sequence/cache.h"

/* Where keys come from: `ori_kv` or `cmp_kv`. */
typedef struct ow_sparse_source {
    const ow_view *kv, *grad, *indices, *leftpad, *seqused;
    int64_t rows; /* 0 without `kv` */
} ow_sparse_source;

/* Tensors that the call lacks are NULL. */
typedef struct ow_sparse_call {
    const ow_view *q, *sinks, *residual, *topk_length, *out, *lse;
    const ow_view *out_grad, *lse_grad, *q_grad, *sinks_grad;
    ow_sparse_source ori, cmp;
    int64_t B, Sq, H, D;
    int64_t left, right; /* without a limit, longer than any sequence */
    int64_t ratio;
    double scale;
} ow_sparse_call;

ow_sparse_call ow_sparse_call_of(const ow_call *call);

static inline ow_positions ow_sparse_owned(const ow_sparse_source *source, int64_t b) {
    return (ow_positions){source->leftpad ? ow_view_index(source->leftpad, b) : 0,
                          source->seqused ? ow_view_index(source->seqused, b) : source->rows};
}

/* A row of a tensor with four axes. */
static inline char *ow_sparse_row(const ow_view *view, int64_t b, int64_t second, int64_t third) {
    return view->data + b * view->stride[0] + second * view->stride[1] + third * view->stride[2];
}

static inline int64_t ow_sparse_index(const ow_view *indices, int64_t b, int64_t query,
                                      int64_t column) {
    return ow_load_index(ow_sparse_row(indices, b, query, 0) + column * indices->stride[3],
                         indices->dtype);
}

#endif
