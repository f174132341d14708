/* The one-token steps. Each reads and writes every element of the state once, so memory bandwidth
 * bounds them. */
#ifndef OW_OPS_MAMBA_STEP_KERNEL_H
#define OW_OPS_MAMBA_STEP_KERNEL_H

#include "ops/mamba/chunk.h"

/* A call of selective_state_update. */
typedef struct ow_update {
    ow_field state, x, dt, A, B, C, D, z, dt_bias, out;
    const ow_view *state_rows;
    int64_t b, H, G, P, N;
    bool has_softplus;
} ow_update;

/* Some rows of one head's state. */
typedef struct ow_update_task {
    const ow_update *op;
    int64_t b, head, first, rows;
    ow_floats x, dt, y; /* a float for each row */
    ow_floats other;    /* the same, for dt_bias, D and z in turn */
    ow_floats weights;  /* the same: Delta * x */
    ow_floats A;        /* the same, or a row for each if it varies along N */
    ow_floats B, C;
    ow_floats
        stage; /* for a state that cannot be updated where it lies: a row, or all if A varies */
} ow_update_task;

/* A call of mamba3_rotate, with q and k as two of these. */
typedef struct ow_rotated {
    ow_field in, bias, out;
} ow_rotated;

typedef struct ow_rotate {
    ow_rotated q, k;
    ow_field last_theta, rates, dt, theta;
    int64_t b, R, H, N, pairs;
    bool is_conjugate, is_pairwise;
} ow_rotate;

/* One head of one token. */
typedef struct ow_rotate_task {
    const ow_rotate *op;
    int64_t b, head;
    ow_floats theta, cos, sin; /* a float for each pair */
    ow_floats row, bias;       /* of one rank */
} ow_rotate_task;

typedef struct ow_step_kernels {
    void (*update)(const ow_update_task *task);
    /* For the chunk's first head. */
    void (*mamba3)(ow_chunk *chunk);
    void (*rotate)(const ow_rotate_task *task);
} ow_step_kernels;

OW_SIMD_DECLARE(ow_step_kernels, ow_step);

/* Whether each element of the state has its own decay. */
static inline bool ow_update_decays_vary(const ow_update *op) {
    return op->A.c != 0 && op->N != 1;
}

#endif
