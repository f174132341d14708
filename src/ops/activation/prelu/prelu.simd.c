#include "ops/activation/prelu/prelu_kernel.h"

#include "simd/simd.h"

/* ---- Vectors of any float dtype. Doubles travel in a `vf` as bits. ---- */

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

/* ---- The op ---- */

/* What a tile does, as constants. */
typedef struct variant {
    opw_dtype dtype;
    bool per_column, is_forward, writes, streams, sums;
    bool prefetches; /* the tile's, so no constant */
} variant;

OW_INLINE void prefetch(variant how, char *const *row, int64_t at) {
    ow_prefetch_near((uintptr_t)row[OW_PRELU_X] + (uintptr_t)at);
    if (!how.is_forward)
        ow_prefetch_near((uintptr_t)row[OW_PRELU_VALUE] + (uintptr_t)at);
    if (how.writes && !how.streams)
        ow_prefetch_near((uintptr_t)row[OW_PRELU_RESULT] + (uintptr_t)at);
}

/* `count` elements at byte `at` of a row. Adds their terms to `sum`; products of floats are exact
 * as doubles. */
OW_INLINE void step(variant how, char *const *row, int64_t at, int64_t count, vf slope, vd sum[2]) {
    const bool is_double = how.dtype == OPW_FLOAT64;
    if (how.prefetches)
        prefetch(how, row, at + OW_NEAR_LEAD);
    const vf zero = vf_splat(0), x = load(row[OW_PRELU_X] + at, how.dtype, count);
    const vf value = how.is_forward ? x : load(row[OW_PRELU_VALUE] + at, how.dtype, count);
    const vmask positive = is_double ? vd_greater((vd)x, (vd)zero) : vf_greater(x, zero);
    if (how.writes) {
        const vf scaled = is_double ? (vf)((vd)slope * (vd)value) : slope * value;
        const vf result = vf_select(positive, value, scaled);
        if (how.streams && count == lanes_of(how.dtype))
            vf_store_nontemporal(row[OW_PRELU_RESULT] + at, is_double ? OPW_FLOAT32 : how.dtype,
                                 result);
        else
            store(row[OW_PRELU_RESULT] + at, how.dtype, result, count);
    }
    const vf left = vf_select(positive, zero, x), right = vf_select(positive, zero, value);
    if (how.sums && is_double) {
        sum[0] += (vd)left * (vd)right;
    } else if (how.sums) {
        sum[0] += vd_widen(left, 0) * vd_widen(right, 0);
        sum[1] += vd_widen(left, 1) * vd_widen(right, 1);
    }
}

OW_INLINE void column_step(variant how, char *const *row, int64_t column, int64_t count) {
    const int64_t at = column * ow_dtype_size(how.dtype);
    vd terms[2] = {{0}};
    step(how, row, at, count, load(row[OW_PRELU_SLOPE] + at, how.dtype, count), terms);
    OW_UNROLL
    for (int half = 0; half < 2; half++)
        if (how.sums && count > half * VD_LANES) {
            char *sum = row[OW_PRELU_SUM] + (column + half * VD_LANES) * (int64_t)sizeof(double);
            const int64_t left = count - half * VD_LANES;
            store(sum, OPW_FLOAT64, (vf)((vd)load(sum, OPW_FLOAT64, left) + terms[half]), left);
        }
}

OW_INLINE void run_row(variant how, char *const *row, int64_t columns) {
    const int64_t lanes = lanes_of(how.dtype), size = ow_dtype_size(how.dtype);
    int64_t c = 0;
    if (how.per_column) {
        for (; c + lanes <= columns; c += lanes)
            column_step(how, row, c, lanes);
        if (c < columns)
            column_step(how, row, c, columns - c);
        return;
    }
    const vf slope = splat(row[OW_PRELU_SLOPE], how.dtype);
    vd sum[2] = {{0}};
    for (; c + lanes <= columns; c += lanes)
        step(how, row, c * size, lanes, slope, sum);
    if (c < columns)
        step(how, row, c * size, columns - c, slope, sum);
    if (how.sums)
        *(double *)row[OW_PRELU_SUM] += vd_reduce_add(sum[0] + sum[1]);
}

OW_INLINE void run_variant(variant how, const ow_prelu_tile *given) {
    const ow_prelu_tile tile = *given;
    how.prefetches = tile.prefetches;
    for (int64_t r = 0; r < tile.rows; r++) {
        char *row[OW_PRELU_OPERANDS] = {NULL};
        OW_UNROLL
        for (int i = 0; i < OW_PRELU_OPERANDS; i++)
            if ((i != OW_PRELU_RESULT || how.writes) && (i != OW_PRELU_SUM || how.sums))
                row[i] = tile.data[i] + r * tile.row_stride[i];
        run_row(how, row, tile.columns);
    }
}

OW_INLINE void run_writing(variant how, const ow_prelu_tile *tile) {
    how.writes = true;
    if (!tile->streams) {
        run_variant(how, tile);
        return;
    }
    how.streams = true;
    run_variant(how, tile);
    vf_fence_nontemporal();
}

OW_INLINE void run_outputs(opw_dtype dtype, bool per_column, const ow_prelu_tile *tile) {
    if (!tile->data[OW_PRELU_RESULT])
        run_variant((variant){dtype, per_column, .sums = true}, tile);
    else if (tile->data[OW_PRELU_SUM])
        run_writing((variant){dtype, per_column, .sums = true}, tile);
    else if (tile->is_forward)
        run_writing((variant){dtype, per_column, .is_forward = true}, tile);
    else
        run_writing((variant){dtype, .per_column = per_column}, tile);
}

OW_INLINE void run_dtype(opw_dtype dtype, const ow_prelu_tile *tile) {
    if (tile->slope_per_column)
        run_outputs(dtype, true, tile);
    else
        run_outputs(dtype, false, tile);
}

static void run_tile(const ow_prelu_tile *tile) {
    switch (tile->dtype) {
    case OPW_FLOAT64: run_dtype(OPW_FLOAT64, tile); break;
    case OPW_BFLOAT16: run_dtype(OPW_BFLOAT16, tile); break;
    case OPW_FLOAT16: run_dtype(OPW_FLOAT16, tile); break;
    default: run_dtype(OPW_FLOAT32, tile); break;
    }
}

const ow_prelu_kernel OW_SIMD_NAME(ow_prelu_tiles) = {run_tile};
