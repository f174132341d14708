/* Dense rows are read and written where they lie, so that memory works while the sigmoids do. */
#include "ops/norm/gated/kernel.h"

#include "simd/convert.h"
#include "simd/norm.h"
#include "simd/rows.h"

/* ---- One group of one row ---- */

static ow_span run_of(const ow_gated_norm *op, const ow_view *view, int64_t row, int64_t group) {
    return ow_span_from(ow_span_of(view, row), group * op->group);
}

/* Where the kernels find a tensor: `stage` if it is absent or strided. */
static ow_span place_for(const ow_gated_norm *op, const ow_view *view, int64_t row, int64_t group,
                         ow_floats stage) {
    return view && ow_view_rows_are_dense(view) ? run_of(op, view, row, group)
                                                : ow_f32_span(stage.data);
}

static ow_span input(const ow_gated_norm *op, const ow_view *view, int64_t row, int64_t group,
                     ow_floats stage) {
    if (view && !ow_view_rows_are_dense(view))
        ow_widen(&OW_SIMD_NAME(ow_convert), stage.data, run_of(op, view, row, group), op->group);
    return place_for(op, view, row, group, stage);
}

static void deliver(const ow_gated_norm *op, const ow_view *view, int64_t row, int64_t group,
                    ow_floats stage) {
    if (view && !ow_view_rows_are_dense(view))
        ow_narrow(&OW_SIMD_NAME(ow_convert), run_of(op, view, row, group), stage.data, op->group);
}

typedef enum gating { UNGATED, GATE_FIRST, GATE_LAST } gating;

typedef struct group_work {
    int64_t size;
    float eps;
    ow_span x, z, grad;
    ow_span out, z_grad; /* `out` is the gradient of x in the backward pass */
    const vf *weight, *bias;
    vf *sigmoid, *dweight, *dbias;
} group_work;

static group_work group_at(const ow_gated_norm_work *work, int64_t row, int64_t group) {
    const ow_gated_norm *op = work->op;
    return (group_work){
        .size = op->group,
        .eps = (float)op->eps,
        .x = input(op, op->x, row, group, work->x),
        .z = input(op, op->z, row, group, work->z),
        .grad = input(op, op->out_grad, row, group, work->grad),
        .out = place_for(op, op->out_grad ? op->x_grad : op->out, row, group, work->x),
        .z_grad = place_for(op, op->z_grad, row, group, work->z),
        .weight = vf_row(work->weight, group),
        .bias = vf_row(work->bias, group),
        .sigmoid = vf_row(work->sigmoid, 0),
        .dweight = op->out_grad ? vf_row(work->dweight, group) : NULL,
        .dbias = op->out_grad ? vf_row(work->dbias, group) : NULL,
    };
}

OW_INLINE char *vector_at(ow_span run, int64_t v) {
    return run.data + v * VF_LANES * ow_dtype_size(run.dtype);
}

OW_INLINE vf load(ow_span run, int64_t v, int64_t count) {
    return vf_load_upto(vector_at(run, v), run.dtype, count);
}

/* ---- The first sweep: sigmoids and sums ---- */

typedef struct sums {
    vf squares, dots;
} sums;

/* `chains` vectors from v on, each of `count` elements. */
OW_INLINE void add_vectors(sums *to, const group_work *it, gating how, bool is_backward, int64_t v,
                           int chains, int64_t count) {
    enum { LEAD = 4096 };
    vf z[VF_CHAINS], sigmoid[VF_CHAINS];
    OW_UNROLL
    for (int i = 0; i < chains; i++)
        z[i] = how ? load(it->z, v + i, count) : vf_splat(0);
    if (how)
        vf_logistic_chains(sigmoid, z, false, chains);
    OW_UNROLL
    for (int i = 0; i < chains; i++) {
        const vf gate = how ? z[i] * (it->sigmoid[v + i] = sigmoid[i]) : vf_splat(1);
        const vf x = load(it->x, v + i, count), u = how == GATE_FIRST ? x * gate : x;
        to->squares = vf_fma(u, u, to->squares);
        if (is_backward) {
            const vf grad = load(it->grad, v + i, count);
            to->dots =
                vf_fma((how == GATE_LAST ? grad * gate : grad) * it->weight[v + i], u, to->dots);
        }
        if (i * sizeof(vf) % OW_CACHE_LINE)
            continue;
        ow_prefetch((uintptr_t)vector_at(it->x, v + i) + LEAD);
        ow_prefetch((uintptr_t)vector_at(it->z, v + i) + LEAD);
        ow_prefetch((uintptr_t)vector_at(it->out, v + i));
        if (is_backward) {
            ow_prefetch((uintptr_t)vector_at(it->grad, v + i) + LEAD);
            ow_prefetch((uintptr_t)vector_at(it->z_grad, v + i));
        }
    }
}

OW_INLINE sums sums_of(const group_work *it, gating how, bool is_backward) {
    sums total = {vf_splat(0), vf_splat(0)};
    int64_t v = 0;
    for (; (v + VF_CHAINS) * VF_LANES <= it->size; v += VF_CHAINS)
        add_vectors(&total, it, how, is_backward, v, VF_CHAINS, VF_LANES);
    for (; v < vf_count(it->size); v++)
        add_vectors(&total, it, how, is_backward, v, 1, it->size - v * VF_LANES);
    return total;
}

/* ---- The second sweep ---- */

OW_INLINE void forward_group(const group_work *it, gating how, float factor) {
    for (int64_t v = 0, left = it->size; left > 0; v++, left -= VF_LANES) {
        const vf x = load(it->x, v, left);
        const vf gate = how ? load(it->z, v, left) * it->sigmoid[v] : vf_splat(1);
        const vf n =
            vf_fma((how == GATE_FIRST ? x * gate : x) * factor, it->weight[v], it->bias[v]);
        vf_store_upto(vector_at(it->out, v), it->out.dtype, how == GATE_LAST ? n * gate : n, left);
    }
}

/* With n = u * factor and along = mean(dn * n): du = factor * (dn - n * along). */
OW_INLINE void backward_group(const group_work *it, gating how, float factor, float along) {
    for (int64_t v = 0, left = it->size; left > 0; v++, left -= VF_LANES) {
        const vf x = load(it->x, v, left), grad = load(it->grad, v, left);
        const vf z = how ? load(it->z, v, left) : x, gate = how ? z * it->sigmoid[v] : vf_splat(1);
        const vf n = (how == GATE_FIRST ? x * gate : x) * factor;
        const vf dresult = how == GATE_LAST ? grad * gate : grad;
        const vf du = factor * vf_fma(dresult, it->weight[v], n * -along);
        it->dweight[v] = vf_fma(dresult, n, it->dweight[v]);
        it->dbias[v] += dresult;
        if (how) {
            const vf dgate =
                how == GATE_FIRST ? du * x : grad * vf_fma(n, it->weight[v], it->bias[v]);
            vf_store_upto(vector_at(it->z_grad, v), it->z_grad.dtype,
                          dgate * vf_silu_slope(z, it->sigmoid[v]), left);
        }
        vf_store_upto(vector_at(it->out, v), it->out.dtype, how == GATE_FIRST ? du * gate : du,
                      left);
    }
}

/* ---- Rows ---- */

OW_INLINE bool is_all(const group_work *it, opw_dtype dtype, gating how, bool is_backward) {
    return it->x.dtype == dtype && it->out.dtype == dtype && (!how || it->z.dtype == dtype) &&
           (!is_backward || (it->grad.dtype == dtype && (!how || it->z_grad.dtype == dtype)));
}

/* Makes the usual case's dtypes constants. */
OW_INLINE group_work all_as(group_work it, opw_dtype dtype) {
    it.x.dtype = it.z.dtype = it.grad.dtype = it.out.dtype = it.z_grad.dtype = dtype;
    return it;
}

/* Returns false, with no result written, if floats are too narrow for the group. That includes an
 * infinite gradient, which gives NaN on a u that has underflowed. */
OW_INLINE bool run_group(group_work it, gating how, bool is_backward) {
    const sums total = sums_of(&it, how, is_backward);
    const float mean_square = vf_reduce_add(total.squares) / (float)it.size + it.eps;
    const float factor = 1 / sqrtf(mean_square);
    const float along = is_backward ? vf_reduce_add(total.dots) * factor / (float)it.size : 0;
    if (!ow_norm_fits_floats(mean_square) || !isfinite(along))
        return false;
    if (is_backward)
        backward_group(&it, how, factor, along);
    else
        forward_group(&it, how, factor);
    return true;
}

OW_INLINE void run_groups(const ow_gated_norm_work *work, int64_t row, gating how) {
    const ow_gated_norm *op = work->op;
    for (int64_t group = 0; group < op->groups; group++) {
        const group_work it = group_at(work, row, group);
        bool is_done;
        if (is_all(&it, OPW_FLOAT32, how, op->out_grad))
            is_done = run_group(all_as(it, OPW_FLOAT32), how, op->out_grad);
        else if (is_all(&it, OPW_BFLOAT16, how, op->out_grad))
            is_done = run_group(all_as(it, OPW_BFLOAT16), how, op->out_grad);
        else
            is_done = run_group(it, how, op->out_grad);
        if (!is_done) {
            ow_gated_norm_wide(work, row, group);
            continue;
        }
        deliver(op, op->out_grad ? op->x_grad : op->out, row, group, work->x);
        deliver(op, op->z_grad, row, group, work->z);
    }
}

static void run_rows(const ow_gated_norm_work *work, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; row++)
        if (!work->op->z)
            run_groups(work, row, UNGATED);
        else if (work->op->gates_first)
            run_groups(work, row, GATE_FIRST);
        else
            run_groups(work, row, GATE_LAST);
}

static void load_parameter(const ow_gated_norm *op, ow_floats to, const ow_view *view) {
    if (view)
        vf_load_block(
            to, (ow_block){view->data, view->dtype, op->group * view->stride[0], view->stride[0]},
            op->groups, op->group);
    else
        vf_clear_rows(to, op->groups);
}

static void forward(const ow_gated_norm_work *work, int64_t first_row, int64_t end) {
    load_parameter(work->op, work->weight, work->op->weight);
    load_parameter(work->op, work->bias, work->op->bias);
    run_rows(work, first_row, end);
}

static void backward(const ow_gated_norm_work *work, int64_t first_row, int64_t end) {
    enum { FLOAT_ROWS = 16 }; /* summed as floats before they join the doubles */
    const ow_gated_norm *op = work->op;
    load_parameter(op, work->weight, op->weight);
    load_parameter(op, work->bias, op->bias);
    for (int64_t first = first_row; first < end; first += FLOAT_ROWS) {
        vf_clear_rows(work->dweight, op->groups);
        vf_clear_rows(work->dbias, op->groups);
        run_rows(work, first, ow_min(first + FLOAT_ROWS, end));
        for (int64_t group = 0; group < op->groups; group++) {
            double *wide = work->sums + group * op->group;
            OW_SIMD_NAME(ow_convert).add_wide(wide, ow_floats_row(work->dweight, group), op->group);
            OW_SIMD_NAME(ow_convert)
                .add_wide(wide + op->D, ow_floats_row(work->dbias, group), op->group);
        }
    }
}

const ow_gated_norm_kernels OW_SIMD_NAME(ow_gated_norm_rows) = {forward, backward};
