/* A batch whose states are rows of a larger pool. An index tensor [b] gives each sequence its row;
 * a negative index marks padding, which has no state. */
#ifndef OW_SEQUENCE_STATE_ROWS_H
#define OW_SEQUENCE_STATE_ROWS_H

#include "base/view.h"

/* Without indices, sequence b has row b. */
static inline int64_t ow_state_row(const ow_view *indices, int64_t b) {
    return indices ? ow_view_index(indices, b) : b;
}

/* Refuses indices that reach past the pool's `rows`, or name one twice. They may be NULL. */
opw_status ow_state_rows_check(const ow_view *indices, int64_t rows, const char *op,
                               const char *name);

#endif
