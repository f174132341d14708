/* Tensors of ids, such as those of experts, tokens and positions: reading and checking them. */
#ifndef OW_OPS_IDS_H
#define OW_OPS_IDS_H

#include "base/view.h"

/* Ids of any dtype and strides pass through the stack in pieces of this many. */
enum { OW_ID_PIECE = 512 };

/* Elements [first, first + count) in row-major order. Dense, aligned int64 are returned in place;
 * others are copied to `buffer`. */
const int64_t *ow_ids_load(const ow_view *ids, int64_t first, int64_t count, int64_t *buffer);
void ow_ids_store(const ow_view *ids, int64_t first, int64_t count, const int64_t *values);

/* Fails on the first element outside [least, most], with its position and value. */
opw_status ow_ids_check(const ow_view *ids, int64_t least, int64_t most, const char *op,
                        const char *name);

#endif
