/* Weights of f32, bf16 or f16, read where they lie, on the float engine. */
#include "gemm/gemm.h"
#include "gemm/split.h"

static void plan_tiling(ow_gemm_plan *plan, ow_gemm_tiling *tiling, const ow_float_problem *problem,
                        const ow_cpu *cpu, int64_t mc, int64_t nc) {
    enum { PAGE_BYTES = 4096 }; /* the AXPY kernel runs at 60% on less of each row of B */
    ow_float_plan_blocks(&tiling->floats, problem, cpu, mc, nc);
    tiling->kernel = tiling->floats.kernel_name;
    tiling->mc = mc;
    tiling->nc = nc;
    tiling->min_nc = tiling->floats.uses_axpy ? PAGE_BYTES / ow_dtype_size(problem->b.dtype) : 0;
    plan->engine_bytes = ow_max(plan->engine_bytes, tiling->floats.scratch_bytes);
}

static void plan_float(ow_gemm_plan *plan, const ow_gemm *gemm, const ow_cpu *cpu) {
    const ow_weights *weights = &gemm->weights;
    const ow_float_tier *tier = ow_float_tier_for(cpu, weights->dtype);
    const int64_t n = weights->n, k = weights->k, size = ow_dtype_size(weights->dtype);
    const ow_float_traits a = {ow_float_word_dtype(tier), .is_dense_in_k = true, .is_words = true};
    const ow_float_traits b = {weights->dtype, .is_dense_in_k = weights->k_stride == size,
                               .is_dense_in_n = weights->n_stride == size};
    const int64_t gemv_rows = ow_float_few_rows(tier, b);
    const bool has_tall_blocks = plan->mc > gemv_rows;
    plan->isa = tier->isa;
    plan->nr = OW_FLOAT_PADDING;
    plan_tiling(plan, &plan->tiling[0], &(ow_float_problem){gemv_rows, n, k, a, b}, cpu,
                ow_min(gemv_rows, plan->mc),
                even_part(n, ow_float_widest_block(cpu, tier, b, true), tier->nr));
    if (has_tall_blocks)
        plan_tiling(plan, &plan->tiling[1], &(ow_float_problem){gemv_rows + 1, n, k, a, b}, cpu,
                    plan->mc, even_part(n, ow_float_widest_block(cpu, tier, b, false), tier->nr));

    /* The engine wants rows of words that fill whole vectors. Others are packed once per block. */
    const ow_rows *in = &gemm->in;
    const int64_t k_per_line = OW_FLOAT_PADDING * tier->word_depth;
    const bool is_words = ow_rows_are_strided(in) && in->top.dtype == a.dtype &&
                          in->top.stride == ow_dtype_size(a.dtype) && k % k_per_line == 0;
    if (!is_words || (has_tall_blocks && ow_float_rows_collide(tier, in->stride)))
        plan->a_stride = ow_skewed_stride(ow_ceil_div(k, k_per_line) * OW_CACHE_LINE);
}

static void describe(const ow_gemm_tiling *tiling, ow_text *text) {
    ow_float_describe(&tiling->floats, text);
}

static void load_rows(const ow_gemm_task *task) {
    const ow_float_tiling *tiling = &task->tiling->floats;
    const int64_t stride = task->plan->a_stride;
    for (int64_t r = 0; stride && r < task->block.rows; r++) {
        const ow_span row = ow_row(&task->gemm->in, task->block.first + r);
        tiling->packer->pack(task->a + r * stride, stride, true, tiling->tier->word_depth,
                             (ow_block){row.data, row.dtype, 0, row.stride}, 1,
                             task->gemm->weights.k);
    }
}

static ow_block loaded_rows(const ow_gemm_task *task) {
    const ow_rows *in = &task->gemm->in;
    const opw_dtype dtype = ow_float_word_dtype(task->tiling->floats.tier);
    if (task->plan->a_stride)
        return (ow_block){task->a, dtype, task->plan->a_stride, ow_dtype_size(dtype)};
    return (ow_block){ow_row(in, task->block.first).data, dtype, in->stride, in->top.stride};
}

static void multiply(const ow_gemm_task *task) {
    const ow_gemm *gemm = task->gemm;
    const ow_weights *weights = &gemm->weights;
    const ow_row_block block = task->block;
    const int64_t column = task->column, columns = task->columns;
    const ow_float_gemm product = {
        .tiling = &task->tiling->floats,
        .a.matrix = loaded_rows(task),
        .b.matrix = {ow_weights_of_group(weights, block.group), weights->dtype, weights->n_stride,
                     weights->k_stride},
    };
    float *sums = ow_float_block(&product, (ow_float_range){0, block.rows, column, columns},
                                 weights->k, task->engine_scratch);
    for (int64_t r = 0; r < block.rows; r++, sums += product.tiling->sums_stride) {
        if (gemm->bias)
            ow_accumulate(task->plan->convert, sums, 1,
                          ow_span_from(ow_span_of(gemm->bias, block.group), column), columns);
        ow_narrow(task->plan->convert, ow_span_from(ow_row(&gemm->out, block.first + r), column),
                  sums, columns);
    }
}

const ow_format ow_format_float = {
    .plan = plan_float,
    .describe = describe,
    .load_rows = load_rows,
    .multiply = multiply,
};
