/* A task is a token. */
#include "ops/indexer/target/kernel.h"

typedef struct job {
    const ow_call *call;
    const ow_indexer_target_kernel *kernel;
} job;

static ow_indexer_target_task lay_out(ow_arena *arena, const ow_call *call) {
    ow_indexer_target_task task = {ow_lightning_indexer_target_operands(call),
                                   .batch = ow_indexer_batch_of(call)};
    task.chosen = ow_chosen_lay_out(arena, &task.batch, task.args.topk);
    task.lse = ow_arena_floats(arena, 1, task.args.H);
    task.shares = OW_ARENA_TAKE(arena, float, task.args.topk);
    return task;
}

static void visit_tokens(const void *context, ow_worker *worker) {
    const job *it = context;
    ow_indexer_target_task task = lay_out(&(ow_arena){worker->scratch, 0}, it->call);
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        const ow_indexer_token token = ow_indexer_token_at(&task.batch, index);
        it->kernel->visit(&task, &token);
    }
}

void ow_lightning_indexer_target_plan(opw_plan *plan) {
    const ow_lightning_indexer_target args = lay_out(&plan->scratch, &plan->call).args;
    const double macs = (double)args.q->numel * (double)args.topk;
    *OW_PLAN_STATE(plan, job) = (job){.kernel = OW_SIMD_SELECT(ow_indexer_target, &plan->cpu)};
    plan->kernel = "indexer_target";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, macs / OW_CHOSEN_MACS_PER_CYCLE);
    plan->threads = (int)ow_max(ow_min(plan->threads, args.B * args.S), 1);
}

void ow_lightning_indexer_target_run(const opw_plan *plan, const ow_call *call,
                                     const ow_team *team) {
    const ow_lightning_indexer_target args = ow_lightning_indexer_target_operands(call);
    ow_parallel(team, args.B * args.S, visit_tokens,
                &(job){call, OW_PLAN_STATE(plan, const job)->kernel});
}
