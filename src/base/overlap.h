/* Whether views share memory. Deciding that is NP-hard, so each search has a budget of steps.
 * Slices, transposes and broadcasts of a dense buffer stay far below it. */
#ifndef OW_BASE_OVERLAP_H
#define OW_BASE_OVERLAP_H

#include "base/view.h"

enum { OW_OVERLAP_STEPS = 20000 };

/* The offsets of a view's lowest and highest byte from its first element. */
typedef struct ow_extent {
    int64_t low, high;
} ow_extent;

/* Of a view that is not empty. */
ow_extent ow_view_extent(const ow_view *view);

static inline bool ow_extents_meet(const char *a, ow_extent of_a, const char *b, ow_extent of_b) {
    const uintptr_t at_a = (uintptr_t)a, at_b = (uintptr_t)b;
    return at_a + (uintptr_t)of_a.high >= at_b + (uintptr_t)of_b.low &&
           at_b + (uintptr_t)of_b.high >= at_a + (uintptr_t)of_a.low;
}

/* Only the first is false: what ran out of steps may overlap. */
typedef enum ow_overlap { OW_DISJOINT, OW_OVERLAPPING, OW_UNDECIDED } ow_overlap;

ow_overlap ow_views_overlap(const ow_view *a, const ow_view *b);

/* Whether two indices name the same element. */
ow_overlap ow_view_overlaps_itself(const ow_view *view);

#endif
