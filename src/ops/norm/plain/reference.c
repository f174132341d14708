#include "generated/norm.h"
#include "ops/norm/plain/call.h"
#include "reference/dense.h"
#include "reference/scalar.h"

static double sum_at(const ow_norm *op, int64_t i) {
    const opw_dtype dtype = op->input->dtype;
    const double scaled =
        ow_round_to(dtype, ow_round_to(OPW_FLOAT32, op->input_scale * ow_get(op->input, i)));
    return op->residual ? ow_round_to(dtype, scaled + ow_get(op->residual, i)) : scaled;
}

static double gain_at(const ow_norm *op, int64_t d) {
    return op->weight ? ow_get(op->weight, d) + op->weight_offset : 1;
}

/* Leaves the normalised row in n, and returns the inverse of its deviation. */
static double normalise(const ow_norm *op, int64_t row, double *n) {
    double sum = 0, squares = 0;
    for (int64_t d = 0; d < op->D; d++)
        sum += n[d] = sum_at(op, row * op->D + d);
    for (int64_t d = 0; d < op->D; d++) {
        n[d] -= op->centres ? sum / (double)op->D : 0;
        squares += n[d] * n[d];
    }
    const double factor = 1 / sqrt(squares / (double)op->D + op->eps);
    for (int64_t d = 0; d < op->D; d++)
        n[d] *= factor;
    return factor;
}

static void set_if_wanted(const ow_view *view, int64_t i, double value) {
    if (view)
        ow_set(view, i, value);
}

static void forward_row(const void *job, int64_t row, double *n) {
    const ow_norm *op = job;
    normalise(op, row, n);
    for (int64_t d = 0, i = row * op->D; d < op->D; d++, i++) {
        set_if_wanted(op->sum, i, sum_at(op, i));
        ow_set(op->out, i,
               n[d] * gain_at(op, d) + ow_get_or_zero(op->bias, d) +
                   ow_get_or_zero(op->post_residual, i));
    }
}

static void backward_row(const ow_norm *op, int64_t row, double *n, double *dweight,
                         double *dbias) {
    const double factor = normalise(op, row, n);
    double mean = 0, along_n = 0;
    for (int64_t d = 0; d < op->D; d++) {
        const double grad = ow_get(op->out_grad, row * op->D + d);
        mean += op->centres ? grad * gain_at(op, d) / (double)op->D : 0;
        along_n += grad * gain_at(op, d) * n[d] / (double)op->D;
        dweight[d] += grad * n[d];
        dbias[d] += grad;
    }
    for (int64_t d = 0, i = row * op->D; d < op->D; d++, i++) {
        const double grad = ow_get(op->out_grad, i);
        const double du = (grad * gain_at(op, d) - mean - n[d] * along_n) * factor +
                          ow_get_or_zero(op->sum_grad, i);
        set_if_wanted(op->input_grad, i, du * op->input_scale);
        set_if_wanted(op->residual_grad, i, du);
        set_if_wanted(op->post_residual_grad, i, grad);
    }
}

opw_status ow_norm_reference(const ow_call *call) {
    const ow_norm op = ow_norm_of(call);
    const int64_t rows = op.D ? op.input->numel / op.D : 0;
    if (!op.out_grad)
        return ow_dense_each(call, rows, rows ? op.D : 0, forward_row, &op);
    ow_dense dense = ow_dense_open(call, 0);
    double *n = ow_dense_take(&dense, 1, op.D);
    double *dweight = ow_dense_take(&dense, 1, op.D), *dbias = ow_dense_take(&dense, 1, op.D);
    for (int64_t row = 0; !dense.lacks_memory && row < rows; row++)
        backward_row(&op, row, n, dweight, dbias);
    ow_dense_write(&dense, op.weight_grad, 0, op.D, dweight);
    ow_dense_write(&dense, op.bias_grad, 0, op.D, dbias);
    return ow_dense_close(&dense);
}
