/* Paddle's routing ops, one id at a time. */
#include <math.h>

#include "base/element.h"
#include "generated/moe.h"
#include "reference/dense.h"

opw_status ow_prune_gate_by_capacity_reference(const ow_call *call) {
    const ow_prune_gate_by_capacity op = ow_prune_gate_by_capacity_operands(call);
    ow_dense dense = ow_dense_open(call, 0);
    double *used = ow_dense_take(&dense, 1, op.expert_count->numel);
    for (int64_t i = 0; !dense.lacks_memory && i < op.gate_idx->numel; i++) {
        const int64_t e = (int64_t)ow_get(op.gate_idx, i);
        const bool stays = e >= 0 && used[e]++ < ow_get(op.expert_count, e);
        ow_set(op.out_gate_idx, i, stays ? (double)e : -1);
    }
    return ow_dense_close(&dense);
}

opw_status ow_number_count_reference(const ow_call *call) {
    const ow_number_count op = ow_number_count_operands(call);
    for (int64_t e = 0; e < op.upper_range; e++)
        ow_set(op.out, e, 0);
    for (int64_t i = 0; i < op.numbers->numel; i++) {
        const int64_t e = ow_view_index(op.numbers, i);
        if (e >= 0 && e < op.upper_range)
            ow_set(op.out, e, ow_get(op.out, e) + 1);
    }
    return OPW_OK;
}

/* Exact for any int64, which ow_set is not. */
static void set_integer(const ow_view *view, int64_t index, int64_t value) {
    memcpy(ow_view_element(view, index), &value, opw_dtype_size(view->dtype));
}

opw_status ow_limit_by_capacity_reference(const ow_call *call) {
    const ow_limit_by_capacity op = ow_limit_by_capacity_operands(call);
    for (int64_t i = 0; i < op.out->numel; i++) {
        int64_t left = ow_view_index(op.capacity, i % op.n_expert);
        for (int64_t earlier = i - op.n_expert; earlier >= 0; earlier -= op.n_expert)
            left -= ow_view_index(op.out, earlier);
        set_integer(op.out, i, ow_max(ow_min(ow_view_index(op.expert_count, i), left), 0));
    }
    return OPW_OK;
}

opw_status ow_assign_pos_reference(const ow_call *call) {
    const ow_assign_pos op = ow_assign_pos_operands(call);
    int64_t listed = 0;
    for (int64_t e = 0; e < op.E; e++)
        for (int64_t i = 0; i < op.routes; i++)
            if (ow_view_index(op.x, i) == e)
                set_integer(op.out, listed++, i);
    while (listed < op.routes)
        set_integer(op.out, listed++, -1);
    return OPW_OK;
}

opw_status ow_random_routing_reference(const ow_call *call) {
    const ow_random_routing op = ow_random_routing_operands(call);
    for (int64_t i = 0; i < op.out->numel; i++) {
        const bool is_dropped = i % 2 && 2 * ow_get(op.topk_value, i) < ow_get(op.prob, i / 2);
        set_integer(op.out, i, is_dropped ? -1 : ow_view_index(op.topk_idx, i));
    }
    return OPW_OK;
}
