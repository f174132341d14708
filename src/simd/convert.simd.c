#include "simd/convert.h"

#include "simd/simd.h"

OW_INLINE void widen_as(opw_dtype dtype, float *to, const char *from, int64_t stride,
                        int64_t count) {
    int64_t i = 0;
    if (stride == ow_dtype_size(dtype))
        for (; i + VF_LANES <= count; i += VF_LANES)
            vf_store(to + i, OPW_FLOAT32, vf_load(from + i * stride, dtype));
    for (; i < count; i++)
        to[i] = ow_load_f32(from + i * stride, dtype);
}

OW_INLINE void narrow_as(opw_dtype dtype, char *to, int64_t stride, const float *from,
                         int64_t count) {
    int64_t i = 0;
    if (stride == ow_dtype_size(dtype))
        for (; i + VF_LANES <= count; i += VF_LANES)
            vf_store(to + i * stride, dtype, vf_load(from + i, OPW_FLOAT32));
    for (; i < count; i++)
        ow_store_f32(to + i * stride, dtype, from[i]);
}

static void widen(float *to, const char *from, int64_t stride, opw_dtype dtype, int64_t count) {
    switch (dtype) {
    case OPW_BFLOAT16: widen_as(OPW_BFLOAT16, to, from, stride, count); break;
    case OPW_FLOAT16: widen_as(OPW_FLOAT16, to, from, stride, count); break;
    default: widen_as(OPW_FLOAT32, to, from, stride, count); break;
    }
}

static void narrow(char *to, int64_t stride, opw_dtype dtype, const float *from, int64_t count) {
    switch (dtype) {
    case OPW_BFLOAT16: narrow_as(OPW_BFLOAT16, to, stride, from, count); break;
    case OPW_FLOAT16: narrow_as(OPW_FLOAT16, to, stride, from, count); break;
    default: narrow_as(OPW_FLOAT32, to, stride, from, count); break;
    }
}

static void add_wide(double *restrict to, const float *restrict from, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] += from[i];
}

const ow_converter OW_SIMD_NAME(ow_convert) = {widen, narrow, add_wide};
