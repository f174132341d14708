#include "sequence/cache.h"

#include <inttypes.h>

#include "base/status.h"

/* A ring has one page. */
static int64_t page_count(const ow_cache *cache) {
    return cache->is_ring ? 1 : cache->table->shape[1];
}

static int64_t page_of(const ow_cache *cache, int64_t position) {
    return cache->is_ring ? 0 : position / ow_cache_block_size(cache);
}

/* The page after the last that holds one of the positions; 0 if there are none. */
static int64_t end_page(const ow_cache *cache, ow_positions positions) {
    return positions.first < positions.end ? page_of(cache, positions.end - 1) + 1 : 0;
}

static int64_t block_of(const ow_cache *cache, int64_t b, int64_t page) {
    const ow_view *table = cache->table;
    const int64_t offset = b * table->stride[0] + (page ? page * table->stride[1] : 0);
    return ow_load_index(table->data + offset, table->dtype);
}

static bool is_null(const ow_cache *cache, int64_t block) {
    return cache->has_null_block && block == 0;
}

char *ow_cache_row(const ow_cache *cache, int64_t b, int64_t position) {
    const ow_view *blocks = cache->blocks;
    const int64_t block = block_of(cache, b, page_of(cache, position));
    if (is_null(cache, block))
        return NULL;
    return blocks->data + block * blocks->stride[0] +
           position % ow_cache_block_size(cache) * blocks->stride[1];
}

/* ---- Blocks that are used twice ---- */

/* A check may not allocate, so it tracks this many blocks at a time, in two bits each. */
enum { TRACKED_BLOCKS = 1 << 16, READ = 1, WRITTEN = 2 };

typedef struct block_uses {
    int64_t first, count;
    uint8_t bits[TRACKED_BLOCKS / 4];
} block_uses;

/* Adds `use` to the blocks of the positions. Returns the first that had a `clashing` use, or -1. */
static int64_t mark_blocks(block_uses *uses, const ow_cache *cache, int64_t b,
                           ow_positions positions, int use, int clashing) {
    const int64_t end = end_page(cache, positions);
    for (int64_t page = end ? page_of(cache, positions.first) : 0; page < end; page++) {
        const int64_t block = block_of(cache, b, page), i = block - uses->first;
        if (i < 0 || i >= uses->count || is_null(cache, block))
            continue;
        if (uses->bits[i / 4] >> i % 4 * 2 & clashing)
            return block;
        uses->bits[i / 4] |= (uint8_t)(use << i % 4 * 2);
    }
    return -1;
}

/* A sequence may write a block that it reads, so its reads are marked after its writes. */
static int64_t mark_access(block_uses *uses, const ow_cache *cache, int64_t b,
                           ow_cache_access access) {
    int64_t clash = mark_blocks(uses, cache, b, access.read, 0, WRITTEN);
    if (clash < 0)
        clash = mark_blocks(uses, cache, b, access.written, WRITTEN, READ | WRITTEN);
    mark_blocks(uses, cache, b, access.read, READ, 0);
    return clash;
}

/* ---- The check ---- */

static opw_status check_reach(const ow_cache *cache, int64_t b, ow_positions positions,
                              const char *op, const char *name) {
    if (end_page(cache, positions) <= page_count(cache))
        return OPW_OK;
    return ow_fail(OPW_ERROR_ARGUMENT, op,
                   "sequence %" PRId64 " reaches position %" PRId64 ", but `%s` has only %" PRId64
                   " pages of %" PRId64,
                   b, positions.end - 1, name, page_count(cache), ow_cache_block_size(cache));
}

static opw_status check_allocated(const ow_cache *cache, int64_t b, ow_positions read,
                                  const char *op, const char *name) {
    const int64_t size = ow_cache_block_size(cache);
    for (int64_t position = read.first; position < read.end; position += size - position % size)
        if (is_null(cache, block_of(cache, b, page_of(cache, position))))
            return ow_fail(OPW_ERROR_ARGUMENT, op,
                           "sequence %" PRId64 " needs its earlier token %" PRId64
                           ", but `%s` puts that in block 0, where a paged cache stores nothing; "
                           "number the blocks from 1",
                           b, position, name);
    return OPW_OK;
}

typedef struct page_range {
    int64_t first, end;
} page_range;

/* Those that must hold a block: all, or else from the first accessed one to the last. */
static page_range checked_pages(const ow_cache *cache, ow_cache_access access) {
    if (!cache->has_unset_pages)
        return (page_range){0, page_count(cache)};
    page_range pages = {INT64_MAX, 0};
    const ow_positions both[] = {access.read, access.written};
    for (int i = 0; i < OW_COUNT(both); i++)
        if (both[i].first < both[i].end)
            pages = (page_range){ow_min(pages.first, page_of(cache, both[i].first)),
                                 ow_max(pages.end, end_page(cache, both[i]))};
    return pages;
}

opw_status ow_cache_check(const ow_cache *cache, ow_cache_access_of *access_of, const void *context,
                          const char *op, const char *name) {
    const int64_t sequences = cache->table->shape[0], blocks = cache->blocks->shape[0];
    int64_t lowest = INT64_MAX, highest = -1;
    for (int64_t b = 0; b < sequences; b++) {
        const ow_cache_access access = access_of(context, b);
        OW_TRY(check_reach(cache, b, access.written, op, name));
        OW_TRY(check_reach(cache, b, access.read, op, name));
        const page_range checked = checked_pages(cache, access);
        for (int64_t page = checked.first; page < checked.end; page++) {
            const int64_t block = block_of(cache, b, page);
            if (block < 0 || block >= blocks)
                return ow_fail(OPW_ERROR_ARGUMENT, op,
                               "`%s` must hold blocks in [0, %" PRId64 "), got %" PRId64
                               " at page %" PRId64 " of sequence %" PRId64,
                               name, blocks, block, page, b);
            lowest = ow_min(lowest, block);
            highest = ow_max(highest, block);
        }
        if (cache->has_null_block)
            OW_TRY(check_allocated(cache, b, access.read, op, name));
    }

    block_uses uses;
    for (uses.first = lowest; uses.first <= highest; uses.first += TRACKED_BLOCKS) {
        uses.count = ow_min(highest - uses.first + 1, TRACKED_BLOCKS);
        memset(uses.bits, 0, (size_t)ow_ceil_div(uses.count, 4));
        for (int64_t b = 0; b < sequences; b++) {
            const int64_t clash = mark_access(&uses, cache, b, access_of(context, b));
            if (clash >= 0)
                return ow_fail(OPW_ERROR_ARGUMENT, op,
                               "`%s` gives block %" PRId64 " to sequence %" PRId64
                               ", but this call writes that block and uses it elsewhere too",
                               name, clash, b);
        }
    }
    return OPW_OK;
}
