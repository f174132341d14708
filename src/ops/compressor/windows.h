/* Which windows the sequences of a call complete, and which tokens those take from the cache or
 * leave in it. ops.yaml defines r, c, C, D, N and the slots. */
#ifndef OW_OPS_COMPRESSOR_WINDOWS_H
#define OW_OPS_COMPRESSOR_WINDOWS_H

#include "generated/compressor.h"
#include "sequence/batch.h"
#include "sequence/cache.h"

typedef struct ow_windowing {
    const ow_view *x;
    ow_batch batch;
    int64_t rows;           /* of x, padding included */
    int64_t ratio, overlap; /* r and c */
    int64_t slots, width;   /* N and D */
} ow_windowing;

static inline ow_windowing ow_windowing_of(const ow_view *x, const ow_view *cu_seqlens,
                                           const ow_view *seqused, const ow_view *start_pos,
                                           int64_t ratio, int64_t overlap, int64_t columns) {
    const ow_sequences sequences = ow_sequences_of(cu_seqlens, x->shape[0], x->shape[x->rank - 2]);
    const int64_t rows = x->shape[0] * (cu_seqlens ? 1 : x->shape[1]);
    const ow_windowing windowing = {x,
                                    {sequences, seqused, start_pos},
                                    rows,
                                    ratio,
                                    overlap,
                                    overlap * ratio,
                                    columns / overlap};
    return windowing;
}

/* From the operands of either op. */
#define OW_WINDOWING_OF(op)                                                                        \
    ow_windowing_of((op).x, (op).cu_seqlens, (op).seqused, (op).start_pos, (op).cmp_ratio,         \
                    (op).coff, (op).C)

typedef struct ow_windowed_sequence {
    int64_t row, length, start, end; /* as in ow_sequence */
    int64_t history;                 /* emitted windows take [history, start) from the cache */
    int64_t window, windows;         /* the first window that it emits, and how many */
    /* Running totals, which only a table of all sequences has: */
    int64_t out_row; /* of its first window in the flattened results */
    int64_t token;   /* of its first token among those that are projected */
} ow_windowed_sequence;

OW_HOST_DEVICE ow_windowed_sequence ow_windowed(ow_sequence s, int64_t ratio, int64_t overlap) {
    const int64_t window = s.start / ratio, windows = s.end / ratio - window;
    const int64_t history = windows ? ow_max(window - (overlap - 1), 0) * ratio : s.start;
    const ow_windowed_sequence result = {s.row,  s.length, s.start, s.end, history,
                                         window, windows,  0,       0};
    return result;
}

static inline ow_windowed_sequence ow_windowed_at(const ow_windowing *windowing, int64_t b) {
    return ow_windowed(ow_batch_at(&windowing->batch, b), windowing->ratio, windowing->overlap);
}

/* How many of its new tokens lie in emitted windows. They come first. */
OW_HOST_DEVICE int64_t ow_emitted_tokens(const ow_windowed_sequence *s, int64_t ratio) {
    return ow_max((s->window + s->windows) * ratio - s->start, 0);
}

/* ---- The cache ---- */

enum ow_cache_mode { OW_PAGED = 1, OW_RING = 2, OW_RING_OF_LATEST = 3 };

/* Its `blocks` are NULL if the call has no cache. */
static inline ow_cache ow_state_cache(const ow_compressor *op) {
    const bool is_paged = op->cache_mode == OW_PAGED;
    const ow_cache cache = {.blocks = op->state_cache,
                            .table = op->state_block_table,
                            .is_ring = !is_paged,
                            .has_null_block = is_paged};
    return cache;
}

/* The cache stores a sequence's new positions from this one on. */
OW_HOST_DEVICE int64_t ow_first_stored(const ow_windowed_sequence *s, enum ow_cache_mode mode,
                                       int64_t block_size, int64_t ratio, int64_t overlap) {
    switch (mode) {
    case OW_RING: return ow_max(s->start, (s->window + s->windows - (overlap - 1)) * ratio);
    case OW_RING_OF_LATEST: return ow_max(s->start, s->end - block_size);
    default: return s->start;
    }
}

/* Empty if the call has no cache. */
static inline ow_positions ow_stored_positions(const ow_compressor *op,
                                               const ow_windowed_sequence *s) {
    const enum ow_cache_mode mode = (enum ow_cache_mode)op->cache_mode;
    const ow_positions stored = {
        op->state_cache ? ow_first_stored(s, mode, op->block_size, op->cmp_ratio, op->coff)
                        : s->end,
        s->end};
    return stored;
}

#endif
