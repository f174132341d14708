/* Dense rows are read and written in place, without staging, so that memory traffic overlaps the
 * arithmetic of the sigmoids. */
#include "ops/norm/gated/kernel.h"

#include "simd/convert.h"
#include "simd/norm.h"
#include "simd/rows.h"

/* ---- One group of one row ---- */

static ow_span span_of(const ow_gated_norm *op, const ow_view *view, int64_t row, int64_t group) {
    return ow_span_from(ow_span_of(view, row), group * op->group_size);
}

/* Where the kernels find a tensor: `stage` if it is absent or strided. */
static ow_span place_for(const ow_gated_norm *op, const ow_view *view, int64_t row, int64_t group,
                         ow_floats stage) {
    return view && ow_view_rows_are_dense(view) ? span_of(op, view, row, group)
                                                : ow_f32_span(stage.data);
}

static ow_span load_input(const ow_gated_norm *op, const ow_view *view, int64_t row, int64_t group,
                          ow_floats stage) {
    if (view && !ow_view_rows_are_dense(view))
        ow_widen(&OW_SIMD_NAME(ow_convert), stage.data, span_of(op, view, row, group),
                 op->group_size);
    return place_for(op, view, row, group, stage);
}

static void store_output(const ow_gated_norm *op, const ow_view *view, int64_t row, int64_t group,
                         ow_floats stage) {
    if (view && !ow_view_rows_are_dense(view))
        ow_narrow(&OW_SIMD_NAME(ow_convert), span_of(op, view, row, group), stage.data,
                  op->group_size);
}

typedef enum gating { UNGATED, GATE_FIRST, GATE_LAST } gating;

typedef struct group_operands {
    int64_t size;
    float eps;
    bool is_sigmoid;
    ow_span x, z, grad;
    ow_span out, z_grad; /* `out` is the gradient of x in the backward pass */
    const vf *weight, *bias;
    vf *sigmoid, *dweight, *dbias;
} group_operands;

static group_operands group_at(const ow_gated_norm_task *task, int64_t row, int64_t group) {
    const ow_gated_norm *op = task->op;
    return (group_operands){
        .size = op->group_size,
        .eps = (float)op->eps,
        .is_sigmoid = op->is_sigmoid,
        .x = load_input(op, op->x, row, group, task->x),
        .z = load_input(op, op->z, row, group, task->z),
        .grad = load_input(op, op->out_grad, row, group, task->grad),
        .out = place_for(op, op->out_grad ? op->x_grad : op->out, row, group, task->x),
        .z_grad = place_for(op, op->z_grad, row, group, task->z),
        .weight = vf_row(task->weight, group),
        .bias = vf_row(task->bias, group),
        .sigmoid = vf_row(task->sigmoid, 0),
        .dweight = op->out_grad ? vf_row(task->dweight, group) : NULL,
        .dbias = op->out_grad ? vf_row(task->dbias, group) : NULL,
    };
}

OW_INLINE char *vector_at(ow_span span, int64_t v) {
    return span.data + v * VF_LANES * ow_dtype_size(span.dtype);
}

OW_INLINE vf load(ow_span span, int64_t v, int64_t count) {
    return vf_load_upto(vector_at(span, v), span.dtype, count);
}

/* act(z) and its derivative, from s = sigmoid(z). */
OW_INLINE vf activate(const group_operands *g, vf z, vf s) {
    return g->is_sigmoid ? s : z * s;
}

OW_INLINE vf slope_of(const group_operands *g, vf z, vf s) {
    return g->is_sigmoid ? s * (1 - s) : vf_silu_slope(z, s);
}

/* ---- The first sweep: sigmoids and sums ---- */

typedef struct sums {
    vf squares, dots;
} sums;

/* `chains` vectors from v on, each of `count` elements. Prefetches the inputs a page ahead, and the
 * lines that the second sweep will write. */
OW_INLINE void add_vectors(sums *to, const group_operands *g, gating gate_order, bool is_backward,
                           int64_t v, int chains, int64_t count) {
    enum { LEAD = 4096 };
    vf z[VF_CHAINS], sigmoid[VF_CHAINS];
    OW_UNROLL
    for (int i = 0; i < chains; i++)
        z[i] = gate_order ? load(g->z, v + i, count) : vf_splat(0);
    if (gate_order)
        vf_logistic_chains(sigmoid, z, false, chains);
    OW_UNROLL
    for (int i = 0; i < chains; i++) {
        const vf gate =
            gate_order ? activate(g, z[i], g->sigmoid[v + i] = sigmoid[i]) : vf_splat(1);
        const vf x = load(g->x, v + i, count), u = gate_order == GATE_FIRST ? x * gate : x;
        to->squares = vf_fma(u, u, to->squares);
        if (is_backward) {
            const vf grad = load(g->grad, v + i, count);
            to->dots = vf_fma((gate_order == GATE_LAST ? grad * gate : grad) * g->weight[v + i], u,
                              to->dots);
        }
        if (i * sizeof(vf) % OW_CACHE_LINE)
            continue;
        ow_prefetch((uintptr_t)vector_at(g->x, v + i) + LEAD);
        ow_prefetch((uintptr_t)vector_at(g->z, v + i) + LEAD);
        ow_prefetch((uintptr_t)vector_at(g->out, v + i));
        if (is_backward) {
            ow_prefetch((uintptr_t)vector_at(g->grad, v + i) + LEAD);
            ow_prefetch((uintptr_t)vector_at(g->z_grad, v + i));
        }
    }
}

OW_INLINE sums sums_of(const group_operands *g, gating gate_order, bool is_backward) {
    sums total = {vf_splat(0), vf_splat(0)};
    int64_t v = 0;
    for (; (v + VF_CHAINS) * VF_LANES <= g->size; v += VF_CHAINS)
        add_vectors(&total, g, gate_order, is_backward, v, VF_CHAINS, VF_LANES);
    for (; v < vf_count(g->size); v++)
        add_vectors(&total, g, gate_order, is_backward, v, 1, g->size - v * VF_LANES);
    return total;
}

/* ---- The second sweep ---- */

OW_INLINE void forward_group(const group_operands *g, gating gate_order, float factor) {
    for (int64_t v = 0, left = g->size; left > 0; v++, left -= VF_LANES) {
        const vf x = load(g->x, v, left);
        const vf gate = gate_order ? activate(g, load(g->z, v, left), g->sigmoid[v]) : vf_splat(1);
        const vf n =
            vf_fma((gate_order == GATE_FIRST ? x * gate : x) * factor, g->weight[v], g->bias[v]);
        vf_store_upto(vector_at(g->out, v), g->out.dtype, gate_order == GATE_LAST ? n * gate : n,
                      left);
    }
}

/* With n = u * factor and projection = mean(dn * n): du = factor * (dn - n * projection). */
OW_INLINE void backward_group(const group_operands *g, gating gate_order, float factor,
                              float projection) {
    for (int64_t v = 0, left = g->size; left > 0; v++, left -= VF_LANES) {
        const vf x = load(g->x, v, left), grad = load(g->grad, v, left);
        const vf z = gate_order ? load(g->z, v, left) : x,
                 gate = gate_order ? activate(g, z, g->sigmoid[v]) : vf_splat(1);
        const vf n = (gate_order == GATE_FIRST ? x * gate : x) * factor;
        const vf dresult = gate_order == GATE_LAST ? grad * gate : grad;
        const vf du = factor * vf_fma(dresult, g->weight[v], n * -projection);
        g->dweight[v] = vf_fma(dresult, n, g->dweight[v]);
        g->dbias[v] += dresult;
        if (gate_order) {
            const vf dgate =
                gate_order == GATE_FIRST ? du * x : grad * vf_fma(n, g->weight[v], g->bias[v]);
            vf_store_upto(vector_at(g->z_grad, v), g->z_grad.dtype,
                          dgate * slope_of(g, z, g->sigmoid[v]), left);
        }
        vf_store_upto(vector_at(g->out, v), g->out.dtype, gate_order == GATE_FIRST ? du * gate : du,
                      left);
    }
}

/* ---- Rows ---- */

OW_INLINE bool all_have_dtype(const group_operands *g, opw_dtype dtype, gating gate_order,
                              bool is_backward) {
    return g->x.dtype == dtype && g->out.dtype == dtype && (!gate_order || g->z.dtype == dtype) &&
           (!is_backward || (g->grad.dtype == dtype && (!gate_order || g->z_grad.dtype == dtype)));
}

/* Makes the dtypes constants, for the usual case in which all are the same. */
OW_INLINE group_operands with_dtype(group_operands g, opw_dtype dtype) {
    g.x.dtype = g.z.dtype = g.grad.dtype = g.out.dtype = g.z_grad.dtype = dtype;
    return g;
}

/* Returns false, with no result written, if floats are too narrow for the group. That includes an
 * infinite gradient, which gives NaN on a u that has underflowed. */
OW_INLINE bool normalise_group(group_operands g, gating gate_order, bool is_backward) {
    const sums total = sums_of(&g, gate_order, is_backward);
    const float mean_square = vf_reduce_add(total.squares) / (float)g.size + g.eps;
    const float factor = 1 / sqrtf(mean_square);
    const float projection = is_backward ? vf_reduce_add(total.dots) * factor / (float)g.size : 0;
    if (!ow_norm_fits_floats(mean_square) || !isfinite(projection))
        return false;
    if (is_backward)
        backward_group(&g, gate_order, factor, projection);
    else
        forward_group(&g, gate_order, factor);
    return true;
}

OW_INLINE void normalise_row(const ow_gated_norm_task *task, int64_t row, gating gate_order) {
    const ow_gated_norm *op = task->op;
    for (int64_t group = 0; group < op->groups; group++) {
        const group_operands g = group_at(task, row, group);
        bool is_done;
        if (all_have_dtype(&g, OPW_FLOAT32, gate_order, op->out_grad))
            is_done = normalise_group(with_dtype(g, OPW_FLOAT32), gate_order, op->out_grad);
        else if (all_have_dtype(&g, OPW_BFLOAT16, gate_order, op->out_grad))
            is_done = normalise_group(with_dtype(g, OPW_BFLOAT16), gate_order, op->out_grad);
        else
            is_done = normalise_group(g, gate_order, op->out_grad);
        if (!is_done) {
            ow_gated_norm_float64(task, row, group);
            continue;
        }
        store_output(op, op->out_grad ? op->x_grad : op->out, row, group, task->x);
        store_output(op, op->z_grad, row, group, task->z);
    }
}

static void normalise_rows(const ow_gated_norm_task *task, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; row++)
        if (!task->op->z)
            normalise_row(task, row, UNGATED);
        else if (task->op->gates_first)
            normalise_row(task, row, GATE_FIRST);
        else
            normalise_row(task, row, GATE_LAST);
}

static void load_parameter(const ow_gated_norm *op, ow_floats to, const ow_view *view) {
    if (view)
        vf_load_block(
            to,
            (ow_block){view->data, view->dtype, op->group_size * view->stride[0], view->stride[0]},
            op->groups, op->group_size);
    else
        vf_clear_rows(to, op->groups);
}

static void forward(const ow_gated_norm_task *task, int64_t first_row, int64_t end) {
    load_parameter(task->op, task->weight, task->op->weight);
    load_parameter(task->op, task->bias, task->op->bias);
    normalise_rows(task, first_row, end);
}

static void backward(const ow_gated_norm_task *task, int64_t first_row, int64_t end) {
    enum { FLOAT_ROWS = 16 }; /* summed as floats before they join the doubles */
    const ow_gated_norm *op = task->op;
    load_parameter(op, task->weight, op->weight);
    load_parameter(op, task->bias, op->bias);
    for (int64_t first = first_row; first < end; first += FLOAT_ROWS) {
        vf_clear_rows(task->dweight, op->groups);
        vf_clear_rows(task->dbias, op->groups);
        normalise_rows(task, first, ow_min(first + FLOAT_ROWS, end));
        for (int64_t group = 0; group < op->groups; group++) {
            double *totals = task->sums + group * op->group_size;
            OW_SIMD_NAME(ow_convert)
                .add_wide(totals, ow_floats_row(task->dweight, group), op->group_size);
            OW_SIMD_NAME(ow_convert)
                .add_wide(totals + op->D, ow_floats_row(task->dbias, group), op->group_size);
        }
    }
}

const ow_gated_norm_kernels OW_SIMD_NAME(ow_gated_norm_rows) = {forward, backward};
