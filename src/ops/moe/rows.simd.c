#include "ops/moe/rows.h"

#include "simd/simd.h"

/* ---- A vector of any run ---- */

static vf load_any(ow_run run, int64_t at, int64_t count) {
    char lanes[sizeof(vf)] = {0};
    const int64_t size = ow_dtype_size(run.dtype);
    ow_copy_strided(lanes, size, run.data + at * run.stride, run.stride,
                    ow_min(count - at, VF_LANES), size);
    return vf_load(lanes, run.dtype);
}

static void store_any(ow_run run, int64_t at, int64_t count, vf value) {
    char lanes[sizeof(vf)];
    const int64_t size = ow_dtype_size(run.dtype);
    vf_store(lanes, run.dtype, value);
    ow_copy_strided(run.data + at * run.stride, run.stride, lanes, size,
                    ow_min(count - at, VF_LANES), size);
}

/* ---- Whole vectors of a dense one. The compiler lifts the dtype tests out of the loops. ---- */

OW_INLINE int64_t dense_part(ow_run run, int64_t count) {
    return run.stride == ow_dtype_size(run.dtype) ? count / VF_LANES * VF_LANES : 0;
}

OW_INLINE vf load(ow_run run, int64_t at) {
    return vf_load(run.data + at * run.stride, run.dtype);
}

static void scale(ow_run to, float factor, ow_run from, int64_t count) {
    int64_t i = 0;
    for (const int64_t end = dense_part(to, dense_part(from, count)); i < end; i += VF_LANES)
        vf_store(to.data + i * to.stride, to.dtype, factor * load(from, i));
    for (; i < count; i += VF_LANES)
        store_any(to, i, count, factor * load_any(from, i, count));
}

static void add(float *sums, float factor, ow_run from, int64_t count) {
    int64_t i = 0;
    for (const int64_t end = dense_part(from, count); i < end; i += VF_LANES)
        vf_store(sums + i, OPW_FLOAT32, vf_load(sums + i, OPW_FLOAT32) + factor * load(from, i));
    for (; i < count; i += VF_LANES) {
        const vf before = vf_load_upto(sums + i, OPW_FLOAT32, count - i);
        vf_store_upto(sums + i, OPW_FLOAT32, before + factor * load_any(from, i, count), count - i);
    }
}

static float dot(ow_run a, ow_run b, int64_t count) {
    vf sum = vf_splat(0);
    int64_t i = 0;
    for (const int64_t end = dense_part(a, dense_part(b, count)); i < end; i += VF_LANES)
        sum = vf_fma(load(a, i), load(b, i), sum);
    for (; i < count; i += VF_LANES)
        sum = vf_fma(load_any(a, i, count), load_any(b, i, count), sum);
    return vf_reduce_add(sum);
}

const ow_row_kernels OW_SIMD_NAME(ow_moe_rows) = {scale, add, dot};
