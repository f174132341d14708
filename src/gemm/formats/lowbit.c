/* Packed low-bit matrices, on the low-bit engine; and their transposes, on the float engine. */
#include <inttypes.h>

#include "gemm/gemm.h"
#include "gemm/split.h"

static void adopt_tiling(ow_gemm_plan *plan, ow_gemm_tiling *tiling, const char *kernel) {
    tiling->kernel = kernel;
    tiling->mc = tiling->lowbit.mc;
    tiling->nc = tiling->lowbit.nc;
    plan->engine_bytes = ow_max(plan->engine_bytes, tiling->lowbit.scratch_bytes);
}

static ow_lowbit_product product_of(const ow_gemm_task *task) {
    return ow_lowbit_product_of(&task->tiling->lowbit,
                                ow_weights_of_group(&task->gemm->weights, task->block.group),
                                task->gemm->has_float_activations);
}

/* ---- The matrix ---- */

static void plan_lowbit(ow_gemm_plan *plan, const ow_gemm *gemm, const ow_cpu *cpu) {
    enum { MIN_GEMV_BYTES = 128 << 10 }; /* of a task, whose streams start unprefetched */
    const int64_t n = gemm->weights.n, k = gemm->weights.k;
    const ow_lowbit_tiling *gemv = &plan->tiling[0].lowbit;
    ow_lowbit_plan(&plan->tiling[0].lowbit, ow_min(plan->mc, OW_LOWBIT_FEW_ROWS), n, k, cpu);
    adopt_tiling(plan, &plan->tiling[0],
                 gemv->has_many_streams ? "lowbit_few_rows" : "lowbit_few_rows_one_stream");
    plan->tiling[0].min_nc = MIN_GEMV_BYTES / ow_max(gemm->weights.n_stride, 1);
    if (plan->mc > OW_LOWBIT_FEW_ROWS) {
        ow_lowbit_plan(&plan->tiling[1].lowbit, plan->mc, n, k, cpu);
        adopt_tiling(plan, &plan->tiling[1], "lowbit_blocked");
    }
    plan->isa = gemv->tier->isa;
    plan->nr = OW_LOWBIT_COLUMNS;
    plan->a_stride = ow_lowbit_max_row_bytes(k);
}

static void describe(const ow_gemm_tiling *tiling, ow_text *text) {
    const ow_lowbit_tiling *lowbit = &tiling->lowbit;
    ow_text_add(text, "block %" PRId64 "x%" PRId64, lowbit->mc, lowbit->nc);
    if (!lowbit->is_gemv)
        ow_text_add(text, "x%" PRId64, lowbit->kc);
}

static void load_rows(const ow_gemm_task *task) {
    const ow_lowbit_product product = product_of(task);
    if (task->gemm->weights.k)
        ow_lowbit_load_rows(&product, task->a, &task->gemm->in, task->block.first, task->block.rows,
                            task->engine_scratch);
}

static void multiply(const ow_gemm_task *task) {
    enum { BIAS_COLUMNS = 256 };
    const ow_gemm *gemm = task->gemm;
    const ow_converter *convert = task->plan->convert;
    const ow_row_block block = task->block;
    const ow_lowbit_product product = product_of(task);
    const ow_floats totals = ow_lowbit_multiply(&product, task->a, block.rows, task->column,
                                                task->columns, task->engine_scratch);
    for (int64_t c = 0; c < task->columns; c += BIAS_COLUMNS) {
        const int64_t column = task->column + c, count = ow_min(BIAS_COLUMNS, task->columns - c);
        float bias[BIAS_COLUMNS];
        if (gemm->bias)
            ow_widen(convert, bias, ow_span_from(ow_span_of(gemm->bias, block.group), column),
                     count);
        for (int64_t r = 0; r < block.rows; r++) {
            float *row = ow_floats_row(totals, r) + c;
            product.tiling->widener->finish(row, ow_lowbit_channel_scales(&product, column),
                                            gemm->bias ? bias : NULL, count);
            ow_narrow_row(convert, ow_span_from(ow_row(&gemm->out, block.first + r), column),
                          gemm->out.stride, row, count);
        }
    }
}

const ow_format ow_format_lowbit = {
    .plan = plan_lowbit,
    .describe = describe,
    .load_rows = load_rows,
    .multiply = multiply,
};

/* ---- Its transpose. The engine's k are the matrix's channels, and its columns the codes. ---- */

static void plan_transposed(ow_gemm_plan *plan, const ow_gemm *gemm, const ow_cpu *cpu) {
    enum { NC = 128, WIDEST_FETCH = 64 };
    const int64_t n = gemm->weights.n, k = gemm->weights.k;
    const ow_float_traits a = {OPW_FLOAT32, .is_dense_in_k = true, .is_words = true};
    const ow_float_traits b = {OPW_FLOAT32, .is_dense_in_k = true, .uses_buffer = true};
    ow_lowbit_tiling *tiling = &plan->tiling[0].lowbit;
    ow_lowbit_plan(tiling, 1, 0, 0, cpu); /* for its widener */
    tiling->is_gemv = false;
    tiling->mc = plan->mc;
    tiling->nc = even_part(n, NC, WIDEST_FETCH);
    /* So many rows rule out a GEMV, which would need rows that are padded with zeros. */
    ow_float_plan_blocks(&tiling->floats, &(ow_float_problem){INT32_MAX, n, k, a, b}, cpu,
                         tiling->mc, tiling->nc);
    tiling->kc = tiling->floats.kc;
    tiling->scratch_bytes = tiling->floats.scratch_bytes;
    adopt_tiling(plan, &plan->tiling[0], tiling->floats.kernel_name);
    plan->isa = tiling->floats.tier->isa;
    plan->nr = OW_LOWBIT_MIN_BLOCK;
    plan->a_stride = ow_lowbit_max_row_bytes(k);
}

static void load_gradients(const ow_gemm_task *task) {
    for (int64_t r = 0; task->gemm->weights.k && r < task->block.rows; r++)
        ow_widen(task->plan->convert, (float *)(task->a + r * task->plan->a_stride),
                 ow_row(&task->gemm->in, task->block.first + r), task->gemm->weights.k);
}

/* An ow_float_fetch. */
static ow_block fetch_transposed(const void *product, int64_t k, int64_t depth, int64_t channel,
                                 int64_t channels, char *buffer) {
    return ow_block_transposed(
        ow_lowbit_widen_block(product, buffer, channel, channels, k, depth, true));
}

static void multiply_transposed(const ow_gemm_task *task) {
    const ow_gemm *gemm = task->gemm;
    const int64_t column = task->column, columns = task->columns;
    /* Without channels, a matrix has no bytes for a header, and the sums are zeros. */
    const ow_lowbit_product product = gemm->weights.k ? product_of(task) : (ow_lowbit_product){0};
    const ow_float_gemm floats = {
        .tiling = &task->tiling->lowbit.floats,
        .a.matrix = {task->a, OPW_FLOAT32, task->plan->a_stride, OW_WORD},
        .b = {.fetch = fetch_transposed, .source = &product},
    };
    const float *sums =
        ow_float_block(&floats, (ow_float_range){0, task->block.rows, column, columns},
                       gemm->weights.k, task->engine_scratch);
    for (int64_t r = 0; r < task->block.rows; r++, sums += floats.tiling->sums_stride) {
        const ow_span out = ow_row(&gemm->out, task->block.first + r);
        if (!product.matrix.header.has_order) {
            ow_narrow(task->plan->convert, ow_span_from(out, column), sums, columns);
            continue;
        }
        for (int64_t c = 0; c < columns; c++) {
            const int64_t input = ow_lowbit_input_of(&product.matrix, product.packed, column + c);
            ow_store_f32(ow_span_from(out, input).data, out.dtype, sums[c]);
        }
    }
}

const ow_format ow_format_lowbit_transposed = {
    .plan = plan_transposed,
    .describe = describe,
    .load_rows = load_gradients,
    .multiply = multiply_transposed,
};
