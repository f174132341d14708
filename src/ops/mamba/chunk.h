/* What a worker holds in scratch while it processes one chunk of a scan. mamba3_step uses a chunk
 * of one token. A chunk's *rows* are its tokens times the R ranks, with the rank running fastest.
 * scan/kernel.h defines the symbols. */
#ifndef OW_OPS_MAMBA_CHUNK_H
#define OW_OPS_MAMBA_CHUNK_H

#include "gemm/prefetch.h"
#include "ops/mamba/call.h"

/* What passes from one chunk of a head to the next. */
typedef struct ow_head {
    int64_t index;
    ow_floats parameter[OW_PARAMETERS];
    ow_floats turns; /* theta / (2 pi); the backward pass has a row for the start of each chunk */

    /* Forward. */
    ow_floats state; /* M transposed: [N, P] */
    ow_floats last_k, last_v;

    /* Backward. */
    ow_floats checkpoints;         /* M at the start of each of the task's chunks */
    ow_floats dstate;              /* dM: [P, N] */
    ow_floats dstate_k, dstate_v;  /* of the final k and V, and in the end of the initial ones */
    ow_floats dtheta;              /* summed over the later tokens */
    float *dfactor, *dgamma, *ddt; /* Mamba-3: for each token of the segment */
    ow_floats deferred_dtheta;     /* likewise, if tasks share the segment; else NULL */
    double *sums;                  /* the parameters' gradients, for each section */
} ow_head;

/* One float for each row. Where a comment says so, one for each token. */
typedef struct ow_chunk_scalars {
    float *raw_dt, *dt, *trap; /* for each token */
    float *a, *factor, *gamma;
    float *up_to, *after;                   /* c and c_e - c */
    float *row_decay, *from_start, *to_end; /* exp(a), exp(c) and exp(c_e - c) */
    float *state_weight;                    /* to_end * factor */
    float *decay;                           /* exp(c_e), repeated for each row of a state */
    /* Backward. */
    float *da, *dfactor, *dgamma, *dfrom_start, *dto_end;
} ow_chunk_scalars;

typedef struct ow_chunk {
    const ow_scan *scan;
    int64_t max_tokens;
    int64_t group;
    ow_head *heads, *heads_end; /* of that group; they use the arrays below in turn */

    ow_segment segment;
    int64_t first, tokens, rows;
    ow_chunk_scalars scalar;
    ow_floats Q, K, V, Z;       /* as loaded */
    ow_floats q, k, v;          /* after bias, rotation and MIMO_V; without those, Q, K and V */
    ow_floats rates, cos, sin;  /* tanh(Angles), cos(theta) and sin(theta) */
    ow_floats scores, weighted; /* q k^T, and W times that */
    ow_floats y;
    ow_floats transposed, scaled; /* temporaries: an operand of the next product */
    ow_prefetch_queue ahead;

    /* Backward. dQ, dK and dscores_sum are summed over the heads. */
    ow_floats dQ, dK, dZ, dq, dk, dv, dy, dout, dtheta, dscores, dscores_sum;
    ow_floats da_terms; /* [i, j] adds to da[t] for j < t <= i */
    ow_floats dparameter[OW_PARAMETERS];
} ow_chunk;

/* Takes the arrays that scans and steps both need, for P values of each head. `k` and `scaled` get
 * `spare_rows` more. */
void ow_chunk_lay_out(ow_chunk *chunk, ow_arena *arena, int64_t P, int64_t spare_rows);

/* With room for a whole vector to be loaded from any element up to `count`. */
static inline float *ow_arena_scalars(ow_arena *arena, int64_t count) {
    return OW_ARENA_TAKE(arena, float, count + 2 * OW_LINE_FLOATS);
}

/* ---- A head's parameters are one array of floats, with rows padded to cache lines. ---- */

static inline int64_t ow_parameter_rows(const ow_scan *scan, ow_role role) {
    return !ow_scan_has(scan, role) ? 0 : role <= OW_MIMO_OUT ? scan->R : 1;
}

/* A parameter with one value for the head is repeated along its row. */
static inline int64_t ow_parameter_columns(const ow_scan *scan, int64_t P, ow_role role) {
    return role <= OW_K_BIAS ? scan->N : role <= OW_GAIN ? P : OW_LINE_FLOATS;
}

static inline int64_t ow_parameter_stride(const ow_scan *scan, int64_t P, ow_role role) {
    return ow_round_up(ow_parameter_columns(scan, P, role), OW_LINE_FLOATS);
}

/* For OW_PARAMETERS, the length of the array. */
int64_t ow_parameter_offset(const ow_scan *scan, int64_t P, ow_role role);

void ow_parameters_lay_out(ow_floats *parameter, ow_arena *arena, const ow_scan *scan, int64_t P);

#endif
