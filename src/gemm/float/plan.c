/* Choosing the kernel and the blocks from shape, layout, caches and threads. */
#include "gemm/float/kernels.h"

#include <inttypes.h>
#include <math.h>

#include "gemm/split.h"
#include "machine/tuning.h"

const ow_float_tier *ow_float_tier_for(const ow_cpu *cpu, opw_dtype dtype) {
#ifdef OW_HAVE_AVX512_BF16
    if (dtype == OPW_BFLOAT16 && ow_cpu_has(cpu, OW_ISA_AVX512_BF16))
        return &ow_float_avx512_bf16;
#endif
    (void)cpu;
    (void)dtype;
    return OW_SIMD_SELECT(ow_float_f32, cpu);
}

/* ---- The kernel ---- */

int ow_float_few_rows(const ow_float_tier *tier, ow_float_traits b) {
    return b.is_dense_in_k ? 2 * tier->dot_rows : b.is_dense_in_n ? tier->mr : 0;
}

static bool reads_one_stream(const ow_float_tier *tier, const ow_tuning *tuning) {
    return tier->axpy_one_stream && !tuning->reads_many_streams;
}

static void choose_kernel(ow_float_tiling *tiling, const ow_float_problem *problem,
                          const ow_tuning *tuning) {
    static const ow_float_kernel blocked = {"float_blocked", ow_float_gemm_panels};
    static const ow_float_kernel dots[] = {
        {"float_few_rows", ow_float_gemv_dots},
        {"float_few_rows_one_stream", ow_float_gemv_dots_one_stream}};
    static const ow_float_kernel axpys[] = {
        {"float_few_rows", ow_float_gemv_axpys},
        {"float_few_rows_one_stream", ow_float_gemv_axpys_one_stream}};
    const ow_float_tier *tier = tiling->tier;
    const ow_float_traits a = problem->a, b = problem->b;
    const int few_rows = ow_float_few_rows(tier, b);
    const bool is_few = few_rows > 0 && problem->m <= few_rows;

    tiling->kernel =
        is_few ? &(b.is_dense_in_k ? dots : axpys)[reads_one_stream(tier, tuning)] : &blocked;
    tiling->kernel_name = tiling->kernel->name;
    tiling->uses_dots = is_few && b.is_dense_in_k;
    tiling->uses_axpy = is_few && !b.is_dense_in_k;
    tiling->is_b_row_major = !is_few && !b.is_dense_in_k && b.is_dense_in_n;
    tiling->one_stream_gap = tuning->prefetches_each_line ? OW_CACHE_LINE : 0;
    /* Dots load whole vectors of A, so they need its padding. */
    tiling->packs_a =
        !a.is_words && (tiling->uses_dots || !a.is_dense_in_k || problem->k % tier->word_depth ||
                        a.dtype != ow_float_word_dtype(tier) ||
                        (!is_few && ow_float_rows_collide(tier, a.row_stride)));
}

/* ---- kc and the scratch ---- */

/* The kc, in words, of a panel in half of L1. It is 0 if that is too short to repay a tile's loads
 * and stores of its sums, or if mc x kc of A would not stay in half of L2. */
static int64_t words_in_l1(const ow_cpu *cpu, int64_t mc, int width) {
    enum { MIN_WORDS = 256 };
    const int64_t words = cpu->l1_bytes / 2 / (width * OW_WORD);
    return words >= MIN_WORDS && mc * words * OW_WORD <= cpu->l2_bytes / 2 ? words : 0;
}

/* That of a panel in a quarter of L2, or in an eighth if rows of A are written beside it. Where L3
 * is slow to write, it is halved again if those rows would spill into L3. */
static int64_t words_in_l2(const ow_cpu *cpu, int64_t written_rows, int width) {
    enum { MAX_WORDS = 1024 };
    const int64_t alone = ow_min(cpu->l2_bytes / 4 / (width * OW_WORD), MAX_WORDS);
    const int64_t words = written_rows ? alone / 2 : alone;
    const bool spills = written_rows * words * OW_WORD > cpu->l2_bytes / 2;
    return spills && ow_tuning_of(cpu)->halves_kc_for_large_a ? words / 2 : words;
}

/* See ow_float_fetch. */
static int64_t buffer_bytes(ow_float_traits operand, int64_t count, int64_t depth) {
    const int64_t elements = (ow_round_up(count, OW_FLOAT_PADDING) + 2 * OW_FLOAT_PADDING) *
                             (ow_round_up(depth, OW_FLOAT_PADDING) + 2 * OW_FLOAT_PADDING);
    return operand.uses_buffer ? elements * ow_dtype_size(operand.dtype) : 0;
}

static int64_t sums_stride(int64_t nc) {
    return ow_skewed_stride(nc * OW_WORD) / OW_WORD;
}

/* A wide block reads long spans of a row-major B, but its sums must stay in cache: a GEMV's take
 * 16 KiB a row. Of a column-major B, each of several streams should get many whole columns. */
int64_t ow_float_widest_block(const ow_cpu *cpu, const ow_float_tier *tier, ow_float_traits b,
                              bool is_gemv) {
    enum { AXPY_NC = 4096, ROW_MAJOR_PANELS = 16, NC = 64, MANY_STREAMS_NC = 192 };
    if (b.is_dense_in_n && !b.is_dense_in_k)
        return is_gemv ? AXPY_NC : ROW_MAJOR_PANELS * tier->nr;
    return is_gemv && !reads_one_stream(tier, ow_tuning_of(cpu)) ? MANY_STREAMS_NC : NC;
}

void ow_float_plan_blocks(ow_float_tiling *tiling, const ow_float_problem *problem,
                          const ow_cpu *cpu, int64_t rows, int64_t columns) {
    enum { GEMV_KC = 8192, KC_MULTIPLE = 2 * OW_FLOAT_PADDING }; /* whole vectors of bf16 pairs */
    /* A row-major B is packed at least a cache line of bf16 wide, and 16 KiB at a time, for L1. */
    enum { ROW_MAJOR_WIDTH = 32, ROW_MAJOR_WORDS = 4096 };
    const ow_float_traits a = problem->a, b = problem->b;
    const ow_float_tier *tier = ow_float_tier_for(cpu, a.dtype == b.dtype ? a.dtype : OPW_FLOAT32);
    *tiling = (ow_float_tiling){.tier = tier,
                                .packer = OW_SIMD_SELECT(ow_float_pack, cpu),
                                .m = problem->m,
                                .n = problem->n,
                                .k = problem->k,
                                .threads = 1,
                                .mc = rows,
                                .nc = columns,
                                .sums_stride = sums_stride(columns)};
    choose_kernel(tiling, problem, ow_tuning_of(cpu));

    const bool is_gemv = tiling->uses_dots || tiling->uses_axpy,
               is_row_major = tiling->is_b_row_major;
    const int width = is_row_major ? (int)ow_max(tier->nr, ROW_MAJOR_WIDTH) : tier->nr;
    const int64_t in_l1 = is_row_major ? ROW_MAJOR_WORDS / width : words_in_l1(cpu, rows, width);
    const int64_t in_l2 = words_in_l2(cpu, tiling->packs_a || a.uses_buffer ? rows : 0, width);
    const int64_t limit = is_gemv ? GEMV_KC : (in_l1 ? in_l1 : in_l2) * tier->word_depth;
    const int64_t max_kc = ow_round_up(ow_min(ow_max(problem->k, 1), limit), KC_MULTIPLE);
    const int64_t words = max_kc / tier->word_depth;
    tiling->fetch_width = width;
    tiling->kc = even_part(problem->k, max_kc, KC_MULTIPLE);
    tiling->a_stride = ow_skewed_stride(words * OW_WORD);
    /* With the panel in L1 and small sums, both A and the sums stay in L2. */
    tiling->prefetches_next_tile =
        !in_l1 || is_row_major || rows * columns * OW_WORD > cpu->l2_bytes / 4;

    tiling->capacity = (ow_float_capacity){.packed_rows = tiling->packs_a ? rows : 0,
                                           .a_buffer = buffer_bytes(a, rows, max_kc),
                                           .b_buffer = buffer_bytes(b, width, max_kc),
                                           .panel_words = is_gemv ? 0 : words * width,
                                           .sums = rows * tiling->sums_stride};
    ow_arena arena = {0};
    ow_float_lay_out(&arena, tiling);
    tiling->scratch_bytes = arena.used;
}

/* ---- Threads, mc and nc ---- */

/* The cost model, in cycles of one core. It only has to rank choices, so the figures are rough. */
static const double PACK_CYCLES = 0.3;     /* to pack an element */
static const double WEIGHT_CYCLES = 0.15;  /* the least that reading one of B takes */
static const double ROW_CYCLES = 60;       /* for the epilogue to start on a row */
static const double STRAGGLER_TASKS = 0.1; /* by which threads of unequal speed end apart */
enum { ROW_OVERHEAD_DEPTH = 64, COLUMN_OVERHEAD_DEPTH = 16 }; /* fixed costs, counted as more k */

double ow_float_cycles(const ow_float_tiling *tiling, const ow_float_problem *problem, int64_t rows,
                       int64_t columns, int64_t tasks, int threads) {
    const double epilogue = ROW_CYCLES / ((double)problem->k + ROW_OVERHEAD_DEPTH);
    const double task =
        (double)(rows * columns) / tiling->tier->macs_per_cycle +
        (double)rows * (problem->a.cycles + (tiling->packs_a ? PACK_CYCLES : 0) + epilogue) +
        (double)columns * (problem->b.cycles + PACK_CYCLES);
    return task * ((double)ow_ceil_div(tasks, threads) + (threads > 1 ? STRAGGLER_TASKS : 0));
}

/* Sizes the scratch for the largest block, and then tries halving its sides. */
void ow_float_plan(ow_float_tiling *tiling, const ow_float_problem *problem, const ow_cpu *cpu,
                   int threads) {
    /* An A that is read in place costs nothing to read again, so its blocks are tall and narrow. */
    enum { MIN_MC = 16, COPIED_A_MC = 512, IN_PLACE_A_MC = 2048 };
    enum { MAX_SUMS = 512 << 10, WIDEST_FETCH = 64 };
    const int64_t m = problem->m, n = problem->n;
    ow_float_plan_blocks(tiling, problem, cpu, 1, 1); /* to learn whether A is packed */
    const int64_t max_mc = tiling->packs_a || problem->a.uses_buffer ? COPIED_A_MC : IN_PLACE_A_MC;
    const int64_t max_nc = MAX_SUMS / max_mc;
    ow_float_plan_blocks(tiling, problem, cpu, ow_min(ow_max(m, 1), max_mc),
                         ow_min(ow_round_up(ow_max(n, 1), WIDEST_FETCH), max_nc));
    const double per_weight =
        (double)m / tiling->tier->macs_per_cycle + WEIGHT_CYCLES + problem->b.cycles;
    threads = ow_threads_worth(threads, per_weight * (double)n *
                                            (double)(problem->k + COLUMN_OVERHEAD_DEPTH));

    double best = INFINITY;
    for (int64_t tall = max_mc; tall >= MIN_MC; tall /= 2)
        for (int64_t wide = tiling->fetch_width; wide <= max_nc; wide *= 2) {
            const int64_t mc = even_part(m, tall, 1), nc = even_part(n, wide, tiling->fetch_width);
            const int64_t tasks = ow_ceil_div(m, mc) * ow_ceil_div(n, nc);
            const double cycles = ow_float_cycles(tiling, problem, mc, nc, tasks, threads);
            if (cycles < best) {
                best = cycles;
                tiling->mc = mc;
                tiling->nc = nc;
                tiling->threads = (int)ow_max(ow_min(threads, tasks), 1);
            }
        }
    tiling->sums_stride = sums_stride(tiling->nc);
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
