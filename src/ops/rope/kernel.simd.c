/* No multiply-add is fused, so float32 results have the same bits on every tier. */
#include "ops/rope/kernel.h"

#include "ops/rowwise.h"
#include "simd/spans.h"

/* Interleaved, a channel becomes itself * cos + its neighbour * sin, so the even sines are negated.
 */
static void load_angles(const ow_rotation_task *task, int64_t token) {
    const ow_rotation *op = task->op;
    const int64_t position = ow_position_of(op, token);
    const ow_span cosines = ow_span_of(op->cos, position), sines = ow_span_of(op->sin, position);
    vf *to_cos = (vf *)task->cos, *to_sin = (vf *)task->sin;
    for (int64_t i = 0; i < op->pairs; i += VF_LANES) {
        const int64_t count = ow_min(op->pairs - i, VF_LANES);
        const vf cos = vf_read(cosines, OW_ANY_LAYOUT, i, count);
        const vf sin = vf_read(sines, OW_ANY_LAYOUT, i, count) * (op->is_backward ? -1.0f : 1.0f);
        const vf_pair c = op->is_interleaved ? vf_zip(cos, cos) : (vf_pair){cos, cos};
        const vf_pair s = op->is_interleaved ? vf_zip(-sin, sin) : (vf_pair){sin, sin};
        *to_cos++ = c.x;
        *to_sin++ = s.x;
        if (op->is_interleaved && count > VF_LANES / 2) {
            *to_cos++ = c.y;
            *to_sin++ = s.y;
        }
    }
}

typedef struct row_operands {
    ow_span from, to;
    const vf *cos, *sin;
    int64_t pairs;
} row_operands;

OW_INLINE void rotate_vector(const row_operands *r, opw_dtype dense, bool is_interleaved, int64_t v,
                             int64_t count) {
    const int64_t i = v * VF_LANES;
    const vf a = vf_read(r->from, dense, i, count), cos = r->cos[v], sin = r->sin[v];
    if (is_interleaved) {
        vf_write(r->to, dense, i, count, a * cos + vf_permute(a, vi_lanes() ^ 1) * sin);
        return;
    }
    const vf b = vf_read(r->from, dense, r->pairs + i, count);
    vf_write(r->to, dense, i, count, a * cos - b * sin);
    vf_write(r->to, dense, r->pairs + i, count, b * cos + a * sin);
}

OW_INLINE void rotate_row(const row_operands *r, opw_dtype dense, bool is_interleaved) {
    const int64_t size = is_interleaved ? 2 * r->pairs : r->pairs;
    int64_t v = 0;
    for (; (v + 1) * VF_LANES <= size; v++)
        rotate_vector(r, dense, is_interleaved, v, VF_LANES);
    if (v * VF_LANES < size)
        rotate_vector(r, dense, is_interleaved, v, size - v * VF_LANES);
}

OW_INLINE void rotate_as(opw_dtype dense, const ow_rotation_task *task, int64_t first,
                         int64_t end) {
    const ow_rotation op = *task->op;
    const int64_t rest = op.from->data == op.to->data ? 0 : op.D - 2 * op.pairs;
    const int64_t size = ow_dtype_size(dense ? dense : op.from->dtype);
    row_operands r = {.cos = (vf *)task->cos, .sin = (vf *)task->sin, .pairs = op.pairs};
    for (ow_walk at = ow_walk_rows(op.from, first, end); ow_walk_on(&at);) {
        ow_follow(&r.from, op.from, &at);
        ow_follow(&r.to, op.to, &at);
        if (at.has_jumped)
            load_angles(task, at.row / op.heads);
        if (op.is_interleaved)
            rotate_row(&r, dense, true);
        else
            rotate_row(&r, dense, false);
        if (!rest)
            continue;
        char *to = ow_span_at(r.to, dense, 2 * op.pairs);
        const char *from = ow_span_at(r.from, dense, 2 * op.pairs);
        if (dense)
            memcpy(to, from, (size_t)(rest * size));
        else
            ow_copy_strided(to, r.to.stride, from, r.from.stride, rest, size);
    }
}

static void rotate(const ow_rotation_task *task, int64_t first, int64_t end) {
    switch (vf_build_for(task->dense)) {
    case OPW_FLOAT32: rotate_as(OPW_FLOAT32, task, first, end); break;
    case OPW_BFLOAT16: rotate_as(OPW_BFLOAT16, task, first, end); break;
    case OPW_FLOAT16: rotate_as(OPW_FLOAT16, task, first, end); break;
    default: rotate_as(OW_ANY_LAYOUT, task, first, end); break;
    }
}

const ow_rotator OW_SIMD_NAME(ow_rotate) = {rotate};
