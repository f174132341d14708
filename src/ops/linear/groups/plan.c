#include "core/plan.h"
#include "generated/groups.h"

void ow_group_linear_plan(opw_plan *plan) {
    plan->kernel = "reference";
}

void ow_group_linear_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    ow_call copy = *call;
    (void)plan, (void)team;
    copy.threads = 1, copy.progress = NULL;
    ow_group_linear_reference(&copy);
}

void ow_group_linear_grad_plan(opw_plan *plan) {
    plan->kernel = "reference";
}

void ow_group_linear_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    ow_call copy = *call;
    (void)plan, (void)team;
    copy.threads = 1, copy.progress = NULL;
    ow_group_linear_grad_reference(&copy);
}
