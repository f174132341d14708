/* Chooses the tiling of a scan by a model of its time. */
#include "ops/mamba/scan/kernel.h"

#include <inttypes.h>

#include "gemm/float/float.h"
#include "generated/mamba.h"

static void describe(const opw_plan *plan, ow_text *text) {
    const ow_scan_tiling *tiling = OW_PLAN_STATE(plan, const ow_scan_tiling);
    ow_text_add(text, "chunk %" PRId64 ", %" PRId64 " heads in %" PRId64 " slices", tiling->chunk,
                tiling->heads, tiling->slices);
}

/* A chunk has about `rows` rows, and a head's work on it is about so many `products` with M. */
static ow_scan_tiling *begin_plan(opw_plan *plan, const ow_scan *scan, int64_t rows,
                                  double products) {
    enum { WITHIN_CHUNK = 16 }; /* added to P and N, for the work that does not involve M */
    ow_scan_tiling *tiling = OW_PLAN_STATE(plan, ow_scan_tiling);
    *tiling = (ow_scan_tiling){
        .chunk = ow_max(ow_min(rows / scan->R, scan->S), 1),
        .width = scan->P,
        .slices = 1,
    };
    const double row_macs =
        products * (double)((scan->P + WITHIN_CHUNK) * (scan->N + WITHIN_CHUNK));
    const ow_float_tier *tier = ow_float_tier_for(&plan->cpu, OPW_FLOAT32);
    plan->isa = tier->isa;
    plan->describe = describe;
    plan->threads =
        ow_threads_worth(plan->threads, row_macs / tier->macs_per_cycle * (double)scan->b *
                                            (double)(scan->S + 1) * (double)(scan->R * scan->H));
    return tiling;
}

static void end_plan(opw_plan *plan, const ow_scan *scan, const ow_scan_tiling *tiling) {
    ow_scan_task task;
    plan->threads = (int)ow_max(ow_min(plan->threads, ow_scan_task_count(scan, tiling)), 1);
    ow_scan_lay_out_task(&task, scan, tiling, &plan->scratch);
}

/* Cuts a group into the fewest even blocks of at most `max_heads`. */
static void set_blocks(ow_scan_tiling *tiling, const ow_scan *scan, int64_t max_heads) {
    const int64_t heads = ow_scan_group_heads(scan);
    tiling->blocks = ow_ceil_div(heads, ow_max(max_heads, 1));
    tiling->heads = tiling->blocks ? ow_ceil_div(heads, tiling->blocks) : 0;
}

/* The tasks of the busiest thread, plus the share of a task by which threads of unequal speed
 * finish apart. That favours smaller tasks in a tie. */
static double rounds_of(const ow_scan *scan, const ow_scan_tiling *tiling, int threads) {
    const double straggling = threads > 1 ? 0.1 : 0;
    return (double)ow_ceil_div(ow_scan_task_count(scan, tiling), threads) + straggling;
}

/* ---- Forward. The unit of time is the work on all P values of one head. ---- */

/* Each slice repeats its head's scalars, and in Mamba-3 the rotation and q k^T. */
static double slice_time(const ow_scan *scan) {
    return scan->is_mamba3 ? 0.5 : 0.1;
}

/* Each block loads Q and K again, and in Mamba-2 repeats q k^T. */
static double block_time(const ow_scan *scan) {
    return scan->is_mamba3 ? 0.05 : 0.25;
}

static double forward_time(const ow_scan *scan, const ow_scan_tiling *tiling, int threads) {
    const double values = (double)(tiling->width + 1) / (double)(scan->P + 1);
    return ((double)tiling->heads * (values + slice_time(scan)) + block_time(scan)) *
           rounds_of(scan, tiling, threads);
}

/* The states of a block may fill half of L2. A fused norm needs all P values in one task. */
static void choose_forward_tasks(ow_scan_tiling *best, const ow_scan *scan, int threads,
                                 int64_t l2_bytes) {
    enum { MAX_SLICES = 8 };
    const int64_t state_bytes = ow_capped_product(scan->P, scan->N) * (int64_t)sizeof(float);
    const int64_t max_heads = ow_min(l2_bytes / 2 / (state_bytes + 1), ow_scan_group_heads(scan));
    const int max_slices = threads > 1 && scan->P > 0 && !scan->has_norm ? MAX_SLICES : 1;
    const double heads_per_thread = (double)best->parts * (double)scan->H / threads;
    set_blocks(best, scan, 1);
    ow_scan_tiling tried = *best;
    double best_time = forward_time(scan, best, threads);
    for (int slices = 1; slices <= max_slices; slices++) {
        if (slices > 1) {
            const int64_t width = ow_round_up(ow_ceil_div(scan->P, slices), OW_LINE_FLOATS);
            if (width >= tried.width)
                continue;
            tried.width = width;
            tried.slices = ow_ceil_div(scan->P, width);
        }
        /* Even a perfect balance of so many slices, or more, would lose. */
        if (heads_per_thread * (1 + (double)tried.slices * slice_time(scan)) >= best_time)
            break;
        for (int64_t heads = 1; heads <= ow_max(ow_min(max_heads, OW_MAX_BLOCK_HEADS / slices), 1);
             heads++) {
            set_blocks(&tried, scan, heads);
            const double time = forward_time(scan, &tried, threads);
            if (time < best_time) {
                *best = tried;
                best_time = time;
            }
        }
    }
}

void ow_scan_plan(opw_plan *plan) {
    enum { CHUNK_ROWS = 32, PRODUCTS = 2 }; /* q M^T and v^T k */
    ow_scan scan;
    ow_scan_of(&scan, &plan->call);
    ow_scan_tiling *tiling = begin_plan(plan, &scan, CHUNK_ROWS, PRODUCTS);
    tiling->kernels = OW_SIMD_SELECT(ow_scan_forward, &plan->cpu);
    tiling->parts = scan.active;
    choose_forward_tasks(tiling, &scan, plan->threads, plan->cpu.l2_bytes);
    plan->kernel = "chunk_scan";
    end_plan(plan, &scan, tiling);
}

/* ---- Backward. The unit of time is all the work on one head. ---- */

static double backward_time(const ow_scan *scan, const ow_scan_tiling *tiling, int threads) {
    const double per_block = 0.4; /* Q and K, their gradients, and Mamba-2's shared products */
    const double sweeps = scan->is_mamba3 ? 0.35 : 0.25; /* of M and dM, which each slice repeats */
    /* Spread heads keep dQ and dK for each row and head. Where that is large, they must be faster
     * by a margin. */
    const double large_bytes = 256e6, margin = 1.5;
    const double rows = (double)scan->b * (double)scan->S * (double)scan->R;
    const double partial_bytes = rows * (double)scan->H * (double)scan->N * 2 * sizeof(float);
    const double heads = (double)tiling->heads;
    return (ow_scan_is_spread(tiling) && partial_bytes > large_bytes ? margin : 1) *
           rounds_of(scan, tiling, threads) *
           (heads * sweeps + (heads * (1 - sweeps) + per_block) / (double)tiling->slices);
}

/* Chooses what fixes the order of the sums. Sections exist only to allow slices, so there is one
 * if the sequences are short, if there are tasks enough, or if a fused norm makes dM depend on M.
 */
static void choose_backward_sums(ow_scan_tiling *tiling, const ow_scan *scan) {
    enum {
        MAX_PARTS = 32, /* bounds the memory of the parameters' sums */
        MAX_BUNDLE_HEADS = 8,
        MIN_TASKS = 8, /* bundles shrink to leave so many */
        SECTIONS = 6,  /* for 2, 3 or 6 slices */
        ENOUGH_TASKS = 256
    };
    const double tokens = (double)scan->b * (double)scan->S;
    const bool is_long = tokens > 2 * (double)tiling->chunk * (double)scan->active;
    tiling->parts = ow_min(scan->active, MAX_PARTS);
    const int64_t heads = tiling->parts * scan->H;
    tiling->sections = is_long && heads < ENOUGH_TASKS && !scan->has_norm ? SECTIONS : 1;
    set_blocks(tiling, scan, ow_min(heads / MIN_TASKS, MAX_BUNDLE_HEADS));
    tiling->bundles = tiling->blocks;
}

/* Where whole bundles would leave threads idle: spread heads, slices, or both. */
static void choose_backward_tasks(ow_scan_tiling *best, const ow_scan *scan, int threads) {
    ow_scan_tiling starts[] = {*best, *best};
    set_blocks(&starts[1], scan, 1);
    for (ow_scan_tiling *tried = starts; tried < starts + OW_COUNT(starts); tried++)
        for (tried->slices = 1; tried->slices <= tried->sections; tried->slices++)
            if (tried->sections % tried->slices == 0 &&
                backward_time(scan, tried, threads) < backward_time(scan, best, threads))
                *best = *tried;
}

void ow_scan_grad_plan(opw_plan *plan) {
    /* Short chunks waste less work on triangles, and long ones keep fewer checkpoints. */
    enum { CHUNK_ROWS = 48, LONG_CHUNK_ROWS = 64, LONG_TOKENS = 4096 };
    enum { PRODUCTS = 5 }; /* M, dM, dq, dk and dv */
    enum { ROW_TASKS_PER_THREAD = 4 };
    ow_scan scan;
    ow_scan_of(&scan, &plan->call);
    ow_scan_tiling *tiling =
        begin_plan(plan, &scan, scan.S <= LONG_TOKENS ? CHUNK_ROWS : LONG_CHUNK_ROWS, PRODUCTS);
    tiling->kernels = OW_SIMD_SELECT(ow_scan_backward, &plan->cpu);
    tiling->is_backward = true;
    tiling->parameter_floats = ow_parameter_offset(&scan, scan.P, OW_PARAMETERS);
    choose_backward_sums(tiling, &scan);
    choose_backward_tasks(tiling, &scan, plan->threads);
    plan->kernel = "chunk_scan_backward";
    end_plan(plan, &scan, tiling);

    /* Without heads there are no blocks, and their empty sum stores the zeros. */
    tiling->has_partials = tiling->blocks != 1 && scan.N > 0 &&
                           (ow_scan_has_grad(&scan, OW_Q) || ow_scan_has_grad(&scan, OW_K));
    tiling->row_tasks =
        ow_min(ow_ceil_div(scan.S, tiling->chunk), ROW_TASKS_PER_THREAD * plan->threads);
    ow_scan_lay_out_shared(&(ow_scan_shared){0}, &scan, tiling, &plan->shared);
}
