/* quant_matmul and quant_linear: choosing a kernel of the int8 engine, and giving it operands. */
#include "gemm/cuda/int8.cuh"
#include "gemm/cuda/quantize.cuh"

extern "C" {
#include "generated/quant.h"
}

namespace {

enum kernel { TILES, STREAMS, BLAS };
constexpr const char *KERNEL_NAMES[] = {"int8_tiles", "int8_streams", "int8_cublas"};

kernel kernel_for(const ow_i8_problem &problem) {
    if (!problem.depth)
        return TILES;
    /* Reading b a few times from L2 costs less than leaving most multiprocessors without a tile. */
    if (problem.m <= 4 * OW_I8_STREAM_ROWS)
        return STREAMS;
    return ow_i8_blas_takes(problem) ? BLAS : TILES;
}

/* quant_linear's operands are those of quant_matmul with floats in `a`, and no `a_scale`. */
ow_quant_matmul as_matmul(const ow_quant_linear &op) {
    return {.a = op.x,
            .b = op.b,
            .b_scale = op.b_scale,
            .bias = op.bias,
            .out = op.out,
            .block_size = op.block_size,
            .m = op.n ? op.out->numel / op.n : 0,
            .k = op.k,
            .n = op.n};
}

/* A call's product, with room in the workspace for each operand that cannot be used as it lies. */
struct staged_product {
    const ow_quant_matmul &op;
    ow_gpu_arena arena;
    ow_i8_product product;
    kernel chosen;
    bool quantizes, copies_a, copies_b;
    float *row_scales; /* where the quantizer writes */
    char *scratch = nullptr;

    staged_product(const ow_quant_matmul &of, const ow_gpu &gpu, char *workspace);
    opw_status fill_workspace(const ow_queue *queue) const;
};

staged_product::staged_product(const ow_quant_matmul &of, const ow_gpu &gpu, char *workspace)
    : op(of), arena{workspace}, quantizes(!of.a_scale) {
    const ow_i8_problem problem = {op.m, op.n, (int)ow_round_up(op.k, OW_I8_CHUNK),
                                   (int)op.block_size};
    chosen = kernel_for(problem);
    copies_a = !quantizes && !ow_i8_takes(*op.a);
    copies_b = !ow_i8_takes(ow_transposed(*op.b));
    product = {problem};
    product.a = quantizes || copies_a ? ow_i8_take_codes(&arena, op.m, problem.depth)
                                      : ow_i8_codes{op.a->data, op.a->stride[0]};
    product.b = copies_b ? ow_i8_take_codes(&arena, op.n, problem.depth)
                         : ow_i8_codes{op.b->data, op.b->stride[1]};
    product.a_scale = ow_i8_floats::of(op.a_scale, 1);
    product.b_scale = ow_i8_floats::of(op.b_scale, 1);
    product.bias = ow_i8_floats::of(op.bias, -0.f);
    product.out = {ow_matrix::of(*op.out), op.out->dtype, ow_rows_are_aligned(op.out)};
    row_scales = product.block_scales =
        arena.take<float>(ow_capped_product(problem.blocks(), problem.scales_pitch()));
    if (quantizes && !op.block_size) {
        row_scales = arena.take<float>(op.m);
        product.a_scale = {reinterpret_cast<char *>(row_scales), sizeof(float), OPW_FLOAT32};
    }
    if (chosen == BLAS)
        scratch = arena.take<char>(ow_i8_blas_scratch_bytes(gpu, problem));
}

opw_status staged_product::fill_workspace(const ow_queue *queue) const {
    if (copies_b)
        OW_TRY(ow_i8_copy_codes(queue, product.b, ow_transposed(*op.b)));
    if (copies_a)
        OW_TRY(ow_i8_copy_codes(queue, product.a, *op.a));
    if (op.a_block_scale)
        OW_TRY(ow_i8_copy_block_scales(queue, product, *op.a_block_scale));
    if (!quantizes)
        return OPW_OK;
    const ow_view q = ow_matrix_view(product.a.data, OPW_INT8, op.m, op.k, product.a.pitch);
    const ow_view scales = {
        reinterpret_cast<char *>(row_scales), OPW_FLOAT32, 1, op.m, {op.m}, {sizeof(float)}};
    return ow_quantize_rows(queue, q, scales, *op.a, product.block_size,
                            product.scales_pitch() * (int64_t)sizeof(float));
}

opw_status plan_product(opw_plan *plan, const ow_quant_matmul &op) {
    plan->kernel = KERNEL_NAMES[TILES];
    if (!op.out->numel)
        return OPW_OK;
    const staged_product it(op, plan->gpu, nullptr);
    plan->kernel = KERNEL_NAMES[it.chosen];
    plan->shared.used = it.arena.bytes;
    return OPW_OK;
}

opw_status run_product(const ow_queue *queue, const ow_quant_matmul &op) {
    if (!op.out->numel)
        return OPW_OK;
    const staged_product it(op, queue->gpu, queue->workspace);
    OW_TRY(it.fill_workspace(queue));
    /* A plan sees no addresses. Rather than have each keep room for a copy of b, misaligned codes
     * go to the one kernel that can read them. */
    switch (it.product.codes_are_aligned() ? it.chosen : TILES) {
    case STREAMS: return ow_i8_multiply_streams(queue, it.product);
    case BLAS: return ow_i8_multiply_blas(queue, it.product, it.scratch);
    default: return ow_i8_multiply_tiles(queue, it.product);
    }
}

} // namespace

opw_status ow_quant_matmul_cuda_plan(opw_plan *plan) {
    return plan_product(plan, ow_quant_matmul_operands(&plan->call));
}

opw_status ow_quant_matmul_cuda_run(const opw_plan * /*plan*/, const ow_call *call,
                                    const ow_queue *queue) {
    return run_product(queue, ow_quant_matmul_operands(call));
}

opw_status ow_quant_linear_cuda_plan(opw_plan *plan) {
    return plan_product(plan, as_matmul(ow_quant_linear_operands(&plan->call)));
}

opw_status ow_quant_linear_cuda_run(const opw_plan * /*plan*/, const ow_call *call,
                                    const ow_queue *queue) {
    return run_product(queue, as_matmul(ow_quant_linear_operands(call)));
}
