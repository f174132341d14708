#include "ops/activation/prelu/kernel.h"

#include "simd/simd.h"

/* ---- Vectors of any float dtype. A `vf` also holds the bits of doubles. ---- */

OW_INLINE int64_t lanes_of(opw_dtype dtype) {
    return dtype == OPW_FLOAT64 ? VD_LANES : VF_LANES;
}

OW_INLINE vf load(const char *from, opw_dtype dtype, int64_t count) {
    return dtype == OPW_FLOAT64 ? vf_load_upto(from, OPW_FLOAT32, 2 * count)
                                : vf_load_upto(from, dtype, count);
}

OW_INLINE void store(char *to, opw_dtype dtype, vf value, int64_t count) {
    if (dtype == OPW_FLOAT64)
        vf_store_upto(to, OPW_FLOAT32, value, 2 * count);
    else
        vf_store_upto(to, dtype, value, count);
}

OW_INLINE vf splat(const char *from, opw_dtype dtype) {
    if (dtype != OPW_FLOAT64)
        return vf_splat(ow_load_f32(from, dtype));
    double value;
    memcpy(&value, from, sizeof value);
    return (vf)vd_splat(value);
}

/* ---- The loops ---- */

/* Compile-time constants that specialise the loops. */
typedef struct loop_variant {
    opw_dtype dtype;
    bool per_column, is_forward, writes, is_nontemporal, sums;
    bool prefetches; /* tested at run time */
} loop_variant;

OW_INLINE void prefetch(loop_variant loop, char *const *row, int64_t at) {
    ow_prefetch_near((uintptr_t)row[OW_PRELU_X] + (uintptr_t)at);
    if (!loop.is_forward)
        ow_prefetch_near((uintptr_t)row[OW_PRELU_VALUE] + (uintptr_t)at);
    if (loop.writes && !loop.is_nontemporal)
        ow_prefetch_near((uintptr_t)row[OW_PRELU_RESULT] + (uintptr_t)at);
}

/* `count` elements at byte `at` of a row. Where x is not positive, adds x * value to `sum`; the
 * product of two floats is exact in a double. */
OW_INLINE void rectify_vector(loop_variant loop, char *const *row, int64_t at, int64_t count,
                              vf slope, vd sum[2]) {
    const bool is_double = loop.dtype == OPW_FLOAT64;
    if (loop.prefetches)
        prefetch(loop, row, at + OW_NEAR_LEAD);
    const vf zero = vf_splat(0), x = load(row[OW_PRELU_X] + at, loop.dtype, count);
    const vf value = loop.is_forward ? x : load(row[OW_PRELU_VALUE] + at, loop.dtype, count);
    const vmask positive = is_double ? vd_greater((vd)x, (vd)zero) : vf_greater(x, zero);
    if (loop.writes) {
        const vf scaled = is_double ? (vf)((vd)slope * (vd)value) : slope * value;
        const vf result = vf_select(positive, value, scaled);
        if (loop.is_nontemporal && count == lanes_of(loop.dtype))
            vf_store_nontemporal(row[OW_PRELU_RESULT] + at, is_double ? OPW_FLOAT32 : loop.dtype,
                                 result);
        else
            store(row[OW_PRELU_RESULT] + at, loop.dtype, result, count);
    }
    const vf left = vf_select(positive, zero, x), right = vf_select(positive, zero, value);
    if (loop.sums && is_double) {
        sum[0] += (vd)left * (vd)right;
    } else if (loop.sums) {
        sum[0] += vd_widen(left, 0) * vd_widen(right, 0);
        sum[1] += vd_widen(left, 1) * vd_widen(right, 1);
    }
}

OW_INLINE void rectify_columns(loop_variant loop, char *const *row, int64_t column, int64_t count) {
    const int64_t at = column * ow_dtype_size(loop.dtype);
    vd terms[2] = {{0}};
    rectify_vector(loop, row, at, count, load(row[OW_PRELU_SLOPE] + at, loop.dtype, count), terms);
    OW_UNROLL
    for (int half = 0; half < 2; half++)
        if (loop.sums && count > half * VD_LANES) {
            char *sum = row[OW_PRELU_SUM] + (column + half * VD_LANES) * (int64_t)sizeof(double);
            const int64_t left = count - half * VD_LANES;
            store(sum, OPW_FLOAT64, (vf)((vd)load(sum, OPW_FLOAT64, left) + terms[half]), left);
        }
}

OW_INLINE void rectify_row(loop_variant loop, char *const *row, int64_t columns) {
    const int64_t lanes = lanes_of(loop.dtype), size = ow_dtype_size(loop.dtype);
    int64_t c = 0;
    if (loop.per_column) {
        for (; c + lanes <= columns; c += lanes)
            rectify_columns(loop, row, c, lanes);
        if (c < columns)
            rectify_columns(loop, row, c, columns - c);
        return;
    }
    const vf slope = splat(row[OW_PRELU_SLOPE], loop.dtype);
    vd sum[2] = {{0}};
    for (; c + lanes <= columns; c += lanes)
        rectify_vector(loop, row, c * size, lanes, slope, sum);
    if (c < columns)
        rectify_vector(loop, row, c * size, columns - c, slope, sum);
    if (loop.sums)
        *(double *)row[OW_PRELU_SUM] += vd_reduce_add(sum[0] + sum[1]);
}

OW_INLINE void rectify_rows(loop_variant loop, const ow_prelu_plane *given) {
    const ow_prelu_plane plane = *given;
    loop.prefetches = plane.prefetches;
    for (int64_t r = 0; r < plane.rows; r++) {
        char *row[OW_PRELU_OPERANDS] = {NULL};
        OW_UNROLL
        for (int i = 0; i < OW_PRELU_OPERANDS; i++)
            if ((i != OW_PRELU_RESULT || loop.writes) && (i != OW_PRELU_SUM || loop.sums))
                row[i] = plane.data[i] + r * plane.row_stride[i];
        rectify_row(loop, row, plane.columns);
    }
}

OW_INLINE void select_stores(loop_variant loop, const ow_prelu_plane *plane) {
    loop.writes = true;
    if (!plane->is_nontemporal) {
        rectify_rows(loop, plane);
        return;
    }
    loop.is_nontemporal = true;
    rectify_rows(loop, plane);
    vf_fence_nontemporal();
}

OW_INLINE void select_outputs(opw_dtype dtype, bool per_column, const ow_prelu_plane *plane) {
    if (!plane->data[OW_PRELU_RESULT])
        rectify_rows((loop_variant){dtype, per_column, .sums = true}, plane);
    else if (plane->data[OW_PRELU_SUM])
        select_stores((loop_variant){dtype, per_column, .sums = true}, plane);
    else if (plane->is_forward)
        select_stores((loop_variant){dtype, per_column, .is_forward = true}, plane);
    else
        select_stores((loop_variant){dtype, .per_column = per_column}, plane);
}

OW_INLINE void select_slopes(opw_dtype dtype, const ow_prelu_plane *plane) {
    if (plane->slope_per_column)
        select_outputs(dtype, true, plane);
    else
        select_outputs(dtype, false, plane);
}

static void rectify(const ow_prelu_plane *plane) {
    switch (plane->dtype) {
    case OPW_FLOAT64: select_slopes(OPW_FLOAT64, plane); break;
    case OPW_BFLOAT16: select_slopes(OPW_BFLOAT16, plane); break;
    case OPW_FLOAT16: select_slopes(OPW_FLOAT16, plane); break;
    default: select_slopes(OPW_FLOAT32, plane); break;
    }
}

const ow_prelu_kernels OW_SIMD_NAME(ow_prelu_planes) = {rectify};
