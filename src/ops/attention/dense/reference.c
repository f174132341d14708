#include <math.h>

#include "base/element.h"
#include "generated/attention.h"
#include "ops/attention/dense/call.h"
#include "reference/dense.h"

/* One head of one token. */
typedef struct query {
    const ow_attention_call *op;
    ow_attention_sequence s;
    int64_t i, h;
} query;

static double get(const ow_view *view, const char *row, int64_t channel) {
    return ow_read(row + channel * view->stride[view->rank - 1], view->dtype);
}

/* Results are doubles here; see ow_dense_accumulate. */
static void add(const ow_view *view, void *row, int64_t channel, double value) {
    ((double *)row)[channel * (view->stride[view->rank - 1] / (int64_t)sizeof value)] += value;
}

static char *row_of(const query *it, const ow_view *view) {
    return ow_attention_query(view, &it->s, it->i, it->h);
}

static char *key_of(const query *it, const ow_view *view, int64_t j) {
    return ow_attention_key(it->op, view, &it->s, j, it->h / it->op->heads);
}

static char *pair_of(const query *it, const ow_view *view, int64_t j) {
    return ow_attention_pair(view, it->s.batch, it->h, it->i, j);
}

static char *statistic_of(const query *it, const ow_view *view) {
    return ow_attention_statistic(view, &it->s, it->i, it->h);
}

static double dot(const ow_view *a, const char *a_row, const ow_view *b, const char *b_row) {
    double sum = 0;
    for (int64_t c = 0; c < a->shape[3]; c++)
        sum += get(a, a_row, c) * get(b, b_row, c);
    return sum;
}

static void add_row(const ow_view *to, char *to_row, double factor, const ow_view *from,
                    const char *from_row) {
    for (int64_t c = 0; c < to->shape[3]; c++)
        add(to, to_row, c, factor * get(from, from_row, c));
}

/* Of an owned key: -infinity if it is hidden. `slope` is its derivative by q . k. */
static double score(const query *it, int64_t j, double *slope) {
    const ow_attention_call *op = it->op;
    const int64_t distance = it->s.owned.end - it->s.queries + it->i - j;
    const double bias = op->bias ? get(op->bias, pair_of(it, op->bias, j), 0) : 0;
    *slope = op->scale;
    if ((op->is_causal && distance < 0) || distance >= op->window || bias == -INFINITY ||
        (op->mask && !*pair_of(it, op->mask, j)))
        return -INFINITY;
    const double x = op->scale * dot(op->q, row_of(it, op->q), op->k, key_of(it, op->k, j));
    if (op->softcap == 0)
        return x + bias;
    const double bounded = tanh(x / op->softcap);
    *slope *= 1 - bounded * bounded;
    return op->softcap * bounded + bias;
}

static double sink_of(const query *it) {
    return it->op->sinks ? ow_get(it->op->sinks, it->h) : -INFINITY;
}

static void attend(const query *it, double *scores) {
    const ow_attention_call *op = it->op;
    const ow_positions owned = it->s.owned;
    double top = sink_of(it), slope;
    for (int64_t j = owned.first; j < owned.end; j++) {
        scores[j] = score(it, j, &slope);
        top = fmax(top, scores[j]);
    }
    top = top == -INFINITY ? 0 : top;
    double sum = exp(sink_of(it) - top);
    for (int64_t j = owned.first; j < owned.end; j++)
        sum += exp(scores[j] - top);
    for (int64_t j = owned.first; j < owned.end; j++)
        if (scores[j] != -INFINITY)
            add_row(op->out, row_of(it, op->out), exp(scores[j] - top) / sum, op->v,
                    key_of(it, op->v, j));
    if (op->lse)
        add(op->lse, statistic_of(it, op->lse), 0, top + log(sum));
}

static void differentiate(const query *it) {
    const ow_attention_call *op = it->op;
    const char *grad = row_of(it, op->out_grad);
    const double lse = get(op->lse, statistic_of(it, op->lse), 0);
    const double delta = dot(op->out_grad, grad, op->out, row_of(it, op->out)) -
                         (op->lse_grad ? get(op->lse_grad, statistic_of(it, op->lse_grad), 0) : 0);
    if (lse == -INFINITY)
        return;
    ow_add(op->sinks_grad, it->h, -exp(sink_of(it) - lse) * delta);
    for (int64_t j = it->s.owned.first; j < it->s.owned.end; j++) {
        double slope;
        const double p = exp(score(it, j, &slope) - lse);
        if (p == 0)
            continue;
        const double ds = p * (dot(op->out_grad, grad, op->v, key_of(it, op->v, j)) - delta);
        if (op->q_grad)
            add_row(op->q_grad, row_of(it, op->q_grad), ds * slope, op->k, key_of(it, op->k, j));
        if (op->k_grad)
            add_row(op->k_grad, key_of(it, op->k_grad, j), ds * slope, op->q, row_of(it, op->q));
        if (op->v_grad)
            add_row(op->v_grad, key_of(it, op->v_grad, j), p, op->out_grad, grad);
        if (op->bias_grad)
            add(op->bias_grad, pair_of(it, op->bias_grad, j), 0, ds);
    }
}

static void visit_group(const void *job, int64_t group, double *scratch) {
    const ow_attention_call *op = job;
    for (int64_t b = 0; b < op->queries.count; b++) {
        query it = {op, .s = ow_attention_sequence_at(op, b)};
        for (it.h = group * op->heads; it.h < (group + 1) * op->heads; it.h++)
            for (it.i = 0; it.i < it.s.queries; it.i++)
                if (op->out_grad)
                    differentiate(&it);
                else
                    attend(&it, scratch);
    }
}

static opw_status visit_groups(const ow_call *call) {
    const ow_attention_call op = ow_attention_call_of(call);
    const int64_t groups = op.q->numel ? op.G : 0;
    if (!op.out_grad || !op.bias_grad)
        return ow_dense_each(call, groups, groups ? op.keys.row_length : 0, visit_group, &op);
    for (int64_t group = 0; group < groups; group++) /* all may add to the same sums */
        visit_group(&op, group, NULL);
    return OPW_OK;
}

opw_status ow_attention_reference(const ow_call *call) {
    return ow_dense_accumulate(call, visit_groups);
}

opw_status ow_attention_grad_reference(const ow_call *call) {
    return ow_dense_accumulate(call, visit_groups);
}
