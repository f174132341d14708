#include "core/footprint.h"

#include "base/status.h"

opw_status ow_footprint_measure(ow_footprint *footprint, const ow_call *call) {
    const ow_op *op = call->op;
    footprint->used = footprint->written = 0;
    OW_FOR_EACH_BIT (i, call->present) {
        if (!ow_call_uses_data(call, i))
            continue;
        footprint->used |= UINT64_C(1) << i;
        footprint->of[i] = ow_view_extent(&call->tensor[i]);
        if (!ow_param_is(&op->params[i], OPW_PARAM_OUTPUT | OPW_PARAM_IN_PLACE))
            continue;
        footprint->written |= UINT64_C(1) << i;
        const ow_overlap overlap = ow_view_overlaps_itself(&call->tensor[i]);
        if (overlap)
            return ow_fail(
                OPW_ERROR_ARGUMENT, op->info.name,
                "`%s` is written, but its strides %s share memory", op->params[i].info.name,
                overlap == OW_UNDECIDED ? "are too intricate to tell whether some of its elements"
                                        : "make some of its elements");
    }
    return OPW_OK;
}

/* For two tensors whose extents meet. They may still interleave, or be one in-place operand. */
static opw_status check_pair(const ow_call *call, int written, int other) {
    const ow_param *ours = &call->op->params[written], *theirs = &call->op->params[other];
    const ow_view *a = &call->tensor[written], *b = &call->tensor[other];
    const bool may_alias = ours->may_alias == theirs || theirs->may_alias == ours;
    if (may_alias && a->data == b->data && ow_view_same_layout(a, b))
        return OPW_OK;
    const ow_overlap overlap = ow_views_overlap(a, b);
    if (!overlap)
        return OPW_OK;
    return ow_fail(
        OPW_ERROR_ARGUMENT, call->op->info.name, "`%s` is written, but %s `%s`", ours->info.name,
        overlap == OW_UNDECIDED ? "the strides are too intricate to tell whether it overlaps"
                                : "overlaps",
        theirs->info.name);
}

opw_status ow_footprint_check(const ow_footprint *footprint, const ow_call *call) {
    const ow_view *tensor = call->tensor;
    OW_FOR_EACH_BIT (i, footprint->used)
        if (!ow_view_has_data(&tensor[i]))
            return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name, "the data of `%s` is NULL",
                           call->op->params[i].info.name);
    OW_FOR_EACH_BIT (i, footprint->written)
        OW_FOR_EACH_BIT (j, footprint->used & ~(UINT64_C(1) << i))
            if (ow_extents_meet(tensor[i].data, footprint->of[i], tensor[j].data, footprint->of[j]))
                OW_TRY(check_pair(call, i, j));
    return OPW_OK;
}

opw_status ow_footprint_check_workspace(const ow_footprint *footprint, const ow_call *call,
                                        char *workspace, int64_t bytes) {
    OW_FOR_EACH_BIT (i, footprint->used)
        if (ow_extents_meet(workspace, (ow_extent){0, bytes - 1}, call->tensor[i].data,
                            footprint->of[i]) &&
            ow_views_overlap(&(ow_view){workspace, OPW_UINT8, 1, bytes, {bytes}, {1}},
                             &call->tensor[i]))
            return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                           "`exec.workspace` overlaps `%s`", call->op->params[i].info.name);
    return OPW_OK;
}
