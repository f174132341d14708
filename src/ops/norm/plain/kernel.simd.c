#include "ops/norm/plain/kernel.h"

#include "ops/rowwise.h"
#include "simd/norm.h"
#include "simd/strips.h"

/* One row of each tensor. An absent one has no data. */
typedef struct row_operands {
    int64_t size, lead; /* the bytes to the next row of a dense tensor, and at least a page */
    float input_scale, weight_offset;
    ow_span input, weight, bias, residual, post_residual, out, sum;
    ow_span out_grad, sum_grad, input_grad, residual_grad, post_residual_grad;
    float *u, *dweight, *dbias;
} row_operands;

OW_INLINE row_operands operands_of(const ow_norm_task *task) {
    const ow_norm *op = task->op;
    return (row_operands){
        .size = op->D,
        .lead = ow_max(op->D * ow_dtype_size(op->input->dtype), 4096),
        .input_scale = op->input_scale,
        .weight_offset = op->weight_offset,
        .weight = task->weight ? ow_f32_span(task->weight)
                  : op->weight ? ow_span_of(op->weight, 0)
                               : (ow_span){0},
        .bias = op->bias ? ow_span_of(op->bias, 0) : (ow_span){0},
        .u = task->u,
        .dweight = task->dweight,
        .dbias = task->dbias,
    };
}

OW_INLINE vf first_lanes(vf value, int64_t count) {
    return count == VF_LANES ? value : vf_select(vmask_below(count), value, vf_splat(0));
}

/* A strip of a row in scratch. Its last vector is whole, with zeros past the row's end. */
OW_INLINE vf *in_scratch(float *row, vf_strip strip) {
    return (vf *)(row + strip.first);
}

/* ---- The first sweep ---- */

/* The sums of a and of a * b. Each has two accumulators, which take turns to hide their latency. */
typedef struct moments {
    vf sum[2], dot[2];
} moments;

OW_INLINE moments add_terms(moments m, vf a, vf b) {
    return (moments){{m.sum[1], m.sum[0] + a}, {m.dot[1], vf_fma(a, b, m.dot[0])}};
}

OW_INLINE float mean_of(const vf *accumulators, int64_t count) {
    return vf_reduce_add(accumulators[0] + accumulators[1]) / (float)count;
}

OW_INLINE moments load_strip(moments m, const row_operands *r, opw_dtype dense, vf_strip strip) {
    vf u[VF_STRIP];
    OW_UNROLL
    for (int v = 0; v < strip.vectors; v++) {
        u[v] = vf_read_in(r->input, dense, strip, v);
        if (r->input_scale != 1)
            u[v] = vf_rounded(u[v] * r->input_scale, r->input, dense);
        if (r->residual.data)
            u[v] += vf_read_in(r->residual, dense, strip, v);
    }
    if (r->sum.data)
        vf_write_strip(r->sum, dense, strip, u);
    OW_UNROLL
    for (int v = 0; v < strip.vectors; v++) {
        if (r->residual.data) /* `sum` already has the rounded values */
            u[v] = r->sum.data ? vf_read_in(r->sum, dense, strip, v)
                               : vf_rounded(u[v], r->input, dense);
        in_scratch(r->u, strip)[v] = u[v];
        m = add_terms(m, u[v], u[v]);
    }
    return m;
}

static moments moments_about(float pivot, const vf *u, int64_t size) {
    moments m = {0};
    for (int64_t v = 0; v * VF_LANES < size; v++) {
        const vf centred = first_lanes(u[v] - pivot, ow_min(size - v * VF_LANES, VF_LANES));
        m = add_terms(m, centred, centred);
    }
    return m;
}

/* The normalised row is n = (u - pivot) * factor + shift. */
typedef struct scaling {
    float pivot, factor, shift;
    double inverse_deviation; /* what `factor` would be, had u not been replaced by n */
} scaling;

/* The variance is mean(u^2) - mean(u)^2, which loses at most a bit while the mean is below the
 * deviation. If it is not, the sums are taken again about that mean. Doubles are the last resort.
 */
OW_INLINE scaling load_row(const ow_norm *op, const row_operands *r, opw_dtype dense) {
    moments m = {0};
    VF_FOR_STRIPS(strip, 0, r->size, m = load_strip(m, r, dense, strip));
    for (float pivot = 0;;) {
        const float mean = op->centres ? mean_of(m.sum, r->size) : 0;
        const float variance = mean_of(m.dot, r->size) - mean * mean + (float)op->eps;
        if (ow_norm_fits_floats(variance) && mean * mean <= variance) {
            const float factor = 1 / sqrtf(variance);
            return (scaling){pivot, factor, -mean * factor, factor};
        }
        if (pivot != 0 || mean == 0)
            return (scaling){0, 1, -0.0f,
                             ow_normalise_in_doubles(r->u, r->size, op->centres, op->eps)};
        pivot = mean;
        m = moments_about(pivot, (const vf *)r->u, r->size);
    }
}

OW_INLINE vf normalised(vf u, scaling by) {
    return vf_fma(u - by.pivot, vf_splat(by.factor), vf_splat(by.shift));
}

OW_INLINE vf times_gain(vf value, const row_operands *r, opw_dtype dense, vf_strip strip, int v) {
    return r->weight.data ? value * (vf_read_in(r->weight, dense, strip, v) + r->weight_offset)
                          : value;
}

/* A sweep that works from scratch prefetches the next row, so that memory is never idle. */
OW_INLINE void prefetch_inputs(const row_operands *r, opw_dtype dense, vf_strip strip) {
    vf_prefetch_strip(r->input, dense, strip, r->lead);
    if (r->residual.data)
        vf_prefetch_strip(r->residual, dense, strip, r->lead);
}

/* ---- Forward ---- */

OW_INLINE void store_strip(const row_operands *r, opw_dtype dense, opw_dtype parameters, scaling by,
                           vf_strip strip) {
    vf out[VF_STRIP];
    OW_UNROLL
    for (int v = 0; v < strip.vectors; v++) {
        out[v] = times_gain(normalised(in_scratch(r->u, strip)[v], by), r, parameters, strip, v);
        if (r->bias.data)
            out[v] += vf_read_in(r->bias, parameters, strip, v);
        if (r->post_residual.data)
            out[v] += vf_read_in(r->post_residual, dense, strip, v);
    }
    vf_write_strip(r->out, dense, strip, out);
    prefetch_inputs(r, dense, strip);
}

OW_INLINE void store_row(const row_operands *r, opw_dtype dense, opw_dtype parameters, scaling by) {
    VF_FOR_STRIPS(strip, 0, r->size, store_strip(r, dense, parameters, by, strip));
}

OW_INLINE void forward_as(opw_dtype dense, const ow_norm_task *task, int64_t first, int64_t end) {
    const ow_norm *op = task->op;
    row_operands r = operands_of(task);
    for (ow_walk at = ow_walk_rows(op->input, first, end); ow_walk_on(&at);) {
        ow_follow(&r.input, op->input, &at);
        ow_follow(&r.residual, op->residual, &at);
        ow_follow(&r.post_residual, op->post_residual, &at);
        ow_follow(&r.out, op->out, &at);
        ow_follow(&r.sum, op->sum, &at);
        const scaling by = load_row(op, &r, dense);
        if (dense && task->has_dense_parameters)
            store_row(&r, dense, dense, by);
        else
            store_row(&r, dense, OW_ANY_LAYOUT, by);
    }
}

static void forward(const ow_norm_task *task, int64_t first, int64_t end) {
    switch (vf_build_for(task->dense)) {
    case OPW_FLOAT32: forward_as(OPW_FLOAT32, task, first, end); break;
    case OPW_BFLOAT16: forward_as(OPW_BFLOAT16, task, first, end); break;
    case OPW_FLOAT16: forward_as(OPW_FLOAT16, task, first, end); break;
    default: forward_as(OW_ANY_LAYOUT, task, first, end); break;
    }
}

/* ---- Backward. With dn = out_grad * gain:
 *
 *     du = (dn - mean(dn) - n * mean(dn * n)) * inverse_deviation + sum_grad
 *
 * where mean(dn) is left out unless the norm centres. ---- */

/* Replaces u by n. */
OW_INLINE moments project_strip(moments m, const row_operands *r, opw_dtype dense, scaling by,
                                vf_strip strip) {
    vf n[VF_STRIP], grad[VF_STRIP];
    OW_UNROLL
    for (int v = 0; v < strip.vectors; v++) {
        n[v] = first_lanes(normalised(in_scratch(r->u, strip)[v], by), strip.count);
        grad[v] = vf_read_in(r->out_grad, dense, strip, v);
        m = add_terms(m, times_gain(grad[v], r, OPW_FLOAT32, strip, v), n[v]);
    }
    OW_UNROLL
    for (int v = 0; v < strip.vectors; v++) {
        if (r->dweight)
            in_scratch(r->dweight, strip)[v] =
                vf_fma(grad[v], n[v], in_scratch(r->dweight, strip)[v]);
        if (r->dbias)
            in_scratch(r->dbias, strip)[v] += grad[v];
        in_scratch(r->u, strip)[v] = n[v];
    }
    if (r->post_residual_grad.data)
        vf_write_strip(r->post_residual_grad, dense, strip, grad);
    prefetch_inputs(r, dense, strip);
    return m;
}

typedef struct projection {
    float mean, along_n;
    float factor[2]; /* their product is the inverse deviation, which one float may not hold */
} projection;

/* dn is computed again, since another row of scratch would crowd L1. */
OW_INLINE void store_gradients(const row_operands *r, opw_dtype dense, projection p,
                               vf_strip strip) {
    const vf *n = in_scratch(r->u, strip);
    vf du[VF_STRIP], scaled[VF_STRIP];
    OW_UNROLL
    for (int v = 0; v < strip.vectors; v++) {
        const vf dn =
            times_gain(vf_read_in(r->out_grad, dense, strip, v), r, OPW_FLOAT32, strip, v);
        du[v] = vf_fma(n[v], vf_splat(-p.along_n), dn - p.mean) * p.factor[0] * p.factor[1];
        if (r->sum_grad.data)
            du[v] += vf_read_in(r->sum_grad, dense, strip, v);
        scaled[v] = du[v] * r->input_scale;
    }
    if (r->input_grad.data)
        vf_write_strip(r->input_grad, dense, strip, scaled);
    if (r->residual_grad.data)
        vf_write_strip(r->residual_grad, dense, strip, du);
    vf_prefetch_strip(r->out_grad, dense, strip, r->lead);
}

OW_INLINE void backward_row(const ow_norm *op, const row_operands *r, opw_dtype dense) {
    const scaling by = load_row(op, r, dense);
    moments m = {0};
    VF_FOR_STRIPS(strip, 0, r->size, m = project_strip(m, r, dense, by, strip));

    const bool is_split = by.inverse_deviation != by.factor;
    const float root = is_split ? (float)sqrt(by.inverse_deviation) : 1;
    const projection p = {op->centres ? mean_of(m.sum, r->size) : 0,
                          mean_of(m.dot, r->size),
                          {is_split ? root : by.factor, root}};
    VF_FOR_STRIPS(strip, 0, r->size, store_gradients(r, dense, p, strip));
}

OW_INLINE void backward_as(opw_dtype dense, const ow_norm_task *task, int64_t first, int64_t end) {
    const ow_norm *op = task->op;
    row_operands r = operands_of(task);
    for (ow_walk at = ow_walk_rows(op->input, first, end); ow_walk_on(&at);) {
        ow_follow(&r.input, op->input, &at);
        ow_follow(&r.residual, op->residual, &at);
        ow_follow(&r.out_grad, op->out_grad, &at);
        ow_follow(&r.sum_grad, op->sum_grad, &at);
        ow_follow(&r.input_grad, op->input_grad, &at);
        ow_follow(&r.residual_grad, op->residual_grad, &at);
        ow_follow(&r.post_residual_grad, op->post_residual_grad, &at);
        backward_row(op, &r, dense);
    }
}

static void backward(const ow_norm_task *task, int64_t first_row, int64_t end_row) {
    enum { FLOAT_ROWS = 16 }; /* summed as floats before they join the doubles */
    float *const partial[] = {task->dweight, task->dbias};
    const int64_t size = task->op->D;
    for (int64_t first = first_row; first < end_row; first += FLOAT_ROWS) {
        const int64_t end = ow_min(first + FLOAT_ROWS, end_row);
        for (int i = 0; i < OW_COUNT(partial); i++)
            if (partial[i])
                memset(partial[i], 0, (size_t)ow_round_up(size, VF_LANES) * sizeof(float));
        switch (vf_build_for(task->dense)) {
        case OPW_FLOAT32: backward_as(OPW_FLOAT32, task, first, end); break;
        case OPW_BFLOAT16: backward_as(OPW_BFLOAT16, task, first, end); break;
        default: backward_as(OW_ANY_LAYOUT, task, first, end); break;
        }
        for (int i = 0; i < OW_COUNT(partial); i++)
            if (partial[i])
                OW_SIMD_NAME(ow_convert).add_wide(task->sums + i * size, partial[i], size);
    }
}

const ow_norm_kernels OW_SIMD_NAME(ow_norm_rows) = {forward, backward};
