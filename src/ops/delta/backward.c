/* The plan and the tasks of the backward pass. Each value head of each sequence has its own part of
 * every sum, and the parts are added in their order. */
#include "generated/delta.h"
#include "ops/delta/kernel.h"
#include "simd/convert.h"

typedef struct kernels {
    const ow_delta_grad_kernels *heads;
    const ow_converter *convert;
} kernels;

typedef struct job {
    ow_delta op;
    kernels use;
    /* The gradients of k and q, and if value heads share them, each head's part in float32. */
    const ow_view *key_grads[OW_PAIR];
    ow_view key_parts[OW_PAIR];
    double *rate_parts, *bias_parts; /* [sequences, HV] and [sequences, HV, gate width] */
} job;

static bool has_key_parts(const job *all, int half) {
    return all->key_grads[half] && all->op.HV > all->op.H;
}

static bool has_parameter_parts(const ow_delta *op) {
    return op->fuses_gate && (op->grad.A_log || op->grad.dt_bias);
}

/* A head's tokens follow each other, so that its task writes one stream. */
static ow_view lay_out_key_parts(const ow_delta *op, ow_arena *arena) {
    const int64_t row = op->K * (int64_t)sizeof(float), head = ow_capped_product(op->T, row);
    const int64_t batch = ow_capped_product(op->HV, head);
    return (ow_view){.data = ow_arena_take(arena, op->b, batch),
                     .dtype = OPW_FLOAT32,
                     .rank = 4,
                     .shape = {op->b, op->T, op->HV, op->K},
                     .stride = {batch, row, head, sizeof(float)}};
}

static job lay_out_job(const ow_call *call, kernels use, ow_arena *arena) {
    job all = {ow_delta_of(call), .use = use};
    const ow_delta *op = &all.op;
    const ow_view *const wanted[] = {[OW_KEY] = op->grad.k, [OW_QUERY] = op->grad.q};
    for (int half = 0; half < OW_PAIR; half++) {
        all.key_grads[half] = op->value.q->numel > 0 ? wanted[half] : NULL;
        if (has_key_parts(&all, half))
            all.key_parts[half] = lay_out_key_parts(op, arena);
    }
    const int64_t heads = has_parameter_parts(op) ? ow_delta_heads(op) : 0;
    all.rate_parts = OW_ARENA_TAKE(arena, double, heads);
    all.bias_parts =
        OW_ARENA_TAKE(arena, double, ow_capped_product(heads, ow_delta_gate_width(op)));
    return all;
}

static void lay_out_task(ow_delta_grad_task *task, const ow_delta *op, ow_arena *arena) {
    enum { TOKENS = OW_DELTA_CHUNK, PAIRS = OW_PAIR * TOKENS };
    const int64_t chunks = ow_ceil_div(op->T, TOKENS);
    ow_delta_lay_out(&task->chunk, op, op->V, arena);
    task->chunk.readers = ow_arena_floats(arena, PAIRS, op->K);
    task->state_grad = ow_arena_floats(arena, op->K, op->V);
    task->reads_grad = ow_arena_floats(arena, PAIRS, op->V);
    task->scores_grad = ow_arena_floats(arena, PAIRS, TOKENS);
    task->keys_grad = ow_arena_floats(arena, PAIRS, op->K);
    task->gates_grad = ow_arena_floats(arena, TOKENS, op->K);
    task->through_chunk = ow_arena_floats(arena, 1, op->K);
    task->operand = ow_arena_floats(arena, op->V, PAIRS);
    task->product = ow_arena_floats(arena, op->K, PAIRS);
    task->kept_states = ow_arena_floats(arena, ow_capped_product(chunks, op->K), op->V);
    task->kept_residuals = ow_arena_floats(arena, ow_capped_product(chunks, TOKENS), op->V);
    task->kept_scores = ow_arena_floats(arena, ow_capped_product(chunks, PAIRS), TOKENS);
}

static void run_heads(const void *context, ow_worker *worker) {
    const job *all = context;
    const int64_t width = ow_delta_gate_width(&all->op);
    ow_delta_grad_task task = {0};
    lay_out_task(&task, &all->op, &(ow_arena){worker->scratch, 0});
    for (int half = 0; half < OW_PAIR; half++)
        task.key_grads[half] =
            has_key_parts(all, half) ? &all->key_parts[half] : all->key_grads[half];
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        task.chunk.sequence = index / all->op.HV;
        task.chunk.head = index % all->op.HV;
        if (has_parameter_parts(&all->op)) {
            task.rate_grad = memset(all->rate_parts + index, 0, sizeof(double));
            task.bias_grad =
                memset(all->bias_parts + index * width, 0, (size_t)width * sizeof(double));
        }
        all->use.heads->backward(&task);
    }
}

/* A task is so many tokens of one key head. */
enum { SUMMED_TOKENS = 64 };

static int64_t summing_tasks(const ow_delta *op) {
    return op->b * op->H * ow_ceil_div(op->T, SUMMED_TOKENS);
}

/* Adds a group's parts to its first, and stores that. */
static void sum_key_parts(const void *context, ow_worker *worker) {
    const job *all = context;
    const ow_delta *op = &all->op;
    const int64_t group = op->HV / op->H, pieces = ow_ceil_div(op->T, SUMMED_TOKENS);
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        const int64_t row = index / op->H / pieces, head = index % op->H;
        const int64_t first = index / op->H % pieces * SUMMED_TOKENS;
        const int64_t tokens = ow_min(SUMMED_TOKENS, op->T - first);
        for (int half = 0; half < OW_PAIR; half++) {
            const ow_view *to = all->key_grads[half];
            if (!to)
                continue;
            float *sums = (float *)all->key_parts[half].data +
                          ((row * op->HV + head * group) * op->T + first) * op->K;
            for (int64_t part = 1; part < group; part++)
                ow_accumulate(all->use.convert, sums, 1, ow_f32_span(sums + part * op->T * op->K),
                              tokens * op->K);
            for (int64_t t = 0; t < tokens; t++)
                ow_narrow_row(all->use.convert,
                              ow_span_of(to, (row * op->T + first + t) * op->H + head),
                              to->stride[1], sums + t * op->K, op->K);
        }
    }
}

void ow_delta_grad_plan(opw_plan *plan) {
    const double cycles_per_token = 0.7; /* for each element of a state */
    kernels *use = OW_PLAN_STATE(plan, kernels);
    *use = (kernels){OW_SIMD_SELECT(ow_delta_backward, &plan->cpu),
                     OW_SIMD_SELECT(ow_convert, &plan->cpu)};
    const ow_delta op = lay_out_job(&plan->call, *use, &plan->shared).op;
    const int64_t heads = ow_delta_heads(&op);
    plan->kernel = "delta_chunks";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth((int)ow_min(plan->threads, ow_max(heads, 1)),
                                     cycles_per_token * (double)op.value.v->numel * (double)op.K);
    if (heads > 0)
        lay_out_task(&(ow_delta_grad_task){0}, &op, &plan->scratch);
}

void ow_delta_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const job all =
        lay_out_job(call, *OW_PLAN_STATE(plan, const kernels), &(ow_arena){team->shared, 0});
    const ow_delta *op = &all.op;
    const int64_t heads = ow_delta_heads(op);
    if (heads > 0)
        ow_parallel(team, heads, run_heads, &all);
    if (has_key_parts(&all, OW_KEY) || has_key_parts(&all, OW_QUERY))
        ow_parallel(team, summing_tasks(op), sum_key_parts, &all);
    const int64_t parts = heads > 0 && has_parameter_parts(op) ? op->sequences.count : 0;
    ow_view_sum_parts(op->grad.A_log, all.rate_parts, parts, op->HV);
    ow_view_sum_parts(op->grad.dt_bias, all.bias_parts, parts, op->HV * ow_delta_gate_width(op));
}
