/* int8 weights, quantizing and exact products, for the references of all ops that have them. */
#ifndef OW_REFERENCE_INT8_H
#define OW_REFERENCE_INT8_H

#include "base/element.h"
#include "reference/dense.h"

/* A double holds the product of two floats exactly, and rounding a double's sum or quotient to f32
 * gives what f32 arithmetic would. */
static inline double ow_reference_f32(double value) {
    return ow_round_to(OPW_FLOAT32, value);
}

#ifdef __aarch64__
enum { OW_REFERENCE_PACKED_OFFSET = 0 };
#else
enum { OW_REFERENCE_PACKED_OFFSET = 128 };
#endif

/* The byte of a packed tensor that holds b[k, j] plus that offset. */
uint8_t *ow_reference_packed_byte(const ow_view *packed, int64_t k, int64_t j);

/* b[k, j] of plain or packed weights. */
int ow_reference_weight(const ow_view *b, int64_t k, int64_t j);

/* Weights become doubles this many k at a time. */
enum { OW_REFERENCE_SLAB = 512 };

/* c [m, n] += a [m, k] . b over k in [first, end), for weights b [k, n], or with `transposes`
 * [n, k]. `slab` has n x OW_REFERENCE_SLAB doubles. Sums of codes are exact. */
void ow_reference_add_product(const ow_dense *dense, double *c, const double *a, const ow_view *b,
                              bool transposes, double *slab, int64_t m, int64_t n, int64_t k,
                              int64_t first, int64_t end);

/* Replaces the values of a row by their codes. Returns their largest magnitude, or NaN. */
double ow_reference_quantize(double *row, int64_t length);

/* The product of `quant_matmul` up to its bias, on arrays of doubles that serve many calls. */
typedef struct ow_reference_int8 {
    const ow_dense *dense;
    int64_t n, k;
    int64_t block_size, blocks; /* both 0 for a scale per token alone */
    double *a_scale, *a_block_scale;
    double *block_sums, *slab;
} ow_reference_int8;

ow_reference_int8 ow_reference_int8_for(ow_dense *dense, int64_t most_rows, int64_t n, int64_t k,
                                        int64_t block_size);

/* Replaces the values of `a` [m, k] by their codes, and sets the product's scales. */
void ow_reference_quantize_rows(const ow_reference_int8 *product, double *a, int64_t m);

/* out [m, n] = the exact sums of codes a [m, k] times plain or packed weights b [k, n], or with
 * blocks their total. `b_scale` and `a_scale` are left to the caller. */
void ow_reference_sum_int8(const ow_reference_int8 *product, double *out, const double *a,
                           const ow_view *b, int64_t m);

#endif
