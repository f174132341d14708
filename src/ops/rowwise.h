/* What the ops share that make one pass over the rows of tensors [..., columns]. */
#ifndef OW_OPS_ROWWISE_H
#define OW_OPS_ROWWISE_H

#include "core/call.h"
#include "simd/convert.h"

/* A task of this many elements hides the cost of drawing it. */
enum { OW_TASK_ELEMENTS = 16384 };

/* 0 for an empty tensor. */
static inline int64_t ow_count_rows(const ow_view *view) {
    return view->numel ? view->numel / view->shape[view->rank - 1] : 0;
}

/* Into how many tasks to cut the rows. */
static inline int64_t ow_count_row_parts(const ow_view *view) {
    return ow_min(ow_ceil_div(view->numel, OW_TASK_ELEMENTS), ow_count_rows(view));
}

#define OW_ANY_LAYOUT ((opw_dtype)0)

/* `dtype` if all the views that are present have it and dense rows; else OW_ANY_LAYOUT. */
static inline opw_dtype ow_dense_dtype(opw_dtype dtype, const ow_view *const *views, int count) {
    for (int i = 0; i < count; i++)
        if (views[i] && (views[i]->dtype != dtype || !ow_view_rows_are_dense(views[i])))
            return OW_ANY_LAYOUT;
    return dtype;
}

/* Steps through rows of tensors of one shape. Along the axis before the columns a step is an
 * addition; only a jump to another index of the outer axes needs divisions.
 *
 *     for (ow_walk at = ow_walk_rows(view, first, end); ow_walk_on(&at);)
 *         ow_follow(&span, view, &at); */
typedef struct ow_walk {
    int64_t row, end, height, next_jump;
    bool has_jumped;
} ow_walk;

OW_INLINE ow_walk ow_walk_rows(const ow_view *view, int64_t first, int64_t end) {
    return (ow_walk){first - 1, end, view->rank > 1 ? view->shape[view->rank - 2] : 1, first, true};
}

OW_INLINE bool ow_walk_on(ow_walk *at) {
    if (++at->row == at->end)
        return false;
    at->has_jumped = at->row == at->next_jump;
    if (at->has_jumped)
        at->next_jump = ow_round_up(at->row + 1, at->height);
    return true;
}

/* Moves a span to the walk's row. That of an absent view stays as it is. */
OW_INLINE void ow_follow(ow_span *span, const ow_view *view, const ow_walk *at) {
    if (view && at->has_jumped)
        *span = ow_span_of(view, at->row);
    else if (view)
        span->data += view->stride[view->rank - 2];
}

#endif
