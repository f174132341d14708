#include "generated/mamba.h"
#include "ops/norm/gated/call.h"
#include "reference/dense.h"
#include "reference/scalar.h"

static double gate(const ow_gated_norm *op, int64_t i, bool before_norm) {
    if (!op->z || op->gates_first != before_norm)
        return 1;
    const double z = ow_get(op->z, i);
    return op->is_sigmoid ? 1 / (1 + exp(-z)) : ow_silu(z);
}

static double gate_slope(const ow_gated_norm *op, int64_t i) {
    const double z = ow_get_or_zero(op->z, i);
    return op->is_sigmoid ? 1 / (2 + 2 * cosh(z)) : ow_silu_slope(z);
}

static void normalise_group(const void *job, int64_t group, double *scratch) {
    const ow_gated_norm *op = job;
    const int64_t first = group * op->group_size, end = first + op->group_size;
    double squares = 0, dots = 0;
    (void)scratch;
    for (int64_t i = first; i < end; i++) {
        const double u = ow_get(op->x, i) * gate(op, i, true);
        squares += u * u;
        dots += ow_get_or_zero(op->out_grad, i) * gate(op, i, false) *
                ow_get(op->weight, i % op->D) * u;
    }
    const double factor = 1 / sqrt(squares / (double)op->group_size + op->eps);
    for (int64_t i = first; i < end; i++) {
        const double x = ow_get(op->x, i), weight = ow_get(op->weight, i % op->D);
        const double normed = x * gate(op, i, true) * factor;
        const double result = normed * weight + ow_get_or_zero(op->bias, i % op->D);
        const double grad = ow_get_or_zero(op->out_grad, i), dresult = grad * gate(op, i, false);
        const double du =
            factor * (dresult * weight - normed * dots * factor / (double)op->group_size);
        ow_add(op->out, i, result * gate(op, i, false));
        ow_add(op->weight_grad, i % op->D, dresult * normed);
        ow_add(op->bias_grad, i % op->D, dresult);
        ow_add(op->x_grad, i, du * gate(op, i, true));
        ow_add(op->z_grad, i, (op->gates_first ? du * x : grad * result) * gate_slope(op, i));
    }
}

static opw_status normalise(const ow_call *call) {
    const ow_gated_norm op = ow_gated_norm_of(call);
    const int64_t groups = op.group_size ? op.x->numel / op.group_size : 0;
    if (!op.weight_grad && !op.bias_grad)
        return ow_dense_each(call, groups, 0, normalise_group, &op);
    for (int64_t group = 0; group < groups; group++) /* all add to the same sums */
        normalise_group(&op, group, NULL);
    return OPW_OK;
}

opw_status ow_gated_norm_reference(const ow_call *call) {
    return ow_dense_accumulate(call, normalise);
}
