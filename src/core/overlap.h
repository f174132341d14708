/* Whether views share memory. Deciding that is NP-hard, so each search has a budget and answers
 * "no" when it runs out. Slices, transposes and broadcasts of dense buffers stay far below it. */
#ifndef OW_CORE_OVERLAP_H
#define OW_CORE_OVERLAP_H

#include "core/view.h"

bool ow_views_overlap(const ow_view *a, const ow_view *b);

/* Whether two indices name the same element. */
bool ow_view_overlaps_itself(const ow_view *view);

#endif
