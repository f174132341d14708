#include "ops/mamba/gated_norm.h"

#include "gemm/walks.h"
#include "simd/convert.h"
#include "simd/math.h"
#include "simd/rows.h"

static ow_block groups_of(const ow_gated_norm *op, const ow_view *view, int64_t row) {
    const int64_t stride = ow_view_column_stride(view);
    return (ow_block){ow_view_row(view, row), view->dtype, op->group * stride, stride};
}

/* Both skip an absent tensor. */
static void load(const ow_gated_norm *op, ow_floats to, const ow_view *view, int64_t row) {
    if (view)
        vf_load_block(to, groups_of(op, view, row), op->groups, op->group);
}

static void store(const ow_gated_norm *op, const ow_view *view, ow_floats from, int64_t row) {
    if (view)
        vf_store_block(groups_of(op, view, row), from, op->groups, op->group);
}

static void load_parameters(const ow_gated_norm_work *work) {
    vf_clear_rows(work->bias, work->op->groups);
    load(work->op, work->weight, work->op->weight, 0);
    load(work->op, work->bias, work->op->bias, 0);
}

/* The sigmoids hide the fetching of the next inputs, and of the outputs. */
enum { VECTORS_PER_SHARE = 16 };

static void aim(ow_walks *ahead, const ow_gated_norm *op, int64_t row) {
    enum { INPUTS = 3 };
    const ow_view *const inputs_then_outputs[] = {op->x,   op->z,      op->out_grad,
                                                  op->out, op->x_grad, op->z_grad};
    const int64_t shares = op->groups * ow_ceil_div(vf_count(op->group), VECTORS_PER_SHARE);
    ahead->count = 0;
    for (int i = 0; op->z && row + 1 < op->rows && i < OW_COUNT(inputs_then_outputs); i++)
        if (inputs_then_outputs[i])
            ow_walks_add(ahead, groups_of(op, inputs_then_outputs[i], row + (i < INPUTS)), 1, op->D,
                         shares);
}

OW_INLINE void make_gates(vf *to, const vf *z, bool times_z, int64_t vectors, ow_walks *ahead) {
    for (int64_t v = 0; v < vectors; v += VECTORS_PER_SHARE) {
        ow_walks_on(ahead);
        vf_logistic_row(to + v, z + v, times_z, ow_min(VECTORS_PER_SHARE, vectors - v));
    }
}

static float factor_of(const ow_gated_norm *op, vf squares) {
    return 1 / sqrtf(vf_reduce_add(squares) / (float)op->group + (float)op->eps);
}

/* Leaves the result in x. */
static void forward_group(const ow_gated_norm_work *work, int64_t group, ow_walks *ahead) {
    const ow_gated_norm *op = work->op;
    const int64_t vectors = vf_count(op->group);
    const vf *weight = vf_row(work->weight, group), *bias = vf_row(work->bias, group);
    vf *x = vf_row(work->x, group), *z = vf_row(work->z, group);
    if (op->z)
        make_gates(z, z, true, vectors, ahead);
    if (op->z && op->gates_first)
        vf_multiply_rows(x, x, z, vectors);
    const float factor = factor_of(op, vf_dot_lanes(x, x, vectors));
    for (int64_t v = 0; v < vectors; v++)
        x[v] = vf_fma(x[v] * factor, weight[v], bias[v]);
    if (op->z && !op->gates_first)
        vf_multiply_rows(x, x, z, vectors);
}

static void forward(const ow_gated_norm_work *work, int64_t first_row, int64_t end) {
    const ow_gated_norm *op = work->op;
    load_parameters(work);
    for (int64_t row = first_row; row < end; row++) {
        load(op, work->x, op->x, row);
        load(op, work->z, op->z, row);
        ow_walks ahead;
        aim(&ahead, op, row);
        for (int64_t group = 0; group < op->groups; group++)
            forward_group(work, group, &ahead);
        store(op, op->out, work->x, row);
    }
}

/* With n = u * factor: du = factor * (dn - n * mean(dn * n)). Leaves the gradients in x and z. */
OW_INLINE void backward_group(const ow_gated_norm_work *work, int64_t group, ow_walks *ahead,
                              bool gates_first, bool gates_last) {
    const int64_t vectors = vf_count(work->op->group);
    const vf *weight = vf_row(work->weight, group), *bias = vf_row(work->bias, group);
    const vf *grad = vf_row(work->grad, group);
    vf *x = vf_row(work->x, group), *z = vf_row(work->z, group),
       *sigmoid = vf_row(work->sigmoid, group);
    vf *dweight = vf_row(work->dweight, group), *dbias = vf_row(work->dbias, group);
    if (gates_first || gates_last)
        make_gates(sigmoid, z, false, vectors, ahead);
    vf squares = vf_splat(0), dots = vf_splat(0);
    for (int64_t v = 0; v < vectors; v++) {
        const vf u = gates_first ? x[v] * (z[v] * sigmoid[v]) : x[v];
        squares = vf_fma(u, u, squares);
        dots = vf_fma((gates_last ? grad[v] * (z[v] * sigmoid[v]) : grad[v]) * weight[v], u, dots);
    }
    const float factor = factor_of(work->op, squares);
    const float along = vf_reduce_add(dots) * factor / (float)work->op->group;
    for (int64_t v = 0; v < vectors; v++) {
        const vf gate = gates_first || gates_last ? z[v] * sigmoid[v] : vf_splat(1);
        const vf n = (gates_first ? x[v] * gate : x[v]) * factor;
        const vf dresult = gates_last ? grad[v] * gate : grad[v];
        const vf du = factor * vf_fma(dresult, weight[v], n * -along);
        dweight[v] = vf_fma(dresult, n, dweight[v]);
        dbias[v] += dresult;
        if (gates_first || gates_last)
            z[v] = (gates_first ? du * x[v] : grad[v] * vf_fma(n, weight[v], bias[v])) *
                   vf_silu_slope(z[v], sigmoid[v]);
        x[v] = gates_first ? du * gate : du;
    }
}

static void backward_row(const ow_gated_norm_work *work, int64_t row) {
    const ow_gated_norm *op = work->op;
    load(op, work->x, op->x, row);
    load(op, work->z, op->z, row);
    load(op, work->grad, op->out_grad, row);
    ow_walks ahead;
    aim(&ahead, op, row);
    for (int64_t group = 0; group < op->groups; group++)
        if (!op->z)
            backward_group(work, group, &ahead, false, false);
        else if (op->gates_first)
            backward_group(work, group, &ahead, true, false);
        else
            backward_group(work, group, &ahead, false, true);
    store(op, op->x_grad, work->x, row);
    store(op, op->z_grad, work->z, row);
}

static void backward(const ow_gated_norm_work *work, int64_t first_row, int64_t end) {
    enum { FLOAT_ROWS = 16 }; /* summed as floats before they join the doubles */
    const ow_gated_norm *op = work->op;
    load_parameters(work);
    for (int64_t first = first_row; first < end; first += FLOAT_ROWS) {
        vf_clear_rows(work->dweight, op->groups);
        vf_clear_rows(work->dbias, op->groups);
        for (int64_t row = first; row < ow_min(first + FLOAT_ROWS, end); row++)
            backward_row(work, row);
        for (int64_t group = 0; group < op->groups; group++) {
            double *sums = work->sums + group * op->group;
            OW_SIMD_NAME(ow_convert).add_wide(sums, ow_floats_row(work->dweight, group), op->group);
            OW_SIMD_NAME(ow_convert)
                .add_wide(sums + op->D, ow_floats_row(work->dbias, group), op->group);
        }
    }
}

const ow_gated_norm_kernels OW_SIMD_NAME(ow_gated_norm_rows) = {forward, backward};
