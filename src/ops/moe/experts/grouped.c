#include "ops/moe/experts/grouped.h"

#include <math.h>

#include "gemm/float/float.h"
#include "gemm/int8/int8.h"
#include "gemm/split.h"
#include "machine/tuning.h"
#include "ops/linear/w8a8/packed.h"
#include "ops/linear/w8a8/quantize.h"

/* ---- Blocks ---- */

int64_t ow_rows_in_a_block(int64_t rows, const ow_cpu *cpu) {
    const int64_t most = ow_min(ow_max(cpu->l2_bytes / 2048, 16), 256);
    return ow_max(ow_min(rows, most), 1);
}

int64_t ow_row_blocks_bytes(int64_t rows, int64_t groups, const ow_cpu *cpu) {
    const int64_t most = ow_min(groups, rows) + rows / ow_rows_in_a_block(rows, cpu);
    return ow_round_up(most * (int64_t)sizeof(ow_row_block), OW_CACHE_LINE);
}

ow_row_blocks ow_row_blocks_cut(char *memory, const int64_t *offsets, int64_t groups,
                                int64_t block_rows) {
    ow_row_block *block = (ow_row_block *)memory;
    int64_t count = 0;
    for (int64_t g = 0; g < groups; g++) {
        const int64_t rows = offsets[g + 1] - offsets[g];
        const int64_t parts = rows > block_rows ? ow_ceil_div(rows, block_rows) : rows > 0;
        for (int64_t i = 0; i < parts; i++) {
            const int64_t first = ow_part_start(rows, parts, i);
            block[count++] =
                (ow_row_block){g, offsets[g] + first, ow_part_start(rows, parts, i + 1) - first};
        }
    }
    return (ow_row_blocks){block, count};
}

/* ---- The tilings ---- */

enum { FEW, MANY };

typedef struct engine {
    const ow_grouped *product;
    bool is_int8;
    ow_isa isa;
    int64_t few_rows, block_rows;
    int64_t widest[2], column_multiple; /* of a task */
    int64_t scratch_bytes;
    const ow_converter *convert;

    ow_i8_tiling int8[2];
    const ow_quantizer *quantizer;

    ow_float_tiling floats[2];
    bool copies_rows;
    int64_t words_at, words_stride; /* in the scratch */
} engine;

static int last_way(const engine *of) {
    return of->block_rows > of->few_rows ? MANY : FEW;
}

static int64_t tallest(const engine *of, int way) {
    return way == FEW ? ow_min(of->few_rows, of->block_rows) : of->block_rows;
}

static ow_i8_weights int8_weights(const ow_stack *stack, int64_t group) {
    char *matrix = stack->data + group * stack->group_stride;
    if (stack->dtype == OPW_UINT8)
        return (ow_i8_weights){.data = matrix + sizeof(ow_packed_header), .is_packed = true};
    return (ow_i8_weights){matrix, false, stack->k_stride, stack->n_stride};
}

static void tile_int8(engine *made, const ow_cpu *cpu) {
    const ow_stack *weights = &made->product->weights;
    const ow_i8_tier *tier = ow_i8_tier_for(cpu);
    const ow_i8_layout layout = ow_i8_layout_of(
        &(ow_i8_weights){NULL, weights->dtype == OPW_UINT8, weights->k_stride, weights->n_stride});
    const int64_t usual = made->product->most_rows / ow_max(weights->groups, 1);
    ow_i8_problem problem = {0, weights->n, weights->k, layout, 0, made->product->block_size};
    made->isa = tier->isa;
    made->few_rows = ow_i8_few_rows(tier, &problem);
    made->column_multiple = tier->nr;
    made->quantizer = OW_SIMD_SELECT(ow_quantize, cpu);
    for (int way = FEW; way <= last_way(made); way++) {
        problem.m = way == FEW ? ow_min(made->few_rows, 1) : ow_max(usual, made->few_rows + 1);
        ow_i8_plan_blocks(&made->int8[way], &problem, cpu, tallest(made, way));
        made->widest[way] = made->int8[way].nc;
        made->scratch_bytes = ow_max(made->scratch_bytes, made->int8[way].scratch_bytes);
    }
}

/* Wide tasks give memory long runs, as long as the sums of a task stay in cache. */
static int64_t widest_task(const ow_cpu *cpu, const ow_float_tier *tier, ow_float_traits weights,
                           int way) {
    if (weights.is_dense_in_n && !weights.is_dense_in_k)
        return way == FEW ? 4096 : 16 * tier->nr;
    return way == FEW && (ow_tuning_of(cpu)->reads_many_streams || !ow_cpu_has(cpu, OW_ISA_AVX512))
               ? 192
               : 64;
}

static void tile_floats(engine *made, const ow_cpu *cpu) {
    const ow_stack *weights = &made->product->weights;
    const ow_rows *in = &made->product->in;
    const ow_float_tier *tier = ow_float_tier_for(cpu, weights->dtype);
    const int64_t size = ow_dtype_size(weights->dtype),
                  padding = OW_FLOAT_PADDING * tier->word_depth;
    const ow_float_traits a = {ow_float_word_dtype(tier), true, .is_words = true};
    const ow_float_traits b = {weights->dtype, weights->k_stride == size,
                               .is_dense_in_n = weights->n_stride == size};
    made->isa = tier->isa;
    made->few_rows = ow_float_few_rows(tier, b);
    made->column_multiple = OW_FLOAT_PADDING;
    for (int way = FEW; way <= last_way(made); way++) {
        made->widest[way] = even_part(weights->n, widest_task(cpu, tier, b, way), tier->nr);
        ow_float_plan_blocks(
            &made->floats[way],
            &(ow_float_problem){made->few_rows + way, weights->n, weights->k, a, b}, cpu,
            tallest(made, way), made->widest[way]);
        made->words_at = ow_max(made->words_at, made->floats[way].scratch_bytes);
    }
    made->copies_rows = in->k || in->top.dtype != a.dtype ||
                        in->top.stride != ow_dtype_size(a.dtype) || weights->k % padding ||
                        (last_way(made) == MANY && ow_float_rows_collide(tier, in->stride));
    made->words_stride = ow_skewed_stride(ow_ceil_div(weights->k, padding) * OW_CACHE_LINE);
    made->scratch_bytes =
        made->words_at + (made->copies_rows ? made->block_rows * made->words_stride : 0);
}

static engine engine_for(const ow_grouped *product, const ow_cpu *cpu) {
    engine made = {.product = product,
                   .is_int8 = !ow_dtype_is_float(product->weights.dtype),
                   .block_rows = ow_rows_in_a_block(product->most_rows, cpu),
                   .convert = OW_SIMD_SELECT(ow_convert, cpu)};
    (made.is_int8 ? tile_int8 : tile_floats)(&made, cpu);
    return made;
}

/* Below this many rows, a block takes as long as its weights take to come from memory. */
enum { ROWS_OF_A_FETCH = 8 };

double ow_grouped_cycles(const ow_grouped *product) {
    const ow_stack *weights = &product->weights;
    const double rows = (double)product->most_rows;
    const double fetches = fmin(rows, (double)weights->groups) * ROWS_OF_A_FETCH;
    return (rows + fetches) * (double)weights->n * (double)(weights->k + 16) *
           (double)ow_dtype_size(weights->dtype) / 128;
}

void ow_grouped_plan(const ow_grouped *product, opw_plan *plan) {
    const engine made = engine_for(product, &plan->cpu);
    plan->isa = made.isa;
    plan->scratch_bytes = ow_max(plan->scratch_bytes, made.scratch_bytes);
}

/* ---- Tasks ---- */

typedef struct grouped_job {
    engine engine;
    ow_row_blocks blocks;
    int64_t thread_cost; /* an even share of all blocks */
    int tasks_per_thread;
} grouped_job;

static int64_t cost_of(const ow_row_block *block) {
    return ow_max(block->rows, ROWS_OF_A_FETCH);
}

static grouped_job job_for(const ow_grouped *product, ow_row_blocks blocks, const ow_cpu *cpu,
                           int threads) {
    int64_t cost = 0;
    for (int64_t i = 0; i < blocks.count; i++)
        cost += cost_of(&blocks.block[i]) * product->weights.n;
    return (grouped_job){engine_for(product, cpu), blocks, cost / threads, threads > 1 ? 8 : 1};
}

static int way_for(const engine *of, const ow_row_block *block) {
    return block->rows <= of->few_rows ? FEW : MANY;
}

static int64_t task_columns(const grouped_job *job, const ow_row_block *block) {
    const engine *of = &job->engine;
    const int way = way_for(of, block);
    const int64_t share = job->thread_cost / cost_of(block);
    /* A sweep over less than a page of each row runs at 60%, which no balance makes up for. */
    const int64_t page = of->floats[way].uses_axpy ? 4096 / of->product->weights.n_stride : 0;
    const int64_t fair = ow_max(ow_max(share / job->tasks_per_thread, ow_min(share, page)), 1);
    /* Tiles narrower than a panel wait on latency, so whole ones are worth some imbalance. */
    const int64_t multiple = fair >= 24 ? ow_max(of->column_multiple, 64) : of->column_multiple;
    return ow_min(even_part(of->product->weights.n, fair, multiple), of->widest[way]);
}

int64_t ow_grouped_task_columns(const ow_grouped *product, ow_row_blocks blocks, int64_t index,
                                const ow_cpu *cpu, int threads) {
    const grouped_job job = job_for(product, blocks, cpu, threads);
    return task_columns(&job, &blocks.block[index]);
}

/* The block that a worker is at, and its tasks. */
typedef struct cursor {
    const ow_row_block *block;
    int64_t first_task, end_task, columns;
} cursor;

static void seek(cursor *at, const grouped_job *job, int64_t task) {
    if (task < at->first_task)
        *at = (cursor){0};
    while (task >= at->end_task) {
        at->block = at->block ? at->block + 1 : job->blocks.block;
        at->columns = task_columns(job, at->block);
        at->first_task = at->end_task;
        at->end_task += ow_ceil_div(job->engine.product->weights.n, at->columns);
    }
}

/* ---- One task on the float engine ---- */

static ow_block float_rows(const engine *of, const ow_row_block *block, char *scratch,
                           bool is_new) {
    const ow_float_tiling *tiling = &of->floats[FEW];
    const ow_rows *in = &of->product->in;
    const opw_dtype dtype = ow_float_word_dtype(tiling->tier);
    if (!of->copies_rows)
        return (ow_block){ow_row(in, block->row).data, dtype, in->stride, in->top.stride};
    char *words = scratch + of->words_at;
    for (int64_t r = 0; is_new && r < block->rows; r++) {
        const ow_span row = ow_row(in, block->row + r);
        tiling->packer->pack(words + r * of->words_stride, of->words_stride, true,
                             tiling->tier->word_depth,
                             (ow_block){row.data, row.dtype, 0, row.stride}, 1, tiling->k);
    }
    return (ow_block){words, dtype, of->words_stride, ow_dtype_size(dtype)};
}

static void multiply_floats(const engine *of, const ow_row_block *block, int64_t column,
                            int64_t columns, char *scratch, bool is_new) {
    const ow_grouped *product = of->product;
    const ow_stack *weights = &product->weights;
    const ow_float_gemm gemm = {
        .tiling = &of->floats[way_for(of, block)],
        .a.matrix = float_rows(of, block, scratch, is_new),
        .b.matrix = {weights->data + block->group * weights->group_stride, weights->dtype,
                     weights->n_stride, weights->k_stride},
    };
    float *sums = ow_float_block(&gemm, (ow_float_range){0, block->rows, column, columns},
                                 weights->k, scratch);
    for (int64_t r = 0; r < block->rows; r++, sums += gemm.tiling->sums_stride) {
        if (product->bias)
            ow_accumulate(of->convert, sums, 1,
                          ow_span_from(ow_span_of(product->bias, block->group), column), columns);
        ow_narrow(of->convert, ow_span_from(ow_row(&product->out, block->row + r), column), sums,
                  columns);
    }
}

/* ---- One task on the int8 engine ---- */

static void quantize_rows(const void *source, const ow_i8_tiling *tiling, int64_t first,
                          int64_t count, char *a, ow_i8_row *rows) {
    const engine *of = source;
    for (int64_t r = 0; r < count; r++) {
        const ow_span in = ow_row(&of->product->in, first + r);
        rows[r].out = ow_row(&of->product->out, first + r).data;
        rows[r].scale = ow_quantize_into(a + r * tiling->a_stride, tiling, of->quantizer, in.data,
                                         in.stride, in.dtype);
    }
}

static const ow_view *channels_of(ow_view *vector, const ow_view *matrix, int64_t group) {
    if (!matrix)
        return NULL;
    *vector = (ow_view){ow_view_row(matrix, group), matrix->dtype,      1,
                        matrix->shape[1],           {matrix->shape[1]}, {matrix->stride[1]}};
    return vector;
}

static void multiply_int8(const engine *of, const ow_row_block *block, int64_t column,
                          int64_t columns, char *scratch, bool is_new) {
    const ow_grouped *product = of->product;
    ow_view scale, bias;
    const ow_i8_gemm gemm = {
        .tiling = &of->int8[way_for(of, block)],
        .load_rows = quantize_rows,
        .source = of,
        .b = int8_weights(&product->weights, block->group),
        .scale = channels_of(&scale, product->scale, block->group),
        .bias = channels_of(&bias, product->bias, block->group),
        .out_dtype = product->out.top.dtype,
        .out_stride = product->out.top.stride,
    };
    if (is_new)
        ow_i8_load_block(&gemm, scratch, block->row, block->rows);
    ow_i8_block(&gemm, scratch, block->rows, column, columns);
}

/* ---- All of them ---- */

static void multiply(const void *context, ow_worker *worker) {
    const grouped_job *job = context;
    const engine *of = &job->engine;
    cursor at = {0};
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const ow_row_block *loaded = at.block;
        seek(&at, job, task);
        const int64_t column = (task - at.first_task) * at.columns;
        (of->is_int8 ? multiply_int8 : multiply_floats)(
            of, at.block, column, ow_min(at.columns, of->product->weights.n - column),
            worker->scratch, at.block != loaded);
    }
}

void ow_grouped_run(const ow_grouped *product, ow_row_blocks blocks, const ow_cpu *cpu,
                    const ow_team *team) {
    const grouped_job job = job_for(product, blocks, cpu, team->threads);
    int64_t tasks = 0;
    for (int64_t i = 0; product->weights.n && i < blocks.count; i++)
        tasks += ow_ceil_div(product->weights.n, task_columns(&job, &blocks.block[i]));
    ow_parallel(team, tasks, multiply, &job);
}
