/* A router's logits as scores, in place. The floats have room for a whole vector past the last. */
#ifndef OW_OPS_MOE_GATE_KERNEL_H
#define OW_OPS_MOE_GATE_KERNEL_H

#include "simd/dispatch.h"

enum { OW_SCORES_PADDING = 16 };

typedef struct ow_scorer {
    /* Returns logsumexp. */
    float (*softmax)(float *logits, int64_t count);
    void (*sigmoid)(float *logits, int64_t count);
    /* A number that at least k of the values reach, and few more. NaN counts as infinity. */
    float (*threshold)(const float *values, int64_t count, int64_t k);
} ow_scorer;

OW_SIMD_DECLARE(ow_scorer, ow_moe_scores);

#endif
