/* The compressor's arithmetic outside the matrix products, on dense rows at any alignment. */
#ifndef OW_OPS_COMPRESSOR_KERNELS_H
#define OW_OPS_COMPRESSOR_KERNELS_H

#include "simd/dispatch.h"

/* Sums over slots are made of partial sums of this many. One long float32 sum would round small
 * terms away: by 0.4% at the longest window. */
enum { OW_SLOTS_IN_A_SUM = 1024 };

typedef struct ow_pooling {
    /* Over `slots` rows that are `stride` floats apart and padded to whole vectors: turns `gate`
     * into its softmax, and gives pooled = sum of gate * value. */
    void (*pool)(float *pooled, float *gate, const float *value, int64_t slots, int64_t stride,
                 int64_t count);

    /* pooled += score * value */
    void (*add_weighted)(float *pooled, const char *score, const char *value, int64_t count);

    /* to = grad * score, and times (value - pooled) unless `value` is NULL. */
    void (*slot_gradient)(float *to, const float *grad, const char *score, const char *value,
                          const float *pooled, int64_t count);
} ow_pooling;

OW_SIMD_DECLARE(ow_pooling, ow_pooling_kernels);

#endif
