/* Pieces of dV and dZ from what the forward pass saved. */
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

enum { OW_SLOT_COLUMNS = 128 };

/* Writes [token : token + count, column : column + columns] of the matrix [dV | dZ] in rows of
 * OW_SLOT_COLUMNS floats. */
void ow_slot_gradients(const ow_slot_source *source, float *to, int64_t token, int64_t count,
                       int64_t column, int64_t columns);

#endif
