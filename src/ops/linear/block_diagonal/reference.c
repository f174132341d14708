#include "generated/linear.h"
#include "ops/linear/block_diagonal/blocks.h"
#include "ops/linear/rows.h"
#include "reference/layer.h"

opw_status ow_block_diagonal_linear_reference(const ow_call *call) {
    const ow_block_diagonal_linear op = ow_block_diagonal_linear_operands(call);
    ow_view input, out;
    const ow_layer_call layer = {op.blocks,
                                 ow_linear_rows(op.input, op.out),
                                 op.n,
                                 op.k,
                                 .x = ow_blocks_first(&input, op.input),
                                 .weight = op.weight,
                                 .bias = op.bias,
                                 .out = ow_blocks_first(&out, op.out)};
    return ow_layer_reference(call, &layer);
}

opw_status ow_block_diagonal_linear_grad_reference(const ow_call *call) {
    const ow_block_diagonal_linear_grad op = ow_block_diagonal_linear_grad_operands(call);
    ow_view input, out_grad, input_grad;
    const ow_layer_call layer = {op.blocks,
                                 ow_linear_rows(op.input, op.out_grad),
                                 op.n,
                                 op.k,
                                 .x = ow_blocks_first(&input, op.input),
                                 .weight = op.weight,
                                 .out_grad = ow_blocks_first(&out_grad, op.out_grad),
                                 .x_grad = ow_blocks_first(&input_grad, op.input_grad),
                                 .weight_grad = op.weight_grad,
                                 .bias_grad = op.bias_grad};
    return ow_layer_grad_reference(call, &layer);
}
