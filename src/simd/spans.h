/* Vectors to and from spans of any dtype and stride, for a *.simd.c file.
 *
 * A kernel is built for each constant `dense`: the dtype of spans that are all dense, which leaves
 * one load or store, and 0 for any layout. `count` is in [1, VF_LANES]. */
#ifndef OW_SIMD_SPANS_H
#define OW_SIMD_SPANS_H

#include "simd/convert.h"
#include "simd/simd.h"

/* What takes many instructions stays out of line: half floats in plain C, and parts of a vector
 * without masks. */
#define OW_OUT_OF_LINE static __attribute__((noinline, unused))

#ifdef OW_SIMD_PORTABLE_H
enum { VF_INLINES_HALVES = 0 };
#else
enum { VF_INLINES_HALVES = 1 };
#endif

#ifdef OW_SIMD_HAS_MASKS
enum { VF_INLINES_PARTS = 1 };
#else
enum { VF_INLINES_PARTS = 0 };
#endif

/* The build of a kernel that serves spans that are dense in `dtype`. */
OW_INLINE opw_dtype vf_build_for(opw_dtype dtype) {
    return VF_INLINES_HALVES || dtype == OPW_FLOAT32 ? dtype : (opw_dtype)0;
}

OW_OUT_OF_LINE vf vf_gather(const char *from, int64_t stride, opw_dtype dtype, int64_t count) {
    const int64_t size = ow_dtype_size(dtype);
    if (stride == size)
        return vf_load_upto(from, dtype, count);
    if (stride == 2 * size && count == VF_LANES) /* the second load ends on the last element */
        return vf_permute_two(vf_load(from, dtype), vf_load(from + (VF_LANES - 1) * size, dtype),
                              2 * vi_lanes() - (vi_lanes() >= VF_LANES / 2));
    float lanes[VF_LANES] = {0};
    OW_SIMD_NAME(ow_convert).widen(lanes, from, stride, dtype, count);
    return vf_load(lanes, OPW_FLOAT32);
}

OW_OUT_OF_LINE void vf_scatter(char *to, int64_t stride, opw_dtype dtype, vf value, int64_t count) {
    if (stride == ow_dtype_size(dtype)) {
        vf_store_upto(to, dtype, value, count);
        return;
    }
    float lanes[VF_LANES];
    vf_store(lanes, OPW_FLOAT32, value);
    OW_SIMD_NAME(ow_convert).narrow(to, stride, dtype, lanes, count);
}

OW_INLINE char *ow_span_at(ow_span span, opw_dtype dense, int64_t i) {
    return span.data + i * (dense ? ow_dtype_size(dense) : span.stride);
}

/* Elements [i, i + count). The other lanes are 0. */
OW_INLINE vf vf_read(ow_span span, opw_dtype dense, int64_t i, int64_t count) {
    const char *from = ow_span_at(span, dense, i);
    if (dense && (VF_INLINES_PARTS || count == VF_LANES))
        return vf_load_upto(from, dense, count);
    if (!dense && count == VF_LANES && span.stride == ow_dtype_size(span.dtype) &&
        vf_build_for(span.dtype))
        return vf_load(from, VF_INLINES_HALVES ? span.dtype : OPW_FLOAT32);
    return vf_gather(from, span.stride, span.dtype, count);
}

OW_INLINE void vf_write(ow_span span, opw_dtype dense, int64_t i, int64_t count, vf value) {
    char *to = ow_span_at(span, dense, i);
    if (dense && (VF_INLINES_PARTS || count == VF_LANES))
        vf_store_upto(to, dense, value, count);
    else
        vf_scatter(to, span.stride, span.dtype, value, count);
}

/* What lies `lead` bytes past element i of a dense span. */
OW_INLINE void vf_prefetch(ow_span span, opw_dtype dense, int64_t i, int64_t lead) {
    if (dense)
        ow_prefetch((uintptr_t)ow_span_at(span, dense, i) + (uintptr_t)lead);
}

/* The nearest values of the span's dtype. */
OW_INLINE vf vf_rounded(vf value, ow_span span, opw_dtype dense) {
    char lanes[sizeof(vf)];
    const ow_span stage = {lanes, span.dtype, ow_dtype_size(span.dtype)};
    vf_write(stage, dense, 0, VF_LANES, value);
    return vf_read(stage, dense, 0, VF_LANES);
}

#endif
