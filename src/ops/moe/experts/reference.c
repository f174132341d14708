/* The ops, one expert at a time. */
#include <math.h>

#include "ops/moe/experts/kernel.h"
#include "reference/gating.h"
#include "reference/groups.h"
#include "reference/int8.h"
#include "reference/layer.h"

/* ---- The activation ---- */

/* Channel i of `hidden`. Replaces its inputs by their gradients, where its own is `grad`. */
static double hidden_channel(const ow_activation *activation, double *gate_up, int64_t i,
                             double grad) {
    if (activation->layout == OW_MOE_GATE_LAYOUT_INTERLEAVED)
        return ow_gated(&activation->gating, gate_up + 2 * i, gate_up + 2 * i + 1, grad);
    double *up = activation->gating.has_up ? gate_up + activation->width + i : NULL;
    return ow_gated(&activation->gating, gate_up + i, up, grad);
}

/* ---- The routes of one expert ---- */

typedef struct expert_routes {
    const ow_dense *dense;
    const ow_view *ids, *weights;
    ow_activation activation;
    int64_t k, N, H;
    opw_dtype rounding; /* of `hidden` */
    int64_t most, rows;
    double *route, *w, *x, *gate_up, *hidden; /* a row for each route */
    double *sums;                             /* a row for each token */
} expert_routes;

static int64_t count_routes(const ow_view *ids, int64_t e) {
    int64_t count = 0;
    for (int64_t i = 0; i < ids->numel; i++)
        count += ow_view_index(ids, i) == e;
    return count;
}

static expert_routes take_routes(ow_dense *dense, const ow_view *x, const ow_view *ids,
                                 const ow_view *weights, int64_t E, int64_t N) {
    expert_routes routes = {dense,         ids, weights,     ow_activation_of(dense->call, N),
                            ids->shape[1], N,   x->shape[1], .rounding = x->dtype};
    for (int64_t e = 0; e < E; e++)
        routes.most = ow_max(routes.most, count_routes(ids, e));
    routes.route = ow_dense_take(dense, routes.most, 1);
    routes.w = ow_dense_take(dense, routes.most, 1);
    routes.x = ow_dense_take(dense, routes.most, routes.H);
    routes.gate_up = ow_dense_take(dense, routes.most, N);
    routes.hidden = ow_dense_take(dense, routes.most, routes.activation.width);
    routes.sums = ow_dense_take(dense, 1, x->numel);
    return routes;
}

static void find_routes(expert_routes *routes, int64_t e) {
    routes->rows = 0;
    for (int64_t i = 0; i < routes->ids->numel; i++)
        if (ow_view_index(routes->ids, i) == e) {
            routes->w[routes->rows] = ow_get(routes->weights, i);
            routes->route[routes->rows++] = (double)i;
        }
}

/* From a tensor with a row for every `per_row` routes. */
static double *gather(double *rows, const expert_routes *routes, const ow_view *from,
                      int64_t per_row) {
    const int64_t width = from->shape[from->rank - 1];
    for (int64_t r = 0; r < routes->rows; r++)
        ow_dense_read(routes->dense, rows + r * width, from,
                      (int64_t)routes->route[r] / per_row * width, width);
    return rows;
}

/* Adds the rows of `x`, times `factors` if there are any, to their tokens. */
static void scatter(const expert_routes *routes, const double *factors) {
    for (int64_t r = 0; r < routes->rows; r++)
        for (int64_t h = 0, t = (int64_t)routes->route[r] / routes->k; h < routes->H; h++)
            routes->sums[t * routes->H + h] +=
                (factors ? factors[r] : 1) * routes->x[r * routes->H + h];
}

static void save_gate_up(const ow_view *saved, const expert_routes *routes) {
    for (int64_t r = 0; r < routes->rows; r++)
        ow_dense_write(routes->dense, saved, (int64_t)routes->route[r] * routes->N, routes->N,
                       routes->gate_up + r * routes->N);
}

static void activate_row(const void *job, int64_t r, double *scratch) {
    const expert_routes *routes = job;
    (void)scratch;
    for (int64_t c = 0; c < routes->activation.width; c++)
        routes->hidden[r * routes->activation.width + c] =
            ow_round_to(routes->rounding,
                        hidden_channel(&routes->activation, routes->gate_up + r * routes->N, c, 0));
}

/* ---- moe_experts ---- */

opw_status ow_moe_experts_reference(const ow_call *call) {
    const ow_moe_experts op = ow_moe_experts_operands(call);
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    const ow_layer up = ow_layer_take(&dense, op.gate_up_proj, op.gate_up_bias, op.N, op.H);
    const ow_layer down = ow_layer_take(&dense, op.down_proj, op.down_bias, op.H, op.I);
    expert_routes routes = take_routes(&dense, op.x, op.top_k_index, op.top_k_weights, op.E, op.N);
    ow_dense_write(&dense, op.gate_up, 0, op.gate_up ? op.gate_up->numel : 0, NULL);
    for (int64_t e = 0; !dense.lacks_memory && e < op.E; e++) {
        find_routes(&routes, e);
        ow_layer_apply(routes.gate_up, &up, e, gather(routes.x, &routes, op.x, op.k), routes.rows);
        save_gate_up(op.gate_up, &routes);
        ow_dense_for(&dense, routes.rows, 0, activate_row, &routes);
        ow_layer_apply(routes.x, &down, e, routes.hidden, routes.rows);
        scatter(&routes, routes.w);
    }
    ow_dense_write(&dense, op.out, 0, op.out->numel, routes.sums);
    return ow_dense_close(&dense);
}

typedef struct expert_grad {
    const ow_moe_experts_grad *op;
    const expert_routes *routes;
    const double *g, *down_bias;
} expert_grad;

/* `hidden` comes as g . down_proj, and leaves as w * hidden; `gate_up` leaves as its gradient. */
static void activate_row_back(const void *job, int64_t r, double *scratch) {
    const expert_grad *grad = job;
    const ow_moe_experts_grad *op = grad->op;
    const expert_routes *routes = grad->routes;
    double *u = routes->hidden + r * op->I, *gate_up = routes->gate_up + r * op->N, w_grad = 0;
    (void)scratch;
    for (int64_t c = 0; c < op->I; c++) {
        const double hidden = hidden_channel(&routes->activation, gate_up, c, routes->w[r] * u[c]);
        w_grad += u[c] * hidden;
        u[c] = ow_round_to(routes->rounding, routes->w[r] * hidden);
    }
    for (int64_t h = 0; op->down_bias && h < op->H; h++)
        w_grad += grad->g[r * op->H + h] * grad->down_bias[h];
    if (op->top_k_weights_grad)
        ow_set(op->top_k_weights_grad, (int64_t)routes->route[r], w_grad);
}

/* Sums the gradient of `gate_up` for its bias, and only then rounds it for the products. */
static void sum_and_round(const ow_view *bias_grad, const expert_routes *routes, int64_t e) {
    for (int64_t n = 0; n < routes->N; n++) {
        double sum = 0;
        for (int64_t r = 0; r < routes->rows; r++) {
            double *term = routes->gate_up + r * routes->N + n;
            sum += *term;
            *term = ow_round_to(routes->rounding, *term);
        }
        if (bias_grad)
            ow_set(bias_grad, e * routes->N + n, sum);
    }
}

/* For float or packed weights. */
static void input_grad(double *in_grad, const ow_layer *layer, int64_t e, const double *out_grad,
                       int64_t rows) {
    const ow_group_layer packed = {layer->dense, layer->weights, .n = layer->n, .k = layer->k};
    if (layer->weights->dtype == OPW_UINT8)
        ow_group_layer_input_grad(in_grad, &packed, e, out_grad, rows, layer->weight);
    else
        ow_layer_input_grad(in_grad, layer, e, out_grad, rows);
}

static opw_status differentiate(const ow_call *call, ow_moe_experts_grad op, opw_dtype rounding) {
    ow_dense dense = ow_dense_open(call, ow_group_layer_scratch(ow_max(op.H, op.I)));
    const ow_layer up = ow_layer_take(&dense, op.gate_up_proj, NULL, op.N, op.H);
    const ow_layer down = ow_layer_take(&dense, op.down_proj, NULL, op.H, op.I);
    expert_routes routes = take_routes(&dense, op.x, op.top_k_index, op.top_k_weights, op.E, op.N);
    double *g = ow_dense_take(&dense, routes.most, op.H);
    routes.rounding = rounding;
    ow_dense_write(&dense, op.top_k_weights_grad, 0, op.top_k_weights->numel, NULL);
    for (int64_t e = 0; !dense.lacks_memory && e < op.E; e++) {
        find_routes(&routes, e);
        input_grad(routes.hidden, &down, e, gather(g, &routes, op.out_grad, op.k), routes.rows);
        gather(routes.gate_up, &routes, op.gate_up, 1);
        ow_dense_read(&dense, down.bias, op.down_bias, e * op.H, op.H);
        ow_dense_for(&dense, routes.rows, 0, activate_row_back,
                     &(expert_grad){&op, &routes, g, down.bias});
        sum_and_round(op.gate_up_bias_grad, &routes, e);
        ow_layer_store_grads(op.down_proj_grad, op.down_bias_grad, &down, e, g, routes.hidden,
                             routes.w, routes.rows);
        if (op.gate_up_proj_grad) /* else `x` may have no data */
            gather(routes.x, &routes, op.x, op.k);
        ow_layer_store_grads(op.gate_up_proj_grad, NULL, &up, e, routes.gate_up, routes.x, NULL,
                             routes.rows);
        input_grad(routes.x, &up, e, routes.gate_up, routes.rows);
        scatter(&routes, NULL);
    }
    ow_dense_write(&dense, op.x_grad, 0, op.x->numel, routes.sums);
    return ow_dense_close(&dense);
}

opw_status ow_moe_experts_grad_reference(const ow_call *call) {
    const ow_moe_experts_grad op = ow_moe_experts_grad_operands(call);
    return differentiate(call, op, op.x->dtype);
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
static void apply_int8(double *out, const int8_layer *layer, int64_t e, double *in,
                       const expert_routes *routes) {
    const ow_view b = weights_of(layer->weights, e);
    const int64_t n = layer->product.n;
    ow_reference_quantize_rows(&layer->product, in, routes->rows);
    ow_reference_sum_int8(&layer->product, out, in, &b, routes->rows);
    for (int64_t r = 0; r < routes->rows; r++)
        for (int64_t at = e * n; at < (e + 1) * n; at++, out++)
            *out = *out * ow_get(layer->scales, at) * layer->product.a_scale[r] +
                   (layer->biases ? ow_get(layer->biases, at) : 0);
}

opw_status ow_quant_moe_experts_reference(const ow_call *call) {
    const ow_quant_moe_experts op = ow_quant_moe_experts_operands(call);
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    expert_routes routes = take_routes(&dense, op.x, op.top_k_index, op.top_k_weights, op.E, op.N);
    const int8_layer up = {op.gate_up_proj, op.gate_up_scale, op.gate_up_bias,
                           ow_reference_int8_for(&dense, routes.most, op.N, op.H, op.block_size)};
    const int8_layer down = {
        op.down_proj, op.down_scale, op.down_bias,
        ow_reference_int8_for(&dense, routes.most, op.H, routes.activation.width, op.block_size)};
    routes.rounding = OPW_FLOAT32;
    for (int64_t e = 0; !dense.lacks_memory && e < op.E; e++) {
        find_routes(&routes, e);
        apply_int8(routes.gate_up, &up, e, gather(routes.x, &routes, op.x, op.k), &routes);
        ow_dense_for(&dense, routes.rows, 0, activate_row, &routes);
        apply_int8(routes.x, &down, e, routes.hidden, &routes);
        scatter(&routes, routes.w);
    }
    ow_dense_write(&dense, op.out, 0, op.out->numel, routes.sums);
    return ow_dense_close(&dense);
}

/* ---- group_moe_experts ---- */

opw_status ow_group_moe_experts_reference(const ow_call *call) {
    const ow_group_moe_experts op = ow_group_moe_experts_operands(call);
    const bool is_float = op.activations == OW_MOE_ACTIVATIONS_FLOAT;
    ow_dense dense = ow_dense_open(call, ow_group_layer_scratch(ow_max(op.H, op.N)));
    expert_routes routes = take_routes(&dense, op.x, op.top_k_index, op.top_k_weights, op.E, op.N);
    const ow_group_layer up =
        ow_group_layer_take(&dense, op.gate_up_proj, op.gate_up_bias, routes.most, op.H);
    const ow_group_layer down = ow_group_layer_take(&dense, op.down_proj, op.down_bias, routes.most,
                                                    routes.activation.width);
    routes.rounding = OPW_FLOAT32;
    ow_dense_write(&dense, op.gate_up, 0, op.gate_up ? op.gate_up->numel : 0, NULL);
    for (int64_t e = 0; !dense.lacks_memory && e < op.E; e++) {
        find_routes(&routes, e);
        ow_group_layer_apply(routes.gate_up, &up, e, gather(routes.x, &routes, op.x, op.k),
                             routes.rows, is_float);
        save_gate_up(op.gate_up, &routes);
        ow_dense_for(&dense, routes.rows, 0, activate_row, &routes);
        ow_group_layer_apply(routes.x, &down, e, routes.hidden, routes.rows, is_float);
        scatter(&routes, routes.w);
    }
    ow_dense_write(&dense, op.out, 0, op.out->numel, routes.sums);
    return ow_dense_close(&dense);
}

opw_status ow_group_moe_experts_grad_reference(const ow_call *call) {
    return differentiate(call, ow_group_experts_grad_of(call), OPW_FLOAT32);
}
