/* moe_router_loss and its gradient. kernel.h has the formulas, where load = E * expert_count /
 * total and the losses' gradients are divided by T. */
#include "base/half.h"
#include "ops/moe/gate/router.h"

typedef struct loss_plan {
    ow_router router;
    const ow_loss_kernel *kernel;
    int64_t batch_tokens;
} loss_plan;

typedef struct loss_job {
    const loss_plan *plan;
    const ow_view *logits, *logits_grad; /* the latter is NULL for the forward op */
    ow_losses grad;
    float *load;
    ow_losses *sums; /* of each task */
} loss_job;

static void lay_out(loss_job *job, ow_arena *arena) {
    job->load = OW_ARENA_TAKE(arena, float, job->plan->router.experts);
    job->sums = OW_ARENA_TAKE(arena, ow_losses, job->plan->router.tasks);
}

static ow_floats lay_out_scratch(ow_arena *arena, const loss_plan *plan) {
    return ow_arena_floats(arena, plan->batch_tokens, plan->router.experts);
}

static void plan_losses(opw_plan *plan, const ow_view *logits) {
    enum { BATCH_LOGITS = 4096 }; /* which stay in L1 */
    loss_plan *state = OW_PLAN_STATE(plan, loss_plan);
    *state = (loss_plan){
        ow_router_plan(plan, "router_loss", logits, OW_MOE_SCORING_SOFTMAX),
        OW_SIMD_SELECT(ow_moe_losses, &plan->cpu),
        ow_min(ow_ceil_div(BATCH_LOGITS, ow_max(logits->shape[1], 1)), OW_ROUTER_TASK_TOKENS),
    };
    lay_out(&(loss_job){.plan = state}, &plan->shared);
    lay_out_scratch(&plan->scratch, state);
}

static ow_block rows_from(const ow_view *view, int64_t t) {
    return (ow_block){ow_view_row(view, t), view->dtype, view->stride[0], view->stride[1]};
}

static void visit_tokens(const void *context, ow_worker *worker) {
    const loss_job *job = context;
    const loss_plan *plan = job->plan;
    ow_loss_batch batch = {.experts = plan->router.experts,
                           .load = job->load,
                           .grad = job->grad,
                           .scratch = lay_out_scratch(&(ow_arena){worker->scratch, 0}, plan)};
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t end = ow_router_start(&plan->router, task + 1);
        ow_losses sum = {0};
        for (int64_t t = ow_router_start(&plan->router, task); t < end; t += batch.tokens) {
            batch.tokens = ow_min(plan->batch_tokens, end - t);
            batch.logits = rows_from(job->logits, t);
            if (job->logits_grad)
                batch.logits_grad = rows_from(job->logits_grad, t);
            plan->kernel->add(&sum, &batch);
        }
        job->sums[task] = sum;
    }
}

static void run_losses(loss_job *job, const ow_view *counts, const ow_team *team) {
    lay_out(job, &(ow_arena){team->shared, 0});
    double total = 0;
    for (int64_t e = 0; e < counts->numel; e++)
        total += (double)ow_view_index(counts, e);
    for (int64_t e = 0; e < counts->numel; e++)
        job->load[e] =
            total ? (float)((double)ow_view_index(counts, e) / total * (double)counts->numel) : 0;
    for (int64_t e = counts->numel; e % OW_LINE_FLOATS; e++)
        job->load[e] = 0;
    ow_parallel(team, job->plan->router.tasks, visit_tokens, job);
}

void ow_moe_router_loss_plan(opw_plan *plan) {
    plan_losses(plan, ow_moe_router_loss_operands(&plan->call).logits);
}

void ow_moe_router_loss_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_moe_router_loss op = ow_moe_router_loss_operands(call);
    loss_job job = {OW_PLAN_STATE(plan, const loss_plan), .logits = op.logits};
    run_losses(&job, op.expert_count, team);
    ow_losses mean = {0};
    for (int64_t task = 0; task < job.plan->router.tasks; task++) {
        mean.balance += job.sums[task].balance / (double)op.T;
        mean.z += job.sums[task].z / (double)op.T;
    }
    ow_store_f32(op.balance_loss->data, OPW_FLOAT32, (float)mean.balance);
    ow_store_f32(op.z_loss->data, OPW_FLOAT32, (float)mean.z);
}

void ow_moe_router_loss_grad_plan(opw_plan *plan) {
    plan_losses(plan, ow_moe_router_loss_grad_operands(&plan->call).logits);
}

void ow_moe_router_loss_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_moe_router_loss_grad op = ow_moe_router_loss_grad_operands(call);
    if (!op.logits_grad || !op.logits->numel)
        return;
    loss_job job = {OW_PLAN_STATE(plan, const loss_plan), op.logits, op.logits_grad,
                    .grad = {ow_load_f32(op.balance_loss_grad->data, OPW_FLOAT32) / (double)op.T,
                             ow_load_f32(op.z_loss_grad->data, OPW_FLOAT32) / (double)op.T}};
    run_losses(&job, op.expert_count, team);
}
