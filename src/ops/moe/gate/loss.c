/* moe_router_loss and its gradient. With p a token's softmax and load = E * expert_count / total:
 *
 *     balance = load . p        z = logsumexp^2
 *     logits_grad = p * (balance_grad * (load - balance) + 2 * z_grad * logsumexp) / T */
#include "base/half.h"
#include "ops/moe/gate/router.h"

typedef struct losses {
    double balance, z;
} losses;

typedef struct loss_job {
    const ow_router *router;
    const ow_view *logits, *logits_grad; /* the latter is NULL for the forward op */
    losses grad;                         /* divided by T */
    float *load;
    losses *sums; /* of each task */
} loss_job;

static void lay_out(loss_job *job, ow_arena *arena) {
    job->load = OW_ARENA_TAKE(arena, float, job->router->experts);
    job->sums = OW_ARENA_TAKE(arena, losses, job->router->tasks);
}

static void plan_losses(opw_plan *plan, const ow_view *logits) {
    ow_router *router = OW_PLAN_STATE(plan, ow_router);
    *router = ow_router_plan(plan, "router_loss", logits, OW_MOE_SCORING_SOFTMAX);
    lay_out(&(loss_job){.router = router}, &plan->shared);
    ow_router_take_scores(&plan->scratch, router);
}

static void visit_tokens(const void *context, ow_worker *worker) {
    const loss_job *job = context;
    const ow_router *router = job->router;
    OW_ASSUME(worker->scratch);
    float *p = ow_router_take_scores(&(ow_arena){worker->scratch, 0}, router);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        losses sum = {0};
        for (int64_t t = ow_router_start(router, task); t < ow_router_start(router, task + 1);
             t++) {
            const float log_sum = ow_router_score(router, p, job->logits, t);
            const float balance =
                ow_dot(router->convert, ow_f32_span(job->load), ow_f32_span(p), router->experts);
            sum.balance += balance;
            sum.z += (double)log_sum * log_sum;
            if (!job->logits_grad)
                continue;
            const float slope = (float)job->grad.balance;
            const float shift = (float)(2 * job->grad.z * log_sum);
            for (int64_t e = 0; e < router->experts; e++)
                p[e] *= slope * (job->load[e] - balance) + shift;
            ow_narrow(router->convert, ow_span_of(job->logits_grad, t), p, router->experts);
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
    ow_parallel(team, job->router->tasks, visit_tokens, job);
}

void ow_moe_router_loss_plan(opw_plan *plan) {
    plan_losses(plan, ow_moe_router_loss_operands(&plan->call).logits);
}

void ow_moe_router_loss_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_moe_router_loss op = ow_moe_router_loss_operands(call);
    loss_job job = {OW_PLAN_STATE(plan, const ow_router), .logits = op.logits};
    run_losses(&job, op.expert_count, team);
    losses mean = {0};
    for (int64_t task = 0; task < job.router->tasks; task++) {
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
    loss_job job = {OW_PLAN_STATE(plan, const ow_router), op.logits, op.logits_grad,
                    .grad = {ow_load_f32(op.balance_loss_grad->data, OPW_FLOAT32) / (double)op.T,
                             ow_load_f32(op.z_loss_grad->data, OPW_FLOAT32) / (double)op.T}};
    run_losses(&job, op.expert_count, team);
}
