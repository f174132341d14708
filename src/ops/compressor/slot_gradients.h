/* Computes pieces of G = [dV | dZ] from the scores P and values K that the forward op saved. */
#ifndef OW_OPS_COMPRESSOR_SLOT_GRADIENTS_H
#define OW_OPS_COMPRESSOR_SLOT_GRADIENTS_H

#include "ops/compressor/kernel.h"
#include "ops/compressor/tokens.h"
#include "simd/convert.h"

typedef struct ow_slot_source {
    const ow_view *grad, *score, *value; /* d_cmp_kv, P and K */
    ow_tokens tokens;                    /* those in emitted windows */
    const ow_converter *convert;
    const ow_pooling *kernels;
    float *pooled; /* NULL, or [rows, D] that ow_pool_saved has filled */
} ow_slot_source;

/* The widest piece. */
enum { OW_SLOT_COLUMNS = 128 };

/* The sums over the slots of P * K, for up to OW_SLOT_COLUMNS channels of a row of the results. */
void ow_pool_saved(const ow_slot_source *source, float *pooled, int64_t row, int64_t channel,
                   int64_t channels);

/* Writes [token : token + count, column : column + columns] of the matrix [dV | dZ] in rows of
 * OW_SLOT_COLUMNS floats. */
void ow_slot_gradients(const ow_slot_source *source, float *to, int64_t token, int64_t count,
                       int64_t column, int64_t columns);

#endif
