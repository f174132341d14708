#include "ops/compressor/cache.h"

#include <inttypes.h>

#include "base/status.h"

static int64_t block_size(const ow_cache *cache) {
    return cache->state->shape[1];
}

/* A ring has one page, whatever its number. */
static int64_t block_of(const ow_cache *cache, int64_t b, int64_t page) {
    const ow_view *table = cache->table;
    const int64_t offset =
        b * table->stride[0] + (cache->mode == OW_PAGED ? page * table->stride[1] : 0);
    return ow_load_index(table->data + offset, table->dtype);
}

int64_t ow_cache_first_stored(const ow_cache *cache, const ow_batch *batch, const ow_sequence *s) {
    if (!cache->state)
        return s->end;
    return ow_first_stored(s, cache->mode, block_size(cache), batch->ratio, batch->overlap);
}

char *ow_cache_row(const ow_cache *cache, int64_t b, int64_t position, bool to_write) {
    const ow_view *state = cache->state;
    const int64_t block = block_of(cache, b, position / block_size(cache));
    if (to_write && block == 0 && cache->mode == OW_PAGED)
        return NULL;
    return state->data + block * state->stride[0] + position % block_size(cache) * state->stride[1];
}

/* ---- Checks ---- */

/* Nothing may be allocated here, so blocks are told apart this many at a time. */
enum { MARKED_BLOCKS = 1 << 16 };

typedef struct marks {
    int64_t first, count;
    uint8_t written[MARKED_BLOCKS / 8], read[MARKED_BLOCKS / 8];
} marks;

typedef enum use { CHECK_READ, WRITE, MARK_READ } use;

/* For the pages of positions [from, to). Returns a block that has a clashing use, or -1. */
static int64_t mark_pages(marks *seen, const ow_cache *cache, int64_t b, int64_t from, int64_t to,
                          use how) {
    const bool is_paged = cache->mode == OW_PAGED;
    const int64_t last = is_paged ? (to - 1) / block_size(cache) : 0;
    for (int64_t page = is_paged ? from / block_size(cache) : 0; from < to && page <= last;
         page++) {
        const int64_t block = block_of(cache, b, page), at = block - seen->first;
        if (at < 0 || at >= seen->count || (is_paged && block == 0))
            continue;
        const uint8_t bit = (uint8_t)(1 << at % 8);
        if (how != MARK_READ &&
            (seen->written[at / 8] | (how == WRITE ? seen->read[at / 8] : 0)) & bit)
            return block;
        if (how != CHECK_READ)
            (how == WRITE ? seen->written : seen->read)[at / 8] |= bit;
    }
    return -1;
}

static opw_status check_sharing(const ow_cache *cache, const ow_batch *batch, int64_t lowest,
                                int64_t highest, const char *op) {
    marks seen;
    for (seen.first = lowest; seen.first <= highest; seen.first += MARKED_BLOCKS) {
        seen.count = ow_min(highest - seen.first + 1, MARKED_BLOCKS);
        memset(seen.written, 0, (size_t)ow_ceil_div(seen.count, 8));
        memset(seen.read, 0, (size_t)ow_ceil_div(seen.count, 8));
        for (int64_t b = 0; b < batch->sequences.count; b++) {
            const ow_sequence s = ow_sequence_at(batch, b);
            int64_t clash = mark_pages(&seen, cache, b, s.history, s.start, CHECK_READ);
            if (clash < 0)
                clash = mark_pages(&seen, cache, b, ow_cache_first_stored(cache, batch, &s), s.end,
                                   WRITE);
            if (clash >= 0)
                return ow_fail(OPW_ERROR_ARGUMENT, op,
                               "`state_block_table` gives block %" PRId64 " to sequence %" PRId64
                               ", but this call writes that block and uses it elsewhere too",
                               clash, b);
            mark_pages(&seen, cache, b, s.history, s.start, MARK_READ);
        }
    }
    return OPW_OK;
}

static opw_status check_stateless(const ow_batch *batch, const char *op) {
    for (int64_t b = 0; batch->start_pos && b < batch->sequences.count; b++) {
        const ow_sequence s = ow_sequence_at(batch, b);
        if (s.history < s.start)
            return ow_fail(OPW_ERROR_ARGUMENT, op,
                           "with `start_pos`[%" PRId64 "] = %" PRId64 ", a window needs the tokens "
                           "from %" PRId64 " on, but there is no `state_cache`",
                           b, s.start, s.history);
    }
    return OPW_OK;
}

/* Block 0 stands for a page that is not allocated. Writes to it are skipped, so it holds no token.
 */
static opw_status check_history(const ow_cache *cache, const ow_sequence *s, int64_t b,
                                const char *op) {
    const int64_t size = block_size(cache);
    for (int64_t position = s->history; position < s->start; position += size - position % size)
        if (block_of(cache, b, position / size) == 0)
            return ow_fail(OPW_ERROR_ARGUMENT, op,
                           "sequence %" PRId64 " needs its earlier token %" PRId64
                           ", but `state_block_table` puts that in block 0, where a paged cache "
                           "stores nothing; number the blocks from 1",
                           b, position);
    return OPW_OK;
}

opw_status ow_cache_check(const ow_cache *cache, const ow_batch *batch, const char *op) {
    if (!cache->state)
        return check_stateless(batch, op);
    const int64_t pages = cache->mode == OW_PAGED ? cache->table->shape[1] : 1;
    int64_t lowest = INT64_MAX, highest = -1;
    for (int64_t b = 0; b < batch->sequences.count; b++) {
        const ow_sequence s = ow_sequence_at(batch, b);
        if (cache->mode == OW_PAGED && s.end > s.start && (s.end - 1) / block_size(cache) >= pages)
            return ow_fail(OPW_ERROR_ARGUMENT, op,
                           "sequence %" PRId64 " reaches position %" PRId64
                           ", but `state_block_table` "
                           "has only %" PRId64 " pages of %" PRId64,
                           b, s.end - 1, pages, block_size(cache));
        for (int64_t page = 0; page < pages; page++) {
            const int64_t block = block_of(cache, b, page);
            if (block < 0 || block >= cache->state->shape[0])
                return ow_fail(OPW_ERROR_ARGUMENT, op,
                               "`state_block_table` must hold blocks in [0, %" PRId64
                               "), got %" PRId64 " at page %" PRId64 " of sequence %" PRId64,
                               cache->state->shape[0], block, page, b);
            lowest = ow_min(lowest, block);
            highest = ow_max(highest, block);
        }
        if (cache->mode == OW_PAGED)
            OW_TRY(check_history(cache, &s, b, op));
    }
    return check_sharing(cache, batch, lowest, highest, op);
}
