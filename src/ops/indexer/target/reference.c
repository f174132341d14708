#include <math.h>

#include "base/element.h"
#include "generated/attention.h"
#include "reference/dense.h"

static double share_of(const ow_lightning_indexer_target *op, int64_t t, int64_t entry) {
    const int64_t H = op->H, D = op->D, row = t / op->S * op->n + entry;
    const double scale = op->softmax_scale != 0 ? op->softmax_scale : 1 / sqrt((double)D);
    double sum = 0;
    for (int64_t h = 0; h < H; h++) {
        double dot = 0;
        for (int64_t c = 0; c < D; c++)
            dot += ow_get(op->q, (t * H + h) * D + c) * ow_get(op->cmp_kv, row * D + c);
        sum += exp(scale * dot - ow_get(op->softmax_lse, t * H + h));
    }
    return sum / (double)H;
}

static void visit_place(const void *job, int64_t place, double *scratch) {
    const ow_lightning_indexer_target *op = job;
    const int64_t entry = (int64_t)ow_get(op->cmp_sparse_indices, place);
    (void)scratch;
    ow_set(op->attn_softmax_l1_norm, place, entry < 0 ? 0 : share_of(op, place / op->topk, entry));
}

opw_status ow_lightning_indexer_target_reference(const ow_call *call) {
    const ow_lightning_indexer_target op = ow_lightning_indexer_target_operands(call);
    return ow_dense_each(call, op.cmp_sparse_indices->numel, 0, visit_place, &op);
}
