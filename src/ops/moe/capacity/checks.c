#include <inttypes.h>

#include "base/status.h"
#include "generated/moe.h"
#include "ops/moe/ids.h"

static opw_status expect_elements(const ow_call *call, const ow_view *expert_count,
                                  int64_t n_expert, int64_t n_worker) {
    if (expert_count->numel % n_worker || expert_count->numel / n_worker != n_expert)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`expert_count` must have n_expert * n_worker = %" PRId64 " * %" PRId64
                       " elements, got %" PRId64,
                       n_expert, n_worker, expert_count->numel);
    return OPW_OK;
}

/* Counts and positions of `ids` must fit the dtype of the result. */
static opw_status expect_countable(const ow_call *call, const char *name, const ow_view *ids,
                                   opw_dtype result) {
    if (result == OPW_INT32 && ids->numel > INT32_MAX)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`%s` has %" PRId64 " elements, too many for a result of int32", name,
                       ids->numel);
    return OPW_OK;
}

opw_status ow_prune_gate_by_capacity_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_prune_gate_by_capacity op = ow_prune_gate_by_capacity_operands(call);
    (void)shapes;
    return expect_elements(call, op.expert_count, op.n_expert, op.n_worker);
}

opw_status ow_prune_gate_by_capacity_check(const ow_call *call) {
    const ow_prune_gate_by_capacity op = ow_prune_gate_by_capacity_operands(call);
    return ow_ids_check(op.gate_idx, -1, op.expert_count->numel - 1, call->op->info.name,
                        "gate_idx");
}

opw_status ow_number_count_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_view *numbers = ow_number_count_operands(call).numbers;
    (void)shapes;
    return expect_countable(call, "numbers", numbers, numbers->dtype);
}

opw_status ow_limit_by_capacity_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_limit_by_capacity op = ow_limit_by_capacity_operands(call);
    (void)shapes;
    return expect_elements(call, op.expert_count, op.n_expert, op.n_worker);
}

opw_status ow_assign_pos_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_assign_pos op = ow_assign_pos_operands(call);
    if (op.eff_num_len && op.eff_num_len->numel != 1)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`eff_num_len` must have one element, got %" PRId64, op.eff_num_len->numel);
    ow_dim routes = ow_dim_constant(1);
    for (int axis = 0; axis < op.x->rank; axis++)
        routes = ow_dim_apply(shapes, routes, OW_MULTIPLY, ow_dim_of(call, op.x, axis));
    ow_shapes_bind(shapes, OW_MOE_routes, routes);
    return expect_countable(call, "x", op.x, op.cum_count->dtype);
}

/* A check has no workspace, so it counts on the stack, this many experts at a time. */
enum { CHECKED_EXPERTS = 2048 };

static void count_experts_from(int64_t *counts, const ow_view *ids, int64_t first_expert) {
    int64_t buffer[OW_ID_PIECE];
    for (int64_t first = 0; first < ids->numel; first += OW_ID_PIECE) {
        const int64_t count = ow_min(OW_ID_PIECE, ids->numel - first);
        const int64_t *id = ow_ids_load(ids, first, count, buffer);
        for (int64_t i = 0; i < count; i++)
            if (id[i] >= first_expert && id[i] - first_expert < CHECKED_EXPERTS)
                counts[id[i] - first_expert]++;
    }
}

opw_status ow_assign_pos_check(const ow_call *call) {
    const ow_assign_pos op = ow_assign_pos_operands(call);
    const char *name = call->op->info.name;
    OW_TRY(ow_ids_check(op.x, INT64_MIN, op.E - 1, name, "x"));
    int64_t total = 0;
    for (int64_t first = 0; first < op.E; first += CHECKED_EXPERTS) {
        int64_t counts[CHECKED_EXPERTS] = {0};
        count_experts_from(counts, op.x, first);
        for (int64_t e = first; e < ow_min(first + CHECKED_EXPERTS, op.E); e++) {
            total += counts[e - first];
            if (ow_view_index(op.cum_count, e) != total)
                return ow_fail(OPW_ERROR_ARGUMENT, name,
                               "`cum_count[%" PRId64 "]` must be %" PRId64
                               " to agree with `x`, got %" PRId64,
                               e, total, ow_view_index(op.cum_count, e));
        }
    }
    if (op.eff_num_len && ow_view_index(op.eff_num_len, 0) != total)
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "`eff_num_len` must be %" PRId64 " to agree with `x`, got %" PRId64, total,
                       ow_view_index(op.eff_num_len, 0));
    return OPW_OK;
}
