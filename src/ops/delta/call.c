#include "ops/delta/call.h"

#include <math.h>

#include "generated/delta.h"

static ow_delta_tensors tensors_of(const ow_call *call,
                                   const ow_view *(*find)(const ow_call *call, int name)) {
    const ow_view *in_place = find(call, OW_DELTA_state);
    return (ow_delta_tensors){
        .q = find(call, OW_DELTA_q),
        .k = find(call, OW_DELTA_k),
        .v = find(call, OW_DELTA_v),
        .g = find(call, OW_DELTA_g),
        .beta = find(call, OW_DELTA_beta),
        .A_log = find(call, OW_DELTA_A_log),
        .dt_bias = find(call, OW_DELTA_dt_bias),
        .o = find(call, OW_DELTA_o),
        .first_state = in_place ? in_place : find(call, OW_DELTA_initial_state),
        .last_state = in_place ? in_place : find(call, OW_DELTA_final_state),
    };
}

static bool is_set(const ow_call *call, int flag) {
    return ow_named_attr(call, flag).integer != 0;
}

ow_delta ow_delta_of(const ow_call *call) {
    const ow_delta_tensors value = tensors_of(call, ow_named_tensor);
    OW_ASSUME(value.q && value.v);
    const int64_t *keys = value.q->shape, *values = value.v->shape;
    const double scale = ow_named_attr(call, OW_DELTA_scale).real;
    const double beta_range = is_set(call, OW_DELTA_allow_neg_eigval) ? 2 : 1;
    return (ow_delta){
        .value = value,
        .grad = tensors_of(call, ow_named_gradient),
        .gk = ow_named_tensor(call, OW_DELTA_gk),
        .gv = ow_named_tensor(call, OW_DELTA_gv),
        .state_rows = ow_named_tensor(call, OW_DELTA_state_batch_indices),
        .sequences = ow_sequences_of(ow_named_tensor(call, OW_DELTA_cu_seqlens), keys[0], keys[1]),
        .b = keys[0],
        .T = keys[1],
        .H = keys[2],
        .HV = values[2],
        .K = keys[3],
        .V = values[3],
        .scale = scale != 0 ? scale : 1 / sqrt((double)ow_max(keys[3], 1)),
        .lower_bound = ow_named_attr(call, OW_DELTA_lower_bound).real,
        .beta_range = is_set(call, OW_DELTA_use_beta_sigmoid_in_kernel) ? beta_range : 0,
        .normalises = is_set(call, OW_DELTA_use_qk_l2norm_in_kernel),
        .fuses_gate = is_set(call, OW_DELTA_use_gate_in_kernel),
        .is_v_first = is_set(call, OW_DELTA_state_v_first),
    };
}

static bool has_elements(const ow_view *view) {
    return view && view->numel > 0;
}

int64_t ow_delta_heads(const ow_delta *op) {
    const bool has_work = has_elements(op->value.v) ||
                          has_elements(op->grad.o ? op->value.beta : NULL) ||
                          has_elements(op->value.last_state) || has_elements(op->grad.first_state);
    return has_work ? op->sequences.count * op->HV : 0;
}
