/* One token's streams, and the two things that hyper-connections do with them: weighted sums and
 * dot products. Rows are read and written where they lie. */
#ifndef OW_OPS_MHC_STREAMS_H
#define OW_OPS_MHC_STREAMS_H

#include "simd/blocks.h"
#include "simd/convert.h"

enum { OW_MAX_STREAMS = 16 };

/* The streams, and perhaps the row that enters or leaves the sublayer. */
typedef struct ow_streams {
    int count;
    ow_span row[OW_MAX_STREAMS + 1];
} ow_streams;

/* A token's matrix in a tensor [..., rows, columns]. */
static inline ow_block ow_matrix_of(const ow_view *view, int64_t token) {
    return (ow_block){view->data + ow_view_offset(view, view->rank - 2, token), view->dtype,
                      view->stride[view->rank - 2], view->stride[view->rank - 1]};
}

static inline ow_span ow_matrix_row(ow_block matrix, int64_t row) {
    return (ow_span){matrix.data + row * matrix.row_stride, matrix.dtype, matrix.column_stride};
}

/* Those of a token in `all` [..., n, C], and then its row of `one` [..., C]. Each may be NULL. */
static inline void ow_streams_find(ow_streams *streams, const ow_view *all, const ow_view *one,
                                   int64_t token) {
    streams->count = 0;
    if (all) {
        const ow_block matrix = ow_matrix_of(all, token);
        for (; streams->count < all->shape[all->rank - 2]; streams->count++)
            streams->row[streams->count] = ow_matrix_row(matrix, streams->count);
    }
    if (one)
        streams->row[streams->count++] = ow_span_of(one, token);
}

typedef struct ow_stream_kernels {
    /* out[i] = sum_j weights[i, j] * in[j]. The matrices of both kernels are dense. */
    void (*mix)(const ow_streams *out, const float *weights, const ow_streams *in, int64_t C);
    /* sums[i, j] = a[i] . b[j] */
    void (*dots)(float *sums, const ow_streams *a, const ow_streams *b, int64_t C);
} ow_stream_kernels;

OW_SIMD_DECLARE(ow_stream_kernels, ow_mhc_streams);

#endif
