#include "generated/linear.h"
#include "ops/linear/rows.h"
#include "reference/layer.h"

opw_status ow_linear_reference(const ow_call *call) {
    const ow_linear op = ow_linear_operands(call);
    const int64_t m = ow_linear_rows(op.input, op.out);
    return ow_layer_reference(call, &(ow_layer_call){1, m, op.n, op.k, op.input, op.weight,
                                                     .bias = op.bias, .out = op.out});
}

opw_status ow_linear_grad_reference(const ow_call *call) {
    const ow_linear_grad op = ow_linear_grad_operands(call);
    const int64_t m = ow_linear_rows(op.input, op.out_grad);
    return ow_layer_grad_reference(call, &(ow_layer_call){1, m, op.n, op.k, op.input, op.weight,
                                                          .out_grad = op.out_grad, op.input_grad,
                                                          op.weight_grad, op.bias_grad});
}
