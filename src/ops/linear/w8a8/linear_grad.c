/* quant_linear_grad: the float engine on weights that are dequantized a piece at a time. */
#include "gemm/float/rows.h"
#include "gemm/int8/int8.h"
#include "generated/quant.h"
#include "ops/linear/w8a8/dequantize.h"
#include "ops/linear/w8a8/packed.h"

_Static_assert(sizeof(ow_float_tiling) <= OW_PLAN_STATE_BYTES, "the tiling must fit a plan");

typedef struct gradient_job {
    ow_quant_linear_grad op;
    const ow_i8_tier *tier;
    const ow_converter *convert;
    const ow_dequantizer *dequantize;
} gradient_job;

/* The product runs over the channels j, and its columns are the layer's k. Pieces of j start on a
 * multiple of 32, which can be the middle of a panel; so each panel goes through the stack. */
static ow_block dequantize_piece(const void *source, int64_t k, int64_t count, int64_t first_j,
                                 int64_t channels, char *buffer) {
    enum { MOST = OW_I8_MAX_NR };
    const gradient_job *job = source;
    const ow_view *b_scale = job->op.b_scale;
    const ow_i8_weights b = ow_weights_of(job->op.b);
    const int width = job->tier->nr;
    const int64_t stride = ow_round_up(channels, OW_FLOAT_PADDING) + OW_FLOAT_PADDING;
    const int64_t end = first_j + channels;
    for (int64_t j = first_j / width * width; buffer && j < end; j += width) {
        _Alignas(OW_CACHE_LINE) char repacked[MOST * MOST];
        _Alignas(OW_CACHE_LINE) float scale[MOST] = {0}, edge[MOST * MOST];
        const int columns = (int)ow_min(width, job->op.n - j);
        const char *panel = repacked;
        if (b.is_packed)
            panel = b.data + ow_i8_column_offset(job->tier, job->op.k, j) + k * width;
        else
            ow_i8_pack_panel(job->tier, repacked, &b, k, count, j, columns);
        job->convert->widen(scale, b_scale->data + j * b_scale->stride[0], b_scale->stride[0],
                            b_scale->dtype, columns);

        const int64_t from = ow_max(j, first_j), length = ow_min(j + width, end) - from;
        float *to = (float *)buffer + (from - first_j);
        if (length == width) {
            job->dequantize->panel(to, stride, panel, width, count, scale);
            continue;
        }
        job->dequantize->panel(edge, width, panel, width, count, scale);
        for (int64_t i = 0; i < count; i++)
            memcpy(to + i * stride, edge + i * width + (from - j), (size_t)length * sizeof(float));
    }
    return (ow_block){buffer, OPW_FLOAT32, stride * OW_WORD, OW_WORD};
}

enum { BIAS_COLUMNS = 256 };

static void sum_columns(const void *context, ow_worker *worker) {
    const gradient_job *job = context;
    const ow_view *grad = job->op.out_grad, *result = job->op.bias_grad;
    const int64_t stride = ow_view_column_stride(grad);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t first = task * BIAS_COLUMNS, count = ow_min(BIAS_COLUMNS, job->op.n - first);
        float row[BIAS_COLUMNS];
        double sum[BIAS_COLUMNS] = {0};
        for (int64_t r = 0; r < grad->numel / job->op.n; r++) {
            job->convert->widen(row, ow_view_row(grad, r) + first * stride, stride, grad->dtype,
                                count);
            job->convert->add_wide(sum, row, count);
        }
        for (int64_t c = 0; c < count; c++)
            row[c] = (float)sum[c];
        job->convert->narrow(ow_view_element(result, first), result->stride[0], result->dtype, row,
                             count);
    }
}

opw_status ow_quant_linear_grad_check(const ow_call *call) {
    const ow_quant_linear_grad op = ow_quant_linear_grad_operands(call);
    return ow_check_weights(op.b, op.k, op.n, call->op->info.name);
}

static void describe(const opw_plan *plan, ow_text *text) {
    ow_float_describe((const ow_float_tiling *)plan->state, text);
}

void ow_quant_linear_grad_plan(opw_plan *plan) {
    const ow_quant_linear_grad op = ow_quant_linear_grad_operands(&plan->call);
    const ow_float_problem problem = {
        .m = op.x_grad && op.k ? op.x->numel / op.k : 0,
        .n = op.k,
        .k = op.n,
        .a = ow_float_rows_traits(op.out_grad),
        .b = {OPW_FLOAT32, .is_dense_in_k = true, .uses_buffer = true, .cycles = 0.35},
    };
    ow_float_tiling *tiling = (ow_float_tiling *)plan->state;
    ow_float_plan(tiling, &problem, &plan->cpu, plan->threads);
    plan->kernel = tiling->kernel_name;
    plan->isa = tiling->tier->isa;
    plan->threads = op.x_grad ? tiling->threads
                              : ow_threads_worth(plan->threads, (double)op.out_grad->numel / 2);
    plan->scratch_bytes = op.x_grad ? tiling->scratch_bytes : 0;
    plan->describe = describe;
}

void ow_quant_linear_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const gradient_job job = {ow_quant_linear_grad_operands(call), ow_i8_tier_for(&plan->cpu),
                              OW_SIMD_SELECT(ow_convert, &plan->cpu),
                              OW_SIMD_SELECT(ow_dequantize, &plan->cpu)};
    const ow_float_gemm gemm = {
        .tiling = (const ow_float_tiling *)plan->state,
        .a = ow_float_rows(job.op.out_grad),
        .b = {.fetch = dequantize_piece, .source = &job},
        .epilogue = ow_float_store_rows,
        .sink = &(ow_float_store){job.op.x_grad, job.convert},
    };
    ow_float_run(&gemm, team);
    if (job.op.bias_grad)
        ow_parallel(team, ow_ceil_div(job.op.n, BIAS_COLUMNS), sum_columns, &job);
}
