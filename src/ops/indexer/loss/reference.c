#include <math.h>

#include "base/element.h"
#include "generated/attention.h"
#include "ops/indexer/loss/call.h"
#include "reference/dense.h"

/* A chosen entry of a token. The first elements of its q and its k, in row-major order. */
typedef struct place {
    const ow_indexer_loss *op;
    int64_t token, index;
    int64_t q, k; /* k is negative for the index -1 */
} place;

static place place_at(const ow_indexer_loss *op, int64_t t, int64_t j) {
    const ow_indexer_batch *batch = &op->batch;
    const ow_indexer_token token = ow_indexer_token_at(batch, t);
    const int64_t index = t * op->topk + j, entry = (int64_t)ow_get(op->indices, index);
    return (place){op, t, index, t * batch->H * batch->D,
                   entry < 0 ? -1 : (token.row * batch->n + token.first + entry) * batch->D};
}

static double positive_dot(const place *at, int64_t h) {
    const ow_indexer_batch *batch = &at->op->batch;
    double dot = 0;
    for (int64_t c = 0; c < batch->D; c++)
        dot += ow_get(batch->q, at->q + h * batch->D + c) * ow_get(batch->k, at->k + c);
    return dot < 0 ? 0 : dot;
}

static double score_of(const place *at) {
    const int64_t H = at->op->batch.H;
    double score = 0;
    for (int64_t h = 0; h < H; h++)
        score += ow_get(at->op->w, at->token * H + h) * positive_dot(at, h);
    return score;
}

static void differentiate(const place *at, double score_grad) {
    const ow_indexer_loss *op = at->op;
    const int64_t H = op->batch.H, D = op->batch.D;
    for (int64_t h = 0; h < H; h++) {
        const double dot = positive_dot(at, h);
        const double dot_grad = ow_get(op->w, at->token * H + h) * score_grad;
        ow_add(op->dw, at->token * H + h, score_grad * dot);
        for (int64_t c = 0; dot > 0 && c < D; c++) {
            ow_add(op->dq, at->q + h * D + c, dot_grad * ow_get(op->batch.k, at->k + c));
            ow_add(op->dk, at->k + c, dot_grad * ow_get(op->batch.q, at->q + h * D + c));
        }
    }
}

static void visit_token(const ow_indexer_loss *op, int64_t t, double *scores) {
    double top = -INFINITY, total = 0, mass = 0;
    for (int64_t j = 0; j < op->topk; j++) {
        const place at = place_at(op, t, j);
        scores[j] = at.k < 0 ? -INFINITY : score_of(&at);
        mass += at.k < 0 ? 0 : ow_get(op->target, at.index);
        top = fmax(top, scores[j]);
    }
    for (int64_t j = 0; j < op->topk; j++)
        total += exp(scores[j] - top);
    for (int64_t j = 0; j < op->topk; j++) {
        const place at = place_at(op, t, j);
        if (at.k < 0)
            continue;
        const double log_y = scores[j] - top - log(total), target = ow_get(op->target, at.index);
        ow_add(op->softmax, at.index, exp(log_y));
        ow_add(op->loss, t, target == 0 ? 0 : target * (log(target) - log_y));
        if (op->dq || op->dk || op->dw)
            differentiate(&at, (op->loss_grad ? ow_get(op->loss_grad, t) : 1) *
                                   (exp(log_y) * mass - target));
    }
}

/* Its tokens add to the same rows of dk. */
static void visit_row(const void *job, int64_t row, double *scratch) {
    const ow_indexer_loss *op = job;
    for (int64_t t = row * op->batch.S; t < (row + 1) * op->batch.S; t++)
        visit_token(op, t, scratch);
}

static opw_status visit_rows(const ow_call *call) {
    const ow_indexer_loss op = ow_indexer_loss_of(call);
    return ow_dense_each(call, op.indices->numel ? op.batch.B : 0, op.topk, visit_row, &op);
}

opw_status ow_indexer_loss_reference(const ow_call *call) {
    return ow_dense_accumulate(call, visit_rows);
}
