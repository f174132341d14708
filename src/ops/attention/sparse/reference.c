#include <float.h>
#include <math.h>

#include "base/element.h"
#include "generated/attention.h"
#include "ops/attention/sparse/call.h"
#include "reference/dense.h"

/* One token, with arrays in scratch. */
typedef struct query {
    const ow_sparse_call *op;
    int64_t b, i;
    double *q, *grad, *sums; /* [H, D]; the sums are out or q_grad */
    double *top, *total;     /* [H], forward: of the softmax so far */
    double *lse, *delta;     /* [H], backward */
    double *key, *key_sums;  /* [D] */
} query;

static int64_t scratch_of(const ow_sparse_call *op) {
    return op->q->numel ? 3 * op->H * op->D + 4 * op->H + 2 * op->D : 0;
}

static query query_at(const ow_sparse_call *op, int64_t token, double *scratch) {
    const int64_t H = op->H, D = op->D;
    double *by_head = scratch + 3 * H * D, *by_channel = by_head + 4 * H;
    const query it = {op,
                      token / op->Sq,
                      token % op->Sq,
                      scratch,
                      scratch + H * D,
                      scratch + 2 * H * D,
                      by_head,
                      by_head + H,
                      by_head + 2 * H,
                      by_head + 3 * H,
                      by_channel,
                      by_channel + D};
    for (int64_t i = 0; i < H * D; i++) {
        it.q[i] = ow_get(op->q, token * H * D + i);
        it.grad[i] = op->out_grad ? ow_get(op->out_grad, token * H * D + i) : 0;
        it.sums[i] = 0;
    }
    return it;
}

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t c = 0; c < count; c++)
        sum += a[c] * b[c];
    return sum;
}

static double sink_of(const ow_sparse_call *op, int64_t h) {
    return op->sinks ? ow_get(op->sinks, h) : -INFINITY;
}

/* ---- The keys of a query ---- */

typedef void key_visitor(const query *it, const ow_sparse_source *source, int64_t j);

static void visit_indices(const query *it, const ow_sparse_source *source, int64_t most,
                          key_visitor *visit) {
    for (int64_t column = 0; column < source->indices->shape[3] && column < most; column++) {
        const int64_t j = ow_sparse_index(source->indices, it->b, it->i, column);
        if (j != -1)
            visit(it, source, j);
    }
}

static void visit_keys(const query *it, key_visitor *visit) {
    const ow_sparse_call *op = it->op;
    const ow_positions keys = ow_sparse_owned(&op->ori, it->b);
    const int64_t entries = ow_sparse_owned(&op->cmp, it->b).end, later = op->Sq - 1 - it->i;
    const int64_t p = keys.end - 1 - later;
    if (op->ori.indices)
        visit_indices(it, &op->ori, INT64_MAX, visit);
    for (int64_t j = keys.first; !op->ori.indices && j < keys.end; j++)
        if (p - j <= op->left && j - p <= op->right)
            visit(it, &op->ori, j);

    const int64_t most =
        op->topk_length ? ow_view_index(op->topk_length, it->b * op->Sq + it->i) : INT64_MAX;
    const int64_t length = op->residual ? entries * op->ratio + ow_view_index(op->residual, it->b)
                                        : keys.end - keys.first;
    if (op->cmp.indices)
        visit_indices(it, &op->cmp, most, visit);
    for (int64_t j = 0; !op->cmp.indices && j < entries; j++)
        if (op->topk_length ? j < most : (j + 1) * op->ratio <= length - later)
            visit(it, &op->cmp, j);
}

static void read_key(const query *it, const ow_view *kv, int64_t j) {
    for (int64_t c = 0; c < it->op->D; c++)
        it->key[c] = ow_read(ow_sparse_row(kv, it->b, j, 0) + c * kv->stride[3], kv->dtype);
}

/* ---- Forward ---- */

static void add_value(const query *it, const ow_sparse_source *source, int64_t j) {
    const int64_t D = it->op->D;
    read_key(it, source->kv, j);
    for (int64_t h = 0; h < it->op->H; h++) {
        const double score = it->op->scale * dot(it->q + h * D, it->key, D);
        const double top = fmax(it->top[h], score);
        const double earlier = exp(it->top[h] - top), power = exp(score - top);
        it->top[h] = top;
        it->total[h] = earlier * it->total[h] + power;
        for (int64_t c = 0; c < D; c++)
            it->sums[h * D + c] = earlier * it->sums[h * D + c] + power * it->key[c];
    }
}

static void attend(const void *job, int64_t token, double *scratch) {
    const ow_sparse_call *op = job;
    const int64_t H = op->H, D = op->D;
    const query it = query_at(op, token, scratch);
    for (int64_t h = 0; h < H; h++) {
        it.top[h] = fmax(sink_of(op, h), -DBL_MAX);
        it.total[h] = exp(sink_of(op, h) - it.top[h]);
    }
    visit_keys(&it, add_value);
    for (int64_t h = 0; h < H; h++)
        ow_set(op->lse, token * H + h, it.top[h] + log(it.total[h]));
    for (int64_t i = 0; i < H * D; i++)
        ow_set(op->out, token * H * D + i, it.total[i / D] == 0 ? 0 : it.sums[i] / it.total[i / D]);
}

opw_status ow_sparse_flash_mla_reference(const ow_call *call) {
    const ow_sparse_call op = ow_sparse_call_of(call);
    return ow_dense_each(call, op.q->numel ? op.B * op.Sq : 0, scratch_of(&op), attend, &op);
}

/* ---- Backward ---- */

static void add_gradients(const query *it, const ow_sparse_source *source, int64_t j) {
    const ow_sparse_call *op = it->op;
    const int64_t D = op->D;
    read_key(it, source->kv, j);
    for (int64_t c = 0; c < D; c++)
        it->key_sums[c] = 0;
    for (int64_t h = 0; h < op->H; h++) {
        const double *q = it->q + h * D, *grad = it->grad + h * D;
        const double p = exp(op->scale * dot(q, it->key, D) - it->lse[h]);
        const double dx = op->scale * p * (dot(grad, it->key, D) - it->delta[h]);
        for (int64_t c = 0; c < D; c++) {
            it->sums[h * D + c] += dx * it->key[c];
            it->key_sums[c] += dx * q[c] + p * grad[c];
        }
    }
    for (int64_t c = 0; c < D; c++)
        ow_add(source->grad, (it->b * source->rows + j) * D + c, it->key_sums[c]);
}

static void differentiate(const ow_sparse_call *op, int64_t token, double *scratch) {
    const int64_t H = op->H, D = op->D;
    const query it = query_at(op, token, scratch);
    for (int64_t h = 0, row = token * H; h < H; h++, row++) {
        it.lse[h] = ow_get(op->lse, row);
        it.delta[h] = op->lse_grad ? -ow_get(op->lse_grad, row) : 0;
        for (int64_t c = 0; c < D; c++)
            it.delta[h] += it.grad[h * D + c] * ow_get(op->out, row * D + c);
        if (it.lse[h] != -INFINITY)
            ow_add(op->sinks_grad, h, -exp(sink_of(op, h) - it.lse[h]) * it.delta[h]);
    }
    visit_keys(&it, add_gradients);
    for (int64_t i = 0; i < H * D; i++)
        ow_add(op->q_grad, token * H * D + i, it.sums[i]);
}

/* A single item, since all tokens add to the same sums. */
static void differentiate_all(const void *job, int64_t item, double *scratch) {
    const ow_sparse_call *op = job;
    (void)item;
    for (int64_t token = 0; token < op->B * op->Sq; token++)
        differentiate(op, token, scratch);
}

static opw_status sum_gradients(const ow_call *call) {
    const ow_sparse_call op = ow_sparse_call_of(call);
    return ow_dense_each(call, op.q->numel > 0, scratch_of(&op), differentiate_all, &op);
}

opw_status ow_sparse_flash_mla_grad_reference(const ow_call *call) {
    return ow_dense_accumulate(call, sum_gradients);
}
