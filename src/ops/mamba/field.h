/* A tensor of the scans or steps, on five fixed axes: batch, token, rank, head and column. An axis
 * that the tensor lacks has stride 0, so that one body serves all of their shapes. */
#ifndef OW_OPS_MAMBA_FIELD_H
#define OW_OPS_MAMBA_FIELD_H

#include "base/view.h"
#include "simd/blocks.h"

typedef struct ow_field {
    const ow_view *view; /* NULL if the tensor is absent */
    char *data;
    int64_t b, t, r, h, c; /* strides in bytes */
    bool has_columns;
} ow_field;

/* `axes` has a letter of "btrhc" for each of the view's axes, or "p" for the rows of a state, which
 * count as tokens. A capital marks an axis that is absent if the view has fewer axes than letters.
 */
ow_field ow_field_of(const ow_view *view, const char *axes);

static inline char *ow_field_at(const ow_field *field, int64_t b, int64_t t, int64_t r, int64_t h) {
    return field->data + b * field->b + t * field->t + r * field->r + h * field->h;
}

/* A row for each token from t on. */
static inline ow_block ow_field_tokens(const ow_field *field, int64_t b, int64_t t, int64_t r,
                                       int64_t h) {
    return (ow_block){ow_field_at(field, b, t, r, h), field->view->dtype, field->t, field->c};
}

/* A row for each rank. */
static inline ow_block ow_field_ranks(const ow_field *field, int64_t b, int64_t h) {
    return (ow_block){ow_field_at(field, b, 0, 0, h), field->view->dtype, field->r, field->c};
}

/* One row with a scalar for each token from t on. */
static inline ow_block ow_field_scalars(const ow_field *field, int64_t b, int64_t t, int64_t h) {
    return ow_block_transposed(ow_field_tokens(field, b, t, 0, h));
}

#endif
