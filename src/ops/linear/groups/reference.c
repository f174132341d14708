#include "generated/groups.h"
#include "ops/linear/rows.h"
#include "reference/groups.h"

opw_status ow_group_linear_reference(const ow_call *call) {
    const ow_group_linear op = ow_group_linear_operands(call);
    const int64_t m = ow_linear_rows(op.x, op.out);
    ow_dense dense = ow_dense_open(call, ow_group_layer_scratch(op.k));
    const ow_group_layer layer = ow_group_layer_take(&dense, op.packed, op.bias, m, op.k);
    const double *x = ow_dense_read(&dense, ow_dense_take(&dense, m, op.k), op.x, 0, m * op.k);
    double *out = ow_dense_take(&dense, m, op.n);
    ow_group_layer_apply(out, &layer, 0, x, m, op.activations == OW_GROUPS_ACTIVATIONS_FLOAT);
    ow_dense_write(&dense, op.out, 0, m * op.n, out);
    return ow_dense_close(&dense);
}

opw_status ow_group_linear_grad_reference(const ow_call *call) {
    const ow_group_linear_grad op = ow_group_linear_grad_operands(call);
    const int64_t m = ow_linear_rows(op.x, op.out_grad), rows = op.x_grad ? m : 0;
    ow_dense dense = ow_dense_open(call, ow_group_layer_scratch(op.k));
    const ow_group_layer layer = ow_group_layer_take(&dense, op.packed, NULL, 0, op.k);
    double *grad = ow_dense_read(&dense, ow_dense_take(&dense, m, op.n), op.out_grad, 0, m * op.n);
    double *x_grad = ow_dense_take(&dense, rows, op.k), *bias_grad = ow_dense_take(&dense, 1, op.n);
    ow_group_layer_input_grad(x_grad, &layer, 0, grad, rows, ow_dense_take(&dense, op.n, op.k));
    for (int64_t i = 0; !dense.lacks_memory && i < m * op.n; i++)
        bias_grad[i % op.n] += grad[i];
    ow_dense_write(&dense, op.x_grad, 0, rows * op.k, x_grad);
    ow_dense_write(&dense, op.bias_grad, 0, op.n, bias_grad);
    return ow_dense_close(&dense);
}
