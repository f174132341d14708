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

/* With few rows, B is read from memory once, as several streams or as one. With more, blocks of it
 * are kept in cache. */
typedef enum regime { FEW_ROWS, ONE_STREAM, BLOCKED, REGIMES } regime;

static const ow_i8_kernel kernels[REGIMES][OW_I8_STRIDED + 1] = {
    [FEW_ROWS] = {[OW_I8_PACKED] = {"int8_few_rows_packed", ow_i8_gemm_packed, false},
                  [OW_I8_ROW_MAJOR] = {"int8_few_rows_row_major", ow_i8_gemv_axpys, false},
                  [OW_I8_COLUMN_MAJOR] = {"int8_few_rows_column_major", ow_i8_gemv_dot_streams,
                                          false}},
    [ONE_STREAM] = {[OW_I8_PACKED] = {"int8_few_rows_packed_one_stream", ow_i8_gemm_packed, false},
                    [OW_I8_ROW_MAJOR] = {"int8_few_rows_row_major_one_stream", ow_i8_gemv_axpys,
                                         false},
                    [OW_I8_COLUMN_MAJOR] = {"int8_few_rows_column_major_one_stream",
                                            ow_i8_gemv_dots, false}},
    [BLOCKED] = {[OW_I8_PACKED] = {"int8_blocked_packed", ow_i8_gemm_packed, false},
                 [OW_I8_ROW_MAJOR] = {"int8_blocked_row_major", ow_i8_gemm_repacked, true},
                 [OW_I8_COLUMN_MAJOR] = {"int8_blocked_column_major", ow_i8_gemm_repacked, true},
                 [OW_I8_STRIDED] = {"int8_blocked_strided", ow_i8_gemm_repacked, true}},
};

static const ow_i8_micro_kernels *micro_kernels_for(const ow_i8_tier *tier,
                                                    const ow_i8_problem *problem) {
    return problem->scale_block ? &tier->per_block : &tier->per_token;
}

int ow_i8_few_rows(const ow_i8_tier *tier, const ow_i8_problem *problem) {
    const int few[] = {
        [OW_I8_PACKED] = tier->mr,
        [OW_I8_ROW_MAJOR] = tier->axpy_rows,
        [OW_I8_COLUMN_MAJOR] = micro_kernels_for(tier, problem)->max_dot_rows,
        [OW_I8_STRIDED] = 0,
    };
    return few[problem->b_layout];
}

/* Sets the macro-kernel, its micro-kernels and how they prefetch. */
static regime choose_kernel(ow_i8_tiling *tiling, const ow_tuning *tuning) {
    enum { MEMORY_BOUND_TILES = 3 }; /* more tiles of rows wait for the arithmetic instead */
    const ow_i8_problem *problem = &tiling->problem;
    const ow_i8_tier *tier = tiling->tier;
    const bool reads_one_stream = tier->axpy_one_stream && !tuning->reads_many_streams;
    const bool is_few =
        problem->m <= ow_i8_few_rows(tier, problem) && problem->m > 0 && problem->k > 0;
    const regime chosen = !is_few ? BLOCKED : reads_one_stream ? ONE_STREAM : FEW_ROWS;

    tiling->kernel = &kernels[chosen][problem->b_layout];
    tiling->kernel_name = tiling->kernel->name;
    tiling->micro = *micro_kernels_for(tier, problem);
    tiling->one_stream_gap = tuning->prefetches_each_line ? OW_CACHE_LINE : 0;
    if (reads_one_stream) {
        tiling->micro.axpy = tier->axpy_one_stream;
        tiling->micro.gemv_split_k = NULL;
    } else if (tier->nr == OW_I8_MAX_NR) { /* a wide panel by itself is only one stream */
        tiling->max_quartering_tiles = MEMORY_BOUND_TILES;
    }
    return chosen;
}

/* ---- nc and kc ---- */

/* Few rows cannot be shared out among threads, so panels are halved, down to a cache line per
 * group, while whole ones would give the busiest thread over 5/4 of an even share. */
static int64_t part_of_a_panel(int64_t n, int width, int threads) {
    while (width * OW_I8_GROUP > OW_CACHE_LINE && n > width &&
           4 * ow_round_up(ow_ceil_div(n, width), threads) > 5 * ow_ceil_div(n, width))
        width /= 2;
    return width;
}

/* A task that is read as streams needs a panel for each. It is an even part of a thread's share,
 * and large, since a stream takes some kilobytes to get up to speed. Any other is one panel wide.
 */
static int64_t gemv_nc(const ow_i8_tiling *tiling, regime chosen) {
    enum { TASK_BYTES = 384 << 10, MAX_NC = 1024 };
    const ow_i8_problem *problem = &tiling->problem;
    const int64_t nr = tiling->tier->nr, least = OW_I8_GEMV_PANELS * nr;
    const int64_t share = ow_ceil_div(problem->n, tiling->threads);
    const bool has_streams = problem->b_layout == OW_I8_PACKED
                                 ? tiling->micro.gemv_panels && problem->m == 1
                                 : chosen == FEW_ROWS && problem->m <= tiling->micro.dot_rows;
    if (!has_streams || share < least)
        return nr;
    return even_part(share, ow_min(ow_max(TASK_BYTES / problem->k, least), MAX_NC), nr);
}

/* A row-major B is packed in slices of a fixed size. With few tiles of rows, memory is the bound,
 * and serves a shallow and wide slice best; each further tile is worth some more depth. */
enum { ROW_MAJOR_SLICE_BYTES = 32 << 10, MIN_ROW_MAJOR_KC = 64, MAX_ROW_MAJOR_KC = 512 };

static int64_t row_major_kc(int64_t tiles) {
    enum { KC_PER_TILE = 6 };
    int64_t kc = MIN_ROW_MAJOR_KC;
    while (kc < MAX_ROW_MAJOR_KC && kc < KC_PER_TILE * tiles)
        kc *= 2;
    return kc;
}

/* While memory is the bound, a slice of B in half of L1 saves L2's bandwidth. With more tiles of
 * rows, a slice in a quarter of L2 wins: the accumulators stay in registers for more of k. */
static void choose_nc_and_kc(ow_i8_tiling *tiling, regime chosen, const ow_cpu *cpu) {
    enum { AXPY_ACCUMULATORS = 8192 }; /* of a task, so that they stay in L1 */
    enum { MANY_TILES = 8, MANY_TILES_FOR_LONG_KC = 3 };
    const ow_i8_problem *problem = &tiling->problem;
    const ow_i8_layout layout = problem->b_layout;
    const int nr = tiling->tier->nr;
    const int64_t kc_in_l1 = cpu->l1_bytes / 2 / nr, kc_in_l2 = cpu->l2_bytes / 4 / nr;
    const int64_t tiles = ow_ceil_div(problem->m, tiling->tier->mr);
    const bool prefers_l2 = ow_tuning_of(cpu)->prefers_long_kc && nr == OW_I8_MAX_NR;

    int64_t kc = kc_in_l2, nc = nr, kc_multiple = ow_max(OW_I8_ROW_PADDING, problem->scale_block);
    if (chosen != BLOCKED && layout == OW_I8_ROW_MAJOR) {
        kc = kc_multiple = OW_I8_AXPY_DEPTH;
        nc = AXPY_ACCUMULATORS / problem->m;
    } else if (chosen != BLOCKED) {
        kc = layout == OW_I8_PACKED && ow_i8_prefetches_quarters(tiling, 1) ? kc_in_l1 : problem->k;
        nc = gemv_nc(tiling, chosen);
    } else if (layout == OW_I8_PACKED &&
               tiles < (prefers_l2 ? MANY_TILES_FOR_LONG_KC : MANY_TILES)) {
        kc = kc_in_l1;
    } else if (layout == OW_I8_ROW_MAJOR) {
        kc = row_major_kc(tiles);
        nc = ROW_MAJOR_SLICE_BYTES / kc;
    }
    tiling->kc = even_part(problem->k, kc, kc_multiple);
    tiling->nc = even_part(problem->n, ow_min(nc, ow_ceil_div(problem->n, tiling->threads)), nr);
    const bool can_split_panels = layout == OW_I8_PACKED || layout == OW_I8_COLUMN_MAJOR;
    if (can_split_panels && tiles < MANY_TILES && tiling->nc == nr)
        tiling->nc = part_of_a_panel(problem->n, nr, tiling->threads);
    tiling->column_blocks = ow_ceil_div(problem->n, tiling->nc);
}

/* ---- Threads and mc ---- */

/* The cost model, in cycles of one core. It only has to rank choices, so the figures are rough. */
static const double CACHED_WEIGHT_CYCLES = 1. / 16; /* to read a weight from a near cache */
static const double MEMORY_WEIGHT_CYCLES = 1. / 8;  /* from memory, while the arithmetic goes on */
static const double PREFETCH_WEIGHT_CYCLES = 1. / 200; /* what a packed weight adds to either */
static const double PACK_WEIGHT_CYCLES = 1. / 10;      /* what a plain one adds */
static const double ELEMENT_CYCLES = 1. / 4; /* to load one of A, or store one of the result */
static const double OVERHEAD_DEPTH = 64;     /* a tile's two ends cost as much as so many k */

static double total_cycles(const ow_i8_problem *problem, const ow_i8_tier *tier) {
    const double m = (double)problem->m, weights = (double)problem->n * (double)problem->k;
    return weights * (m / tier->macs_per_cycle + CACHED_WEIGHT_CYCLES) +
           m * (double)(problem->n + problem->k) * ELEMENT_CYCLES;
}

/* Of the busiest thread, if m is cut into `row_blocks`. It loads each block of A that its
 * consecutive tasks touch. */
static double busiest_cycles(const ow_i8_tiling *tiling, int64_t row_blocks) {
    const ow_i8_problem *problem = &tiling->problem;
    const double rows = (double)ow_ceil_div(problem->m, row_blocks);
    const double k = (double)problem->k + OVERHEAD_DEPTH;
    const double per_weight =
        fmax(rows / tiling->tier->macs_per_cycle, MEMORY_WEIGHT_CYCLES) +
        (problem->b_layout == OW_I8_PACKED ? PREFETCH_WEIGHT_CYCLES : PACK_WEIGHT_CYCLES);
    const double per_task = (double)tiling->nc * k * per_weight;
    const int64_t tasks = ow_ceil_div(row_blocks * tiling->column_blocks, tiling->threads);
    OW_ASSUME(tasks > 0 && tiling->column_blocks > 0);
    const bool straddles = tasks % tiling->column_blocks && tiling->column_blocks % tasks;
    const int64_t loads = ow_ceil_div(tasks, tiling->column_blocks) + straddles;
    return (double)tasks * per_task + (double)loads * rows * k * problem->load_cycles;
}

/* This bounds the workspace. */
static int64_t rows_that_fit(const ow_i8_tiling *tiling) {
    enum { MAX_A_BYTES = 3 << 20 };
    return MAX_A_BYTES / (tiling->a_stride + tiling->woven_stride / tiling->tier->mr);
}

/* A block of A need not fit L2: it is read slowly enough to stream from L3. A taller one reads B
 * less often, which counts for more if B is packed anew each time. */
static int64_t max_mc(const ow_i8_tiling *tiling, const ow_cpu *cpu) {
    enum { MIN_PACKED_MC = 192, MAX_PACKED_MC = 256, PLAIN_MC = 512 };
    const int64_t in_l2 = cpu->l2_bytes / 2 / tiling->a_stride;
    const int64_t mc = tiling->problem.b_layout == OW_I8_PACKED
                           ? ow_min(ow_max(in_l2, MIN_PACKED_MC), MAX_PACKED_MC)
                           : PLAIN_MC;
    return ow_min(mc, rows_that_fit(tiling));
}

/* A few more blocks than needed may fall more evenly on the threads. */
static void choose_mc(ow_i8_tiling *tiling, const ow_cpu *cpu) {
    const int64_t m = tiling->problem.m, fewest = ow_ceil_div(m, max_mc(tiling, cpu));
    tiling->row_blocks = fewest;
    double best = busiest_cycles(tiling, fewest);
    for (int64_t blocks = fewest + 1; blocks < fewest + tiling->threads && blocks <= m; blocks++) {
        const double cycles = busiest_cycles(tiling, blocks);
        if (cycles < best) {
            best = cycles;
            tiling->row_blocks = blocks;
        }
    }
    tiling->mc = ow_ceil_div(m, tiling->row_blocks);
}

/* ---- The plan ---- */

static void size_rows(ow_i8_tiling *tiling) {
    const int64_t k = tiling->problem.k, scale_block = tiling->problem.scale_block;
    const int64_t scales = scale_block ? ow_ceil_div(k, scale_block) : 0;
    tiling->scales_offset = ow_round_up(k, OW_I8_ROW_PADDING) * tiling->tier->a_size;
    tiling->a_stride =
        ow_skewed_stride(tiling->scales_offset + scales * (int64_t)sizeof(ow_i8_block_scale));

    /* No GEMV reads woven tiles. Those on panels take a single row, but for gemv_split_k. */
    const bool is_on_panels = tiling->kernel->packs_b || tiling->problem.b_layout == OW_I8_PACKED;
    if (tiling->tier->weaver && is_on_panels && !tiling->micro.gemv_split_k && k > 0)
        tiling->woven_stride = tiling->tier->weaver->tile_bytes(k);
}

static void size_scratch(ow_i8_tiling *tiling) {
    ow_arena arena = {0};
    ow_i8_lay_out(&arena, tiling);
    tiling->scratch_bytes = arena.used;
}

/* All but mc and the scratch. Returns whether there is any work. */
static bool begin_plan(ow_i8_tiling *tiling, const ow_i8_problem *problem, const ow_cpu *cpu,
                       int threads) {
    *tiling = (ow_i8_tiling){.problem = *problem,
                             .tier = ow_i8_tier_for(cpu),
                             .convert = OW_SIMD_SELECT(ow_convert, cpu),
                             .threads = 1};
    const regime chosen = choose_kernel(tiling, ow_tuning_of(cpu));
    if (problem->m == 0 || problem->n == 0)
        return false;
    tiling->threads = ow_readers_worth(cpu, threads, total_cycles(problem, tiling->tier));
    size_rows(tiling);
    choose_nc_and_kc(tiling, chosen, cpu);
    return true;
}

void ow_i8_plan(ow_i8_tiling *tiling, const ow_i8_problem *problem, const ow_cpu *cpu,
                int threads) {
    if (!begin_plan(tiling, problem, cpu, threads))
        return;
    choose_mc(tiling, cpu);
    tiling->threads = (int)ow_min(tiling->threads, ow_i8_task_count(tiling));
    size_scratch(tiling);
}

void ow_i8_plan_blocks(ow_i8_tiling *tiling, const ow_i8_problem *problem, const ow_cpu *cpu,
                       int64_t rows) {
    if (!begin_plan(tiling, problem, cpu, 1))
        return;
    tiling->mc = ow_min(rows, rows_that_fit(tiling));
    size_scratch(tiling);
}

void ow_i8_describe(const ow_i8_tiling *tiling, ow_text *text) {
    const ow_i8_tier *tier = tiling->tier;
    const bool dots = tiling->problem.b_layout == OW_I8_COLUMN_MAJOR && !tiling->kernel->packs_b;
    ow_text_add(text, "tile %dx%d, block %" PRId64 "x%" PRId64 "x%" PRId64 ", %" PRId64 " tasks",
                (int)ow_min(dots ? tiling->micro.dot_rows : tier->mr, tiling->mc),
                dots ? OW_I8_DOT_COLUMNS : tier->nr, tiling->mc, tiling->nc, tiling->kc,
                ow_i8_task_count(tiling));
}
