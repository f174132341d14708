/* With the sublayer's output as one more stream, and h_post as one more row of h_res, a token's new
 * streams are one weighted sum. A task is a range of tokens. */
#include "generated/mhc.h"
#include "ops/mhc/post/tokens.h"
#include "ops/mhc/streams.h"

enum { MOST_WEIGHTS = (OW_MAX_STREAMS + 1) * OW_MAX_STREAMS };

typedef struct post_plan {
    const ow_stream_kernels *kernels;
    int64_t tokens, parts;
} post_plan;

typedef struct post_job {
    const post_plan *plan;
    const ow_call *call;
    void (*do_token)(const ow_stream_kernels *kernels, const ow_call *call, int64_t token);
} post_job;

static void plan_tokens(opw_plan *plan, const ow_view *x, int64_t tokens, double cycles) {
    const int64_t parts = ow_min(ow_max(ow_count_row_parts(x), 1), tokens);
    *OW_PLAN_STATE(plan, post_plan) =
        (post_plan){OW_SIMD_SELECT(ow_mhc_streams, &plan->cpu), tokens, parts};
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, cycles * (double)x->numel);
    plan->threads = (int)ow_max(ow_min(plan->threads, parts), 1);
}

static void run_parts(const void *context, ow_worker *worker) {
    const post_job *job = context;
    const post_plan *plan = job->plan;
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        const int64_t end = ow_part_start(plan->tokens, plan->parts, part + 1);
        for (int64_t token = ow_part_start(plan->tokens, plan->parts, part); token < end; token++)
            job->do_token(plan->kernels, job->call, token);
    }
}

/* Puts row j's element i at weights[j * by_source + i * by_target]. */
static void load_weights(float *weights, int64_t by_source, int64_t by_target,
                         const ow_streams *rows, int64_t n) {
    for (int j = 0; j < rows->count; j++)
        for (int64_t i = 0; i < n; i++)
            weights[j * by_source + i * by_target] =
                ow_load_f32(ow_span_from(rows->row[j], i).data, rows->row[j].dtype);
}

/* ---- mhc_post ---- */

static void forward(const ow_stream_kernels *kernels, const ow_call *call, int64_t token) {
    const ow_mhc_post op = ow_mhc_post_operands(call);
    float weights[MOST_WEIGHTS];
    ow_streams in, out;
    ow_streams_find(&in, op.h_res, op.h_post, token);
    load_weights(weights, 1, op.n + 1, &in, op.n);
    ow_streams_find(&in, op.x, op.h_out, token);
    ow_streams_find(&out, op.out, NULL, token);
    kernels->mix(&out, weights, &in, op.C);
}

void ow_mhc_post_plan(opw_plan *plan) {
    const ow_mhc_post op = ow_mhc_post_operands(&plan->call);
    plan_tokens(plan, op.x, ow_mhc_post_tokens(op.h_out, op.h_post), 0.75);
    plan->kernel = "mix";
}

void ow_mhc_post_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const post_job job = {OW_PLAN_STATE(plan, const post_plan), call, forward};
    ow_parallel(team, job.plan->parts, run_parts, &job);
}

/* ---- mhc_post_grad. Each list of rows leaves out those that no wanted gradient needs. ---- */

static void backward(const ow_stream_kernels *kernels, const ow_call *call, int64_t token) {
    const ow_mhc_post_grad op = ow_mhc_post_grad_operands(call);
    float matrix[MOST_WEIGHTS];
    ow_streams out_grad, rows;
    ow_streams_find(&out_grad, op.out_grad, NULL, token);

    ow_streams_find(&rows, op.x_grad ? op.h_res : NULL, op.h_out_grad ? op.h_post : NULL, token);
    load_weights(matrix, op.n, 1, &rows, op.n);
    ow_streams_find(&rows, op.x_grad, op.h_out_grad, token);
    kernels->mix(&rows, matrix, &out_grad, op.C);

    ow_streams_find(&rows, op.h_res_grad ? op.x : NULL, op.h_post_grad ? op.h_out : NULL, token);
    kernels->dots(matrix, &out_grad, &rows, op.C);
    ow_streams_find(&rows, op.h_res_grad, op.h_post_grad, token);
    for (int j = 0; j < rows.count; j++)
        for (int i = 0; i < out_grad.count; i++)
            ow_store_f32(ow_span_from(rows.row[j], i).data, rows.row[j].dtype,
                         matrix[i * rows.count + j]);
}

void ow_mhc_post_grad_plan(opw_plan *plan) {
    const ow_mhc_post_grad op = ow_mhc_post_grad_operands(&plan->call);
    plan_tokens(plan, op.x, ow_mhc_post_tokens(op.h_out, op.h_post), 1.5);
    plan->kernel = "mix_and_dots";
}

void ow_mhc_post_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const post_job job = {OW_PLAN_STATE(plan, const post_plan), call, backward};
    ow_parallel(team, job.plan->parts, run_parts, &job);
}
