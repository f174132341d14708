/* quant_matmul and quant_linear: two ways to feed rows to the int8 engine. */
#include "base/half.h"
#include "core/shapes.h"
#include "gemm/int8/int8.h"
#include "generated/quant.h"
#include "ops/linear/w8a8/packed.h"
#include "ops/linear/w8a8/quantize.h"

_Static_assert(sizeof(ow_i8_tiling) <= OW_PLAN_STATE_BYTES, "the tiling must fit a plan");

static void describe(const opw_plan *plan, ow_text *text) {
    ow_i8_describe((const ow_i8_tiling *)plan->state, text);
}

static void plan_product(opw_plan *plan, const ow_view *b, const ow_view *out, int64_t k,
                         int64_t block_size, double load_cycles) {
    const ow_i8_weights weights = ow_weights_of(b);
    const int64_t n = out->shape[out->rank - 1];
    const ow_i8_problem problem = {n ? out->numel / n : 0,    n,           k,
                                   ow_i8_layout_of(&weights), load_cycles, block_size};
    ow_i8_tiling *tiling = (ow_i8_tiling *)plan->state;
    ow_i8_plan(tiling, &problem, &plan->cpu, plan->threads);
    plan->kernel = tiling->kernel_name;
    plan->isa = tiling->tier->isa;
    plan->threads = tiling->threads;
    plan->scratch_bytes = tiling->scratch_bytes;
    plan->describe = describe;
}

static ow_i8_gemm product_of(const opw_plan *plan, const ow_view *b, const ow_view *b_scale,
                             const ow_view *bias, const ow_view *out) {
    return (ow_i8_gemm){
        .tiling = (const ow_i8_tiling *)plan->state,
        .b = ow_weights_of(b),
        .scale = b_scale,
        .bias = bias,
        .out_dtype = out->dtype,
        .out_stride = ow_view_column_stride(out),
    };
}

/* ---- quant_matmul ---- */

static void copy_block_scales(const ow_view *scales, int64_t row, ow_i8_block_scale *blocks) {
    for (int64_t t = 0; t < scales->shape[1]; t++)
        blocks[t].scale =
            ow_load_f32(ow_view_row(scales, row) + t * scales->stride[1], scales->dtype);
}

static void copy_rows(const void *source, const ow_i8_tiling *tiling, int64_t first, int64_t count,
                      char *a, ow_i8_row *rows) {
    const ow_quant_matmul *op = source;
    if (op->k)
        ow_i8_copy_rows(a, tiling->a_stride, ow_view_row(op->a, first), op->a->stride[0],
                        op->a->stride[1], count, op->k);
    for (int64_t r = 0; r < count; r++) {
        rows[r].out = ow_view_row(op->out, first + r);
        rows[r].scale = ow_load_f32(ow_view_element(op->a_scale, first + r), op->a_scale->dtype);
        if (op->a_block_scale)
            copy_block_scales(op->a_block_scale, first + r,
                              ow_i8_blocks_of(tiling, a + r * tiling->a_stride));
    }
}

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

opw_status ow_quant_matmul_check(const ow_call *call) {
    const ow_quant_matmul op = ow_quant_matmul_operands(call);
    return ow_check_weights(op.b, op.k, op.n, call->op->info.name);
}

void ow_quant_matmul_plan(opw_plan *plan) {
    const ow_quant_matmul op = ow_quant_matmul_operands(&plan->call);
    plan_product(plan, op.b, op.out, op.k, op.block_size,
                 ow_view_rows_are_dense(op.a) ? 1. / 10 : 1. / 3);
}

void ow_quant_matmul_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_quant_matmul op = ow_quant_matmul_operands(call);
    ow_i8_gemm gemm = product_of(plan, op.b, op.b_scale, op.bias, op.out);
    gemm.load_rows = copy_rows;
    gemm.source = &op;
    ow_i8_run(&gemm, team);
}

/* ---- quant_linear ---- */

typedef struct float_rows {
    ow_quant_linear op;
    const ow_quantizer *quantizer;
} float_rows;

static void quantize_rows(const void *source, const ow_i8_tiling *tiling, int64_t first,
                          int64_t count, char *a, ow_i8_row *rows) {
    const float_rows *from = source;
    const ow_view *x = from->op.x;
    for (int64_t r = 0; r < count; r++) {
        rows[r].out = ow_view_row(from->op.out, first + r);
        rows[r].scale =
            ow_quantize_into(a + r * tiling->a_stride, tiling, from->quantizer,
                             ow_view_row(x, first + r), ow_view_column_stride(x), x->dtype);
    }
}

opw_status ow_quant_linear_infer(const ow_call *call, ow_shapes *shapes) {
    (void)shapes;
    return ow_check_block_size(call->op->info.name, ow_quant_linear_operands(call).block_size);
}

opw_status ow_quant_linear_check(const ow_call *call) {
    const ow_quant_linear op = ow_quant_linear_operands(call);
    return ow_check_weights(op.b, op.k, op.n, call->op->info.name);
}

void ow_quant_linear_plan(opw_plan *plan) {
    const ow_quant_linear op = ow_quant_linear_operands(&plan->call);
    plan_product(plan, op.b, op.out, op.k, op.block_size,
                 ow_view_rows_are_dense(op.x) ? 1. / 4 : 4);
}

void ow_quant_linear_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const float_rows source = {ow_quant_linear_operands(call),
                               OW_SIMD_SELECT(ow_quantize, &plan->cpu)};
    const ow_quant_linear *op = &source.op;
    ow_i8_gemm gemm = product_of(plan, op->b, op->b_scale, op->bias, op->out);
    gemm.load_rows = quantize_rows;
    gemm.source = &source;
    ow_i8_run(&gemm, team);
}
