/* moe_permute, moe_unpermute and their gradients. Each row of a result gathers its terms, so no
 * two threads add to the same row. */
#include "generated/moe.h"
#include "ops/moe/ids.h"
#include "simd/convert.h"

/* ---- The task loop. A task is a few rows of a result. ---- */

typedef struct dispatch_plan {
    const ow_converter *convert;
    int64_t width, rows_per_task;
} dispatch_plan;

typedef struct row_job {
    void (*write_row)(const struct row_job *job, int64_t row);
    const ow_view *from, *to;
    const ow_view *row_of_route, *weights; /* the weights may be NULL */
    ow_routes sorted;
    int64_t k;
    const ow_view *other; /* the second operand of a dot product */
    dispatch_plan plan;
} row_job;

static void write_rows(const void *context, ow_worker *worker) {
    const row_job *job = context;
    const int64_t count = job->plan.rows_per_task;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;)
        for (int64_t row = task * count; row < ow_min((task + 1) * count, job->to->shape[0]); row++)
            job->write_row(job, row);
}

static void run_rows(const opw_plan *plan, row_job job, const ow_team *team) {
    job.plan = *OW_PLAN_STATE(plan, const dispatch_plan);
    if (job.to && job.to->numel)
        ow_parallel(team, ow_ceil_div(job.to->shape[0], job.plan.rows_per_task), write_rows, &job);
}

static void plan_rows(opw_plan *plan, const char *kernel, int64_t rows, int64_t width) {
    /* Finding a row costs about as much as moving ROW_OVERHEAD elements. */
    enum { ROW_OVERHEAD = 64, ELEMENTS_PER_CYCLE = 4, TASK_ELEMENTS = 16384 };
    const int64_t row_cost = width + ROW_OVERHEAD;
    *OW_PLAN_STATE(plan, dispatch_plan) = (dispatch_plan){
        OW_SIMD_SELECT(ow_convert, &plan->cpu), width, ow_ceil_div(TASK_ELEMENTS, row_cost)};
    plan->kernel = kernel;
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads =
        ow_threads_worth(plan->threads, (double)rows * (double)row_cost / ELEMENTS_PER_CYCLE);
}

/* ---- The four kinds of row ---- */

enum {
    SPAN = 2048,           /* columns whose float sums stay in L1 together */
    TERMS = 8,             /* rows that are added in one pass, as parallel streams */
    PREFETCH_BYTES = 2048, /* at the start of a row; the hardware prefetches the rest */
};

static float weight_of(const row_job *job, int64_t t, int64_t j) {
    return job->weights ? ow_load_f32(ow_route_at(job->weights, t, j), job->weights->dtype) : 1;
}

static void copy_token(const row_job *job, int64_t row) {
    const ow_span to = ow_span_of(job->to, row);
    if (row >= job->sorted.rows) {
        ow_span_zero(to, job->plan.width);
        return;
    }
    const ow_span from = ow_span_of(job->from, job->sorted.route[row] / job->k);
    ow_copy_strided(to.data, to.stride, from.data, from.stride, job->plan.width,
                    ow_dtype_size(to.dtype));
}

/* The address to prefetch for a route, which may be skipped or past the last token. Rows are
 * gathered in no order, so the hardware prefetcher would miss the start of each. */
static uintptr_t row_ahead(const row_job *job, const ow_view *rows, int64_t t, int64_t j) {
    const int64_t row =
        ow_route_id(job->row_of_route, ow_min(t, job->row_of_route->shape[0] - 1), j);
    return (uintptr_t)ow_view_row(rows, ow_max(row, 0));
}

/* A weighted sum of rows of `from`, in up to SPAN columns. Its terms go straight to the result,
 * unless there are too many for one pass. */
typedef struct row_sum {
    int64_t column, columns;
    int count;
    char *data[TERMS];
    float factor[TERMS];
    uintptr_t next[TERMS];
    float *start; /* `earlier`, once that holds the sum of some terms */
    alignas(OW_CACHE_LINE) float earlier[SPAN];
} row_sum;

static void begin_sum(row_sum *sum, const row_job *job, int64_t column) {
    sum->column = column;
    sum->columns = ow_min(SPAN, job->plan.width - column);
    sum->count = 0;
    sum->start = NULL;
}

/* TERMS streams that are a page long keep memory busy, and prefetches only slow them. Fewer streams
 * need the prefetches: without them, Zen 5 takes 1.6 times as long to read two from memory. */
static void store_sum(const row_sum *sum, const row_job *job, ow_span to) {
    enum { PAGE_BYTES = 4096 };
    const int64_t stride = job->from->stride[1];
    const uintptr_t *next =
        sum->count == TERMS && sum->columns * stride >= PAGE_BYTES ? NULL : sum->next;
    const ow_terms terms = {sum->count, job->from->dtype, stride, sum->data, sum->factor, next};
    job->plan.convert->sum(&to, sum->start, &terms, sum->columns);
}

/* `next` is a row to prefetch. */
static void add_term(row_sum *sum, const row_job *job, int64_t row, float weight, uintptr_t next) {
    if (sum->count == TERMS) {
        store_sum(sum, job, ow_f32_span(sum->earlier));
        sum->start = sum->earlier;
        sum->count = 0;
    }
    const int64_t offset = sum->column * job->from->stride[1];
    sum->data[sum->count] = ow_view_row(job->from, row) + offset;
    sum->next[sum->count] = next + (uintptr_t)offset;
    sum->factor[sum->count++] = weight;
}

static void sum_rows_of_token(const row_job *job, int64_t t) {
    const int64_t later = t + ow_ceil_div(TERMS, ow_max(job->k, 1)); /* TERMS routes on, or more */
    for (int64_t column = 0; column < job->plan.width; column += SPAN) {
        row_sum sum;
        begin_sum(&sum, job, column);
        for (int64_t j = 0; j < job->k; j++) {
            const int64_t row = ow_route_id(job->row_of_route, t, j);
            if (row >= 0)
                add_term(&sum, job, row, weight_of(job, t, j), row_ahead(job, job->from, later, j));
        }
        store_sum(&sum, job, ow_span_from(ow_span_of(job->to, t), column));
    }
}

/* Here `sorted` lists the routes to each row. A row from moe_permute has one, but any may occur. */
static void sum_tokens_of_row(const row_job *job, int64_t row) {
    const int64_t *routes = job->sorted.route, last = job->sorted.rows - 1;
    for (int64_t column = 0; column < job->plan.width; column += SPAN) {
        row_sum sum;
        begin_sum(&sum, job, column);
        for (int64_t i = job->sorted.offsets[row]; i < job->sorted.offsets[row + 1]; i++) {
            const int64_t t = routes[i] / job->k, j = routes[i] % job->k;
            add_term(&sum, job, t, weight_of(job, t, j),
                     (uintptr_t)ow_view_row(job->from, routes[ow_min(i + 1, last)] / job->k));
        }
        store_sum(&sum, job, ow_span_from(ow_span_of(job->to, row), column));
    }
}

static void dot_rows_of_token(const row_job *job, int64_t t) {
    for (int64_t j = 0; j < job->k; j++) {
        const int64_t row = ow_route_id(job->row_of_route, t, j);
        const bool is_last = j + 1 == job->k;
        ow_prefetch_span(
            row_ahead(job, job->other, t + is_last, is_last ? 0 : j + 1),
            ow_min(job->plan.width * ow_dtype_size(job->other->dtype), PREFETCH_BYTES));
        const float dot = row >= 0 && job->plan.width
                              ? ow_dot(job->plan.convert, ow_span_of(job->from, t),
                                       ow_span_of(job->other, row), job->plan.width)
                              : 0;
        ow_store_f32(ow_route_at(job->to, t, j), job->to->dtype, dot);
    }
}

/* ---- moe_permute ---- */

typedef struct permutation {
    ow_routes sorted;
    int64_t *row_of_route;
} permutation;

static permutation lay_out(ow_arena *arena, const ow_moe_permute *op, int threads) {
    const ow_routes sorted = ow_routes_take(arena, op->routes, op->num_experts, threads);
    return (permutation){sorted, OW_ARENA_TAKE(arena, int64_t, op->routes)};
}

void ow_moe_permute_plan(opw_plan *plan) {
    const ow_moe_permute op = ow_moe_permute_operands(&plan->call);
    plan_rows(plan, "permute", op.routes, op.H);
    lay_out(&plan->shared, &op, plan->threads);
}

void ow_moe_permute_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_moe_permute op = ow_moe_permute_operands(call);
    permutation order = lay_out(&(ow_arena){team->shared, 0}, &op, plan->threads);
    ow_routes_sort(&order.sorted, op.top_k_index, team);
    const ow_routes sorted = order.sorted;
    int64_t *row_of_route = order.row_of_route;
    memset(row_of_route, -1, (size_t)op.routes * sizeof(int64_t));
    memset(sorted.route + sorted.rows, -1, (size_t)(op.routes - sorted.rows) * sizeof(int64_t));
    for (int64_t row = 0; row < sorted.rows; row++)
        row_of_route[sorted.route[row]] = row;
    ow_ids_store(op.offsets, 0, op.edges, sorted.offsets);
    ow_ids_store(op.route_of_row, 0, op.routes, sorted.route);
    ow_ids_store(op.row_of_route, 0, op.routes, row_of_route);
    run_rows(plan, (row_job){copy_token, op.x, op.rows, .sorted = sorted, .k = op.k}, team);
}

void ow_moe_permute_grad_plan(opw_plan *plan) {
    const ow_moe_permute_grad op = ow_moe_permute_grad_operands(&plan->call);
    plan_rows(plan, "unpermute", op.routes, op.H);
}

void ow_moe_permute_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_moe_permute_grad op = ow_moe_permute_grad_operands(call);
    run_rows(plan,
             (row_job){sum_rows_of_token, op.rows_grad, op.x_grad, op.row_of_route, .k = op.k},
             team);
}

/* ---- moe_unpermute ---- */

void ow_moe_unpermute_plan(opw_plan *plan) {
    const ow_moe_unpermute op = ow_moe_unpermute_operands(&plan->call);
    plan_rows(plan, "unpermute", op.row_of_route->numel, op.H);
}

void ow_moe_unpermute_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_moe_unpermute op = ow_moe_unpermute_operands(call);
    run_rows(
        plan,
        (row_job){sum_rows_of_token, op.rows, op.out, op.row_of_route, op.top_k_weights, .k = op.k},
        team);
}

static bool wants_rows(const ow_moe_unpermute_grad *op) {
    return op->rows_grad && op->rows_grad->numel;
}

void ow_moe_unpermute_grad_plan(opw_plan *plan) {
    const ow_moe_unpermute_grad op = ow_moe_unpermute_grad_operands(&plan->call);
    plan_rows(plan, "unpermute_grad", op.row_of_route->numel + op.M, op.H);
    if (wants_rows(&op))
        ow_routes_take(&plan->shared, op.row_of_route->numel, op.M, plan->threads);
}

void ow_moe_unpermute_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_moe_unpermute_grad op = ow_moe_unpermute_grad_operands(call);
    row_job job = {dot_rows_of_token, op.out_grad, op.top_k_weights_grad, op.row_of_route,
                   op.top_k_weights,  .k = op.k,   .other = op.rows};
    run_rows(plan, job, team);
    if (!wants_rows(&op))
        return;
    job.write_row = sum_tokens_of_row;
    job.to = op.rows_grad;
    job.sorted =
        ow_routes_take(&(ow_arena){team->shared, 0}, op.row_of_route->numel, op.M, plan->threads);
    ow_routes_sort(&job.sorted, op.row_of_route, team);
    run_rows(plan, job, team);
}
