#include "ops/activation/gated/kernel.h"

#include "ops/rowwise.h"
#include "simd/gating.h"
#include "simd/rows.h"
#include "simd/strips.h"

/* The usual functions without clamps, and all else. */
typedef enum form { SILU, GELU, GELU_TANH, ANY } form;

/* One row of each tensor. An absent one has no data. */
typedef struct row_operands {
    ow_span gate, up, out, out_grad, gate_grad, up_grad;
    ow_gating gating;
} row_operands;

/* A whole strip at once, with the bits of `any_vector`. */
OW_INLINE void chained_strip(const row_operands *r, opw_dtype dense, bool is_backward,
                             int64_t first) {
    static_assert((int)VF_STRIP <= VF_CHAINS, "each vector is a chain");
    const vf_strip strip = {first, VF_STRIP, VF_LANES};
    const bool is_gelu = r->gating.function == OW_GELU;
    vf z[VF_STRIP], curve[VF_STRIP]; /* the bell, or the sigmoid */
    vf result[VF_STRIP], up_grad[VF_STRIP];
    OW_UNROLL
    for (int v = 0; v < VF_STRIP; v++) {
        z[v] = vf_read_in(r->gate, dense, strip, v);
        curve[v] = is_gelu ? vf_bell_exponent(z[v])
                           : vf_sigmoid_argument(r->gating.function, r->gating.alpha, z[v]).value;
    }
    if (is_gelu)
        vf_exp_each(curve, VF_STRIP);
    else
        vf_logistic_chains(curve, curve, false, VF_STRIP);
    OW_UNROLL
    for (int v = 0; v < VF_STRIP; v++) {
        const vf_point u = vf_sigmoid_argument(r->gating.function, r->gating.alpha, z[v]);
        const vf_point gate =
            is_gelu ? vf_gelu(z[v], curve[v]) : vf_times_sigmoid(z[v], u, curve[v]);
        const vf grad = is_backward ? vf_read_in(r->out_grad, dense, strip, v) : vf_splat(0);
        result[v] = is_backward ? grad * gate.slope : gate.value;
        up_grad[v] = grad * gate.value;
        if (r->up.data)
            result[v] *= vf_read_in(r->up, dense, strip, v) + r->gating.up_offset;
    }
    if (!is_backward || r->gate_grad.data)
        vf_write_strip(is_backward ? r->gate_grad : r->out, dense, strip, result);
    if (is_backward && r->up_grad.data)
        vf_write_strip(r->up_grad, dense, strip, up_grad);
}

OW_INLINE void any_vector(const row_operands *r, opw_dtype dense, bool is_backward, int64_t i,
                          int64_t count) {
    const vf_point gate = vf_gate_factor(&r->gating, vf_read(r->gate, dense, i, count));
    const vf_point up =
        vf_up_factor(&r->gating, r->up.data ? vf_read(r->up, dense, i, count) : vf_splat(0));
    if (!is_backward) {
        vf_write(r->out, dense, i, count, gate.value * up.value);
        return;
    }
    const vf grad = vf_read(r->out_grad, dense, i, count);
    if (r->gate_grad.data)
        vf_write(r->gate_grad, dense, i, count, grad * gate.slope * up.value);
    if (r->up_grad.data)
        vf_write(r->up_grad, dense, i, count, grad * gate.value * up.slope);
}

OW_INLINE void activate_as(opw_dtype dense, form which, bool is_backward,
                           const ow_gating_task *task) {
    const ow_gating_call *op = task->op;
    const int64_t end = task->end_column;
    row_operands r = {.gating = op->gating};
    if (which != ANY)
        r.gating.function = which == SILU ? OW_SILU : which == GELU ? OW_GELU : OW_GELU_TANH;
    for (ow_walk at = ow_walk_rows(op->gate, task->first_row, task->end_row); ow_walk_on(&at);) {
        ow_follow(&r.gate, op->gate, &at);
        ow_follow(&r.up, op->up, &at);
        if (is_backward) {
            ow_follow(&r.out_grad, op->out_grad, &at);
            ow_follow(&r.gate_grad, op->gate_grad, &at);
            ow_follow(&r.up_grad, op->up_grad, &at);
        } else {
            ow_follow(&r.out, op->out, &at);
        }
        int64_t i = task->first_column;
        for (; which != ANY && i + VF_STRIP_LANES <= end; i += VF_STRIP_LANES)
            chained_strip(&r, dense, is_backward, i);
        for (; i < end; i += VF_LANES)
            any_vector(&r, dense, is_backward, i, ow_min(end - i, VF_LANES));
    }
}

OW_INLINE void activate(form which, bool is_backward, const ow_gating_task *task) {
    switch (vf_build_for(task->dense)) {
    case OPW_FLOAT32: activate_as(OPW_FLOAT32, which, is_backward, task); break;
    case OPW_BFLOAT16: activate_as(OPW_BFLOAT16, which, is_backward, task); break;
    default: activate_as(OW_ANY_LAYOUT, which, is_backward, task); break;
    }
}

static void silu(const ow_gating_task *task) {
    activate(SILU, false, task);
}

static void silu_backward(const ow_gating_task *task) {
    activate(SILU, true, task);
}

static void gelu(const ow_gating_task *task) {
    activate(GELU, false, task);
}

static void gelu_backward(const ow_gating_task *task) {
    activate(GELU, true, task);
}

static void gelu_tanh(const ow_gating_task *task) {
    activate(GELU_TANH, false, task);
}

static void gelu_tanh_backward(const ow_gating_task *task) {
    activate(GELU_TANH, true, task);
}

static void any(const ow_gating_task *task) {
    activate(ANY, false, task);
}

static void any_backward(const ow_gating_task *task) {
    activate(ANY, true, task);
}

const ow_gating_kernels OW_SIMD_NAME(ow_gating_rows) = {{silu, silu_backward},
                                                        {gelu, gelu_backward},
                                                        {gelu_tanh, gelu_tanh_backward},
                                                        {any, any_backward}};
