/* What references work with: arrays of doubles, threads, and one matrix product. No kernel uses
 * this. Results do not depend on the thread count or the ISA.
 *
 * A reference opens an ow_dense, takes all its memory, and writes only if none is lacking. */
#ifndef OW_REFERENCE_DENSE_H
#define OW_REFERENCE_DENSE_H

#include "core/call.h"
#include "machine/parallel.h"

typedef struct ow_dense {
    const ow_call *call;
    ow_team team;
    bool lacks_memory;
    int block_count;
    void *block[24];
} ow_dense;

/* Each thread gets `scratch` doubles. Products need OW_DENSE_PRODUCTS. */
ow_dense ow_dense_open(const ow_call *call, int64_t scratch);
enum { OW_DENSE_PRODUCTS = 1 << 16 };

/* rows x columns zeros, which last until the close. */
double *ow_dense_take(ow_dense *dense, int64_t rows, int64_t columns);

/* Fails if memory was lacking. */
opw_status ow_dense_close(ow_dense *dense);

/* ---- Loops ---- */

typedef void ow_dense_body(const void *job, int64_t item, double *scratch);

/* Items [0, count) in any order and on any thread; nothing if memory is lacking. `share` is how
 * much of the call's work that is, for its progress. */
void ow_dense_for(const ow_dense *dense, int64_t count, double share, ow_dense_body *body,
                  const void *job);

/* A whole reference that is one such loop. */
opw_status ow_dense_each(const ow_call *call, int64_t count, int64_t scratch, ow_dense_body *body,
                         const void *job);

/* Elements [first, first + count) of a view, in row-major order. An absent view reads as zeros
 * and takes no writes; NULL values are zeros. */
double *ow_dense_read(const ow_dense *dense, double *values, const ow_view *view, int64_t first,
                      int64_t count);
void ow_dense_write(const ow_dense *dense, const ow_view *view, int64_t first, int64_t count,
                    const double *values);

/* Runs `body` on a copy of the call whose outputs are doubles that start as zero, so that it can
 * add to them. Then rounds them into the real outputs. */
opw_status ow_dense_accumulate(const ow_call *call, opw_status (*body)(const ow_call *call));

/* ---- The product ---- */

typedef struct ow_factor {
    const double *data;
    int64_t row_stride, column_stride;
} ow_factor;

/* A row-major matrix with rows of `width`, and its transpose. */
static inline ow_factor ow_as_is(const double *data, int64_t width) {
    return (ow_factor){data, width, 1};
}

static inline ow_factor ow_transposed(const double *data, int64_t width) {
    return (ow_factor){data, 1, width};
}

/* c [m, n] += a [m, k] . b [k, n], with c row-major. Each element adds its terms in the order of k,
 * as three plain loops would. */
void ow_dense_multiply(const ow_dense *dense, double *c, ow_factor a, ow_factor b, int64_t m,
                       int64_t n, int64_t k);

#endif
