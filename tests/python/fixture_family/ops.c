#include <math.h>

#include "base/element.h"
#include "generated/fixture_family.h"

opw_status ow_tally_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_tally op = ow_tally_operands(call);
    const ow_dim few =
        ow_dim_apply(shapes, ow_dim_of(call, op.counts, 0), OW_MINIMUM, ow_dim_constant(3));
    const ow_dim rows = ow_dim_apply(shapes, few, OW_ADD, ow_dim_constant(1));
    ow_shapes_set(shapes, OW_FIXTURE_FAMILY_out, 2, (ow_dim[]){rows, ow_dim_constant(op.width)});
    return OPW_OK;
}

opw_status ow_tally_reference(const ow_call *call) {
    const ow_tally op = ow_tally_operands(call);
    const double step = (double)op.step * (op.late ? 2 : 1);
    for (int64_t i = 0; i < op.n; i++)
        ow_set(op.counts, i, ow_get(op.counts, i) + step);
    for (int64_t i = 0; i < op.out->numel; i++)
        ow_set(op.out, i, step);
    return OPW_OK;
}

opw_status ow_grow_reference(const ow_call *call) {
    const ow_grow op = ow_grow_operands(call);
    for (int64_t i = 0; i < op.n; i++) {
        ow_set(op.out, i, exp(ow_get(op.x, i)));
        if (op.kept)
            ow_set(op.kept, i, exp(ow_get(op.x, i)));
    }
    return OPW_OK;
}

opw_status ow_grow_grad_reference(const ow_call *call) {
    const ow_grow_grad op = ow_grow_grad_operands(call);
    for (int64_t i = 0; op.d_x && i < op.n; i++)
        ow_set(op.d_x, i, ow_get(op.d_out, i) * ow_get(op.kept, i));
    return OPW_OK;
}

/* Only the glue is under test here, so the references serve as kernels. */

void ow_tally_plan(opw_plan *plan) {
    plan->kernel = "reference";
}

void ow_grow_plan(opw_plan *plan) {
    ow_tally_plan(plan);
}

void ow_grow_grad_plan(opw_plan *plan) {
    ow_tally_plan(plan);
}

void ow_tally_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    (void)team;
    plan->call.op->reference(call);
}

void ow_grow_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    ow_tally_run(plan, call, team);
}

void ow_grow_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_grow op = ow_grow_operands(call);
    ow_tally_run(plan, call, team);
    if (op.wrong && op.n)
        ow_set(op.out, op.n - 1, NAN);
}
