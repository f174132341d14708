#include <stdlib.h>

#include "base/element.h"
#include "ops/indexer/topk/call.h"
#include "ops/rank.h"
#include "reference/dense.h"

typedef struct candidate {
    double score, entry;
} candidate;

static int by_rank(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    return ow_ranks_before(b->score, (int64_t)b->entry, a->score, (int64_t)a->entry) -
           ow_ranks_before(a->score, (int64_t)a->entry, b->score, (int64_t)b->entry);
}

static int by_entry(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    return (a->entry > b->entry) - (a->entry < b->entry);
}

static double score_of(const ow_indexer_batch *batch, const double *q, const double *w,
                       const double *k) {
    double score = 0;
    for (int64_t h = 0; h < batch->H; h++) {
        double dot = 0;
        for (int64_t c = 0; c < batch->D; c++)
            dot += q[h * batch->D + c] * k[c];
        score += w[h] * (dot < 0 ? 0 : dot);
    }
    return score;
}

static void choose(const void *job, int64_t t, double *scratch) {
    const ow_indexer_call *op = job;
    const ow_lightning_indexer *args = &op->args;
    const ow_indexer_token token = ow_indexer_query_at(op, t);
    const int64_t H = args->H, D = args->D, count = ow_min(token.entries, args->topk);
    double *q = scratch, *w = q + H * D, *k = w + H;
    candidate *all = (candidate *)(k + D);
    for (int64_t i = 0; i < H * D; i++)
        q[i] = ow_get(args->q, t * H * D + i);
    for (int64_t h = 0; h < H; h++)
        w[h] = ow_get(args->w, t * H + h);
    for (int64_t j = 0; j < token.entries; j++) {
        for (int64_t c = 0; c < D; c++)
            k[c] = ow_get(args->k, (token.row * args->n + token.first + j) * D + c);
        all[j] = (candidate){score_of(&op->batch, q, w, k), (double)j};
    }
    qsort(all, (size_t)token.entries, sizeof *all, by_rank);
    if (!args->return_value)
        qsort(all, (size_t)count, sizeof *all, by_entry);
    for (int64_t i = 0; i < args->topk; i++) {
        ow_set(args->sparse_indices, t * args->topk + i, i < count ? all[i].entry : -1);
        if (args->return_value)
            ow_set(args->sparse_values, t * args->topk + i, i < count ? all[i].score : -INFINITY);
    }
}

opw_status ow_lightning_indexer_reference(const ow_call *call) {
    const ow_indexer_call op = ow_indexer_call_of(call);
    const ow_indexer_batch *it = &op.batch;
    const int64_t tokens = it->B * it->S, scratch = (it->H + 1) * it->D + it->H + 2 * it->n;
    return ow_dense_each(call, tokens, tokens ? scratch : 0, choose, &op);
}
