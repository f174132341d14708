/* The operands of any scan, of its gradient, or of mamba3_step, which is a scan of one token.
 *
 * Mamba-2 is the scan with Q = C, K = B and V = x, one rank, and no biases or angles. */
#ifndef OW_OPS_MAMBA_CALL_H
#define OW_OPS_MAMBA_CALL_H

#include "core/call.h"
#include "ops/mamba/field.h"
#include "sequence/packed.h"

/* What a tensor is to the scan, whatever its name in an op. Code relies on the order. */
typedef enum ow_role {
    /* The parameters of a head. */
    OW_Q_BIAS,
    OW_K_BIAS,
    OW_MIMO_V,
    OW_MIMO_Z,
    OW_MIMO_OUT,
    OW_SKIP, /* D */
    OW_GAIN, /* of the fused norm */
    OW_RATE, /* Mamba-2's A */
    OW_DT_BIAS,
    OW_PARAMETERS,
    /* By token. */
    OW_Q = OW_PARAMETERS,
    OW_K,
    OW_V,
    OW_Z,
    OW_DT,
    OW_ADT,
    OW_TRAP,
    OW_ANGLES,
    OW_OUT,
    /* By sequence: the initial states, then the final ones. */
    OW_FIRST_ANGLE,
    OW_FIRST_STATE,
    OW_FIRST_K,
    OW_FIRST_V,
    OW_LAST_ANGLE,
    OW_LAST_STATE,
    OW_LAST_K,
    OW_LAST_V,
    OW_EDGE_STATES, /* varlen_states */
    OW_ROLES
} ow_role;

typedef struct ow_scan {
    ow_field value[OW_ROLES], grad[OW_ROLES];
    ow_sequences sequences; /* with states of their own: rows, or Mamba-3's cu_seqlens */
    ow_sequences edges;     /* in a row: Mamba-2's cu_seqlens, which only selects states */
    const ow_view *seq_idx;
    const ow_view *state_rows; /* a step's state_batch_indices */
    int64_t b, S, R, H, G, P, N;
    int64_t pairs;  /* of components of q and k that rotate */
    int64_t active; /* sequences to process: all, or 0 if they have neither tokens nor states */
    bool is_mamba3, is_mimo, has_softplus, has_norm;
    bool trap_is_lambda; /* in a step: it has been through the sigmoid */
    float dt_min, dt_max;
    double eps;
} ow_scan;

/* The ranks of Q and V must have been checked. */
void ow_scan_of(ow_scan *scan, const ow_call *call);

/* The forward scan of `count` of each head's P values, from `first` on. No value depends on another
 * unless there is a norm. Only the first slice gives the final angles and keys. */
void ow_scan_slice(ow_scan *slice, const ow_scan *whole, int64_t first, int64_t count);

static inline int64_t ow_scan_group_heads(const ow_scan *scan) {
    return scan->G ? scan->H / scan->G : 0;
}

static inline bool ow_scan_has(const ow_scan *scan, ow_role role) {
    return scan->value[role].view != NULL;
}

static inline bool ow_scan_has_grad(const ow_scan *scan, ow_role role) {
    return scan->grad[role].view != NULL;
}

/* Edge i is the token at which sequence i of `varlen_states` starts, and the last edge is S.
 * Returns INT64_MAX past that, or without `varlen_states`. Without cu_seqlens, a row is one
 * sequence. */
static inline int64_t ow_scan_edge(const ow_scan *scan, int64_t edge) {
    if (!ow_scan_has(scan, OW_EDGE_STATES) || edge > scan->edges.count)
        return INT64_MAX;
    return ow_sequence_start(&scan->edges, edge);
}

/* Tokens [first, end) of row b, within which the state is never reset: a whole sequence, or the
 * tokens with one `seq_idx`. Only the first segment of a sequence takes the initial states, and
 * only the last gives the final ones. `sequence` is their row; in a step it is negative for no
 * state. */
typedef struct ow_segment {
    int64_t sequence, b, first, end;
    bool is_first, is_last;
} ow_segment;

ow_segment ow_scan_first_segment(const ow_scan *scan, int64_t sequence);
bool ow_scan_next_segment(const ow_scan *scan, ow_segment *segment);

#endif
