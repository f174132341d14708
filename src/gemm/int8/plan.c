/* Choosing the kernel and the blocks from shape, layout, caches and threads. */
#include "gemm/int8/kernels.h"

#include <inttypes.h>
#include <math.h>

#include "gemm/split.h"
#include "machine/tuning.h"

const ow_i8_tier *ow_i8_tier_for(const ow_cpu *cpu) {
    static const ow_i8_tier *const best_first[] = {
#ifdef OW_HAVE_AVX512_VNNI
        &ow_i8_avx512_vnni,
#endif
#ifdef OW_HAVE_AVX2_VNNI
        &ow_i8_avx2_vnni,
#endif
#ifdef OW_HAVE_AVX512
        &ow_i8_avx512,
#endif
#ifdef OW_HAVE_AVX2
        &ow_i8_avx2,
#endif
#ifdef OW_HAVE_NEON_I8MM
        &ow_i8_neon_i8mm,
#endif
#ifdef OW_HAVE_NEON_DOTPROD
        &ow_i8_neon_dotprod,
#endif
#ifdef OW_HAVE_NEON
        &ow_i8_neon,
#endif
        &ow_i8_portable,
    };
    int i = 0;
    while (i + 1 < OW_COUNT(best_first) && !ow_cpu_has(cpu, best_first[i]->isa))
        i++;
    return best_first[i];
}

ow_i8_layout ow_i8_layout_of(const ow_i8_weights *b) {
    if (b->is_packed)
        return OW_I8_PACKED;
    return b->k_stride == 1   ? OW_I8_COLUMN_MAJOR
           : b->n_stride == 1 ? OW_I8_ROW_MAJOR
                              : OW_I8_STRIDED;
}

/* ---- The kernel ---- */

/* With few rows the weights stream from memory once; with many, blocks are kept in cache. */
typedef enum path { FEW_ROWS, BLOCKED } path;

/* The key is (path, layout of B). */
static const ow_i8_kernel kernels[2][4] = {
    [FEW_ROWS][OW_I8_PACKED] = {"int8_few_rows_packed", ow_i8_multiply_packed},
    [FEW_ROWS][OW_I8_ROW_MAJOR] = {"int8_few_rows_row_major", ow_i8_multiply_sweeps},
    [FEW_ROWS][OW_I8_COLUMN_MAJOR] = {"int8_few_rows_column_major", ow_i8_multiply_dots},
    [BLOCKED][OW_I8_PACKED] = {"int8_blocked_packed", ow_i8_multiply_packed},
    [BLOCKED][OW_I8_ROW_MAJOR] = {"int8_blocked_row_major", ow_i8_multiply_repacked},
    [BLOCKED][OW_I8_COLUMN_MAJOR] = {"int8_blocked_column_major", ow_i8_multiply_repacked},
    [BLOCKED][OW_I8_STRIDED] = {"int8_blocked_strided", ow_i8_multiply_repacked},
};

static const ow_i8_tiles *tiles_for(const ow_i8_tier *tier, const ow_i8_problem *problem) {
    return problem->scale_block ? &tier->per_block : &tier->per_token;
}

int ow_i8_few_rows(const ow_i8_tier *tier, const ow_i8_problem *problem) {
    const int few[] = {
        [OW_I8_PACKED] = tier->mr,
        [OW_I8_ROW_MAJOR] = tier->sweep_rows,
        [OW_I8_COLUMN_MAJOR] = tiles_for(tier, problem)->most_dot_rows,
        [OW_I8_STRIDED] = 0,
    };
    return few[problem->b_layout];
}

static path choose_path(const ow_i8_problem *problem, const ow_i8_tier *tier) {
    const bool is_few = problem->m <= ow_i8_few_rows(tier, problem);
    return is_few && problem->m > 0 && problem->k > 0 ? FEW_ROWS : BLOCKED;
}

/* ---- The blocks ---- */

/* Few rows cannot be shared out, so threads share panels if whole ones would fall unevenly. */
static int64_t part_of_a_panel(int64_t n, int width, int threads) {
    while (width * OW_I8_GROUP > OW_CACHE_LINE && n > width &&
           4 * ow_round_up(ow_ceil_div(n, width), threads) > 5 * ow_ceil_div(n, width))
        width /= 2;
    return width;
}

/* Streams need tasks of several panels, and each thread needs several of those. */
static int64_t few_rows_columns(const ow_i8_tiling *tiling) {
    enum { MOST = 256, TASKS = 4 };
    const ow_i8_tier *tier = tiling->tier;
    const int64_t least = OW_I8_STREAMS * tier->nr;
    const int64_t fair = tiling->problem.n / TASKS / tiling->threads / least * least;
    const bool streams =
        tiling->problem.b_layout == OW_I8_PACKED
            ? tiling->tiles->stream && tiling->problem.m == 1
            : tiling->likes_streams && tiling->problem.m <= tiling->tiles->dot_rows;
    return streams && fair > 0 ? ow_min(fair, MOST) : tier->nr;
}

/* A piece of B in L1 spares L2 while memory is the bound; with more rows, a piece in L2 spares the
 * tiles the parking of their sums, which counts sooner if L1 is small. */
static void choose_piece(ow_i8_tiling *tiling, path way, const ow_cpu *cpu) {
    enum { SWEEP_SUMS = 8192, FEW_TILES = 8 };
    const ow_i8_problem *problem = &tiling->problem;
    const int width = tiling->tier->nr;
    const int64_t in_l1 = cpu->l1_bytes / 2 / width, in_l2 = cpu->l2_bytes / 4 / width;
    const int64_t tiles = ow_ceil_div(problem->m, tiling->tier->mr);
    const bool is_shallow = cpu->l1_bytes <= 32 << 10 && width == OW_I8_MAX_NR;
    int64_t depth = in_l2, columns = width;
    int64_t multiple = ow_max(OW_I8_ROW_PADDING, problem->scale_block);
    if (way == FEW_ROWS && problem->b_layout == OW_I8_ROW_MAJOR) {
        depth = multiple = OW_I8_SWEEP_DEPTH;
        columns = SWEEP_SUMS / problem->m;
    } else if (way == FEW_ROWS) {
        depth = problem->b_layout == OW_I8_PACKED && ow_i8_prefetches_streams(tiling, 1)
                    ? in_l1
                    : problem->k;
        columns = few_rows_columns(tiling);
    } else if (problem->b_layout == OW_I8_PACKED && tiles < (is_shallow ? 3 : FEW_TILES)) {
        depth = in_l1;
    } else if (problem->b_layout == OW_I8_ROW_MAJOR) {
        /* With few rows, a flatter piece gives memory the long runs that it needs. */
        for (depth = 64; depth < 512 && depth < 6 * tiles;)
            depth *= 2;
        columns = 512 * OW_CACHE_LINE / depth;
    }
    columns = ow_min(columns, ow_ceil_div(problem->n, tiling->threads));
    tiling->kc = even_part(problem->k, depth, multiple);
    tiling->nc = even_part(problem->n, columns, width);
    const bool has_columns_apart =
        problem->b_layout == OW_I8_PACKED || problem->b_layout == OW_I8_COLUMN_MAJOR;
    if (has_columns_apart && tiles < FEW_TILES && tiling->nc == width)
        tiling->nc = part_of_a_panel(problem->n, width, tiling->threads);
    tiling->column_blocks = ow_ceil_div(problem->n, tiling->nc);
}

/* The cycles of the busiest thread, if m is cut into `row_blocks`. */
static double estimate_cycles(const ow_i8_tiling *tiling, int64_t row_blocks) {
    const ow_i8_problem *problem = &tiling->problem;
    const double rows = (double)ow_ceil_div(problem->m, row_blocks), k = (double)problem->k + 64;
    /* Per weight: the arithmetic or the wait for memory, and what of the fetch is not hidden. */
    const double weight = fmax(rows / tiling->tier->macs_per_cycle, 1. / 8) +
                          (problem->b_layout == OW_I8_PACKED ? 1. / 200 : 1. / 10);
    const double task = (double)tiling->nc * k * weight;
    const int64_t tasks = ow_ceil_div(row_blocks * tiling->column_blocks, tiling->threads);
    OW_ASSUME(tasks > 0 && tiling->column_blocks > 0);
    const bool straddles = tasks % tiling->column_blocks && tiling->column_blocks % tasks;
    const int64_t loads = ow_ceil_div(tasks, tiling->column_blocks) + straddles;
    return (double)tasks * task + (double)loads * rows * k * problem->load_cycles;
}

static void choose_row_blocks(ow_i8_tiling *tiling, const ow_cpu *cpu) {
    enum { MOST_BLOCK_BYTES = 3 << 20 };
    const int64_t m = tiling->problem.m;
    /* A block need not fit L2: it is read slowly enough to stream from L3. Taller blocks read B
     * less often, which counts for more when B is repacked each time. */
    const int64_t least = tiling->problem.b_layout == OW_I8_PACKED ? 192 : 512;
    const int64_t most =
        ow_min(ow_max(cpu->l2_bytes / 2 / tiling->a_stride, least), ow_max(least, 256));
    const int64_t fewest = ow_ceil_div(m, ow_min(most, MOST_BLOCK_BYTES / tiling->a_stride));
    tiling->row_blocks = fewest;
    double best = estimate_cycles(tiling, fewest);
    for (int64_t blocks = fewest + 1; blocks < fewest + tiling->threads && blocks <= m; blocks++) {
        const double cycles = estimate_cycles(tiling, blocks);
        if (cycles < best) {
            best = cycles;
            tiling->row_blocks = blocks;
        }
    }
    tiling->mc = ow_ceil_div(m, tiling->row_blocks);
}

static void lay_out_row(ow_i8_tiling *tiling) {
    const int64_t k = tiling->problem.k, scale_block = tiling->problem.scale_block;
    const int64_t blocks = scale_block ? ow_ceil_div(k, scale_block) : 0;
    tiling->scales_at = ow_round_up(k, OW_I8_ROW_PADDING) * tiling->tier->a_size;
    tiling->a_stride =
        ow_skewed_stride(tiling->scales_at +
                         ow_round_up(blocks * (int64_t)sizeof(ow_i8_block_scale), OW_CACHE_LINE));
}

static void lay_out_scratch(ow_i8_tiling *tiling) {
    const int64_t rows = tiling->mc;
    const int64_t columns = ow_round_up(tiling->nc, tiling->tier->nr);
    const int64_t sums_bytes = rows * columns * (int64_t)sizeof(int32_t);
    tiling->rows_at = rows * tiling->a_stride;
    tiling->partial_at =
        tiling->rows_at + ow_round_up(rows * (int64_t)sizeof(ow_i8_row), OW_CACHE_LINE);
    tiling->panel_at = tiling->swept_at = tiling->scratch_bytes = tiling->partial_at + sums_bytes;
    if (tiling->kernel->multiply == ow_i8_multiply_repacked)
        tiling->scratch_bytes += ow_i8_panel_bytes(tiling->tier, tiling->kc);
    else if (tiling->kernel->multiply == ow_i8_multiply_sweeps && tiling->problem.scale_block)
        tiling->scratch_bytes += sums_bytes;
}

/* All but the blocks of rows and the scratch. Returns whether there is any work. */
static bool begin_plan(ow_i8_tiling *tiling, const ow_i8_problem *problem, const ow_cpu *cpu,
                       int threads) {
    const ow_i8_tier *tier = ow_i8_tier_for(cpu);
    const path way = choose_path(problem, tier);
    const double weights = (double)problem->n * (double)problem->k;
    const double cycles = weights * ((double)problem->m / tier->macs_per_cycle + 1. / 16) +
                          (double)problem->m * (double)(problem->n + problem->k) / 4;
    *tiling = (ow_i8_tiling){
        .problem = *problem,
        .tier = tier,
        .tiles = tiles_for(tier, problem),
        .convert = OW_SIMD_SELECT(ow_convert, cpu),
        .kernel = &kernels[way][problem->b_layout],
        .kernel_name = kernels[way][problem->b_layout].name,
        .threads = 1,
        .prefetch_gap = ow_tuning_of(cpu)->prefetches_each_line ? OW_CACHE_LINE : 0,
        .likes_streams = ow_tuning_of(cpu)->reads_many_streams || !ow_cpu_has(cpu, OW_ISA_AVX512),
    };
    if (problem->m == 0 || problem->n == 0)
        return false;
    tiling->threads = ow_threads_worth(threads, cycles);
    lay_out_row(tiling);
    choose_piece(tiling, way, cpu);
    return true;
}

void ow_i8_plan(ow_i8_tiling *tiling, const ow_i8_problem *problem, const ow_cpu *cpu,
                int threads) {
    if (!begin_plan(tiling, problem, cpu, threads))
        return;
    choose_row_blocks(tiling, cpu);
    tiling->threads = (int)ow_min(tiling->threads, ow_i8_task_count(tiling));
    lay_out_scratch(tiling);
}

void ow_i8_plan_blocks(ow_i8_tiling *tiling, const ow_i8_problem *problem, const ow_cpu *cpu,
                       int64_t rows) {
    if (!begin_plan(tiling, problem, cpu, 1))
        return;
    tiling->mc = rows;
    lay_out_scratch(tiling);
}

void ow_i8_describe(const ow_i8_tiling *tiling, ow_text *text) {
    const ow_i8_tier *tier = tiling->tier;
    const bool dots = tiling->kernel->multiply == ow_i8_multiply_dots;
    ow_text_add(text, "tile %dx%d, block %" PRId64 "x%" PRId64 "x%" PRId64 ", %" PRId64 " tasks",
                (int)ow_min(dots ? tiling->tiles->dot_rows : tier->mr, tiling->mc),
                dots ? OW_I8_DOT_COLUMNS : tier->nr, tiling->mc, tiling->nc, tiling->kc,
                ow_i8_task_count(tiling));
}
