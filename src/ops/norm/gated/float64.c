/* The gated norm in doubles, for the rare group whose squares or products leave the range of
 * floats. An element is read before it is written, since `out` may be `x`. */
#include <math.h>

#include "base/half.h"
#include "ops/norm/gated/kernel.h"
#include "simd/convert.h"

/* A tensor's part in the group. That of an absent one has no data. */
static ow_span span_of(const ow_gated_norm *op, const ow_view *view, int64_t row, int64_t group) {
    return view ? ow_span_from(ow_span_of(view, row), group * op->group_size) : (ow_span){0};
}

static double load(ow_span span, int64_t i) {
    return span.data ? ow_load_f32(span.data + i * span.stride, span.dtype) : 0;
}

static void store(ow_span span, int64_t i, double value) {
    if (span.data)
        ow_store_f32(span.data + i * span.stride, span.dtype, (float)value);
}

/* act(z) stands on one side of the norm, and 1 on the other. */
typedef struct gate {
    double before, after, slope;
} gate;

static gate gate_at(const ow_gated_norm *op, ow_span gates, int64_t i) {
    if (!op->z)
        return (gate){1, 1, 0};
    const double z = load(gates, i), sigmoid = 1 / (1 + exp(-z));
    const double value = op->is_sigmoid ? sigmoid : z * sigmoid;
    const double slope = sigmoid * (op->is_sigmoid ? 1 - sigmoid : 1 + z * (1 - sigmoid));
    return op->gates_first ? (gate){value, 1, slope} : (gate){1, value, slope};
}

void ow_gated_norm_float64(const ow_gated_norm_task *task, int64_t row, int64_t group) {
    const ow_gated_norm *op = task->op;
    const ow_span x = span_of(op, op->x, row, group), z = span_of(op, op->z, row, group);
    const ow_span grad = span_of(op, op->out_grad, row, group),
                  out = span_of(op, op->out, row, group);
    const ow_span x_grad = span_of(op, op->x_grad, row, group);
    const ow_span z_grad = span_of(op, op->z_grad, row, group);
    const float *weight = ow_floats_row(task->weight, group);
    const float *bias = ow_floats_row(task->bias, group);

    double squares = 0, dots = 0;
    for (int64_t i = 0; i < op->group_size; i++) {
        const gate g = gate_at(op, z, i);
        const double u = load(x, i) * g.before;
        squares += u * u;
        dots += load(grad, i) * g.after * weight[i] * u;
    }
    const double factor = 1 / sqrt(squares / (double)op->group_size + op->eps);
    const double projection = dots * factor / (double)op->group_size;

    for (int64_t i = 0, channel = group * op->group_size; i < op->group_size; i++, channel++) {
        const gate g = gate_at(op, z, i);
        const double n = load(x, i) * g.before * factor, result = n * weight[i] + bias[i];
        if (!op->out_grad) {
            store(out, i, result * g.after);
            continue;
        }
        const double dresult = load(grad, i) * g.after;
        const double du = factor * (dresult * weight[i] - n * projection);
        task->sums[channel] += dresult * n;
        task->sums[op->D + channel] += dresult;
        store(z_grad, i, (op->gates_first ? du * load(x, i) : load(grad, i) * result) * g.slope);
        store(x_grad, i, du * g.before);
    }
}
