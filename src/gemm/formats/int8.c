/* int8 weights with a scale per channel, plain or packed, on the int8 engine. */
#include "base/half.h"
#include "gemm/formats/packed_int8.h"

/* ---- Planning ---- */

/* The cycles that loading takes for each element of A. */
static double load_cycles(const ow_gemm *gemm) {
    const double copy = 1. / 10, copy_strided = 1. / 3, quantize = 1. / 4, quantize_strided = 4;
    const bool is_dense = gemm->in.top.stride == ow_dtype_size(gemm->in.top.dtype);
    if (gemm->in_scale)
        return is_dense ? copy : copy_strided;
    return is_dense ? quantize : quantize_strided;
}

/* Publishes what the engine has chosen. */
static void adopt_tiling(ow_gemm_plan *plan, ow_gemm_tiling *tiling) {
    tiling->kernel = tiling->int8.kernel_name;
    tiling->mc = tiling->int8.mc;
    tiling->nc = tiling->int8.nc;
    plan->engine_bytes = ow_max(plan->engine_bytes, tiling->int8.scratch_bytes);
}

/* With m known, the engine's cost model fixes the tasks. */
static void plan_dense(ow_gemm_plan *plan, const ow_i8_problem *problem, const ow_cpu *cpu) {
    ow_i8_tiling *tiling = &plan->tiling[0].int8;
    ow_i8_plan(tiling, problem, cpu, plan->pool_size);
    adopt_tiling(plan, &plan->tiling[0]);
    plan->threads = tiling->threads;
    plan->mc = tiling->mc;
    plan->row_blocks = tiling->row_blocks;
}

/* The GEMV kernel is blocked for one row, and the other one for a group of the average height. */
static void plan_grouped(ow_gemm_plan *plan, ow_i8_problem problem, const ow_cpu *cpu,
                         int64_t groups) {
    const int64_t gemv_rows = ow_i8_few_rows(ow_i8_tier_for(cpu), &problem);
    const int64_t average_rows = problem.m / ow_max(groups, 1);
    problem.m = ow_min(gemv_rows, 1);
    ow_i8_plan_blocks(&plan->tiling[0].int8, &problem, cpu, ow_min(gemv_rows, plan->mc));
    adopt_tiling(plan, &plan->tiling[0]);
    if (plan->mc <= plan->tiling[0].mc)
        return;
    problem.m = ow_max(average_rows, gemv_rows + 1);
    ow_i8_plan_blocks(&plan->tiling[1].int8, &problem, cpu, plan->mc);
    adopt_tiling(plan, &plan->tiling[1]);
    if (plan->tiling[1].mc) /* or else the product is empty */
        plan->mc = plan->tiling[1].mc;
}

static void plan_int8(ow_gemm_plan *plan, const ow_gemm *gemm, const ow_cpu *cpu) {
    const ow_weights *weights = &gemm->weights;
    const ow_i8_weights b = {NULL, weights->format == &ow_format_packed_int8, weights->k_stride,
                             weights->n_stride};
    const ow_i8_problem problem = {.m = gemm->m,
                                   .n = weights->n,
                                   .k = weights->k,
                                   .b_layout = ow_i8_layout_of(&b),
                                   .load_cycles = load_cycles(gemm),
                                   .scale_block = gemm->scale_block};
    if (plan->is_dense)
        plan_dense(plan, &problem, cpu);
    else
        plan_grouped(plan, problem, cpu, weights->groups);
    plan->isa = plan->tiling[0].int8.tier->isa;
    plan->nr = plan->tiling[0].int8.tier->nr;
    plan->quantizer = OW_SIMD_SELECT(ow_quantize, cpu);
}

static void describe(const ow_gemm_tiling *tiling, ow_text *text) {
    ow_i8_describe(&tiling->int8, text);
}

/* ---- Loading rows. Both functions are an ow_i8_load_rows, whose source is the task. ---- */

static void copy_codes(const void *source, const ow_i8_tiling *tiling, int64_t first, int64_t count,
                       char *a, ow_i8_row *rows) {
    const ow_gemm *gemm = ((const ow_gemm_task *)source)->gemm;
    const ow_view *scales = gemm->in_block_scale;
    if (gemm->weights.k)
        ow_i8_copy_rows(a, tiling->a_stride, ow_row(&gemm->in, first).data, gemm->in.stride,
                        gemm->in.top.stride, count, gemm->weights.k);
    for (int64_t r = 0; r < count; r++, a += tiling->a_stride) {
        rows[r].out = ow_row(&gemm->out, first + r).data;
        rows[r].scale = ow_element_f32(gemm->in_scale, first + r);
        for (int64_t t = 0; scales && t < scales->shape[1]; t++)
            ow_i8_blocks_of(tiling, a)[t].scale =
                ow_load_f32(ow_view_row(scales, first + r) + t * scales->stride[1], scales->dtype);
    }
}

static void quantize_rows(const void *source, const ow_i8_tiling *tiling, int64_t first,
                          int64_t count, char *a, ow_i8_row *rows) {
    const ow_gemm_task *task = source;
    const ow_gemm *gemm = task->gemm;
    const ow_quantizer *quantizer = task->plan->quantizer;
    const int64_t k = gemm->weights.k;
    for (int64_t r = 0; r < count; r++, a += tiling->a_stride) {
        const ow_span x = ow_row(&gemm->in, first + r);
        rows[r].out = ow_row(&gemm->out, first + r).data;
        if (k == 0) {
            rows[r].scale = 0;
        } else if (gemm->scale_block) {
            quantizer->blocks((int8_t *)a, ow_i8_blocks_of(tiling, a), x.data, x.stride, x.dtype, k,
                              gemm->scale_block);
            rows[r].scale = 1;
        } else {
            rows[r].scale = quantizer->row((int8_t *)a, 1, x.data, x.stride, x.dtype, k);
        }
    }
}

static void load_rows(const ow_gemm_task *task) {
    const ow_i8_gemm product = {.tiling = &task->tiling->int8,
                                .load_rows = task->gemm->in_scale ? copy_codes : quantize_rows,
                                .source = task};
    ow_i8_load_block(&product, task->engine_scratch, task->block.first, task->block.rows);
}

/* ---- Multiplying ---- */

/* A group's vector of a tensor [groups, n], [n] or NULL. It may be built in `row`. */
static const ow_view *vector_of_group(const ow_view *tensor, int64_t group, ow_view *row) {
    if (!tensor || tensor->rank == 1)
        return tensor;
    *row = (ow_view){ow_view_row(tensor, group), tensor->dtype,      1,
                     tensor->shape[1],           {tensor->shape[1]}, {tensor->stride[1]}};
    return row;
}

static void multiply(const ow_gemm_task *task) {
    const ow_gemm *gemm = task->gemm;
    const int64_t group = task->block.group;
    ow_view scale, bias;
    const ow_i8_gemm product = {
        .tiling = &task->tiling->int8,
        .b = ow_i8_weights_of(&gemm->weights, group),
        .scale = vector_of_group(gemm->weights.scale, group, &scale),
        .bias = vector_of_group(gemm->bias, group, &bias),
        .out_dtype = gemm->out.top.dtype,
        .out_stride = gemm->out.top.stride,
    };
    ow_i8_block(&product, task->engine_scratch, task->block.rows, task->column, task->columns);
}

/* ---- Dequantizing ---- */

/* `depth` is at most 64. The channels may start and end inside a panel, which then goes through
 * the stack. */
static ow_block dequantize(const ow_gemm_plan *plan, const ow_weights *weights, int64_t k,
                           int64_t depth, int64_t first, int64_t channels, char *buffer) {
    enum { MAX_NR = OW_I8_MAX_NR, MAX_DEPTH = 64 };
    const ow_i8_tier *tier = plan->tiling[0].int8.tier;
    const ow_i8_weights b = ow_i8_weights_of(weights, 0);
    const int nr = tier->nr;
    const int64_t stride = ow_round_up(channels, OW_FLOAT_PADDING) + OW_FLOAT_PADDING;
    const int64_t end = first + channels;
    for (int64_t j = first / nr * nr; buffer && j < end; j += nr) {
        alignas(OW_CACHE_LINE) char repacked[MAX_DEPTH * MAX_NR];
        alignas(OW_CACHE_LINE) float scale[MAX_NR] = {0}, edge[MAX_DEPTH * MAX_NR];
        const int columns = (int)ow_min(nr, weights->n - j);
        const char *panel = repacked;
        if (b.is_packed)
            panel = b.data + ow_i8_column_offset(tier, weights->k, j) + k * nr;
        else
            ow_i8_pack_panel(tier, repacked, &b, k, depth, j, columns);
        ow_widen(plan->convert, scale, ow_span_from(ow_span_of(weights->scale, 0), j), columns);

        const int64_t from = ow_max(j, first), length = ow_min(j + nr, end) - from;
        float *to = (float *)buffer + (from - first);
        if (length == nr) {
            plan->quantizer->dequantize_panel(to, stride, panel, nr, depth, scale);
            continue;
        }
        plan->quantizer->dequantize_panel(edge, nr, panel, nr, depth, scale);
        for (int64_t i = 0; i < depth; i++)
            memcpy(to + i * stride, edge + i * nr + (from - j), (size_t)length * sizeof(float));
    }
    return (ow_block){buffer, OPW_FLOAT32, stride * OW_WORD, OW_WORD};
}

/* ---- The rows of the table ---- */

const ow_format ow_format_int8 = {
    .plan = plan_int8,
    .describe = describe,
    .load_rows = load_rows,
    .multiply = multiply,
    .dequantize = dequantize,
};

const ow_format ow_format_packed_int8 = {
    .plan = plan_int8,
    .describe = describe,
    .load_rows = load_rows,
    .multiply = multiply,
    .dequantize = dequantize,
    .header_bytes = sizeof(ow_packed_header),
    .bytes = ow_packed_int8_bytes,
    .read_header = ow_packed_int8_read_header,
    .pack = ow_packed_int8_pack,
    .unpack = ow_packed_int8_unpack,
};
