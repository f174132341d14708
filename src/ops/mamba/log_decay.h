/* Sums of the log-decays a within a chunk, and their gradients: the kernels of the ops in decay/,
 * which the scans call too. The floats are dense, and none is touched past `count`. */
#ifndef OW_OPS_MAMBA_LOG_DECAY_H
#define OW_OPS_MAMBA_LOG_DECAY_H

#include "simd/blocks.h"

/* The inputs of bwd_dadt_cumsum_fused. */
typedef struct ow_cumsum_terms {
    const float *ddA_cs, *ddA_cs_rev, *dA_cs, *dA_cs_rev;
} ow_cumsum_terms;

/* The inputs of bwd_dtrap_ddt. */
typedef struct ow_trap_terms {
    const float *trap, *dt, *dfactor, *dgamma;
    float dfactor_before; /* that of the token before the first */
} ow_trap_terms;

typedef struct ow_decay_kernels {
    /* Of one chunk: the sums of `a` up to each token, and after it. */
    void (*sums)(float *up_to, float *after, const float *a, int64_t count);
    /* segsum[i, j] = min(0, the sum of a over (j, i]) for [side, side], with a = 0 from `count` on.
     * Its rows need no alignment. */
    void (*segment_sums)(ow_floats segsum, const float *a, int64_t count, int64_t side);
    /* values = min(0, values) */
    void (*clamp)(float *values, int64_t count);
    /* terms *= exp(exponents) below the diagonal of [count, count]. The rows of the exponents need
     * no alignment. */
    void (*weigh)(ow_floats terms, ow_floats exponents, int64_t count);

    /* bwd_dadt_cumsum_fused on `count` tokens, in chunks of `chunk`. */
    void (*cumsum_backward)(float *da, ow_cumsum_terms terms, int64_t count, int64_t chunk);
    /* Of one chunk: da[t] += the sum of terms[i, j] over j < t <= i < rows, for t < count.
     * It overwrites `terms`. */
    void (*segsum_backward)(float *da, ow_floats terms, int64_t count, int64_t rows);
    /* bwd_dtrap_ddt on tokens of one sequence. */
    void (*trap_backward)(float *ddt, float *dtrap, ow_trap_terms terms, int64_t count);
} ow_decay_kernels;

OW_SIMD_DECLARE(ow_decay_kernels, ow_decay);

#endif
