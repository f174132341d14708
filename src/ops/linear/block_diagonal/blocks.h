/* With the axis of the blocks first, the layer is a grouped product whose groups have one height.
 */
#ifndef OW_OPS_LINEAR_BLOCK_DIAGONAL_BLOCKS_H
#define OW_OPS_LINEAR_BLOCK_DIAGONAL_BLOCKS_H

#include "base/view.h"

/* Sees [..., blocks, columns] as [blocks, ..., columns], in `moved`. NULL stays NULL. */
static inline const ow_view *ow_blocks_first(ow_view *moved, const ow_view *view) {
    if (!view)
        return NULL;
    *moved = *view;
    for (int axis = 0, leading = view->rank - 1; axis < leading; axis++) {
        moved->shape[(axis + 1) % leading] = view->shape[axis];
        moved->stride[(axis + 1) % leading] = view->stride[axis];
    }
    return moved;
}

#endif
