/* rope and its gradient. A row is one head of one token:
 *
 *     for each range of rows                  a task
 *         for each token: its cosines and sines into scratch, as floats
 *             for each head: one pass */
#ifndef OW_OPS_ROPE_KERNEL_H
#define OW_OPS_ROPE_KERNEL_H

#include "core/call.h"
#include "simd/dispatch.h"

/* The operands of either op. */
typedef struct ow_rotation {
    const ow_view *from, *to; /* the gradient op may lack `to` */
    const ow_view *cos, *sin, *position_ids;
    int64_t length, heads, D, pairs; /* `length` is the size of the axis before `heads` */
    bool is_interleaved, is_backward;
} ow_rotation;

ow_rotation ow_rotation_of(const ow_call *call);

static inline int64_t ow_position_of(const ow_rotation *op, int64_t token) {
    return op->position_ids ? ow_view_index(op->position_ids, token) : token % op->length;
}

typedef struct ow_rotation_task {
    const ow_rotation *op;
    opw_dtype dense;  /* see simd/spans.h */
    float *cos, *sin; /* for each pair; if they are interleaved, for each of its channels */
} ow_rotation_task;

typedef struct ow_rotator {
    void (*rotate)(const ow_rotation_task *task, int64_t first_row, int64_t end);
} ow_rotator;

OW_SIMD_DECLARE(ow_rotator, ow_rotate);

#endif
