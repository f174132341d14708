/* Choosing the float engine's tier and blocks. */
#include "gemm/float/float.h"

#include <inttypes.h>
#include <math.h>

#include "base/dtype.h"
#include "gemm/split.h"
#include "machine/tuning.h"

enum { MOST_SUMS = 512 << 10 };

const ow_float_tier *ow_float_tier_for(const ow_cpu *cpu, opw_dtype dtype) {
#ifdef OW_HAVE_AVX512_BF16
    if (dtype == OPW_BFLOAT16 && ow_cpu_has(cpu, OW_ISA_AVX512_BF16))
        return &ow_float_avx512_bf16;
#endif
    (void)cpu;
    (void)dtype;
    return OW_SIMD_SELECT(ow_float_f32, cpu);
}

/* See ow_float_fetch. */
static int64_t buffer_bytes(ow_float_traits of, int64_t count, int64_t depth) {
    const int64_t elements = (ow_round_up(count, OW_FLOAT_PADDING) + 2 * OW_FLOAT_PADDING) *
                             (ow_round_up(depth, OW_FLOAT_PADDING) + 2 * OW_FLOAT_PADDING);
    return of.uses_buffer ? elements * ow_dtype_size(of.dtype) : 0;
}

int ow_float_few_rows(const ow_float_tier *tier, ow_float_traits b) {
    return b.is_dense_in_k ? 2 * tier->dot_rows : b.is_dense_in_n ? tier->mr : 0;
}

/* The steps of a panel of B in half of L1, if they are enough to repay a tile for moving its sums,
 * and the piece of A then stays in L2. Else 0. */
static int64_t steps_in_l1(const ow_cpu *cpu, int64_t rows, int width) {
    const int64_t steps = cpu->l1_bytes / 2 / (width * OW_WORD);
    return steps >= 256 && rows * steps * OW_WORD <= cpu->l2_bytes / 2 ? steps : 0;
}

/* A panel takes a quarter of L2, or half of that beside a piece of A that is made. Intel's L3 is
 * slow to write, so there a piece that would spill into it is halved again. */
static int64_t steps_in_l2(const ow_cpu *cpu, int width, int64_t made_rows) {
    const int64_t steps = ow_min(cpu->l2_bytes / 4 / (width * OW_WORD), 1024) / (made_rows ? 2 : 1);
    return ow_tuning_of(cpu)->halves_kc_for_large_a &&
                   made_rows * steps * OW_WORD > cpu->l2_bytes / 2
               ? steps / 2
               : steps;
}

void ow_float_plan_blocks(ow_float_tiling *tiling, const ow_float_problem *problem,
                          const ow_cpu *cpu, int64_t rows, int64_t columns) {
    enum { DOT_DEPTH = 8192, DEPTH_MULTIPLE = 2 * OW_FLOAT_PADDING };
    enum { FLAT_WIDTH = 32, FLAT_WORDS = 4096 }; /* at least a line of bf16 wide, and in L1 */
    const ow_float_traits a = problem->a, b = problem->b;
    const ow_float_tier *tier = ow_float_tier_for(cpu, a.dtype == b.dtype ? a.dtype : OPW_FLOAT32);
    const int few_rows = ow_float_few_rows(tier, b);
    const bool is_few = few_rows > 0 && problem->m <= few_rows, dots = is_few && b.is_dense_in_k;
    const bool is_flat = !is_few && !b.is_dense_in_k && b.is_dense_in_n;
    const bool packs_a =
        !a.is_words && (dots || !a.is_dense_in_k || problem->k % tier->word_depth ||
                        a.dtype != ow_float_word_dtype(tier) ||
                        (!is_few && ow_float_rows_collide(tier, a.row_stride)));
    const int width = is_flat ? (int)ow_max(tier->nr, FLAT_WIDTH) : tier->nr;
    const int64_t in_l1 = is_flat ? FLAT_WORDS / width : steps_in_l1(cpu, rows, width);
    const int64_t steps =
        in_l1 ? in_l1 : steps_in_l2(cpu, width, packs_a || a.uses_buffer ? rows : 0);
    const int64_t deepest = is_few ? DOT_DEPTH : steps * tier->word_depth;
    const int64_t depth = ow_round_up(ow_min(ow_max(problem->k, 1), deepest), DEPTH_MULTIPLE);
    const int64_t words = depth / tier->word_depth;
    *tiling = (ow_float_tiling){
        .tier = tier,
        .packer = OW_SIMD_SELECT(ow_float_pack, cpu),
        .kernel_name = is_few ? "float_few_rows" : "float_blocked",
        .m = problem->m,
        .n = problem->n,
        .k = problem->k,
        .uses_dots = dots,
        .uses_axpy = is_few && !dots,
        .has_flat_pieces = is_flat,
        .packs_a = packs_a,
        .is_compact = in_l1 && !is_flat && rows * columns * OW_WORD <= cpu->l2_bytes / 4,
        .threads = 1,
        .prefetch_gap = ow_tuning_of(cpu)->prefetches_each_line ? OW_CACHE_LINE : 0,
        .likes_streams = ow_tuning_of(cpu)->reads_many_streams || !ow_cpu_has(cpu, OW_ISA_AVX512),
        .fetch_width = width,
        .mc = rows,
        .nc = columns,
        .kc = even_part(problem->k, depth, DEPTH_MULTIPLE),
        .a_stride = ow_skewed_stride(words * OW_WORD),
        .sums_stride = ow_skewed_stride(columns * OW_WORD) / OW_WORD,
    };
    tiling->a_buffer_at = packs_a ? rows * tiling->a_stride : 0;
    tiling->b_buffer_at = tiling->a_buffer_at + buffer_bytes(a, rows, depth);
    tiling->panel_at = tiling->b_buffer_at + buffer_bytes(b, tiling->fetch_width, depth);
    tiling->sums_at = tiling->panel_at + (is_few ? 0 : words * tiling->fetch_width * OW_WORD);
    tiling->scratch_bytes = tiling->sums_at + rows * tiling->sums_stride * OW_WORD;
}

/* Threads of unequal speed end some part of a task apart. */
double ow_float_cycles(const ow_float_tiling *tiling, const ow_float_problem *problem, int64_t rows,
                       int64_t columns, int64_t tasks, int threads) {
    const double packing = 0.3, per_row = 60 / ((double)problem->k + 64);
    const double task =
        (double)(rows * columns) / tiling->tier->macs_per_cycle +
        (double)rows * (problem->a.cycles + (tiling->packs_a ? packing : 0) + per_row) +
        (double)columns * (problem->b.cycles + packing);
    return task * ((double)ow_ceil_div(tasks, threads) + (threads > 1 ? 0.1 : 0));
}

void ow_float_plan(ow_float_tiling *tiling, const ow_float_problem *problem, const ow_cpu *cpu,
                   int threads) {
    const int64_t m = problem->m, n = problem->n;
    /* A that is read in place costs nothing to read again, so its blocks are tall and narrow. */
    ow_float_plan_blocks(tiling, problem, cpu, 1, 1);
    const int64_t most_rows = tiling->packs_a || problem->a.uses_buffer ? 512 : 2048;
    const int64_t most_columns = MOST_SUMS / most_rows;
    ow_float_plan_blocks(tiling, problem, cpu, ow_min(ow_max(m, 1), most_rows),
                         ow_min(ow_round_up(ow_max(n, 1), 64), most_columns));
    const double per_weight = (double)m / tiling->tier->macs_per_cycle + 0.15 + problem->b.cycles;
    threads = ow_threads_worth(threads, per_weight * (double)n * (double)(problem->k + 16));

    double best = INFINITY;
    for (int64_t tall = most_rows; tall >= 16; tall /= 2)
        for (int64_t wide = tiling->fetch_width; wide <= most_columns; wide *= 2) {
            const int64_t rows = even_part(m, tall, 1),
                          columns = even_part(n, wide, tiling->fetch_width);
            const int64_t tasks = ow_ceil_div(m, rows) * ow_ceil_div(n, columns);
            const double cycles = ow_float_cycles(tiling, problem, rows, columns, tasks, threads);
            if (cycles < best) {
                best = cycles;
                tiling->mc = rows;
                tiling->nc = columns;
                tiling->threads = (int)ow_max(ow_min(threads, tasks), 1);
            }
        }
    tiling->sums_stride = ow_skewed_stride(tiling->nc * OW_WORD) / OW_WORD;
    tiling->row_blocks = ow_ceil_div(m, tiling->mc);
    tiling->column_blocks = ow_ceil_div(n, tiling->nc);
}

void ow_float_shrink(ow_float_tiling *tiling, int64_t m, int64_t k) {
    tiling->m = m;
    tiling->k = k;
    tiling->row_blocks = ow_ceil_div(m, tiling->mc);
}

void ow_float_describe(const ow_float_tiling *tiling, ow_text *text) {
    ow_text_add(text, "block %" PRId64 "x%" PRId64 "x%" PRId64, tiling->mc, tiling->nc, tiling->kc);
}
