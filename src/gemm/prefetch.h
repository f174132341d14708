/* Prefetching strided blocks a few lines at a time, so that the misses hide behind arithmetic. */
#ifndef OW_GEMM_PREFETCH_H
#define OW_GEMM_PREFETCH_H

#include "simd/blocks.h"

/* A position in equally spaced spans of bytes. */
typedef struct ow_prefetch_cursor {
    uintptr_t span;
    int64_t span_stride, span_bytes, spans_left, offset;
    int64_t lines; /* per issue */
} ow_prefetch_cursor;

/* Covers a block in so many `issues`. It is empty unless one of the axes is dense. */
ow_prefetch_cursor ow_prefetch_cursor_over(ow_block block, int64_t rows, int64_t columns,
                                           int64_t issues);

/* Returns whether any lines are left. */
OW_INLINE bool ow_prefetch_cursor_issue(ow_prefetch_cursor *cursor, int64_t lines) {
    int64_t offset = cursor->offset;
    for (; lines > 0 && cursor->spans_left > 0; lines--) {
        ow_prefetch(cursor->span + (uintptr_t)offset);
        offset += OW_CACHE_LINE;
        if (offset >= cursor->span_bytes) {
            cursor->span += (uintptr_t)cursor->span_stride;
            cursor->spans_left--;
            offset = 0;
        }
    }
    cursor->offset = offset;
    return cursor->spans_left > 0;
}

/* The blocks that a kernel will need after its present arithmetic. The last one added goes first.
 */
typedef struct ow_prefetch_queue {
    int count;
    int64_t issues, lines; /* in all */
    int64_t lines_per_issue;
    ow_prefetch_cursor cursor[12];
} ow_prefetch_queue;

/* The kernel will call ow_prefetch_queue_issue about `issues` times. */
static inline void ow_prefetch_queue_init(ow_prefetch_queue *queue, int64_t issues) {
    queue->count = 0;
    queue->issues = issues;
    queue->lines = 0;
}

static inline void ow_prefetch_queue_add(ow_prefetch_queue *queue, ow_block block, int64_t rows,
                                         int64_t columns) {
    if (queue->issues <= 0 || queue->count == OW_COUNT(queue->cursor))
        return;
    queue->cursor[queue->count] = ow_prefetch_cursor_over(block, rows, columns, 1);
    queue->lines += queue->cursor[queue->count++].lines;
    /* An issue stops at the end of a block, so each block may waste most of one. */
    queue->lines_per_issue = ow_ceil_div(queue->lines, ow_max(queue->issues - queue->count + 1, 1));
}

OW_INLINE void ow_prefetch_queue_issue(ow_prefetch_queue *queue) {
    if (queue->count &&
        !ow_prefetch_cursor_issue(&queue->cursor[queue->count - 1], queue->lines_per_issue))
        queue->count--;
}

#endif
