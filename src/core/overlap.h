/* Whether views share memory. Deciding that is NP-hard, so each search has a budget of steps.
 * Slices, transposes and broadcasts of a dense buffer stay far below it. */
#ifndef OW_CORE_OVERLAP_H
#define OW_CORE_OVERLAP_H

#include "core/view.h"

enum { OW_OVERLAP_STEPS = 20000 };

/* Only the first is false: what ran out of steps may overlap. */
typedef enum ow_overlap { OW_DISJOINT, OW_OVERLAPPING, OW_UNDECIDED } ow_overlap;

ow_overlap ow_views_overlap(const ow_view *a, const ow_view *b);

/* Whether two indices name the same element. */
ow_overlap ow_view_overlaps_itself(const ow_view *view);

#endif
