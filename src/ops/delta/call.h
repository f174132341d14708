/* Any op of the delta rule, forward or backward, as one struct. */
#ifndef OW_OPS_DELTA_CALL_H
#define OW_OPS_DELTA_CALL_H

#include "core/call.h"
#include "sequence/packed.h"
#include "sequence/state_rows.h"

/* Added to the sum of squares in the l2 norm. */
#define OW_DELTA_NORM_EPS 1e-6

/* What is absent is NULL. */
typedef struct ow_delta_tensors {
    const ow_view *q, *k, *v, *g, *beta, *A_log, *dt_bias, *o;
    const ow_view *first_state, *last_state; /* the same view in `delta_rule_update` */
} ow_delta_tensors;

typedef struct ow_delta {
    ow_delta_tensors value, grad;
    const ow_view *gk, *gv, *state_rows;
    ow_sequences sequences;
    int64_t b, T, H, HV, K, V;
    double scale, lower_bound;
    double beta_range; /* beta is this times a sigmoid; 0 if it is given as it is */
    bool normalises, fuses_gate, is_v_first;
} ow_delta;

ow_delta ow_delta_of(const ow_call *call);

/* Whether g or beta has a value for each channel, and not just for each head. */
static inline bool ow_delta_has_channels(const ow_view *gate) {
    return gate && gate->rank == 4;
}

/* The values of g and of dt_bias for one token and head. */
static inline int64_t ow_delta_gate_width(const ow_delta *op) {
    return ow_delta_has_channels(op->value.g) ? op->K : 1;
}

/* The pairs of a sequence and a value head. It is 0 if no tensor of tokens or states has elements,
 * since the sizes of empty tensors may be huge. */
int64_t ow_delta_heads(const ow_delta *op);

#endif
