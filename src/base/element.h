/* Elements as doubles, for references and tests. Slow, and written from the definition of the
 * formats so as to share nothing with base/half.h. */
#ifndef OW_BASE_ELEMENT_H
#define OW_BASE_ELEMENT_H

#include "base/view.h"

/* Exact, but for an int64 past 2^53. */
double ow_read(const void *from, opw_dtype dtype);

/* Rounds once, to nearest even. An integer must be in range. */
void ow_write(void *to, opw_dtype dtype, double value);

/* The nearest value of `dtype`. */
double ow_round_to(opw_dtype dtype, double value);

/* By index in row-major order. */
static inline double ow_get(const ow_view *view, int64_t index) {
    return ow_read(ow_view_element(view, index), view->dtype);
}

static inline void ow_set(const ow_view *view, int64_t index, double value) {
    ow_write(ow_view_element(view, index), view->dtype, value);
}

/* The view may be NULL. */
static inline void ow_add(const ow_view *view, int64_t index, double value) {
    if (view)
        ow_set(view, index, ow_get(view, index) + value);
}

#endif
