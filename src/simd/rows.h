/* Arithmetic on rows of whole vectors, as ow_blocks loads them. For a *.simd.c file. */
#ifndef OW_SIMD_ROWS_H
#define OW_SIMD_ROWS_H

#include "simd/blocks.h"
#include "simd/math.h"

OW_INLINE int64_t vf_count(int64_t floats) {
    return (floats + VF_LANES - 1) / VF_LANES;
}

OW_INLINE vf *vf_row(ow_floats matrix, int64_t row) {
    return (vf *)ow_floats_row(matrix, row);
}

OW_INLINE void vf_load_block(ow_floats to, ow_block from, int64_t rows, int64_t columns) {
    OW_SIMD_NAME(ow_blocks).load(to, from, rows, columns);
}

OW_INLINE void vf_store_block(ow_block to, ow_floats from, int64_t rows, int64_t columns) {
    OW_SIMD_NAME(ow_blocks).store(to, from, rows, columns);
}

/* `from` is rows x columns. */
OW_INLINE void vf_transpose_block(ow_floats to, ow_floats from, int64_t rows, int64_t columns) {
    vf_load_block(to, ow_block_transposed(ow_block_of(from)), columns, rows);
}

OW_INLINE void vf_fill(vf *to, float value, int64_t vectors) {
    for (int64_t i = 0; i < vectors; i++)
        to[i] = vf_splat(value);
}

OW_INLINE void vf_clear_rows(ow_floats matrix, int64_t rows) {
    memset(matrix.data, 0, (size_t)(rows * matrix.stride) * sizeof(float));
}

/* to = a * factor */
OW_INLINE void vf_scale_row(vf *to, const vf *a, float factor, int64_t vectors) {
    for (int64_t i = 0; i < vectors; i++)
        to[i] = a[i] * factor;
}

/* to += a */
OW_INLINE void vf_add_row(vf *to, const vf *a, int64_t vectors) {
    for (int64_t i = 0; i < vectors; i++)
        to[i] += a[i];
}

/* to += a * factor */
OW_INLINE void vf_add_scaled(vf *to, const vf *a, float factor, int64_t vectors) {
    for (int64_t i = 0; i < vectors; i++)
        to[i] = vf_fma(a[i], vf_splat(factor), to[i]);
}

/* to = a * b */
OW_INLINE void vf_multiply_rows(vf *to, const vf *a, const vf *b, int64_t vectors) {
    for (int64_t i = 0; i < vectors; i++)
        to[i] = a[i] * b[i];
}

/* to += a * b */
OW_INLINE void vf_add_product(vf *to, const vf *a, const vf *b, int64_t vectors) {
    for (int64_t i = 0; i < vectors; i++)
        to[i] = vf_fma(a[i], b[i], to[i]);
}

OW_INLINE void vf_logistic_chains(vf *to, const vf *z, bool times_z, int count) {
    vf powers[VF_CHAINS];
    OW_UNROLL
    for (int i = 0; i < count; i++)
        powers[i] = -z[i];
    vf_exp_each(powers, count);
    OW_UNROLL
    for (int i = 0; i < count; i++)
        to[i] = (times_z ? z[i] : vf_splat(1)) / (1 + powers[i]);
}

/* to = sigmoid(z), or z * sigmoid(z). `to` may be `z`. */
OW_INLINE void vf_logistic_row(vf *to, const vf *z, bool times_z, int64_t vectors) {
    int64_t i = 0;
    for (; i + VF_CHAINS <= vectors; i += VF_CHAINS)
        vf_logistic_chains(to + i, z + i, times_z, VF_CHAINS);
    for (; i < vectors; i++)
        vf_logistic_chains(to + i, z + i, times_z, 1);
}

OW_INLINE void vf_sigmoid_row(vf *to, const vf *z, int64_t vectors) {
    vf_logistic_row(to, z, false, vectors);
}

OW_INLINE void vf_silu_row(vf *to, const vf *z, int64_t vectors) {
    vf_logistic_row(to, z, true, vectors);
}

/* The lanes of a dot product, not yet summed. */
OW_INLINE vf vf_dot_lanes(const vf *a, const vf *b, int64_t vectors) {
    vf even = vf_splat(0), odd = even;
    for (int64_t i = 0; i + 1 < vectors; i += 2) {
        even = vf_fma(a[i], b[i], even);
        odd = vf_fma(a[i + 1], b[i + 1], odd);
    }
    return vectors % 2 ? vf_fma(a[vectors - 1], b[vectors - 1], even + odd) : even + odd;
}

OW_INLINE float vf_dot(const vf *a, const vf *b, int64_t vectors) {
    return vf_reduce_add(vf_dot_lanes(a, b, vectors));
}

#endif
