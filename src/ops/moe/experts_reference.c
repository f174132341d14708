/* grouped_matmul and the whole experts, one expert and one row at a time. */
#include <math.h>
#include <stdlib.h>

#include "core/dense.h"
#include "core/element.h"
#include "core/status.h"
#include "ops/moe/experts.h"
#include "ops/moe/generated.h"
#include "ops/quant/reference.h"

/* ---- Memory ---- */

typedef struct pool {
    double *block[12];
    int count;
    bool has_failed;
} pool;

static double *take(pool *from, int64_t rows, int64_t columns) {
    double *block = from->block[from->count++] = ow_dense_zeros(rows, columns);
    from->has_failed |= !block;
    return block;
}

static opw_status release(pool *all, const ow_call *call) {
    while (all->count)
        free(all->block[--all->count]);
    return all->has_failed
               ? ow_fail(OPW_ERROR_OUT_OF_MEMORY, call->op->info.name, "no memory for an expert")
               : OPW_OK;
}

/* Part `index` of a tensor that is made of parts of `count`; zeros if it is absent. */
static double *read_part(double *to, const ow_view *view, int64_t index, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = view ? ow_get(view, index * count + i) : 0;
    return to;
}

static void write_part(const ow_view *view, int64_t index, const double *from, int64_t count) {
    for (int64_t i = 0; view && i < count; i++)
        ow_set(view, index * count + i, from[i]);
}

/* ---- One linear layer ---- */

typedef struct layer {
    int64_t n, k;
    double *weight, *bias; /* n x k, and n */
} layer;

static layer new_layer(pool *memory, int64_t n, int64_t k) {
    double *weight = take(memory, n, k + 1);
    return (layer){n, k, weight, weight ? weight + n * k : NULL};
}

static void read_layer(const layer *to, const ow_view *weight, const ow_view *bias, int64_t e) {
    read_part(to->weight, weight, e, to->n * to->k);
    read_part(to->bias, bias, e, to->n);
}

static void write_layer(const ow_view *weight, const ow_view *bias, int64_t e, const layer *from) {
    write_part(weight, e, from->weight, from->n * from->k);
    write_part(bias, e, from->bias, from->n);
}

static void apply(double *out, const layer *of, const double *in) {
    for (int64_t n = 0; n < of->n; n++) {
        out[n] = of->bias[n];
        for (int64_t k = 0; k < of->k; k++)
            out[n] += of->weight[n * of->k + k] * in[k];
    }
}

/* in_grad += weight^T . out_grad */
static void add_input_grad(double *in_grad, const layer *of, const double *out_grad) {
    ow_dense_multiply(in_grad, out_grad, 0, 1, of->weight, 1, of->k, of->n);
}

static void add_layer_grad(const layer *grad, const double *out_grad, const double *in,
                           double bias_factor) {
    ow_dense_multiply(grad->weight, out_grad, 1, 0, in, grad->n, grad->k, 1);
    for (int64_t n = 0; n < grad->n; n++)
        grad->bias[n] += bias_factor * out_grad[n];
}

/* ---- grouped_matmul ---- */

opw_status ow_grouped_matmul_reference(const ow_call *call) {
    const ow_grouped_matmul op = ow_grouped_matmul_operands(call);
    pool memory = {0};
    const layer group = new_layer(&memory, op.N, op.K);
    double *in = take(&memory, 1, op.K), *out = take(&memory, 1, op.N);
    for (int64_t r = 0; !memory.has_failed && r < op.M; r++)
        write_part(op.out, r, out, op.N);
    for (int64_t e = 0; !memory.has_failed && e < op.E; e++) {
        read_layer(&group, op.weight, op.bias, e);
        for (int64_t r = ow_view_index(op.offsets, e); r < ow_view_index(op.offsets, e + 1); r++) {
            apply(out, &group, read_part(in, op.x, r, op.K));
            write_part(op.out, r, out, op.N);
        }
    }
    return release(&memory, call);
}

opw_status ow_grouped_matmul_grad_reference(const ow_call *call) {
    const ow_grouped_matmul_grad op = ow_grouped_matmul_grad_operands(call);
    pool memory = {0};
    const layer group = new_layer(&memory, op.N, op.K), grad = new_layer(&memory, op.N, op.K);
    double *in = take(&memory, 1, op.K), *out_grad = take(&memory, 1, op.N);
    double *x_grad = take(&memory, op.M, op.K);
    if (memory.has_failed)
        return release(&memory, call);
    for (int64_t e = 0; e < op.E; e++) {
        read_layer(&group, op.weight, NULL, e);
        read_layer(&grad, NULL, NULL, e);
        for (int64_t r = ow_view_index(op.offsets, e); r < ow_view_index(op.offsets, e + 1); r++) {
            add_input_grad(x_grad + r * op.K, &group, read_part(out_grad, op.out_grad, r, op.N));
            add_layer_grad(&grad, out_grad, read_part(in, op.x, r, op.K), 1);
        }
        write_layer(op.weight_grad, op.bias_grad, e, &grad);
    }
    write_part(op.x_grad, 0, x_grad, op.M * op.K);
    return release(&memory, call);
}

/* ---- The activation ---- */

/* Leaves the derivative in *slope. */
static double activate(const ow_activation *how, double z, double *slope) {
    const double root = sqrt(2 / M_PI), inner = root * (z + 0.044715 * z * z * z);
    const double sigmoid = 1 / (1 + exp(-how->alpha * z)), phi = erfc(-z / M_SQRT2) / 2;
    const double half = 1 / (1 + exp(-2 * inner)); /* (1 + tanh(inner)) / 2 */
    switch (how->function) {
    case OW_SILU: *slope = sigmoid + z * how->alpha * sigmoid * (1 - sigmoid); return z * sigmoid;
    case OW_GELU: *slope = phi + z * root / 2 * exp(-z * z / 2); return z * phi;
    case OW_GELU_TANH:
        *slope = half + 2 * z * half * (1 - half) * root * (1 + 3 * 0.044715 * z * z);
        return z * half;
    case OW_RELU: *slope = z > 0; return z < 0 ? 0 : z;
    default: *slope = z < 0 ? 0 : 2 * z; return z < 0 ? 0 : z * z;
    }
}

/* Channel i of `hidden`. Replaces its inputs by their gradients, where its own is `grad`. */
static double hidden_channel(const ow_activation *how, double *gate_up, int64_t i, double grad) {
    double *gate = gate_up + (how->layout == OW_INTERLEAVED ? 2 * i : i), slope;
    const double limit = how->limit;
    const bool is_cut = !how->limit_after_activation && *gate > limit;
    double left = activate(how, is_cut ? limit : *gate, &slope), right = 1;
    if (is_cut || (how->limit_after_activation && left > limit))
        slope = 0;
    if (how->limit_after_activation && left > limit)
        left = limit;
    if (how->layout != OW_NO_GATE) {
        double *up = gate + (how->layout == OW_INTERLEAVED ? 1 : how->width);
        right = (fabs(*up) > limit ? copysign(limit, *up) : *up) + how->up_offset;
        *up = grad * left * !(fabs(*up) > limit);
    }
    *gate = grad * slope * right;
    return left * right;
}

/* ---- moe_experts ---- */

/* The first route to expert e from `route` on, or -1. */
static int64_t next_route(const ow_view *top_k_index, int64_t e, int64_t route) {
    while (route < top_k_index->numel && ow_view_index(top_k_index, route) != e)
        route++;
    return route < top_k_index->numel ? route : -1;
}

opw_status ow_moe_experts_reference(const ow_call *call) {
    const ow_moe_experts op = ow_moe_experts_operands(call);
    const ow_activation how = ow_activation_of(call, op.N);
    pool memory = {0};
    const layer up = new_layer(&memory, op.N, op.H), down = new_layer(&memory, op.H, op.I);
    double *row = take(&memory, 1, op.H), *gate_up = take(&memory, 1, op.N);
    double *hidden = take(&memory, 1, op.I), *out = take(&memory, op.T, op.H);
    if (memory.has_failed)
        return release(&memory, call);
    for (int64_t i = 0; i < op.T * op.k; i++)
        write_part(op.gate_up, i, gate_up, op.N);
    for (int64_t e = 0; e < op.E; e++) {
        if (next_route(op.top_k_index, e, 0) < 0)
            continue;
        read_layer(&up, op.gate_up_proj, op.gate_up_bias, e);
        read_layer(&down, op.down_proj, op.down_bias, e);
        for (int64_t i = 0; (i = next_route(op.top_k_index, e, i)) >= 0; i++) {
            apply(gate_up, &up, read_part(row, op.x, i / op.k, op.H));
            write_part(op.gate_up, i, gate_up, op.N);
            for (int64_t c = 0; c < op.I; c++)
                hidden[c] = ow_round_to(op.x->dtype, hidden_channel(&how, gate_up, c, 0));
            apply(row, &down, hidden);
            for (int64_t h = 0; h < op.H; h++)
                out[i / op.k * op.H + h] += ow_get(op.top_k_weights, i) * row[h];
        }
    }
    write_part(op.out, 0, out, op.T * op.H);
    return release(&memory, call);
}

typedef struct expert_grad {
    ow_moe_experts_grad op;
    ow_activation how;
    layer up, down, up_grad, down_grad;
    double *x, *g, *gate_up, *hidden, *x_grad;
} expert_grad;

/* Returns the gradient of the route's weight. */
static double add_route_grad(const expert_grad *of, int64_t route) {
    const ow_moe_experts_grad *op = &of->op;
    const int64_t t = route / op->k;
    const double w = ow_get(op->top_k_weights, route);
    double *u = read_part(of->hidden, NULL, 0, op->I), w_grad = 0;
    add_input_grad(u, &of->down, read_part(of->g, op->out_grad, t, op->H));
    read_part(of->gate_up, op->gate_up, route, op->N);
    for (int64_t c = 0; c < op->I; c++) {
        const double hidden = hidden_channel(&of->how, of->gate_up, c, w * u[c]);
        w_grad += u[c] * hidden;
        of->hidden[c] = ow_round_to(op->x->dtype, w * hidden);
    }
    for (int64_t h = 0; op->down_bias && h < op->H; h++)
        w_grad += of->g[h] * of->down.bias[h];
    for (int64_t n = 0; n < op->N; n++)
        of->gate_up[n] = ow_round_to(op->x->dtype, of->gate_up[n]);
    add_layer_grad(&of->down_grad, of->g, of->hidden, w);
    add_layer_grad(&of->up_grad, of->gate_up, read_part(of->x, op->x, t, op->H), 1);
    add_input_grad(of->x_grad + t * op->H, &of->up, of->gate_up);
    return w_grad;
}

opw_status ow_moe_experts_grad_reference(const ow_call *call) {
    const ow_moe_experts_grad op = ow_moe_experts_grad_operands(call);
    pool memory = {0};
    expert_grad of = {.op = op, .how = ow_activation_of(call, op.N)};
    of.up = new_layer(&memory, op.N, op.H);
    of.up_grad = new_layer(&memory, op.N, op.H);
    of.down = new_layer(&memory, op.H, op.I);
    of.down_grad = new_layer(&memory, op.H, op.I);
    of.x = take(&memory, 1, op.H);
    of.g = take(&memory, 1, op.H);
    of.gate_up = take(&memory, 1, op.N);
    of.hidden = take(&memory, 1, op.I);
    of.x_grad = take(&memory, op.T, op.H);
    if (memory.has_failed)
        return release(&memory, call);
    for (int64_t i = 0; i < op.T * op.k; i++)
        write_part(op.top_k_weights_grad, i, &(double){0}, 1);
    for (int64_t e = 0; e < op.E; e++) {
        read_layer(&of.up, op.gate_up_proj, NULL, e);
        read_layer(&of.down, op.down_proj, op.down_bias, e);
        read_layer(&of.up_grad, NULL, NULL, e);
        read_layer(&of.down_grad, NULL, NULL, e);
        for (int64_t i = 0; (i = next_route(op.top_k_index, e, i)) >= 0; i++)
            write_part(op.top_k_weights_grad, i, &(double){add_route_grad(&of, i)}, 1);
        write_layer(op.gate_up_proj_grad, op.gate_up_bias_grad, e, &of.up_grad);
        write_layer(op.down_proj_grad, op.down_bias_grad, e, &of.down_grad);
    }
    write_part(op.x_grad, 0, of.x_grad, op.T * op.H);
    return release(&memory, call);
}

/* ---- quant_moe_experts ---- */

/* Expert e as the `b` of quant_linear. */
static ow_view weights_of(const ow_view *all, int64_t e) {
    char *data = all->data + e * all->stride[0];
    if (all->dtype == OPW_UINT8)
        return (ow_view){data, OPW_UINT8, 1, all->shape[1], {all->shape[1]}, {1}};
    return (ow_view){data,
                     OPW_INT8,
                     2,
                     all->shape[1] * all->shape[2],
                     {all->shape[2], all->shape[1]},
                     {all->stride[2], all->stride[1]}};
}

/* Overwrites `in`. */
static void apply_int8(double *out, double *in, int64_t k, const ow_view *weights,
                       const ow_view *scale, const ow_view *bias, int64_t e) {
    const ow_view b = weights_of(weights, e);
    double peak = 0;
    for (int64_t i = 0; i < k; i++)
        peak = fabs(in[i]) > peak || isnan(in[i]) ? fabs(in[i]) : peak;
    for (int64_t i = 0; i < k; i++)
        in[i] = ow_reference_code(in[i], peak);
    for (int64_t j = 0, at = e * scale->shape[1]; j < scale->shape[1]; j++, at++) {
        double sum = 0;
        for (int64_t i = 0; i < k; i++)
            sum += in[i] * ow_reference_weight(&b, i, j);
        out[j] = sum * ow_get(scale, at) * (peak / 127) + (bias ? ow_get(bias, at) : 0);
    }
}

opw_status ow_quant_moe_experts_reference(const ow_call *call) {
    const ow_quant_moe_experts op = ow_quant_moe_experts_operands(call);
    const ow_activation how = ow_activation_of(call, op.N);
    pool memory = {0};
    double *row = take(&memory, 1, op.H), *gate_up = take(&memory, 1, op.N);
    double *hidden = take(&memory, 1, how.width), *out = take(&memory, op.T, op.H);
    if (memory.has_failed)
        return release(&memory, call);
    for (int64_t i = 0; i < op.T * op.k; i++) {
        const int64_t e = ow_view_index(op.top_k_index, i);
        if (e < 0 || e == op.E)
            continue;
        apply_int8(gate_up, read_part(row, op.x, i / op.k, op.H), op.H, op.gate_up_proj,
                   op.gate_up_scale, op.gate_up_bias, e);
        for (int64_t c = 0; c < how.width; c++)
            hidden[c] = ow_round_to(OPW_FLOAT32, hidden_channel(&how, gate_up, c, 0));
        apply_int8(row, hidden, how.width, op.down_proj, op.down_scale, op.down_bias, e);
        for (int64_t h = 0; h < op.H; h++)
            out[i / op.k * op.H + h] += ow_get(op.top_k_weights, i) * row[h];
    }
    write_part(op.out, 0, out, op.T * op.H);
    return release(&memory, call);
}
