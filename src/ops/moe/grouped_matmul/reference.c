#include "generated/moe.h"
#include "reference/layer.h"

opw_status ow_grouped_matmul_reference(const ow_call *call) {
    const ow_grouped_matmul op = ow_grouped_matmul_operands(call);
    return ow_layer_reference(call, &(ow_layer_call){op.E, op.M, op.N, op.K, op.x, op.weight,
                                                     op.offsets, .bias = op.bias, .out = op.out});
}

opw_status ow_grouped_matmul_grad_reference(const ow_call *call) {
    const ow_grouped_matmul_grad op = ow_grouped_matmul_grad_operands(call);
    return ow_layer_grad_reference(call, &(ow_layer_call){op.E, op.M, op.N, op.K, op.x, op.weight,
                                                          op.offsets, .out_grad = op.out_grad,
                                                          op.x_grad, op.weight_grad, op.bias_grad});
}
