/* Choosing the float engine's tier and blocks. */
#include "gemm/float.h"

#include <inttypes.h>
#include <math.h>

#include "core/dtype.h"
#include "gemm/split.h"

enum { MOST_SUMS = 256 << 10, MOST_ROWS = 1024, MOST_PACKED_ROWS = 512 };

const ow_float_tier *ow_float_tier_for(const ow_cpu *cpu, opw_dtype dtype) {
#ifdef OW_HAVE_AVX512_BF16
    if (dtype == OPW_BFLOAT16 && ow_cpu_has(cpu, OW_ISA_AVX512_BF16))
        return &ow_float_avx512_bf16;
#endif
    (void)cpu;
    (void)dtype;
    return OW_SIMD_SELECT(ow_float_f32, cpu);
}

double ow_float_a_cycles(const ow_cpu *cpu, ow_matrix a) {
    const int64_t size = ow_dtype_size(a.dtype);
    if (a.depth_stride == size && size * ow_float_tier_for(cpu, a.dtype)->word_depth == OW_WORD)
        return 0;
    return a.depth_stride == size || a.outer_stride == size ? 0.25 : 2;
}

static bool wants_dots(const ow_float_problem *problem, const ow_float_tier *tier) {
    return problem->b_is_dense_in_k && problem->m <= 2 * tier->dot_rows;
}

/* See ow_float_fetch. */
static int64_t buffer_bytes(int64_t count, int64_t depth) {
    return (ow_round_up(count, OW_FLOAT_PADDING) + OW_FLOAT_PADDING) *
           (ow_round_up(depth, OW_FLOAT_PADDING) + OW_FLOAT_PADDING) * OW_WORD;
}

/* An odd number of cache lines, so that neighbouring rows fall into different sets. */
static int64_t row_bytes(int64_t words) {
    return ow_round_up(words * OW_WORD, OW_CACHE_LINE) | OW_CACHE_LINE;
}

void ow_float_plan_blocks(ow_float_tiling *tiling, const ow_float_problem *problem,
                          const ow_cpu *cpu, int64_t rows, int64_t columns) {
    enum { DOT_DEPTH = 8192, DEPTH_MULTIPLE = 2 * OW_FLOAT_PADDING };
    const ow_float_tier *tier = ow_float_tier_for(cpu, problem->dtype);
    const bool dots = wants_dots(problem, tier);
    /* A piece of B takes a quarter of L2, or half of that beside a packed piece of A. */
    const int64_t steps = ow_min(cpu->l2_bytes / 4 / (tier->panel_width * OW_WORD), 1024);
    const int64_t depth = dots ? DOT_DEPTH : steps * tier->word_depth / (problem->a_cycles ? 2 : 1);
    *tiling = (ow_float_tiling){
        .tier = tier,
        .packer = OW_SIMD_SELECT(ow_float_pack, cpu),
        .kernel_name = dots ? "float_few_rows" : "float_blocked",
        .m = problem->m,
        .n = problem->n,
        .k = problem->k,
        .uses_dots = dots,
        .threads = 1,
        .block_rows = rows,
        .block_columns = columns,
        .block_depth = even_part(problem->k, depth, DEPTH_MULTIPLE),
        .sums_stride = row_bytes(columns) / OW_WORD,
    };
    const int64_t words = tiling->block_depth / tier->word_depth;
    tiling->a_stride = row_bytes(words);
    tiling->a_buffer_at = rows * tiling->a_stride;
    tiling->b_buffer_at = tiling->a_buffer_at + buffer_bytes(rows, tiling->block_depth);
    tiling->panel_at = tiling->b_buffer_at + buffer_bytes(tier->panel_width, tiling->block_depth);
    tiling->sums_at = tiling->panel_at + (dots ? 0 : words * tier->panel_width * OW_WORD);
    tiling->scratch_bytes = tiling->sums_at + rows * tiling->sums_stride * OW_WORD;
}

/* The cycles, per k, of the busiest thread. Threads end half a task apart on average. */
static double estimate_cycles(const ow_float_problem *problem, const ow_float_tier *tier,
                              int threads, int64_t rows, int64_t columns) {
    const double task = (double)(rows * columns) / tier->macs_per_cycle +
                        (double)rows * problem->a_cycles + (double)columns * problem->b_cycles;
    const double tasks =
        (double)ow_ceil_div(problem->m, rows) * (double)ow_ceil_div(problem->n, columns);
    return task * (ceil(tasks / threads) + (threads > 1 ? 0.25 : 0));
}

void ow_float_plan(ow_float_tiling *tiling, const ow_float_problem *problem, const ow_cpu *cpu,
                   int threads) {
    const ow_float_tier *tier = ow_float_tier_for(cpu, problem->dtype);
    const double per_weight = (double)problem->m / tier->macs_per_cycle + problem->b_cycles;
    threads =
        ow_threads_worth(threads, per_weight * (double)problem->n * (double)(problem->k + 16));

    int64_t best_rows = 1, best_columns = tier->panel_width;
    double best = INFINITY;
    for (int64_t tall = problem->a_cycles ? MOST_PACKED_ROWS : MOST_ROWS; tall >= 16; tall /= 2)
        for (int64_t wide = tier->panel_width; wide <= 4096; wide *= 2) {
            const int64_t rows = even_part(problem->m, tall, 1);
            const int64_t columns = even_part(problem->n, wide, tier->panel_width);
            const double cycles = estimate_cycles(problem, tier, threads, rows, columns);
            if (rows * columns <= MOST_SUMS && cycles < best) {
                best = cycles;
                best_rows = rows;
                best_columns = columns;
            }
        }
    ow_float_plan_blocks(tiling, problem, cpu, best_rows, best_columns);
    tiling->row_blocks = ow_ceil_div(problem->m, best_rows);
    tiling->column_blocks = ow_ceil_div(problem->n, best_columns);
    tiling->threads = (int)ow_max(ow_min(threads, tiling->row_blocks * tiling->column_blocks), 1);
}

void ow_float_describe(const ow_float_tiling *tiling, ow_text *text) {
    ow_text_add(text, "block %" PRId64 "x%" PRId64 "x%" PRId64, tiling->block_rows,
                tiling->block_columns, tiling->block_depth);
}
