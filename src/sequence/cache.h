/* A cache that keeps a row for each position of each sequence, in blocks that a table assigns.
 *
 *     paged   position t of sequence b is row t % block_size of block table[b, t / block_size]
 *     ring    it is row t % block_size of block table[b], so it replaces t - block_size */
#ifndef OW_SEQUENCE_CACHE_H
#define OW_SEQUENCE_CACHE_H

#include "base/view.h"

typedef struct ow_cache {
    const ow_view *blocks; /* [blocks, block_size, ...] */
    const ow_view *table;  /* [B, pages], or [B] for a ring */
    bool is_ring;
    /* Whether block 0 marks a page that is not allocated: writes are skipped, and reads refused. */
    bool has_null_block;
    /* Whether the pages that a call does not access may hold anything, such as -1. */
    bool has_unset_pages;
} ow_cache;

static inline int64_t ow_cache_block_size(const ow_cache *cache) {
    return cache->blocks->shape[1];
}

/* The row of a position of sequence b, or NULL in the null block. */
char *ow_cache_row(const ow_cache *cache, int64_t b, int64_t position);

typedef struct ow_positions {
    int64_t first, end;
} ow_positions;

/* What a call does to one sequence's rows. It reads before it writes. */
typedef struct ow_cache_access {
    ow_positions read, written;
} ow_cache_access;

typedef ow_cache_access ow_cache_access_of(const void *context, int64_t b);

/* Checks that the table holds valid blocks, that each accessed position has a row, and that no
 * written block is also written as another page or read by another sequence. `name` is the
 * table's. */
opw_status ow_cache_check(const ow_cache *cache, ow_cache_access_of *access_of, const void *context,
                          const char *op, const char *name);

#endif
