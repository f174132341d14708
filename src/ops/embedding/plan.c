/* A task is a range of the rows of the result. A row is a copy, or a scaled sum of rows. */
#include "gemm/lowbit/pack.h"
#include "generated/embedding.h"
#include "ops/rowwise.h"

typedef struct embedding_plan {
    const ow_converter *convert;
    int64_t rows, parts;
    bool copies;
} embedding_plan;

static float *lay_out_scratch(ow_arena *arena, const embedding_plan *plan, int64_t D) {
    return OW_ARENA_TAKE(arena, float, plan->parts && !plan->copies ? D : 0);
}

/* `result` may be NULL. */
static void plan_rows(opw_plan *plan, const ow_view *result, int64_t D, bool copies) {
    const double cycles_per_element = 0.5;
    embedding_plan *state = OW_PLAN_STATE(plan, embedding_plan);
    *state =
        (embedding_plan){OW_SIMD_SELECT(ow_convert, &plan->cpu), result ? ow_count_rows(result) : 0,
                         result ? ow_count_row_parts(result) : 0, copies};
    lay_out_scratch(&plan->scratch, state, D);
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, cycles_per_element * (double)(state->rows * D));
}

/* ---- embedding ---- */

typedef struct lookup_job {
    ow_embedding op;
    const embedding_plan *plan;
} lookup_job;

void ow_embedding_plan(opw_plan *plan) {
    const ow_embedding op = ow_embedding_operands(&plan->call);
    const bool copies =
        op.scale == 1 && ow_view_rows_are_dense(op.weight) && ow_view_rows_are_dense(op.out);
    plan_rows(plan, op.out, op.D, copies);
    plan->kernel = copies ? "embedding_copy" : "embedding_scale";
}

static void look_up(const void *context, ow_worker *worker) {
    const lookup_job *job = context;
    const ow_embedding *op = &job->op;
    const embedding_plan *plan = job->plan;
    const float scale = (float)op->scale;
    float *zeros = lay_out_scratch(&(ow_arena){worker->scratch, 0}, plan, op->D);
    for (int64_t d = 0; plan->parts && !plan->copies && d < op->D; d++)
        zeros[d] = -0.0f; /* to which a zero of either sign can be added */
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        const int64_t end = ow_part_start(plan->rows, plan->parts, part + 1);
        for (int64_t t = ow_part_start(plan->rows, plan->parts, part); t < end; t++) {
            const ow_span from = ow_span_of(op->weight, ow_view_index(op->input, t));
            const ow_span to = ow_span_of(op->out, t);
            if (plan->copies) {
                memcpy(to.data, from.data, (size_t)(op->D * to.stride));
                continue;
            }
            const int64_t next_id = ow_view_index(op->input, ow_min(t + 1, plan->rows - 1));
            const uintptr_t next = (uintptr_t)ow_view_row(op->weight, next_id);
            const ow_terms term = {1, from.dtype, from.stride, &from.data, &scale, &next};
            plan->convert->sum(&to, zeros, &term, op->D);
        }
    }
}

void ow_embedding_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const lookup_job job = {ow_embedding_operands(call), OW_PLAN_STATE(plan, const embedding_plan)};
    ow_parallel(team, job.plan->parts, look_up, &job);
}

/* ---- embedding_grad ---- */

/* The tokens of each id form a list in ascending order, which ends in -1. */
typedef struct sum_job {
    ow_embedding_grad op;
    const embedding_plan *plan;
    int64_t *first, *next; /* [V], and [tokens] */
} sum_job;

static void lay_out(ow_arena *arena, sum_job *job) {
    job->first = OW_ARENA_TAKE(arena, int64_t, job->op.V);
    job->next = OW_ARENA_TAKE(arena, int64_t, job->op.input->numel);
}

void ow_embedding_grad_plan(opw_plan *plan) {
    sum_job job = {ow_embedding_grad_operands(&plan->call), OW_PLAN_STATE(plan, embedding_plan),
                   NULL, NULL};
    plan_rows(plan, job.op.weight_grad, job.op.D, false);
    if (job.plan->parts)
        lay_out(&plan->shared, &job);
    plan->kernel = "embedding_sums";
}

static void link_tokens(const sum_job *job) {
    const ow_embedding_grad *op = &job->op;
    const int64_t padding = op->padding_idx < 0 ? op->padding_idx + op->V : op->padding_idx;
    memset(job->first, 0xff, (size_t)op->V * sizeof *job->first);
    for (int64_t t = op->input->numel - 1; t >= 0; t--) {
        const int64_t id = ow_view_index(op->input, t);
        job->next[t] = job->first[id];
        job->first[id] = id == padding ? -1 : t;
    }
}

/* Most ids have a single token, which then takes one pass and never touches `sum`. */
static void sum_tokens(const sum_job *job, int64_t id, float *sum) {
    const ow_embedding_grad *op = &job->op;
    const float scale = (float)op->scale;
    float *so_far = NULL;
    for (int64_t t = job->first[id]; t >= 0; t = job->next[t], so_far = sum) {
        const ow_span from = ow_span_of(op->out_grad, t);
        const ow_span to = job->next[t] < 0 ? ow_span_of(op->weight_grad, id) : ow_f32_span(sum);
        const ow_terms term = {1, from.dtype, from.stride, &from.data, &scale, NULL};
        job->plan->convert->sum(&to, so_far, &term, op->D);
    }
}

static void sum_rows(const void *context, ow_worker *worker) {
    const sum_job *job = context;
    const ow_embedding_grad *op = &job->op;
    const embedding_plan *plan = job->plan;
    float *sum = lay_out_scratch(&(ow_arena){worker->scratch, 0}, plan, op->D);
    OW_ASSUME(sum);
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        const int64_t end = ow_part_start(plan->rows, plan->parts, part + 1);
        for (int64_t id = ow_part_start(plan->rows, plan->parts, part); id < end; id++) {
            if (job->first[id] < 0)
                ow_span_zero(ow_span_of(op->weight_grad, id), op->D);
            else
                sum_tokens(job, id, sum);
        }
    }
}

void ow_embedding_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    sum_job job = {ow_embedding_grad_operands(call), OW_PLAN_STATE(plan, const embedding_plan),
                   NULL, NULL};
    if (!job.plan->parts)
        return;
    lay_out(&(ow_arena){team->shared, 0}, &job);
    link_tokens(&job);
    ow_parallel(team, job.plan->parts, sum_rows, &job);
}

/* ---- group_embedding ---- */

typedef struct group_lookup_job {
    ow_group_embedding op;
    const embedding_plan *plan;
} group_lookup_job;

void ow_group_embedding_plan(opw_plan *plan) {
    const ow_group_embedding op = ow_group_embedding_operands(&plan->call);
    plan_rows(plan, op.out, op.embedding_dim, false);
    plan->kernel = "embedding_dequantize";
}

static void look_up_groups(const void *context, ow_worker *worker) {
    const group_lookup_job *job = context;
    const ow_group_embedding *op = &job->op;
    const embedding_plan *plan = job->plan;
    const ow_lowbit_matrix matrix = ow_lowbit_matrix_at(op->packed->data);
    const int64_t D = op->embedding_dim;
    const float scale = (float)op->scale;
    float *row = lay_out_scratch(&(ow_arena){worker->scratch, 0}, plan, D);
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        const int64_t end = ow_part_start(plan->rows, plan->parts, part + 1);
        for (int64_t t = ow_part_start(plan->rows, plan->parts, part); t < end; t++) {
            const ow_span to = ow_span_of(op->out, t);
            ow_lowbit_read_row(row, &matrix, op->packed->data, ow_view_index(op->ids, t));
            ow_narrow(plan->convert, to, row, D);
            if (scale == 1)
                continue;
            ow_widen(plan->convert, row, to, D);
            for (int64_t d = 0; d < D; d++)
                row[d] *= scale;
            ow_narrow(plan->convert, to, row, D);
        }
    }
}

void ow_group_embedding_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const group_lookup_job job = {ow_group_embedding_operands(call),
                                  OW_PLAN_STATE(plan, const embedding_plan)};
    ow_parallel(team, job.plan->parts, look_up_groups, &job);
}
