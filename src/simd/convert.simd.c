#include "simd/convert.h"

#include "simd/strips.h"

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
    if (stride == ow_dtype_size(dtype)) {
        for (; dtype == OPW_BFLOAT16 && i + 2 * VF_LANES <= count; i += 2 * VF_LANES)
            vf_store_two_bf16(to + i * stride, vf_load(from + i, OPW_FLOAT32),
                              vf_load(from + i + VF_LANES, OPW_FLOAT32));
        for (; i + VF_LANES <= count; i += VF_LANES)
            vf_store(to + i * stride, dtype, vf_load(from + i, OPW_FLOAT32));
    }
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

/* `dense` is of the terms, and `dense_to` of the result; see simd/spans.h. */
OW_INLINE void sum_strip(ow_span to, opw_dtype dense_to, float *start, const ow_terms *terms,
                         opw_dtype dense, vf_strip strip) {
    const int64_t size = dense ? ow_dtype_size(dense) : 0;
    vf sum[VF_STRIP];
    OW_UNROLL
    for (int v = 0; v < strip.vectors; v++)
        sum[v] = start ? vf_float_in(start, strip, v) : vf_splat(0);
    for (int t = 0; t < terms->count; t++) {
        const ow_span term = {terms->data[t], terms->dtype, terms->stride};
        if (terms->next)
            ow_prefetch_span(terms->next[t] + (uintptr_t)(strip.first * size),
                             strip.vectors * VF_LANES * size);
        OW_UNROLL
        for (int v = 0; v < strip.vectors; v++)
            sum[v] += terms->factor[t] * vf_read_in(term, dense, strip, v);
    }
    vf_write_strip(to, dense_to, strip, sum);
}

OW_INLINE void sum_as(opw_dtype dense, ow_span to, float *start, ow_terms terms, int64_t count) {
    if (dense && to.dtype == OPW_FLOAT32)
        VF_FOR_STRIPS(strip, 0, count, sum_strip(to, OPW_FLOAT32, start, &terms, dense, strip));
    else
        VF_FOR_STRIPS(strip, 0, count, sum_strip(to, dense, start, &terms, dense, strip));
}

static void sum(const ow_span *to, float *start, const ow_terms *terms, int64_t count) {
    const bool is_dense = terms->stride == ow_dtype_size(terms->dtype) &&
                          to->stride == ow_dtype_size(to->dtype) &&
                          (to->dtype == terms->dtype || to->dtype == OPW_FLOAT32);
    switch (is_dense ? vf_build_for(terms->dtype) : 0) {
    case OPW_FLOAT32: sum_as(OPW_FLOAT32, *to, start, *terms, count); break;
    case OPW_BFLOAT16: sum_as(OPW_BFLOAT16, *to, start, *terms, count); break;
    case OPW_FLOAT16: sum_as(OPW_FLOAT16, *to, start, *terms, count); break;
    default: sum_as(0, *to, start, *terms, count); break;
    }
}

/* Up to a vector of any span. */
OW_INLINE vf load_any(ow_span span, int64_t first, int64_t end) {
    if (span.stride == ow_dtype_size(span.dtype))
        return vf_load_upto(span.data + first * span.stride, span.dtype, end - first);
    float lanes[VF_LANES] = {0};
    widen(lanes, span.data + first * span.stride, span.stride, span.dtype,
          ow_min(end - first, VF_LANES));
    return vf_load(lanes, OPW_FLOAT32);
}

/* Several accumulators hide the latency of the multiply-add. */
OW_INLINE float dot_as(ow_span a, ow_span b, int64_t count) {
    enum { ACCUMULATORS = 4, UNROLLED = ACCUMULATORS * VF_LANES };
    const int64_t a_size = ow_dtype_size(a.dtype), b_size = ow_dtype_size(b.dtype);
    const int64_t whole =
        a.stride == a_size && b.stride == b_size ? count / UNROLLED * UNROLLED : 0;
    vf sum[ACCUMULATORS] = {{0}};
    for (int64_t i = 0; i < whole; i += UNROLLED) {
        OW_UNROLL
        for (int c = 0; c < ACCUMULATORS; c++)
            sum[c] = vf_fma(vf_load(a.data + (i + c * VF_LANES) * a_size, a.dtype),
                            vf_load(b.data + (i + c * VF_LANES) * b_size, b.dtype), sum[c]);
    }
    for (int64_t i = whole; i < count; i += UNROLLED) {
        OW_UNROLL
        for (int c = 0; c < ACCUMULATORS; c++)
            if (i + c * VF_LANES < count)
                sum[c] = vf_fma(load_any(a, i + c * VF_LANES, count),
                                load_any(b, i + c * VF_LANES, count), sum[c]);
    }
    return vf_reduce_add((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

static float dot(const ow_span *a, const ow_span *b, int64_t count) {
    if (a->dtype == OPW_FLOAT32 && b->dtype == OPW_FLOAT32)
        return dot_as((ow_span){a->data, OPW_FLOAT32, a->stride},
                      (ow_span){b->data, OPW_FLOAT32, b->stride}, count);
    if (a->dtype == OPW_BFLOAT16 && b->dtype == OPW_BFLOAT16)
        return dot_as((ow_span){a->data, OPW_BFLOAT16, a->stride},
                      (ow_span){b->data, OPW_BFLOAT16, b->stride}, count);
    return dot_as(*a, *b, count);
}

static void add_wide(double *restrict to, const float *restrict from, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] += from[i];
}

const ow_converter OW_SIMD_NAME(ow_convert) = {widen, narrow, sum, dot, add_wide};
