/* Turns a token's logits into scores, in place. */
#ifndef OW_OPS_MOE_GATE_KERNEL_H
#define OW_OPS_MOE_GATE_KERNEL_H

#include "simd/dispatch.h"

/* The scorings write up to this many floats, the widest vector, past the last logit. */
enum { OW_SCORES_PADDING = 16 };

typedef struct ow_scorer {
    /* Returns logsumexp. */
    float (*softmax)(float *logits, int64_t count);
    void (*sigmoid)(float *logits, int64_t count);
    void (*sqrt_softplus)(float *logits, int64_t count);
    /* A lower bound, usually tight, of the k-th largest value. NaN counts as infinity. */
    float (*threshold)(const float *values, int64_t count, int64_t k);
} ow_scorer;

OW_SIMD_DECLARE(ow_scorer, ow_moe_scores);

#endif
