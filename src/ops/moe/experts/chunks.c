#include "ops/moe/experts/chunks.h"

ow_chunks_plan ow_chunks_choose(const opw_plan *plan, const ow_view *top_k_index, int64_t experts,
                                int64_t token_width, int64_t buffer_width) {
    const int64_t routes = top_k_index->numel, mc = ow_gemm_mc(routes, &plan->cpu);
    /* All threads wait for the last one four times in a chunk, so more threads get more rows. */
    const int64_t blocks = ow_max(plan->threads / 2, 2);
    return (ow_chunks_plan){
        .experts = experts,
        .routes = routes,
        .top_k = top_k_index->shape[1],
        .tokens = token_width ? top_k_index->shape[0] : 0,
        .token_width = token_width,
        .mc = mc,
        .buffer_rows = ow_min(blocks * mc, routes),
        .buffer_width = buffer_width,
        .threads = plan->threads,
        .convert = OW_SIMD_SELECT(ow_convert, &plan->cpu),
    };
}

ow_chunks ow_chunks_take(ow_arena *shared, const ow_chunks_plan *plan) {
    ow_chunks chunks = {.plan = plan};
    chunks.routes = ow_routes_take(shared, plan->routes, plan->experts, plan->threads);
    chunks.sums = ow_rows_take(shared, plan->tokens, OPW_FLOAT32, plan->token_width);
    chunks.buffer =
        ow_rows_take(shared, plan->buffer_rows, OPW_FLOAT32, plan->buffer_width).top.data;
    return chunks;
}

void ow_chunks_begin(ow_chunks *chunks, const ow_view *top_k_index, const ow_team *team) {
    ow_routes_sort(&chunks->routes, top_k_index, team);
    chunks->team = team;
    chunks->rest = (ow_row_range){chunks->routes.offsets, 0, 0, chunks->routes.rows};
    ow_chunks_next(chunks);
}

/* Takes as many blocks as fit the buffer. */
bool ow_chunks_next(ow_chunks *chunks) {
    ow_row_range *chunk = &chunks->chunk, ahead = chunks->rest;
    *chunk = chunks->rest;
    while (ahead.first < ahead.end) {
        ow_take_row_block(&ahead, chunks->plan->mc);
        if (ahead.first - chunk->first > chunks->plan->buffer_rows)
            break;
        chunks->rest = ahead;
    }
    chunk->end = chunks->rest.first;
    return chunk->first < chunk->end;
}

ow_rows ow_chunks_buffer(const ow_chunks *chunks, int64_t width) {
    ow_rows rows = ow_rows_in(chunks->buffer, OPW_FLOAT32, width);
    rows.first = chunks->chunk.first;
    return rows;
}

void ow_chunks_multiply(const ow_chunks *chunks, const ow_gemm_plan *plan, ow_gemm gemm) {
    gemm.out = ow_chunks_buffer(chunks, gemm.weights.n);
    ow_gemm_run(plan, &gemm, chunks->chunk, chunks->team);
}

/* The threads that a pass over so many rows repays. How many rows a chunk has is data. */
static ow_team team_for(const ow_chunks *chunks, int64_t rows, int64_t cycles_per_row) {
    ow_team team = *chunks->team;
    team.threads = ow_threads_worth(team.threads, (double)rows * (double)cycles_per_row);
    return team;
}

/* ---- Visiting. A task is one row. ---- */

typedef struct visit_job {
    int64_t first;
    ow_row_visitor *visit;
    const void *job;
} visit_job;

static void visit_rows(const void *context, ow_worker *worker) {
    const visit_job *job = context;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;)
        job->visit(job->job, job->first + task, worker->scratch);
}

void ow_chunks_visit(const ow_chunks *chunks, int64_t cycles, ow_row_visitor *visit,
                     const void *job) {
    const int64_t rows = chunks->chunk.end - chunks->chunk.first;
    const ow_team team = team_for(chunks, rows, cycles);
    ow_parallel(&team, rows, visit_rows, &(visit_job){chunks->chunk.first, visit, job});
}

/* ---- Combining. A task is a range of tokens, so no two tasks add to one sum. ---- */

typedef struct combine_job {
    const ow_chunks *chunks;
    const ow_view *weights, *out;
    int64_t tasks;
} combine_job;

static void combine_tokens(const combine_job *job, int64_t first, int64_t end) {
    const ow_chunks *chunks = job->chunks;
    const ow_converter *convert = chunks->plan->convert;
    const int64_t width = chunks->plan->token_width, top_k = chunks->plan->top_k;
    const ow_rows rows = ow_chunks_buffer(chunks, width), sums = chunks->sums;
    const ow_row_range chunk = chunks->chunk;
    for (int64_t t = first; chunk.first == 0 && t < end; t++)
        ow_span_zero(ow_row(&sums, t), width);
    for (int64_t r = chunk.first; r < chunk.end; r++) {
        const int64_t route = chunks->routes.route[r];
        if (route >= first * top_k && route < end * top_k)
            ow_accumulate(convert, (float *)ow_row(&sums, route / top_k).data,
                          job->weights ? ow_element_f32(job->weights, route) : 1, ow_row(&rows, r),
                          width);
    }
    for (int64_t t = first; chunk.end == chunks->routes.rows && t < end; t++)
        ow_narrow(convert, ow_span_of(job->out, t), (const float *)ow_row(&sums, t).data, width);
}

static void combine(const void *context, ow_worker *worker) {
    const combine_job *job = context;
    const int64_t tokens = job->chunks->plan->tokens;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;)
        combine_tokens(job, ow_part_start(tokens, job->tasks, task),
                       ow_part_start(tokens, job->tasks, task + 1));
}

void ow_chunks_combine(const ow_chunks *chunks, const ow_view *weights, const ow_view *out) {
    /* Each task scans all of the chunk's routes, so there are few tasks. */
    enum { TASKS_PER_THREAD = 4, FLOATS_PER_CYCLE = 2 };
    const ow_chunks_plan *plan = chunks->plan;
    const int64_t rows = chunks->chunk.end - chunks->chunk.first + plan->tokens;
    const ow_team team = team_for(chunks, rows, plan->token_width / FLOATS_PER_CYCLE);
    const combine_job job = {chunks, weights, out,
                             ow_min(plan->tokens, TASKS_PER_THREAD * team.threads)};
    if (out->numel)
        ow_parallel(&team, job.tasks, combine, &job);
}
