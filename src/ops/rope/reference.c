#include "base/element.h"
#include "generated/rope.h"
#include "ops/rope/kernel.h"
#include "reference/dense.h"

static void rotate_head(const void *job, int64_t row, double *scratch) {
    const ow_rotation *op = job;
    const int64_t angles = ow_position_of(op, row / op->heads) * op->pairs, first = row * op->D;
    (void)scratch;
    for (int64_t i = 0; i < op->pairs; i++) {
        const int64_t left = first + (op->is_interleaved ? 2 * i : i);
        const int64_t right = left + (op->is_interleaved ? 1 : op->pairs);
        const double a = ow_get(op->from, left), b = ow_get(op->from, right);
        const double cos = ow_get(op->cos, angles + i);
        const double sin = ow_get(op->sin, angles + i) * (op->is_backward ? -1 : 1);
        ow_set(op->to, left, a * cos - b * sin);
        ow_set(op->to, right, b * cos + a * sin);
    }
    for (int64_t i = first + 2 * op->pairs; i < first + op->D; i++)
        ow_set(op->to, i, ow_get(op->from, i));
}

opw_status ow_rotation_reference(const ow_call *call) {
    const ow_rotation op = ow_rotation_of(call);
    return ow_dense_each(call, op.to && op.D ? op.to->numel / op.D : 0, 0, rotate_head, &op);
}
