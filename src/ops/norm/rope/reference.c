#include <math.h>

#include "base/element.h"
#include "generated/compressor.h"
#include "reference/dense.h"

static double inverse_rms(const ow_view *x, int64_t row, int64_t width, double eps) {
    double squares = 0;
    for (int64_t i = row * width; i < (row + 1) * width; i++)
        squares += ow_get(x, i) * ow_get(x, i);
    return 1 / sqrt(squares / (double)width + eps);
}

/* The flat index of a row's first angle in the tables. */
static int64_t first_angle(const ow_view *cos, const ow_view *x, int64_t row) {
    int64_t index = 0, stride = cos->shape[cos->rank - 1];
    for (int axis = cos->rank - 2; axis >= 0; axis--) {
        const int64_t size = x->shape[axis + x->rank - cos->rank];
        index += row % size % cos->shape[axis] * stride;
        stride *= cos->shape[axis];
        row /= size;
    }
    return index;
}

/* Rotates the last pairs of `values` by their angles, or back if `sign` is -1. */
static void rotate(double *values, int64_t width, const ow_view *cos, const ow_view *sin,
                   int64_t first, double sign) {
    const int64_t pairs = cos->shape[cos->rank - 1];
    for (int64_t i = 0; i < pairs; i++) {
        double *pair = values + width - 2 * (pairs - i);
        const double a = pair[0], b = pair[1];
        pair[0] = a * ow_get(cos, first + i) - b * sign * ow_get(sin, first + i);
        pair[1] = a * sign * ow_get(sin, first + i) + b * ow_get(cos, first + i);
    }
}

static void forward_row(const void *job, int64_t row, double *u) {
    const ow_rmsnorm_rope *op = job;
    const double scale = inverse_rms(op->x, row, op->D, op->eps);
    for (int64_t d = 0; d < op->D; d++)
        u[d] = ow_round_to(op->x->dtype,
                           ow_get(op->weight, d) * ow_get(op->x, row * op->D + d) * scale);
    rotate(u, op->D, op->cos, op->sin, first_angle(op->cos, op->x, row), 1);
    for (int64_t d = 0; d < op->D; d++)
        ow_set(op->out, row * op->D + d, u[d]);
}

opw_status ow_rmsnorm_rope_reference(const ow_call *call) {
    const ow_rmsnorm_rope op = ow_rmsnorm_rope_operands(call);
    return ow_dense_each(call, op.x->numel / op.D, op.D, forward_row, &op);
}

opw_status ow_rmsnorm_rope_grad_reference(const ow_call *call) {
    const ow_rmsnorm_rope_grad op = ow_rmsnorm_rope_grad_operands(call);
    ow_dense dense = ow_dense_open(call, 0);
    double *du = ow_dense_take(&dense, 1, op.D), *weight_grad = ow_dense_take(&dense, 1, op.D);
    for (int64_t row = 0; !dense.lacks_memory && row * op.D < op.x->numel; row++) {
        const double scale = inverse_rms(op.x, row, op.D, op.eps);
        for (int64_t d = 0; d < op.D; d++)
            du[d] = ow_get(op.out_grad, row * op.D + d);
        rotate(du, op.D, op.cos, op.sin, first_angle(op.cos, op.x, row), -1);
        double mean = 0;
        for (int64_t d = 0; d < op.D; d++) {
            const double normed = ow_get(op.x, row * op.D + d) * scale;
            weight_grad[d] += du[d] * normed;
            mean += du[d] * ow_get(op.weight, d) * normed / (double)op.D;
        }
        for (int64_t d = 0; op.x_grad && d < op.D; d++)
            ow_set(op.x_grad, row * op.D + d,
                   scale * (du[d] * ow_get(op.weight, d) -
                            ow_get(op.x, row * op.D + d) * scale * mean));
    }
    ow_dense_write(&dense, op.weight_grad, 0, op.D, weight_grad);
    return ow_dense_close(&dense);
}
