#include "gemm/cuda/quantize.cuh"

extern "C" {
#include "generated/quant.h"
}

opw_status ow_quantize_per_token_cuda_plan(opw_plan *plan) {
    plan->kernel = "quantize_rows";
    return OPW_OK;
}

opw_status ow_quantize_per_token_cuda_run(const opw_plan * /*plan*/, const ow_call *call,
                                          const ow_queue *queue) {
    const ow_quantize_per_token op = ow_quantize_per_token_operands(call);
    return ow_quantize_rows(queue, *op.q, *op.scale, *op.x);
}
