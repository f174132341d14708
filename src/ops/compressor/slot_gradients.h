/* dV and dZ, made where and when a product needs them, so that they are never stored whole. */
#ifndef OW_OPS_COMPRESSOR_SLOT_GRADIENTS_H
#define OW_OPS_COMPRESSOR_SLOT_GRADIENTS_H

#include "ops/compressor/batch.h"
#include "ops/compressor/kernels.h"
#include "simd/convert.h"

typedef struct ow_slot_source {
    const ow_view *grad, *score, *value;
    ow_tokens tokens; /* those in emitted windows */
    const ow_converter *convert;
    const ow_pooling *kernels;
} ow_slot_source;

/* Writes [token : token + count, column : column + columns] of the matrix [dV | dZ] as `dtype`,
 * rows `pitch` bytes apart. */
void ow_slot_gradients(const ow_slot_source *source, char *to, int64_t pitch, opw_dtype dtype,
                       int64_t token, int64_t count, int64_t column, int64_t columns);

#endif
