#include "ops/norm/plain/kernel.h"

#include "ops/rowwise.h"
#include "simd/norm.h"
#include "simd/spans.h"

/* One row of each tensor. An absent one has no data. */
typedef struct row_operands {
    int64_t size, lead; /* the bytes to the next row of a dense tensor, and at least a page */
    float input_scale, weight_offset;
    ow_span input, weight, bias, residual, post_residual, out, sum;
    ow_span out_grad, sum_grad, input_grad, residual_grad, post_residual_grad;
    vf *u, *dn, *dweight, *dbias;
} row_operands;

OW_INLINE row_operands operands_of(const ow_norm_task *task) {
    const ow_norm *op = task->op;
    return (row_operands){
        .size = op->D,
        .lead = ow_max(op->D * ow_dtype_size(op->input->dtype), 4096),
        .input_scale = op->input_scale,
        .weight_offset = op->weight_offset,
        .weight = op->weight ? ow_span_of(op->weight, 0) : (ow_span){0},
        .bias = op->bias ? ow_span_of(op->bias, 0) : (ow_span){0},
        .u = (vf *)task->u,
        .dn = (vf *)task->dn,
        .dweight = (vf *)task->dweight,
        .dbias = (vf *)task->dbias,
    };
}

OW_INLINE vf first_lanes(vf value, int64_t count) {
    return count == VF_LANES ? value : vf_select(vmask_below(count), value, vf_splat(0));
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

OW_INLINE moments load_vector(moments m, const row_operands *r, opw_dtype dense, int64_t v,
                              int64_t count) {
    const int64_t i = v * VF_LANES;
    vf u = vf_read(r->input, dense, i, count);
    if (r->input_scale != 1)
        u = vf_rounded(u * r->input_scale, r->input, dense);
    if (r->residual.data) {
        u += vf_read(r->residual, dense, i, count);
        if (r->sum.data) /* before the rounding, so that the two share one conversion */
            vf_write(r->sum, dense, i, count, u);
        u = vf_rounded(u, r->input, dense);
    } else if (r->sum.data) {
        vf_write(r->sum, dense, i, count, u);
    }
    r->u[v] = u;
    return add_terms(m, u, u);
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
    int64_t v = 0;
    for (; (v + 1) * VF_LANES <= r->size; v++)
        m = load_vector(m, r, dense, v, VF_LANES);
    if (v * VF_LANES < r->size)
        m = load_vector(m, r, dense, v, r->size - v * VF_LANES);
    for (float pivot = 0;;) {
        const float mean = op->centres ? mean_of(m.sum, r->size) : 0;
        const float variance = mean_of(m.dot, r->size) - mean * mean + (float)op->eps;
        if (ow_norm_fits_floats(variance) && mean * mean <= variance) {
            const float factor = 1 / sqrtf(variance);
            return (scaling){pivot, factor, -mean * factor, factor};
        }
        if (pivot != 0 || mean == 0)
            return (scaling){0, 1, -0.0f,
                             ow_normalise_in_doubles((float *)r->u, r->size, op->centres, op->eps)};
        pivot = mean;
        m = moments_about(pivot, r->u, r->size);
    }
}

OW_INLINE vf normalised(vf u, scaling by) {
    return vf_fma(u - by.pivot, vf_splat(by.factor), vf_splat(by.shift));
}

OW_INLINE vf times_gain(vf value, const row_operands *r, opw_dtype dense, int64_t i,
                        int64_t count) {
    return r->weight.data ? value * (vf_read(r->weight, dense, i, count) + r->weight_offset)
                          : value;
}

/* A sweep that works from scratch prefetches the next row, so that memory is never idle. */
OW_INLINE void prefetch_inputs(const row_operands *r, opw_dtype dense, int64_t i) {
    vf_prefetch(r->input, dense, i, r->lead);
    if (r->residual.data)
        vf_prefetch(r->residual, dense, i, r->lead);
}

/* ---- Forward ---- */

OW_INLINE void store_vector(const row_operands *r, opw_dtype dense, opw_dtype parameters,
                            scaling by, int64_t v, int64_t count) {
    const int64_t i = v * VF_LANES;
    vf out = times_gain(normalised(r->u[v], by), r, parameters, i, count);
    if (r->bias.data)
        out += vf_read(r->bias, parameters, i, count);
    if (r->post_residual.data)
        out += vf_read(r->post_residual, dense, i, count);
    vf_write(r->out, dense, i, count, out);
    prefetch_inputs(r, dense, i);
}

OW_INLINE void store_row(const row_operands *r, opw_dtype dense, opw_dtype parameters, scaling by) {
    int64_t v = 0;
    for (; (v + 1) * VF_LANES <= r->size; v++)
        store_vector(r, dense, parameters, by, v, VF_LANES);
    if (v * VF_LANES < r->size)
        store_vector(r, dense, parameters, by, v, r->size - v * VF_LANES);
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
OW_INLINE moments project_vector(moments m, const row_operands *r, opw_dtype dense, scaling by,
                                 int64_t v, int64_t count) {
    const int64_t i = v * VF_LANES;
    const vf n = first_lanes(normalised(r->u[v], by), count);
    const vf grad = vf_read(r->out_grad, dense, i, count);
    const vf dn = times_gain(grad, r, OW_ANY_LAYOUT, i, count);
    if (r->dweight)
        r->dweight[v] = vf_fma(grad, n, r->dweight[v]);
    if (r->dbias)
        r->dbias[v] += grad;
    if (r->post_residual_grad.data)
        vf_write(r->post_residual_grad, dense, i, count, grad);
    r->u[v] = n;
    r->dn[v] = dn;
    prefetch_inputs(r, dense, i);
    return add_terms(m, dn, n);
}

typedef struct projection {
    float mean, along_n;
    float factor[2]; /* their product is the inverse deviation, which one float may not hold */
} projection;

OW_INLINE void store_gradients(const row_operands *r, opw_dtype dense, projection p, int64_t v,
                               int64_t count) {
    const int64_t i = v * VF_LANES;
    vf du = vf_fma(r->u[v], vf_splat(-p.along_n), r->dn[v] - p.mean) * p.factor[0] * p.factor[1];
    if (r->sum_grad.data)
        du += vf_read(r->sum_grad, dense, i, count);
    if (r->input_grad.data)
        vf_write(r->input_grad, dense, i, count, du * r->input_scale);
    if (r->residual_grad.data)
        vf_write(r->residual_grad, dense, i, count, du);
    vf_prefetch(r->out_grad, dense, i, r->lead);
}

OW_INLINE void backward_row(const ow_norm *op, const row_operands *r, opw_dtype dense) {
    const scaling by = load_row(op, r, dense);
    const int64_t whole = r->size / VF_LANES, rest = r->size % VF_LANES;
    moments m = {0};
    for (int64_t v = 0; v < whole; v++)
        m = project_vector(m, r, dense, by, v, VF_LANES);
    if (rest)
        m = project_vector(m, r, dense, by, whole, rest);

    const bool is_split = by.inverse_deviation != by.factor;
    const float root = is_split ? (float)sqrt(by.inverse_deviation) : 1;
    const projection p = {op->centres ? mean_of(m.sum, r->size) : 0,
                          mean_of(m.dot, r->size),
                          {is_split ? root : by.factor, root}};
    for (int64_t v = 0; v < whole; v++)
        store_gradients(r, dense, p, v, VF_LANES);
    if (rest)
        store_gradients(r, dense, p, whole, rest);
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
