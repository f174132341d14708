/* A tensor [..., columns] as the A of the float engine, and as the destination of its result. */
#ifndef OW_GEMM_FLOAT_ROWS_H
#define OW_GEMM_FLOAT_ROWS_H

#include "base/view.h"
#include "gemm/float/float.h"
#include "simd/convert.h"

/* Rows that are evenly spaced are read in place, and others gathered. */
ow_float_operand ow_float_rows(const ow_view *view);
ow_float_traits ow_float_rows_traits(const ow_view *view);

/* The sink of an epilogue that rounds the sums to the view's dtype. */
typedef struct ow_float_store {
    const ow_view *view;
    const ow_converter *convert;
} ow_float_store;

void ow_float_store_rows(const void *sink, ow_float_range block, float *sums, int64_t stride);

#endif
