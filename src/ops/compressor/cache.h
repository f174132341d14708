/* Where the compressor's state cache keeps a position. */
#ifndef OW_OPS_COMPRESSOR_CACHE_H
#define OW_OPS_COMPRESSOR_CACHE_H

#include "ops/compressor/batch.h"

enum ow_cache_mode { OW_PAGED = 1, OW_RING = 2, OW_RING_OF_LATEST = 3 };

/* The first of a sequence's new positions that a cache stores. */
OW_HOST_DEVICE int64_t ow_first_stored(const ow_sequence *s, enum ow_cache_mode mode,
                                       int64_t block_size, int64_t ratio, int64_t overlap) {
    switch (mode) {
    case OW_RING: return ow_max(s->start, (s->window + s->windows - (overlap - 1)) * ratio);
    case OW_RING_OF_LATEST: return ow_max(s->start, s->end - block_size);
    default: return s->start;
    }
}

typedef struct ow_cache {
    const ow_view *state, *table; /* `state` may be NULL */
    enum ow_cache_mode mode;
} ow_cache;

/* Checks the table, and that each position that will be read or written has its place. */
opw_status ow_cache_check(const ow_cache *cache, const ow_batch *batch, const char *op);

/* As ow_first_stored; without a cache, the sequence's end. */
int64_t ow_cache_first_stored(const ow_cache *cache, const ow_batch *batch, const ow_sequence *s);

/* The row of a position of sequence `b`. NULL for a write that is skipped. */
char *ow_cache_row(const ow_cache *cache, int64_t b, int64_t position, bool to_write);

#endif
