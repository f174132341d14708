#include "ops/norm/rope/kernel.h"

#include "ops/rowwise.h"
#include "simd/norm.h"
#include "simd/strips.h"

/* The task, and one row of each tensor. An absent one has no data. */
typedef struct row_operands {
    ow_rope_task task;
    int64_t plain; /* the channels that are not rotated */
    int64_t lead;  /* the bytes to the next row of a dense tensor, and at least 1 KB */
    ow_span x, out_grad, result;
} row_operands;

OW_INLINE row_operands operands_of(const ow_rope_task *task) {
    return (row_operands){*task, task->width - 2 * task->pairs,
                          .lead = ow_max(task->width * ow_dtype_size(task->op->x->dtype), 1024)};
}

/* ---- The angles ---- */

/* The row of a table whose leading axes broadcast to those of x. */
static ow_span table_row(const ow_view *table, const ow_view *x, int64_t row) {
    char *data = table->data;
    for (int axis = table->rank - 2; axis >= 0; axis--) {
        const int64_t size = x->shape[axis + x->rank - table->rank];
        data += table->shape[axis] > 1 ? row % size * table->stride[axis] : 0;
        row /= size;
    }
    return (ow_span){data, table->dtype, ow_view_column_stride(table)};
}

/* A channel becomes itself * cos + its neighbour * sin, so the even sines are negated. */
static void load_angles(const ow_rope_task *task, int64_t row, float direction) {
    if (!task->pairs)
        return;
    const ow_norm_rope *op = task->op;
    const ow_span cosines = table_row(op->cos, op->x, row), sines = table_row(op->sin, op->x, row);
    vf *to_cos = (vf *)task->cos, *to_sin = (vf *)task->sin;
    for (int64_t i = 0; i < task->pairs; i += VF_LANES) {
        const int64_t count = ow_min(task->pairs - i, VF_LANES);
        const vf cos = vf_read(cosines, OW_ANY_LAYOUT, i, count);
        const vf sin = vf_read(sines, OW_ANY_LAYOUT, i, count) * direction;
        const vf_pair c = vf_zip(cos, cos), s = vf_zip(-sin, sin);
        *to_cos++ = c.x;
        *to_sin++ = s.x;
        if (count > VF_LANES / 2) {
            *to_cos++ = c.y;
            *to_sin++ = s.y;
        }
    }
}

/* Vector v of a strip of the rotated channels. */
OW_INLINE vf rotated(const row_operands *r, vf value, vf_strip strip, int v) {
    const vf_strip angles = {strip.first - r->plain, strip.vectors, VF_LANES};
    return value * vf_float_in(r->task.cos, angles, v) +
           vf_permute(value, vi_lanes() ^ 1) * vf_float_in(r->task.sin, angles, v);
}

/* ---- The first sweep ---- */

OW_INLINE void load_strip(vf *squares, const row_operands *r, opw_dtype dense, vf_strip strip) {
    vf x[VF_STRIP];
    OW_UNROLL
    for (int v = 0; v < strip.vectors; v++) {
        x[v] = vf_read_in(r->x, dense, strip, v);
        squares[v] = vf_fma(x[v], x[v], squares[v]);
    }
    vf_write_floats(r->task.x, strip, x);
}

/* Moves to the walk's row, loads it, and returns 1 / sqrt(mean(x^2) + eps). */
OW_INLINE double load_row(row_operands *r, opw_dtype dense, const ow_walk *at) {
    const ow_norm_rope *op = r->task.op;
    ow_follow(&r->x, op->x, at);
    ow_follow(&r->out_grad, op->out_grad, at);
    ow_follow(&r->result, op->result, at);
    vf squares[VF_STRIP] = {0};
    VF_FOR_STRIPS(strip, 0, r->task.width, load_strip(squares, r, dense, strip));
    return ow_inverse_rms(r->task.x, r->task.width, vf_strip_total(squares), op->eps);
}

/* ---- Forward ---- */

OW_INLINE void store_result(const row_operands *r, opw_dtype dense, bool rotates, float scale,
                            vf_strip strip) {
    vf u[VF_STRIP];
    OW_UNROLL
    for (int v = 0; v < strip.vectors; v++) {
        u[v] = vf_float_in(r->task.x, strip, v) * scale * vf_float_in(r->task.weight, strip, v);
        if (rotates)
            u[v] = rotated(r, vf_rounded(u[v], r->x, dense), strip, v);
    }
    vf_write_strip(r->result, dense, strip, u);
    vf_prefetch_strip(r->x, dense, strip, r->lead);
    vf_prefetch_strip(r->result, dense, strip, r->lead);
}

OW_INLINE void forward_as(opw_dtype dense, const ow_rope_task *task, int64_t first, int64_t end) {
    row_operands r = operands_of(task);
    for (ow_walk at = ow_walk_rows(task->op->x, first, end); ow_walk_on(&at);) {
        const float scale = ow_factor_left(r.task.x, r.task.width, load_row(&r, dense, &at));
        load_angles(task, at.row, 1);
        VF_FOR_STRIPS(strip, 0, r.plain, store_result(&r, dense, false, scale, strip));
        VF_FOR_STRIPS(strip, r.plain, r.task.width, store_result(&r, dense, true, scale, strip));
    }
}

static void forward(const ow_rope_task *task, int64_t first, int64_t end) {
    switch (vf_build_for(task->dense)) {
    case OPW_FLOAT32: forward_as(OPW_FLOAT32, task, first, end); break;
    case OPW_BFLOAT16: forward_as(OPW_BFLOAT16, task, first, end); break;
    case OPW_FLOAT16: forward_as(OPW_FLOAT16, task, first, end); break;
    default: forward_as(OW_ANY_LAYOUT, task, first, end); break;
    }
}

/* ---- Backward. With du the gradient rotated back, n = x * factor and dn = du * weight:
 *
 *     dx = factor * (dn - n * mean(dn * n))
 *
 * and the weight gets du * n. ---- */

OW_INLINE void project(vf *dot, const row_operands *r, opw_dtype dense, bool rotates, float scale,
                       vf_strip strip) {
    vf dn[VF_STRIP], dweight[VF_STRIP];
    OW_UNROLL
    for (int v = 0; v < strip.vectors; v++) {
        const vf n = vf_float_in(r->task.x, strip, v) * scale;
        const vf grad = vf_read_in(r->out_grad, dense, strip, v);
        const vf du = rotates ? rotated(r, grad, strip, v) : grad;
        dweight[v] = vf_fma(du, n, vf_float_in(r->task.dweight, strip, v));
        dn[v] = du * vf_float_in(r->task.weight, strip, v);
        dot[v] = vf_fma(dn[v], n, dot[v]);
    }
    vf_write_floats(r->task.dweight, strip, dweight);
    vf_write_floats(r->task.dn, strip, dn);
    vf_prefetch_strip(r->x, dense, strip, r->lead);
    vf_prefetch_strip(r->out_grad, dense, strip, r->lead);
}

typedef struct projection {
    float scale, along_n; /* n = x * scale */
    float factor[2];      /* their product is the factor, which one float may not hold */
} projection;

OW_INLINE void store_gradient(const row_operands *r, opw_dtype dense, projection p,
                              vf_strip strip) {
    vf dx[VF_STRIP];
    OW_UNROLL
    for (int v = 0; v < strip.vectors; v++) {
        const vf n = vf_float_in(r->task.x, strip, v) * p.scale;
        dx[v] = vf_fma(n, vf_splat(-p.along_n), vf_float_in(r->task.dn, strip, v)) * p.factor[0] *
                p.factor[1];
    }
    vf_write_strip(r->result, dense, strip, dx);
    vf_prefetch_strip(r->result, dense, strip, r->lead);
}

OW_INLINE void backward_as(opw_dtype dense, const ow_rope_task *task, int64_t first, int64_t end) {
    row_operands r = operands_of(task);
    const int64_t width = task->width;
    for (ow_walk at = ow_walk_rows(task->op->x, first, end); ow_walk_on(&at);) {
        const double factor = load_row(&r, dense, &at);
        const float scale = ow_factor_left(r.task.x, width, factor);
        load_angles(task, at.row, -1);
        vf dot[VF_STRIP] = {0};
        VF_FOR_STRIPS(strip, 0, r.plain, project(dot, &r, dense, false, scale, strip));
        VF_FOR_STRIPS(strip, r.plain, width, project(dot, &r, dense, true, scale, strip));
        const bool is_split = scale != (float)factor;
        const float root = is_split ? (float)sqrt(factor) : 1;
        const projection p = {
            scale, vf_strip_total(dot) / (float)width, {is_split ? root : scale, root}};
        if (r.result.data)
            VF_FOR_STRIPS(strip, 0, width, store_gradient(&r, dense, p, strip));
    }
}

static void backward(const ow_rope_task *task, int64_t first_row, int64_t end_row) {
    enum { FLOAT_ROWS = 16 }; /* summed as floats before they join the doubles */
    for (int64_t first = first_row; first < end_row; first += FLOAT_ROWS) {
        const int64_t end = ow_min(first + FLOAT_ROWS, end_row);
        ow_span_zero(ow_f32_span(task->dweight), task->width);
        switch (vf_build_for(task->dense)) {
        case OPW_FLOAT32: backward_as(OPW_FLOAT32, task, first, end); break;
        case OPW_BFLOAT16: backward_as(OPW_BFLOAT16, task, first, end); break;
        default: backward_as(OW_ANY_LAYOUT, task, first, end); break;
        }
        if (task->sums)
            OW_SIMD_NAME(ow_convert).add_wide(task->sums, task->dweight, task->width);
    }
}

const ow_rope_kernels OW_SIMD_NAME(ow_rope_rows) = {forward, backward};
