#include "base/element.h"
#include "generated/moe.h"
#include "reference/dense.h"

opw_status ow_moe_permute_reference(const ow_call *call) {
    const ow_moe_permute op = ow_moe_permute_operands(call);
    int64_t row = 0;
    for (int64_t i = 0; i < op.routes; i++) {
        ow_set(op.route_of_row, i, -1);
        ow_set(op.row_of_route, i, -1);
    }
    for (int64_t e = 0; e <= op.num_experts; e++) {
        ow_set(op.offsets, e, (double)row);
        for (int64_t i = 0; e < op.num_experts && i < op.routes; i++)
            if (ow_view_index(op.top_k_index, i) == e) {
                ow_set(op.route_of_row, row, (double)i);
                ow_set(op.row_of_route, i, (double)row++);
            }
    }
    for (int64_t i = 0; i < op.rows->numel; i++) {
        const int64_t route = ow_view_index(op.route_of_row, i / op.H);
        ow_set(op.rows, i, route < 0 ? 0 : ow_get(op.x, route / op.k * op.H + i % op.H));
    }
    return OPW_OK;
}

typedef struct unpermuting {
    const ow_view *out, *rows, *row_of_route, *weights;
} unpermuting;

static void unpermute(const void *job, int64_t i, double *scratch) {
    const unpermuting *op = job;
    const int64_t H = op->rows->shape[1], k = op->row_of_route->shape[1];
    double sum = 0;
    (void)scratch;
    for (int64_t route = i / H * k; route < (i / H + 1) * k; route++) {
        const int64_t row = ow_view_index(op->row_of_route, route);
        if (row >= 0)
            sum +=
                (op->weights ? ow_get(op->weights, route) : 1) * ow_get(op->rows, row * H + i % H);
    }
    ow_set(op->out, i, sum);
}

opw_status ow_moe_permute_grad_reference(const ow_call *call) {
    const ow_moe_permute_grad op = ow_moe_permute_grad_operands(call);
    return ow_dense_each(call, op.x->numel, 0, unpermute,
                         &(unpermuting){op.x_grad, op.rows_grad, op.row_of_route, NULL});
}

opw_status ow_moe_unpermute_reference(const ow_call *call) {
    const ow_moe_unpermute op = ow_moe_unpermute_operands(call);
    return ow_dense_each(call, op.out->numel, 0, unpermute,
                         &(unpermuting){op.out, op.rows, op.row_of_route, op.top_k_weights});
}

opw_status ow_moe_unpermute_grad_reference(const ow_call *call) {
    const ow_moe_unpermute_grad op = ow_moe_unpermute_grad_operands(call);
    ow_dense dense = ow_dense_open(call, 0);
    double *rows_grad = ow_dense_take(&dense, op.M, op.H);
    for (int64_t route = 0; !dense.lacks_memory && route < op.row_of_route->numel; route++) {
        const int64_t row = ow_view_index(op.row_of_route, route);
        const double weight = op.top_k_weights ? ow_get(op.top_k_weights, route) : 1;
        double dot = 0;
        for (int64_t h = 0; row >= 0 && h < op.H; h++) {
            const double grad = ow_get(op.out_grad, route / op.k * op.H + h);
            rows_grad[row * op.H + h] += weight * grad;
            dot += grad * ow_get(op.rows, row * op.H + h);
        }
        if (op.top_k_weights_grad)
            ow_set(op.top_k_weights_grad, route, dot);
    }
    ow_dense_write(&dense, op.rows_grad, 0, op.rows->numel, rows_grad);
    return ow_dense_close(&dense);
}
