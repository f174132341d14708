/* The one-token steps. Each reads and writes a state once, and memory bounds it. */
#ifndef OW_OPS_MAMBA_STEP_KERNEL_H
#define OW_OPS_MAMBA_STEP_KERNEL_H

#include "ops/mamba/scan/kernel.h"

/* A call of selective_state_update. */
typedef struct ow_update {
    ow_field state, x, dt, A, B, C, D, z, dt_bias, out;
    const ow_view *state_rows;
    int64_t b, H, G, P, N;
    bool has_softplus;
} ow_update;

/* Some rows of one head's state. */
typedef struct ow_update_work {
    const ow_update *op;
    int64_t b, head, first, rows;
    ow_floats x, dt, other, y; /* a number for each row */
    ow_floats decays;          /* the same, or a row for each if A varies along N */
    ow_floats B, C, stage;
} ow_update_work;

typedef struct ow_step_kernels {
    void (*update)(const ow_update_work *work);
    /* The first head of the work, on its span. */
    void (*mamba3)(ow_scan_work *work);
} ow_step_kernels;

OW_SIMD_DECLARE(ow_step_kernels, ow_step);

/* Whether each element of the state has its own decay. */
static inline bool ow_update_decays_vary(const ow_update *op) {
    return op->A.c != 0 && op->N != 1;
}

#endif
