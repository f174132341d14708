/* The plans and tasks of the scans. A task is a block of heads on some of the sequences, or
 * with many threads a slice of that. */
#include "ops/mamba/scan/kernel.h"

#include <inttypes.h>
#include <math.h>

#include "base/half.h"
#include "gemm/float/float.h"
#include "generated/mamba.h"

/* ---- Planning ---- */

static int64_t heads_in_group(const ow_scan *scan) {
    return scan->G ? scan->H / scan->G : 0;
}

static void describe(const opw_plan *plan, ow_text *text) {
    const ow_scan_tiling *tiling = (const ow_scan_tiling *)plan->state;
    ow_text_add(text, "chunk %" PRId64 ", %" PRId64 " heads in %" PRId64 " slices", tiling->chunk,
                tiling->heads, tiling->slices);
}

static ow_scan_tiling *begin_plan(opw_plan *plan, const ow_scan *scan, int64_t rows,
                                  double products) {
    ow_scan_tiling *tiling = (ow_scan_tiling *)plan->state;
    *tiling = (ow_scan_tiling){
        .chunk = ow_max(ow_min(rows / scan->R, scan->S), 1),
        .width = scan->P,
        .slices = 1,
    };
    const double per_row = products * (double)((scan->P + 16) * (scan->N + 16));
    const ow_float_tier *tier = ow_float_tier_for(&plan->cpu, OPW_FLOAT32);
    plan->isa = tier->isa;
    plan->describe = describe;
    plan->threads =
        ow_threads_worth(plan->threads, per_row / tier->macs_per_cycle * (double)scan->b *
                                            (double)(scan->S + 1) * (double)(scan->R * scan->H));
    return tiling;
}

static void set_blocks(ow_scan_tiling *tiling, const ow_scan *scan, int64_t most_heads) {
    tiling->blocks =
        ow_ceil_div(heads_in_group(scan), ow_max(ow_min(most_heads, OW_MOST_HEADS), 1));
    tiling->heads = tiling->blocks ? ow_ceil_div(heads_in_group(scan), tiling->blocks) : 0;
}

static int64_t task_count(const ow_scan *scan, const ow_scan_tiling *tiling) {
    return ow_capped_product(tiling->parts,
                             ow_capped_product(scan->G * tiling->blocks, tiling->slices));
}

/* The tasks of the busiest thread. Threads of unequal speed end some part of one apart. */
static double rounds_of(const ow_scan *scan, const ow_scan_tiling *tiling, int threads) {
    return (double)ow_ceil_div(task_count(scan, tiling), threads) + (threads > 1 ? 0.1 : 0);
}

static int64_t lay_out(ow_scan_work *work, ow_pass pass, char *scratch) {
    const ow_scan *whole = work->scan;
    ow_scan widest;
    ow_scan_slice(&widest, whole, 0, work->tiling->width);
    work->scan = &widest;
    const int64_t bytes = ow_scan_lay_out(work, pass, scratch);
    work->scan = whole;
    return bytes;
}

static void end_plan(opw_plan *plan, const ow_scan *scan, ow_pass pass) {
    ow_scan_work work = {.scan = scan, .tiling = (const ow_scan_tiling *)plan->state};
    plan->threads = (int)ow_max(ow_min(plan->threads, task_count(scan, work.tiling)), 1);
    plan->scratch_bytes = lay_out(&work, pass, NULL);
}

/* In units of the work on one head's values. Each block repeats the work on Q and K, and each slice
 * that on its head's numbers, which for Mamba-3 includes turning Q and K. */
static double forward_time(const ow_scan *scan, const ow_scan_tiling *tiling, int threads) {
    const double per_block = scan->is_mamba3 ? 0.05 : 0.25, per_slice = scan->is_mamba3 ? 0.5 : 0.1;
    const double values = (double)(tiling->width + 1) / (double)(scan->P + 1);
    return ((double)tiling->heads * (values + per_slice) + per_block) *
           rounds_of(scan, tiling, threads);
}

/* A result depends on neither its block nor its slice, so both may follow the threads. A block's
 * states should stay in L2. */
void ow_scan_plan(opw_plan *plan) {
    enum { ROWS = 32, MOST_SLICES = 8 };
    ow_scan scan;
    ow_scan_of(&scan, &plan->call);
    ow_scan_tiling *best = begin_plan(plan, &scan, ROWS, 2);
    const int64_t fitting =
        plan->cpu.l2_bytes / 2 / (ow_capped_product(scan.P, scan.N) * OW_WORD + 1);
    best->parts = scan.visited;
    set_blocks(best, &scan, 1);
    ow_scan_tiling tried = *best;
    const bool can_slice = plan->threads > 1 && scan.P > 0 && !scan.has_norm;
    for (int slices = 1; slices <= (can_slice ? MOST_SLICES : 1); slices++) {
        if (slices > 1) {
            tried.width = ow_round_up(ow_ceil_div(scan.P, slices), OW_LINE_FLOATS);
            tried.slices = ow_ceil_div(scan.P, tried.width);
        }
        for (int64_t heads = 1; heads <= ow_max(ow_min(fitting, OW_MOST_HEADS / slices), 1);
             heads++) {
            set_blocks(&tried, &scan, heads);
            if (forward_time(&scan, &tried, plan->threads) <
                forward_time(&scan, best, plan->threads))
                *best = tried;
        }
    }
    plan->kernel = "chunk_scan";
    end_plan(plan, &scan, OW_FORWARD);
}

/* In units of the work on one head. Each slice sweeps M up to its chunks, and dM down to them. */
static double backward_time(const ow_scan *scan, const ow_scan_tiling *tiling, int threads) {
    const double per_block = 0.4, sweep = scan->is_mamba3 ? 0.35 : 0.25;
    const double rows = (double)scan->b * (double)scan->S * (double)scan->R;
    const double share_bytes = rows * (double)scan->H * (double)scan->N * 2 * OW_WORD;
    const double worth_its_memory = ow_scan_is_spread(tiling) && share_bytes > 256e6 ? 1.5 : 1;
    const double heads = (double)tiling->heads;
    return worth_its_memory * rounds_of(scan, tiling, threads) *
           (heads * sweep + (heads * (1 - sweep) + per_block) / (double)tiling->slices);
}

/* Bundles, parts and segments decide the order of sums, so they follow the shape alone. Where they
 * would leave threads idle, a bundle's heads are spread, and summed afterwards in the same order;
 * or threads share the segments. With a norm, dM cannot be had without M. */
static void choose_backward_blocks(ow_scan_tiling *best, const ow_scan *scan, int threads) {
    enum { FEWEST_TASKS = 8, MOST_HEADS = 8, MOST_PARTS = 32, SEGMENTS = 6, PLENTY = 256 };
    const double tokens = (double)scan->b * (double)scan->S;
    const bool is_long = tokens > 2 * (double)best->chunk * (double)scan->visited;
    best->parts = ow_min(scan->visited, MOST_PARTS);
    best->segments = is_long && best->parts * scan->H < PLENTY && !scan->has_norm ? SEGMENTS : 1;
    set_blocks(best, scan, ow_min(best->parts * scan->H / FEWEST_TASKS, MOST_HEADS));
    best->bundles = best->blocks;
    ow_scan_tiling tried[] = {*best, *best};
    set_blocks(&tried[1], scan, 1);
    for (ow_scan_tiling *it = tried; it < tried + OW_COUNT(tried); it++)
        for (it->slices = 1; it->slices <= it->segments; it->slices++)
            if (it->segments % it->slices == 0 &&
                backward_time(scan, it, threads) < backward_time(scan, best, threads))
                *best = *it;
}

void ow_scan_grad_plan(opw_plan *plan) {
    ow_scan scan;
    ow_scan_of(&scan, &plan->call);
    /* Short chunks waste less on triangles, and long ones keep fewer states. */
    const int64_t rows = scan.S <= 4096 ? 48 : 64;
    ow_scan_tiling *tiling = begin_plan(plan, &scan, rows, 5);
    choose_backward_blocks(tiling, &scan, plan->threads);

    ow_arena counter = {NULL, 0}, shared = {NULL, 0};
    tiling->sums_per_head = ow_lay_out_parameters((ow_floats[OW_PARAMETERS]){0}, &scan, &counter);
    ow_arena_take(
        &shared,
        ow_capped_product(tiling->parts * scan.H, tiling->segments * tiling->sums_per_head),
        sizeof(double));
    tiling->partials_at = shared.used;
    if (tiling->blocks > 1 && (ow_scan_has_grad(&scan, OW_Q) || ow_scan_has_grad(&scan, OW_K))) {
        const bool keeps_dscores = ow_scan_is_spread(tiling) && !scan.is_mamba3;
        tiling->partial_rows = scan.b * scan.G * scan.S * scan.R;
        tiling->partial_stride = 2 * ow_round_up(scan.N, OW_LINE_FLOATS) + keeps_dscores * rows;
        ow_arena_take(&shared, ow_capped_product(tiling->blocks, tiling->partial_rows),
                      tiling->partial_stride * OW_WORD);
    }
    tiling->waiting_at = shared.used;
    if (ow_scan_waits(&scan, tiling))
        ow_arena_take(&shared, ow_scan_waiting_bytes(&scan), 1);
    plan->shared_bytes = shared.used;
    plan->kernel = "chunk_scan_backward";
    end_plan(plan, &scan, OW_BACKWARD);
}

/* ---- Running ---- */

typedef struct scan_job {
    ow_scan scan;
    const ow_scan_tiling *tiling;
    const ow_scan_pass *kernels;
    ow_pass pass;
    char *shared;
    int64_t stretches; /* of a row's tokens, for gathering */
} scan_job;

static void set_up(ow_scan_work *work, const scan_job *job, const ow_worker *worker) {
    *work = (ow_scan_work){.scan = &job->scan, .tiling = job->tiling, .shared = job->shared};
    lay_out(work, job->pass, worker->scratch);
}

static double *sums_of(const scan_job *job, int64_t part, int64_t head) {
    const ow_scan_tiling *tiling = job->tiling;
    return (double *)job->shared +
           (part * job->scan.H + head) * tiling->segments * tiling->sums_per_head;
}

static void begin_sums(const scan_job *job, ow_scan_head *head, int64_t part, int64_t slice) {
    const int64_t own = job->tiling->segments / job->tiling->slices * job->tiling->sums_per_head;
    head->sums = sums_of(job, part, head->index);
    memset(head->sums + slice * own, 0, (size_t)own * sizeof(double));
}

static void run_tasks(const void *context, ow_worker *worker) {
    const scan_job *job = context;
    const ow_scan *scan = &job->scan;
    const ow_scan_tiling *tiling = job->tiling;
    const int64_t heads = heads_in_group(scan);
    ow_scan_work work;
    ow_scan slice;
    set_up(&work, job, worker);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        work.slice = task % tiling->slices;
        task /= tiling->slices;
        if (job->pass == OW_FORWARD && tiling->slices > 1) {
            const int64_t value = work.slice * tiling->width;
            ow_scan_slice(&slice, scan, value, ow_min(tiling->width, scan->P - value));
            work.scan = &slice;
        }
        const int64_t part = task / tiling->blocks / scan->G;
        work.block = task % tiling->blocks;
        work.group = task / tiling->blocks % scan->G;
        const int64_t first = ow_part_start(heads, tiling->blocks, work.block);
        work.head_count = (int)(ow_part_start(heads, tiling->blocks, work.block + 1) - first);
        for (int i = 0; i < work.head_count; i++) {
            ow_scan_head *head = &work.head[i];
            head->index = work.group * heads + first + i;
            if (job->pass == OW_BACKWARD)
                begin_sums(job, head, part, work.slice);
        }
        job->kernels->sequences(&work, ow_part_start(scan->visited, tiling->parts, part),
                                ow_part_start(scan->visited, tiling->parts, part + 1));
    }
}

static void gather_blocks(const void *context, ow_worker *worker) {
    const scan_job *job = context;
    const ow_scan *scan = &job->scan;
    ow_scan_work work;
    set_up(&work, job, worker);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t stretch = task % job->stretches;
        work.group = task / job->stretches % scan->G;
        job->kernels->gather(&work, task / job->stretches / scan->G,
                             ow_part_start(scan->S, job->stretches, stretch),
                             ow_part_start(scan->S, job->stretches, stretch + 1));
    }
}

static void finish_heads(const void *context, ow_worker *worker) {
    const scan_job *job = context;
    ow_scan_work work;
    set_up(&work, job, worker);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        work.head->index = task % job->scan.H;
        job->kernels->finish(&work, task / job->scan.H);
    }
}

/* Of `count` neighbours among a head's sums, over all parts and segments. */
static double total_of(const scan_job *job, int64_t head, int64_t at, int64_t count) {
    double total = 0;
    for (int64_t part = 0; part < job->tiling->parts; part++) {
        const double *sums = sums_of(job, part, head) + at;
        for (int64_t segment = 0; segment < job->tiling->segments; segment++)
            for (int64_t i = 0; i < count; i++)
                total += sums[segment * job->tiling->sums_per_head + i];
    }
    return total;
}

/* `at` and `stride` place the parameter among a head's sums. */
static void store_parameter_gradient(const scan_job *job, ow_role role, int64_t at,
                                     int64_t stride) {
    const ow_scan *scan = &job->scan;
    const ow_field *field = &scan->grad[role];
    const int64_t columns = ow_parameter_columns(scan, role);
    const int64_t numbers = field->has_columns ? columns : 1,
                  repeats = field->has_columns ? 1 : columns;
    for (int64_t h = 0; h < scan->H; h++)
        for (int64_t r = 0; r < ow_parameter_rows(scan, role); r++)
            for (int64_t c = 0; c < numbers; c++)
                ow_store_f32(ow_field_at(field, 0, 0, r, h) + c * field->c, field->view->dtype,
                             (float)total_of(job, h, at + r * stride + c, repeats));
}

static void run_pass(scan_job *job, const opw_plan *plan, const ow_call *call,
                     const ow_team *team) {
    ow_scan_of(&job->scan, call);
    job->tiling = (const ow_scan_tiling *)plan->state;
    job->shared = team->shared;
    ow_parallel(team, task_count(&job->scan, job->tiling), run_tasks, job);
}

void ow_scan_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    scan_job job = {.kernels = OW_SIMD_SELECT(ow_scan_forward, &plan->cpu), .pass = OW_FORWARD};
    run_pass(&job, plan, call, team);
}

void ow_scan_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    scan_job job = {.kernels = OW_SIMD_SELECT(ow_scan_backward, &plan->cpu), .pass = OW_BACKWARD};
    const ow_scan *scan = &job.scan;
    run_pass(&job, plan, call, team);
    job.stretches = ow_min(ow_ceil_div(scan->S, job.tiling->chunk), 4 * team->threads);
    if (job.tiling->blocks != 1 && scan->N > 0 &&
        (ow_scan_has_grad(scan, OW_Q) || ow_scan_has_grad(scan, OW_K)))
        ow_parallel(team, scan->b * scan->G * job.stretches, gather_blocks, &job);
    if (ow_scan_waits(scan, job.tiling))
        ow_parallel(team, scan->visited * scan->H, finish_heads, &job);
    ow_arena counter = {NULL, 0};
    for (ow_role role = 0; role < OW_PARAMETERS; role++) {
        const int64_t at = counter.used / OW_WORD;
        const ow_floats rows = ow_arena_floats(&counter, ow_parameter_rows(scan, role),
                                               ow_parameter_columns(scan, role));
        if (ow_scan_has_grad(scan, role))
            store_parameter_gradient(&job, role, at, rows.stride);
    }
}
