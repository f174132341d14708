#include <inttypes.h>

#include "gemm/format.h"
#include "gemm/quantize.h"
#include "generated/quant.h"

opw_status ow_quant_matmul_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_quant_matmul op = ow_quant_matmul_operands(call);
    const char *name = call->op->info.name;
    (void)shapes;
    OW_TRY(ow_check_block_size(name, op.block_size));
    if (!op.block_size != !op.a_block_scale)
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "`a_block_scale` and `block_size` need each other");
    if (!op.block_size)
        return OPW_OK;
    return ow_expect_shape(call, op.a_block_scale, "[m, blocks]", 2,
                           (int64_t[]){op.m, ow_ceil_div(op.k, op.block_size)});
}

opw_status ow_quant_linear_infer(const ow_call *call, ow_shapes *shapes) {
    (void)shapes;
    return ow_check_block_size(call->op->info.name, ow_quant_linear_operands(call).block_size);
}

/* ---- Values: the header of packed weights ---- */

static opw_status check_weights(const ow_view *b, int64_t k, int64_t n, const char *op) {
    if (!ow_is_packed(b))
        return OPW_OK;
    int64_t packed_n, packed_k;
    OW_TRY(ow_format_packed_int8.read_header(b, &packed_n, &packed_k, op, "b"));
    if (packed_k != k || packed_n != n)
        return ow_fail(OPW_ERROR_ARGUMENT, op,
                       "`b` must have shape [k, n] = [%" PRId64 ",%" PRId64
                       "] to fit the activations and `b_scale`, got [%" PRId64 ",%" PRId64
                       "] packed",
                       k, n, packed_k, packed_n);
    return OPW_OK;
}

opw_status ow_quant_matmul_check(const ow_call *call) {
    const ow_quant_matmul op = ow_quant_matmul_operands(call);
    return check_weights(op.b, op.k, op.n, call->op->info.name);
}

opw_status ow_quant_linear_check(const ow_call *call) {
    const ow_quant_linear op = ow_quant_linear_operands(call);
    return check_weights(op.b, op.k, op.n, call->op->info.name);
}

opw_status ow_quant_linear_grad_check(const ow_call *call) {
    const ow_quant_linear_grad op = ow_quant_linear_grad_operands(call);
    return check_weights(op.b, op.k, op.n, call->op->info.name);
}
