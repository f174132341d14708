/* grouped_matmul and the whole experts, one expert at a time. */
#include <math.h>

#include "base/element.h"
#include "generated/moe.h"
#include "ops/linear/w8a8/reference.h"
#include "ops/moe/experts/experts.h"

/* ---- One linear layer of each expert ---- */

typedef struct layer {
    const ow_dense *dense;
    const ow_view *weights, *biases;
    int64_t n, k;
    double *weight; /* n x k: the expert's weight, or its gradient */
    double *bias;
} layer;

static layer new_layer(ow_dense *dense, const ow_view *weights, const ow_view *biases, int64_t n,
                       int64_t k) {
    double *weight = ow_dense_take(dense, n, k);
    return (layer){dense, weights, biases, n, k, weight, ow_dense_take(dense, 1, n)};
}

static ow_factor weight_of(const layer *of, int64_t e) {
    const int64_t size = of->n * of->k;
    return ow_as_is(ow_dense_read(of->dense, of->weight, of->weights, e * size, size), of->k);
}

/* out = in . weight^T + bias */
static void apply(double *out, const layer *of, int64_t e, const double *in, int64_t rows) {
    for (int64_t r = 0; r < rows; r++)
        ow_dense_read(of->dense, out + r * of->n, of->biases, e * of->n, of->n);
    if (rows)
        ow_dense_multiply(of->dense, out, ow_as_is(in, of->k),
                          ow_transposed(weight_of(of, e).data, of->k), rows, of->n, of->k);
}

/* in_grad = out_grad . weight */
static void back_to_input(double *in_grad, const layer *of, int64_t e, const double *out_grad,
                          int64_t rows) {
    ow_dense_read(of->dense, in_grad, NULL, 0, rows * of->k);
    if (rows)
        ow_dense_multiply(of->dense, in_grad, ow_as_is(out_grad, of->n), weight_of(of, e), rows,
                          of->k, of->n);
}

/* Row r counts for the bias by factors[r], or once. */
static void back_to_layer(const ow_view *weights_grad, const ow_view *biases_grad, const layer *of,
                          int64_t e, const double *out_grad, const double *in,
                          const double *factors, int64_t rows) {
    const int64_t size = of->n * of->k;
    ow_dense_multiply(of->dense, ow_dense_read(of->dense, of->weight, NULL, 0, size),
                      ow_transposed(out_grad, of->n), ow_as_is(in, of->k), of->n, of->k, rows);
    ow_dense_write(of->dense, weights_grad, e * size, size, of->weight);
    ow_dense_multiply(of->dense, ow_dense_read(of->dense, of->bias, NULL, 0, of->n),
                      factors ? ow_as_is(factors, rows) : (ow_factor){&(double){1}, 0, 0},
                      ow_as_is(out_grad, of->n), 1, of->n, rows);
    ow_dense_write(of->dense, biases_grad, e * of->n, of->n, of->bias);
}

/* ---- grouped_matmul ---- */

opw_status ow_grouped_matmul_reference(const ow_call *call) {
    const ow_grouped_matmul op = ow_grouped_matmul_operands(call);
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    const layer group = new_layer(&dense, op.weight, op.bias, op.N, op.K);
    double *x = ow_dense_read(&dense, ow_dense_take(&dense, op.M, op.K), op.x, 0, op.x->numel);
    double *out = ow_dense_take(&dense, op.M, op.N);
    for (int64_t e = 0; !dense.lacks_memory && e < op.E; e++) {
        const int64_t r = ow_view_index(op.offsets, e), rows = ow_view_index(op.offsets, e + 1) - r;
        apply(out + r * op.N, &group, e, x + r * op.K, rows);
    }
    ow_dense_write(&dense, op.out, 0, op.out->numel, out);
    return ow_dense_close(&dense);
}

opw_status ow_grouped_matmul_grad_reference(const ow_call *call) {
    const ow_grouped_matmul_grad op = ow_grouped_matmul_grad_operands(call);
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    const layer group = new_layer(&dense, op.weight, NULL, op.N, op.K);
    double *x = ow_dense_read(&dense, ow_dense_take(&dense, op.M, op.K), op.x, 0, op.x->numel);
    double *grad = ow_dense_read(&dense, ow_dense_take(&dense, op.M, op.N), op.out_grad, 0,
                                 op.out_grad->numel);
    double *x_grad = ow_dense_take(&dense, op.M, op.K);
    for (int64_t e = 0; !dense.lacks_memory && e < op.E; e++) {
        const int64_t r = ow_view_index(op.offsets, e), rows = ow_view_index(op.offsets, e + 1) - r;
        back_to_input(x_grad + r * op.K, &group, e, grad + r * op.N, rows);
        back_to_layer(op.weight_grad, op.bias_grad, &group, e, grad + r * op.N, x + r * op.K, NULL,
                      rows);
    }
    ow_dense_write(&dense, op.x_grad, 0, op.x->numel, x_grad);
    return ow_dense_close(&dense);
}

/* ---- The activation ---- */

/* Leaves the derivative in *slope. */
static double activate(const ow_activation *how, double z, double *slope) {
    const double root = sqrt(2 / M_PI), inner = root * (z + 0.044715 * z * z * z);
    const double sigmoid = 1 / (1 + exp(-how->alpha * z)), phi = erfc(-z / M_SQRT2) / 2;
    const double half = 1 / (1 + exp(-2 * inner)); /* (1 + tanh(inner)) / 2 */
    switch (how->function) {
    case OW_MOE_ACTIVATION_SILU:
        *slope = sigmoid + z * how->alpha * sigmoid * (1 - sigmoid);
        return z * sigmoid;
    case OW_MOE_ACTIVATION_GELU: *slope = phi + z * root / 2 * exp(-z * z / 2); return z * phi;
    case OW_MOE_ACTIVATION_GELU_TANH:
        *slope = half + 2 * z * half * (1 - half) * root * (1 + 3 * 0.044715 * z * z);
        return z * half;
    case OW_MOE_ACTIVATION_RELU: *slope = z > 0; return z < 0 ? 0 : z;
    default: *slope = z < 0 ? 0 : 2 * z; return z < 0 ? 0 : z * z;
    }
}

/* Channel i of `hidden`. Replaces its inputs by their gradients, where its own is `grad`. */
static double hidden_channel(const ow_activation *how, double *gate_up, int64_t i, double grad) {
    double *gate = gate_up + (how->layout == OW_MOE_GATE_LAYOUT_INTERLEAVED ? 2 * i : i), slope;
    const double limit = how->limit;
    const bool is_cut = !how->limit_after_activation && *gate > limit;
    double left = activate(how, is_cut ? limit : *gate, &slope), right = 1;
    if (is_cut || (how->limit_after_activation && left > limit))
        slope = 0;
    if (how->limit_after_activation && left > limit)
        left = limit;
    if (how->layout != OW_MOE_GATE_LAYOUT_NONE) {
        double *up = gate + (how->layout == OW_MOE_GATE_LAYOUT_INTERLEAVED ? 1 : how->width);
        right = (fabs(*up) > limit ? copysign(limit, *up) : *up) + how->up_offset;
        *up = grad * left * !(fabs(*up) > limit);
    }
    *gate = grad * slope * right;
    return left * right;
}

/* ---- The routes of one expert ---- */

typedef struct expert {
    const ow_dense *dense;
    const ow_view *ids, *weights;
    ow_activation how;
    int64_t k, N, H;
    opw_dtype rounding; /* of `hidden` */
    int64_t most, rows;
    double *route, *w, *x, *gate_up, *hidden; /* a row for each route */
    double *sums;                             /* a row for each token */
} expert;

static int64_t count_routes(const ow_view *ids, int64_t e) {
    int64_t count = 0;
    for (int64_t i = 0; i < ids->numel; i++)
        count += ow_view_index(ids, i) == e;
    return count;
}

static expert new_expert(ow_dense *dense, const ow_view *x, const ow_view *ids,
                         const ow_view *weights, int64_t E, int64_t N) {
    expert it = {dense,         ids, weights,     ow_activation_of(dense->call, N),
                 ids->shape[1], N,   x->shape[1], .rounding = x->dtype};
    for (int64_t e = 0; e < E; e++)
        it.most = ow_max(it.most, count_routes(ids, e));
    it.route = ow_dense_take(dense, it.most, 1);
    it.w = ow_dense_take(dense, it.most, 1);
    it.x = ow_dense_take(dense, it.most, it.H);
    it.gate_up = ow_dense_take(dense, it.most, N);
    it.hidden = ow_dense_take(dense, it.most, it.how.width);
    it.sums = ow_dense_take(dense, 1, x->numel);
    return it;
}

static void find_routes(expert *it, int64_t e) {
    it->rows = 0;
    for (int64_t i = 0; i < it->ids->numel; i++)
        if (ow_view_index(it->ids, i) == e) {
            it->w[it->rows] = ow_get(it->weights, i);
            it->route[it->rows++] = (double)i;
        }
}

/* From a tensor with a row for every `routes_per_row` routes. */
static double *gather(double *rows, const expert *it, const ow_view *from, int64_t routes_per_row) {
    const int64_t width = from->shape[from->rank - 1];
    for (int64_t r = 0; r < it->rows; r++)
        ow_dense_read(it->dense, rows + r * width, from,
                      (int64_t)it->route[r] / routes_per_row * width, width);
    return rows;
}

/* Adds the rows of `x`, times `factors` if there are any, to their tokens. */
static void scatter(const expert *it, const double *factors) {
    for (int64_t r = 0; r < it->rows; r++)
        for (int64_t h = 0, t = (int64_t)it->route[r] / it->k; h < it->H; h++)
            it->sums[t * it->H + h] += (factors ? factors[r] : 1) * it->x[r * it->H + h];
}

static void activate_row(const void *job, int64_t r, double *scratch) {
    const expert *it = job;
    (void)scratch;
    for (int64_t c = 0; c < it->how.width; c++)
        it->hidden[r * it->how.width + c] =
            ow_round_to(it->rounding, hidden_channel(&it->how, it->gate_up + r * it->N, c, 0));
}

/* ---- moe_experts ---- */

opw_status ow_moe_experts_reference(const ow_call *call) {
    const ow_moe_experts op = ow_moe_experts_operands(call);
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    const layer up = new_layer(&dense, op.gate_up_proj, op.gate_up_bias, op.N, op.H);
    const layer down = new_layer(&dense, op.down_proj, op.down_bias, op.H, op.I);
    expert it = new_expert(&dense, op.x, op.top_k_index, op.top_k_weights, op.E, op.N);
    ow_dense_write(&dense, op.gate_up, 0, op.gate_up ? op.gate_up->numel : 0, NULL);
    for (int64_t e = 0; !dense.lacks_memory && e < op.E; e++) {
        find_routes(&it, e);
        apply(it.gate_up, &up, e, gather(it.x, &it, op.x, op.k), it.rows);
        for (int64_t r = 0; r < it.rows; r++)
            ow_dense_write(&dense, op.gate_up, (int64_t)it.route[r] * op.N, op.N,
                           it.gate_up + r * op.N);
        ow_dense_for(&dense, it.rows, 0, activate_row, &it);
        apply(it.x, &down, e, it.hidden, it.rows);
        scatter(&it, it.w);
    }
    ow_dense_write(&dense, op.out, 0, op.out->numel, it.sums);
    return ow_dense_close(&dense);
}

typedef struct expert_grad {
    const ow_moe_experts_grad *op;
    const expert *it;
    const double *g, *down_bias;
} expert_grad;

/* `hidden` comes as g . down_proj, and leaves as w * hidden; `gate_up` leaves as its gradient. */
static void activate_row_back(const void *job, int64_t r, double *scratch) {
    const expert_grad *of = job;
    const ow_moe_experts_grad *op = of->op;
    const expert *it = of->it;
    double *u = it->hidden + r * op->I, *gate_up = it->gate_up + r * op->N, w_grad = 0;
    (void)scratch;
    for (int64_t c = 0; c < op->I; c++) {
        const double hidden = hidden_channel(&it->how, gate_up, c, it->w[r] * u[c]);
        w_grad += u[c] * hidden;
        u[c] = ow_round_to(it->rounding, it->w[r] * hidden);
    }
    for (int64_t h = 0; op->down_bias && h < op->H; h++)
        w_grad += of->g[r * op->H + h] * of->down_bias[h];
    for (int64_t n = 0; n < op->N; n++)
        gate_up[n] = ow_round_to(it->rounding, gate_up[n]);
    if (op->top_k_weights_grad)
        ow_set(op->top_k_weights_grad, (int64_t)it->route[r], w_grad);
}

opw_status ow_moe_experts_grad_reference(const ow_call *call) {
    const ow_moe_experts_grad op = ow_moe_experts_grad_operands(call);
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    const layer up = new_layer(&dense, op.gate_up_proj, NULL, op.N, op.H);
    const layer down = new_layer(&dense, op.down_proj, NULL, op.H, op.I);
    expert it = new_expert(&dense, op.x, op.top_k_index, op.top_k_weights, op.E, op.N);
    double *g = ow_dense_take(&dense, it.most, op.H);
    ow_dense_write(&dense, op.top_k_weights_grad, 0, op.top_k_weights->numel, NULL);
    for (int64_t e = 0; !dense.lacks_memory && e < op.E; e++) {
        find_routes(&it, e);
        back_to_input(it.hidden, &down, e, gather(g, &it, op.out_grad, op.k), it.rows);
        gather(it.gate_up, &it, op.gate_up, 1);
        ow_dense_read(&dense, down.bias, op.down_bias, e * op.H, op.H);
        ow_dense_for(&dense, it.rows, 0, activate_row_back, &(expert_grad){&op, &it, g, down.bias});
        back_to_layer(op.down_proj_grad, op.down_bias_grad, &down, e, g, it.hidden, it.w, it.rows);
        back_to_layer(op.gate_up_proj_grad, op.gate_up_bias_grad, &up, e, it.gate_up,
                      gather(it.x, &it, op.x, op.k), NULL, it.rows);
        back_to_input(it.x, &up, e, it.gate_up, it.rows);
        scatter(&it, NULL);
    }
    ow_dense_write(&dense, op.x_grad, 0, op.x->numel, it.sums);
    return ow_dense_close(&dense);
}

/* ---- quant_moe_experts ---- */

typedef struct int8_layer {
    const ow_view *weights, *scales, *biases;
    ow_reference_int8 product;
} int8_layer;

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
static void apply_int8(double *out, const int8_layer *of, int64_t e, double *in, const expert *it) {
    const ow_view b = weights_of(of->weights, e);
    const int64_t n = of->product.n;
    ow_reference_quantize_rows(&of->product, in, it->rows);
    ow_reference_sum_int8(&of->product, out, in, &b, it->rows);
    for (int64_t r = 0; r < it->rows; r++)
        for (int64_t at = e * n; at < (e + 1) * n; at++, out++)
            *out = *out * ow_get(of->scales, at) * of->product.a_scale[r] +
                   (of->biases ? ow_get(of->biases, at) : 0);
}

opw_status ow_quant_moe_experts_reference(const ow_call *call) {
    const ow_quant_moe_experts op = ow_quant_moe_experts_operands(call);
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    expert it = new_expert(&dense, op.x, op.top_k_index, op.top_k_weights, op.E, op.N);
    const int8_layer up = {op.gate_up_proj, op.gate_up_scale, op.gate_up_bias,
                           ow_reference_int8_for(&dense, it.most, op.N, op.H, op.block_size)};
    const int8_layer down = {
        op.down_proj, op.down_scale, op.down_bias,
        ow_reference_int8_for(&dense, it.most, op.H, it.how.width, op.block_size)};
    it.rounding = OPW_FLOAT32;
    for (int64_t e = 0; !dense.lacks_memory && e < op.E; e++) {
        find_routes(&it, e);
        apply_int8(it.gate_up, &up, e, gather(it.x, &it, op.x, op.k), &it);
        ow_dense_for(&dense, it.rows, 0, activate_row, &it);
        apply_int8(it.x, &down, e, it.hidden, &it);
        scatter(&it, it.w);
    }
    ow_dense_write(&dense, op.out, 0, op.out->numel, it.sums);
    return ow_dense_close(&dense);
}
