#include "base/element.h"
#include "generated/mhc.h"
#include "ops/mhc/post/tokens.h"
#include "reference/dense.h"

static void forward_token(const void *job, int64_t t, double *scratch) {
    const ow_mhc_post *op = job;
    const int64_t n = op->n, C = op->C;
    (void)scratch;
    for (int64_t i = 0; i < n; i++)
        for (int64_t c = 0; c < C; c++) {
            double sum = ow_get(op->h_post, t * n + i) * ow_get(op->h_out, t * C + c);
            for (int64_t j = t * n; j < (t + 1) * n; j++)
                sum += ow_get(op->h_res, j * n + i) * ow_get(op->x, j * C + c);
            ow_set(op->out, (t * n + i) * C + c, sum);
        }
}

opw_status ow_mhc_post_reference(const ow_call *call) {
    const ow_mhc_post op = ow_mhc_post_operands(call);
    return ow_dense_each(call, ow_mhc_post_tokens(op.h_out, op.h_post), 0, forward_token, &op);
}

/* The gradients of out[i] += weights[row, i] * source[row], for token t. */
static void backward_source(const ow_mhc_post_grad *op, int64_t t, int64_t row,
                            const ow_view *source, const ow_view *source_grad,
                            const ow_view *weights, const ow_view *weights_grad) {
    const int64_t n = op->n, C = op->C;
    for (int64_t c = 0; source_grad && c < C; c++) {
        double sum = 0;
        for (int64_t i = 0; i < n; i++)
            sum += ow_get(weights, row * n + i) * ow_get(op->out_grad, (t * n + i) * C + c);
        ow_set(source_grad, row * C + c, sum);
    }
    for (int64_t i = 0; weights_grad && i < n; i++) {
        double sum = 0;
        for (int64_t c = 0; c < C; c++)
            sum += ow_get(source, row * C + c) * ow_get(op->out_grad, (t * n + i) * C + c);
        ow_set(weights_grad, row * n + i, sum);
    }
}

static void backward_token(const void *job, int64_t t, double *scratch) {
    const ow_mhc_post_grad *op = job;
    (void)scratch;
    for (int64_t j = t * op->n; j < (t + 1) * op->n; j++)
        backward_source(op, t, j, op->x, op->x_grad, op->h_res, op->h_res_grad);
    backward_source(op, t, t, op->h_out, op->h_out_grad, op->h_post, op->h_post_grad);
}

opw_status ow_mhc_post_grad_reference(const ow_call *call) {
    const ow_mhc_post_grad op = ow_mhc_post_grad_operands(call);
    return ow_dense_each(call, ow_mhc_post_tokens(op.h_out, op.h_post), 0, backward_token, &op);
}
