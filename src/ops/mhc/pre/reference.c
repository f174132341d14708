#include <math.h>

#include "base/element.h"
#include "generated/mhc.h"
#include "ops/mhc/pre/call.h"
#include "reference/dense.h"

enum { TOKENS = 256 }; /* that go through a product together */

static double logit(const ow_mhc_pre *op, const double *mixes, int64_t r) {
    return ow_get(op->alpha, ow_mhc_part(op, r)) * mixes[r] + ow_get(op->bias, r);
}

static double gate(const ow_mhc_pre *op, const double *mixes, int64_t r) {
    return 1 / (1 + exp(-logit(op, mixes, r)));
}

/* Where element j of line i lies. The lines of even steps are columns. */
static int64_t place(const ow_mhc_pre *op, int64_t step, int64_t i, int64_t j) {
    return step % 2 ? i * op->n + j : j * op->n + i;
}

static double divisor(const ow_mhc_pre *op, const double *matrix, int64_t step, int64_t i) {
    double sum = op->hc_eps;
    for (int64_t j = 0; j < op->n; j++)
        sum += matrix[place(op, step, i, j)];
    return sum;
}

/* Fills `history` with n x n matrices: the softmax, that + hc_eps, and the result of each step.
 * Returns the last. */
static const double *sinkhorn(const ow_mhc_pre *op, const double *mixes, double *history) {
    const int64_t n = op->n, size = n * n;
    for (int64_t e = 0; e < size; e++) {
        double sum = 0;
        for (int64_t other = e / n * n; other < e / n * n + n; other++)
            sum += exp(logit(op, mixes, 2 * n + other) - logit(op, mixes, 2 * n + e));
        history[e] = 1 / sum;
        history[size + e] = history[e] + op->hc_eps;
    }
    double *matrix = history + size;
    for (int64_t step = 0; step < op->steps; step++, matrix += size)
        for (int64_t i = 0; i < n; i++)
            for (int64_t j = 0; j < n; j++)
                matrix[size + place(op, step, i, j)] =
                    matrix[place(op, step, i, j)] / divisor(op, matrix, step, i);
    return matrix;
}

/* `x` and `mixes` hold up to TOKENS tokens. */
typedef struct arrays {
    const ow_mhc_pre *op;
    ow_dense dense;
    double *x, *phi, *mixes, *history;
} arrays;

static void take_arrays(arrays *a) {
    const ow_mhc_pre *op = a->op;
    const int64_t K = op->n * op->C, tokens = ow_min(op->tokens, TOKENS);
    a->x = ow_dense_take(&a->dense, tokens, K);
    a->phi = ow_dense_read(&a->dense, ow_dense_take(&a->dense, op->R, K), op->phi, 0, op->R * K);
    a->mixes = ow_dense_take(&a->dense, tokens, op->R);
    a->history = ow_dense_take(&a->dense, op->steps + 2, op->n * op->n);
}

/* ---- Forward ---- */

/* `mixes` comes without the norm's factor. */
static void forward_token(const arrays *a, int64_t t, const double *x, double *mixes) {
    const ow_mhc_pre *op = a->op;
    const int64_t n = op->n, C = op->C;
    double squares = 0;
    for (int64_t k = 0; k < n * C; k++)
        squares += x[k] * x[k];
    const double inv_rms = 1 / sqrt(squares / (double)(n * C) + op->norm_eps);
    for (int64_t r = 0; r < op->R; r++)
        mixes[r] *= inv_rms;
    if (op->inv_rms)
        ow_set(op->inv_rms, t, inv_rms);

    double *pre = a->history;
    for (int64_t i = 0; i < n; i++)
        pre[i] = gate(op, mixes, i) + op->hc_eps;
    for (int64_t c = 0; c < C; c++) {
        double sum = 0;
        for (int64_t i = 0; i < n; i++)
            sum += pre[i] * x[i * C + c];
        ow_set(op->h_in, t * C + c, sum);
    }
    if (op->is_head)
        return;
    for (int64_t i = 0; i < n; i++)
        ow_set(op->h_post, t * n + i, 2 * gate(op, mixes, n + i));
    ow_dense_write(&a->dense, op->h_res, t * n * n, n * n, sinkhorn(op, mixes, a->history));
}

static void forward(arrays *a) {
    const ow_mhc_pre *op = a->op;
    const int64_t K = op->n * op->C, R = op->R;
    for (int64_t first = 0; !a->dense.lacks_memory && first < op->tokens; first += TOKENS) {
        const int64_t count = ow_min(TOKENS, op->tokens - first);
        ow_dense_read(&a->dense, a->x, op->x, first * K, count * K);
        ow_dense_multiply(&a->dense, ow_dense_read(&a->dense, a->mixes, NULL, 0, count * R),
                          ow_as_is(a->x, K), ow_transposed(a->phi, K), count, R, K);
        for (int64_t t = 0; t < count; t++)
            forward_token(a, first + t, a->x + t * K, a->mixes + t * R);
        ow_dense_write(&a->dense, op->mixes, first * R, count * R, a->mixes);
    }
}

/* ---- Backward ---- */

/* Turns the gradient of h_res into that of its logits. */
static void sinkhorn_backward(const arrays *a, const double *mixes, double *grad) {
    const ow_mhc_pre *op = a->op;
    const int64_t n = op->n;
    const double *result = sinkhorn(op, mixes, a->history), *softmax = a->history;
    for (int64_t step = op->steps - 1; step >= 0; step--, result -= n * n)
        for (int64_t i = 0; i < n; i++) {
            const double by = divisor(op, result - n * n, step, i);
            double along = 0;
            for (int64_t j = 0; j < n; j++)
                along += grad[place(op, step, i, j)] * result[place(op, step, i, j)];
            for (int64_t j = 0; j < n; j++)
                grad[place(op, step, i, j)] = (grad[place(op, step, i, j)] - along) / by;
        }
    for (int64_t row = 0; row < n * n; row += n) {
        double along = 0;
        for (int64_t e = row; e < row + n; e++)
            along += grad[e] * softmax[e];
        for (int64_t e = row; e < row + n; e++)
            grad[e] = (grad[e] - along) * softmax[e];
    }
}

static void logit_grads(const arrays *a, int64_t t, const double *x, const double *mixes,
                        double *grad) {
    const ow_mhc_pre *op = a->op;
    const int64_t n = op->n, C = op->C;
    for (int64_t i = 0; i < n; i++) {
        double sum = 0;
        for (int64_t c = 0; c < C; c++)
            sum += ow_get(op->h_in_grad, t * C + c) * x[i * C + c];
        grad[i] = sum * gate(op, mixes, i) * (1 - gate(op, mixes, i));
    }
    if (op->is_head)
        return;
    for (int64_t r = n; r < 2 * n; r++)
        grad[r] = 2 * ow_get(op->h_post_grad, t * n + r - n) * gate(op, mixes, r) *
                  (1 - gate(op, mixes, r));
    sinkhorn_backward(a, mixes,
                      ow_dense_read(&a->dense, grad + 2 * n, op->h_res_grad, t * n * n, n * n));
}

static void backward(arrays *a) {
    const ow_mhc_pre *op = a->op;
    ow_dense *dense = &a->dense;
    const int64_t C = op->C, K = op->n * C, R = op->R, most = ow_min(op->tokens, TOKENS);
    double *x_grads = ow_dense_take(dense, most, K), *phi_grad = ow_dense_take(dense, R, K);
    double *grads = ow_dense_take(dense, most, R); /* of phi . vec(x) */
    double *bias_grad = ow_dense_take(dense, 1, R), alpha_grad[3] = {0};
    for (int64_t first = 0; !dense->lacks_memory && first < op->tokens; first += TOKENS) {
        const int64_t count = ow_min(TOKENS, op->tokens - first);
        ow_dense_read(dense, a->x, op->x, first * K, count * K);
        ow_dense_read(dense, a->mixes, op->mixes, first * R, count * R);
        for (int64_t t = 0; t < count; t++) {
            const double *x = a->x + t * K, *mixes = a->mixes + t * R;
            const double inv_rms = ow_get(op->inv_rms, first + t);
            double *grad = grads + t * R, through_norm = 0;
            logit_grads(a, first + t, x, mixes, grad);
            for (int64_t r = 0; r < R; r++) {
                bias_grad[r] += grad[r];
                alpha_grad[ow_mhc_part(op, r)] += grad[r] * mixes[r];
                grad[r] *= ow_get(op->alpha, ow_mhc_part(op, r)) * inv_rms;
                through_norm += grad[r] * mixes[r] * inv_rms / (double)K;
            }
            for (int64_t i = 0; i < op->n; i++) {
                const double pre = gate(op, mixes, i) + op->hc_eps;
                for (int64_t c = 0; c < C; c++)
                    x_grads[t * K + i * C + c] = pre * ow_get(op->h_in_grad, (first + t) * C + c) -
                                                 through_norm * x[i * C + c];
            }
        }
        ow_dense_multiply(dense, x_grads, ow_as_is(grads, R), ow_as_is(a->phi, K), count, K, R);
        ow_dense_multiply(dense, phi_grad, ow_transposed(grads, R), ow_as_is(a->x, K), R, K, count);
        ow_dense_write(dense, op->x_grad, first * K, count * K, x_grads);
    }
    ow_dense_write(dense, op->phi_grad, 0, R * K, phi_grad);
    ow_dense_write(dense, op->alpha_grad, 0, op->alpha->numel, alpha_grad);
    ow_dense_write(dense, op->bias_grad, 0, R, bias_grad);
}

opw_status ow_mhc_pre_reference(const ow_call *call) {
    const ow_mhc_pre op = ow_mhc_pre_of(call);
    arrays a = {&op, .dense = ow_dense_open(call, OW_DENSE_PRODUCTS)};
    take_arrays(&a);
    (op.h_in_grad ? backward : forward)(&a);
    return ow_dense_close(&a.dense);
}
