#include "ops/moe/experts/experts.h"

ow_chunking ow_chunking_for(const opw_plan *plan, const ow_view *top_k_index, int64_t experts,
                            int64_t token_width, int64_t row_width) {
    const int64_t routes = top_k_index->numel;
    const int64_t tokens = token_width ? top_k_index->shape[0] : 0; /* that have sums */
    /* Each step of a chunk ends with all threads waiting for the last, so more threads get more. */
    const int64_t blocks = ow_max(plan->threads / 2, 2);
    ow_chunking made = {.experts = experts,
                        .tokens = tokens,
                        .token_width = token_width,
                        .chunk_rows =
                            ow_min(blocks * ow_rows_in_a_block(routes, &plan->cpu), routes)};
    ow_arena arena = {0};
    ow_routes_take(&arena, routes, experts, plan->threads);
    made.blocks_at = arena.used;
    made.sums_at = made.blocks_at + ow_row_blocks_bytes(routes, experts, &plan->cpu);
    made.rows_at = made.sums_at + ow_rows_bytes(tokens, OPW_FLOAT32, token_width);
    made.end = made.rows_at + ow_rows_bytes(made.chunk_rows, OPW_FLOAT32, row_width);
    return made;
}

ow_chunks ow_chunks_begin(const ow_chunking *layout, const ow_view *top_k_index, const ow_cpu *cpu,
                          const ow_team *team) {
    ow_routes routes = ow_routes_take(&(ow_arena){team->shared, 0}, top_k_index->numel,
                                      layout->experts, team->threads);
    ow_routes_sort(&routes, top_k_index, team);
    return (ow_chunks){.layout = layout,
                       .team = team,
                       .convert = OW_SIMD_SELECT(ow_convert, cpu),
                       .routes = routes,
                       .k = top_k_index->shape[1],
                       .all = ow_row_blocks_cut(team->shared + layout->blocks_at, routes.offsets,
                                                layout->experts,
                                                ow_rows_in_a_block(top_k_index->numel, cpu))};
}

bool ow_chunks_next(ow_chunks *chunks) {
    ow_row_blocks *blocks = &chunks->blocks;
    if (blocks->block && chunks->end == chunks->routes.rows)
        return false;
    *blocks = (ow_row_blocks){blocks->block ? blocks->block + blocks->count : chunks->all.block, 0};
    chunks->first = chunks->end;
    while (chunks->end < chunks->routes.rows &&
           chunks->end + blocks->block[blocks->count].rows - chunks->first <=
               chunks->layout->chunk_rows)
        chunks->end += blocks->block[blocks->count++].rows;
    return true;
}

ow_rows ow_chunks_rows(const ow_chunks *chunks, int64_t width) {
    ow_rows rows = ow_rows_in(chunks->team->shared + chunks->layout->rows_at, OPW_FLOAT32, width);
    rows.first = chunks->first;
    return rows;
}

/* The threads that a pass over so many floats repays. */
static ow_team team_for(const ow_chunks *chunks, int64_t rows, int64_t width) {
    ow_team team = *chunks->team;
    team.threads = ow_threads_worth(team.threads, (double)rows * (double)width);
    return team;
}

/* ---- Visiting rows ---- */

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

void ow_chunks_visit(const ow_chunks *chunks, int64_t width, ow_row_visitor *visit,
                     const void *job) {
    const ow_team team = team_for(chunks, chunks->end - chunks->first, width);
    ow_parallel(&team, chunks->end - chunks->first, visit_rows,
                &(visit_job){chunks->first, visit, job});
}

/* ---- Combining. A task is a run of tokens, so no two add to one sum. ---- */

typedef struct combine_job {
    const ow_chunks *chunks;
    const ow_view *weights, *out;
    int64_t tasks;
} combine_job;

static void combine_tokens(const combine_job *job, int64_t first, int64_t end) {
    const ow_chunks *chunks = job->chunks;
    const int64_t width = chunks->layout->token_width;
    const ow_rows rows = ow_chunks_rows(chunks, width);
    const ow_rows sums =
        ow_rows_in(chunks->team->shared + chunks->layout->sums_at, OPW_FLOAT32, width);
    for (int64_t t = first; chunks->first == 0 && t < end; t++)
        ow_span_zero(ow_row(&sums, t), width);
    for (int64_t r = chunks->first; r < chunks->end; r++) {
        const int64_t route = chunks->routes.route[r];
        if (route >= first * chunks->k && route < end * chunks->k)
            ow_accumulate(chunks->convert, (float *)ow_row(&sums, route / chunks->k).data,
                          job->weights ? ow_element_f32(job->weights, route) : 1, ow_row(&rows, r),
                          width);
    }
    for (int64_t t = first; chunks->end == chunks->routes.rows && t < end; t++)
        ow_narrow(chunks->convert, ow_span_of(job->out, t), (const float *)ow_row(&sums, t).data,
                  width);
}

static void combine(const void *context, ow_worker *worker) {
    const combine_job *job = context;
    const int64_t tokens = job->chunks->layout->tokens;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;)
        combine_tokens(job, ow_part_start(tokens, job->tasks, task),
                       ow_part_start(tokens, job->tasks, task + 1));
}

void ow_chunks_combine(const ow_chunks *chunks, const ow_view *weights, const ow_view *out) {
    const ow_chunking *layout = chunks->layout;
    const ow_team team =
        team_for(chunks, chunks->end - chunks->first + layout->tokens, layout->token_width / 2);
    const combine_job job = {chunks, weights, out, ow_min(layout->tokens, 4 * team.threads)};
    if (out->numel)
        ow_parallel(&team, job.tasks, combine, &job);
}
