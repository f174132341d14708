#include "ops/activation/gated/kernel.h"

#include "ops/rowwise.h"
#include "simd/gating.h"
#include "simd/rows.h"
#include "simd/spans.h"

/* The first three are the forward pass of the usual functions without clamps. */
typedef enum pass { SILU, GELU, GELU_TANH, FORWARD, BACKWARD } pass;

/* One row of each tensor. An absent one has no data. */
typedef struct row_operands {
    ow_span gate, up, out, out_grad, gate_grad, up_grad;
    ow_gating gating;
} row_operands;

/* VF_CHAINS vectors at once, with the bits of `any_vector`. */
OW_INLINE void chained_vectors(const row_operands *r, opw_dtype dense, ow_nonlinearity function,
                               int64_t first) {
    const bool is_gelu = function == OW_GELU;
    vf z[VF_CHAINS], curve[VF_CHAINS]; /* the bell, or the sigmoid */
    OW_UNROLL
    for (int v = 0; v < VF_CHAINS; v++) {
        z[v] = vf_read(r->gate, dense, first + v * VF_LANES, VF_LANES);
        curve[v] = is_gelu ? vf_bell_exponent(z[v])
                           : vf_sigmoid_argument(function, r->gating.alpha, z[v]).value;
    }
    if (is_gelu)
        vf_exp_each(curve, VF_CHAINS);
    else
        vf_logistic_chains(curve, curve, false, VF_CHAINS);
    OW_UNROLL
    for (int v = 0; v < VF_CHAINS; v++) {
        const int64_t i = first + v * VF_LANES;
        vf out = is_gelu ? vf_gelu(z[v], curve[v]).value : z[v] * curve[v];
        if (r->up.data)
            out *= vf_read(r->up, dense, i, VF_LANES) + r->gating.up_offset;
        vf_write(r->out, dense, i, VF_LANES, out);
    }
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

OW_INLINE void activate_as(opw_dtype dense, pass which, const ow_gating_task *task) {
    const ow_gating_call *op = task->op;
    const int64_t end = task->end_column;
    row_operands r = {.gating = op->gating};
    if (which < FORWARD)
        r.gating.function = which == SILU ? OW_SILU : which == GELU ? OW_GELU : OW_GELU_TANH;
    for (ow_walk at = ow_walk_rows(op->gate, task->first_row, task->end_row); ow_walk_on(&at);) {
        ow_follow(&r.gate, op->gate, &at);
        ow_follow(&r.up, op->up, &at);
        if (which == BACKWARD) {
            ow_follow(&r.out_grad, op->out_grad, &at);
            ow_follow(&r.gate_grad, op->gate_grad, &at);
            ow_follow(&r.up_grad, op->up_grad, &at);
        } else {
            ow_follow(&r.out, op->out, &at);
        }
        int64_t i = task->first_column;
        for (; which < FORWARD && i + VF_CHAINS * VF_LANES <= end; i += VF_CHAINS * VF_LANES)
            chained_vectors(&r, dense, r.gating.function, i);
        for (; i < end; i += VF_LANES)
            any_vector(&r, dense, which == BACKWARD, i, ow_min(end - i, VF_LANES));
    }
}

OW_INLINE void activate(pass which, const ow_gating_task *task) {
    switch (vf_build_for(task->dense)) {
    case OPW_FLOAT32: activate_as(OPW_FLOAT32, which, task); break;
    case OPW_BFLOAT16: activate_as(OPW_BFLOAT16, which, task); break;
    default: activate_as(OW_ANY_LAYOUT, which, task); break;
    }
}

static void silu(const ow_gating_task *task) {
    activate(SILU, task);
}

static void gelu(const ow_gating_task *task) {
    activate(GELU, task);
}

static void gelu_tanh(const ow_gating_task *task) {
    activate(GELU_TANH, task);
}

static void forward(const ow_gating_task *task) {
    activate(FORWARD, task);
}

static void backward(const ow_gating_task *task) {
    activate(BACKWARD, task);
}

const ow_gating_kernels OW_SIMD_NAME(ow_gating_rows) = {silu, gelu, gelu_tanh, forward, backward};
