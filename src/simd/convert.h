/* Spans of f32, bf16 or f16 at any stride, to and from dense f32. */
#ifndef OW_SIMD_CONVERT_H
#define OW_SIMD_CONVERT_H

#include "base/half.h"
#include "base/view.h"
#include "simd/dispatch.h"

/* Consecutive elements of a tensor. The stride is in bytes. */
typedef struct ow_span {
    char *data;
    opw_dtype dtype;
    int64_t stride;
} ow_span;

static inline ow_span ow_f32_span(float *data) {
    return (ow_span){(char *)data, OPW_FLOAT32, sizeof(float)};
}

static inline ow_span ow_span_from(ow_span span, int64_t first) {
    span.data += first * span.stride;
    return span;
}

/* Row `index` of a tensor [..., columns]. */
static inline ow_span ow_span_of(const ow_view *view, int64_t index) {
    return (ow_span){ow_view_row(view, index), view->dtype, ow_view_column_stride(view)};
}

static inline void ow_span_zero(ow_span span, int64_t count) {
    const int64_t size = ow_dtype_size(span.dtype), zero = 0;
    if (count && span.stride == size)
        memset(span.data, 0, (size_t)(count * size));
    else
        ow_copy_strided(span.data, span.stride, (const char *)&zero, 0, count, size);
}

/* Element `index` in row-major order. */
static inline float ow_element_f32(const ow_view *view, int64_t index) {
    return ow_load_f32(ow_view_element(view, index), view->dtype);
}

/* The terms of a weighted sum: spans of one dtype and stride, each with a factor. They are added in
 * one pass, since memory delivers several streams faster than one. */
typedef struct ow_terms {
    int count;
    opw_dtype dtype;
    int64_t stride;
    char *const *data;
    const float *factor;
    const uintptr_t *next; /* unless NULL, for each term a later span to prefetch */
} ow_terms;

/* A span goes in as its fields: copying a struct that was just written defeats store forwarding. */
typedef struct ow_converter {
    void (*widen)(float *to, const char *from, int64_t stride, opw_dtype dtype, int64_t count);
    void (*narrow)(char *to, int64_t stride, opw_dtype dtype, const float *from, int64_t count);
    /* to = start + the terms, one after another. `start` may be `to`, or NULL for zeros. */
    void (*sum)(const ow_span *to, float *start, const ow_terms *terms, int64_t count);
    float (*dot)(const ow_span *a, const ow_span *b, int64_t count);
    void (*add_wide)(double *to, const float *from, int64_t count); /* to += from */
} ow_converter;

OW_SIMD_DECLARE(ow_converter, ow_convert);

static inline void ow_widen(const ow_converter *convert, float *to, ow_span from, int64_t count) {
    convert->widen(to, from.data, from.stride, from.dtype, count);
}

static inline void ow_narrow(const ow_converter *convert, ow_span to, const float *from,
                             int64_t count) {
    convert->narrow(to.data, to.stride, to.dtype, from, count);
}

/* ow_narrow for one row of a block, whose rows are `row_stride` apart. It prefetches a later row:
 * they are too short and far apart for the hardware prefetcher. */
static inline void ow_narrow_row(const ow_converter *convert, ow_span to, int64_t row_stride,
                                 const float *from, int64_t count) {
    enum { ROWS_AHEAD = 8 };
    const int64_t bytes = to.stride == ow_dtype_size(to.dtype) ? count * to.stride : 0;
    ow_prefetch_span((uintptr_t)to.data + (uintptr_t)(ROWS_AHEAD * row_stride), bytes);
    ow_narrow(convert, to, from, count);
}

/* sums += factor * from */
static inline void ow_accumulate(const ow_converter *convert, float *sums, float factor,
                                 ow_span from, int64_t count) {
    const ow_span to = ow_f32_span(sums);
    convert->sum(&to, sums, &(ow_terms){1, from.dtype, from.stride, &from.data, &factor, NULL},
                 count);
}

static inline float ow_dot(const ow_converter *convert, ow_span a, ow_span b, int64_t count) {
    return convert->dot(&a, &b, count);
}

#endif
