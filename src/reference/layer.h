/* A float linear layer with a matrix for each group, forward and backward, in doubles. */
#ifndef OW_REFERENCE_LAYER_H
#define OW_REFERENCE_LAYER_H

#include "reference/dense.h"

typedef struct ow_layer {
    const ow_dense *dense;
    const ow_view *weights, *biases;
    int64_t n, k;
    double *weight; /* n x k: one group's weight, or its gradient */
    double *bias;
} ow_layer;

/* `weights` is [groups, n, k] and `biases` [groups, n] or NULL. One group needs no first axis. */
ow_layer ow_layer_take(ow_dense *dense, const ow_view *weights, const ow_view *biases, int64_t n,
                       int64_t k);

/* out = in . weight[g]^T + bias[g] */
void ow_layer_apply(double *out, const ow_layer *layer, int64_t g, const double *in, int64_t rows);

/* in_grad = out_grad . weight[g] */
void ow_layer_input_grad(double *in_grad, const ow_layer *layer, int64_t g, const double *out_grad,
                         int64_t rows);

/* weights_grad[g] = out_grad^T . in, and biases_grad[g] = factors . out_grad, by default ones. */
void ow_layer_store_grads(const ow_view *weights_grad, const ow_view *biases_grad,
                          const ow_layer *layer, int64_t g, const double *out_grad,
                          const double *in, const double *factors, int64_t rows);

/* ---- The whole reference of an op that is one such layer on m rows ---- */

typedef struct ow_layer_call {
    int64_t groups, m, n, k;
    const ow_view *x, *weight;
    const ow_view *offsets; /* NULL if all groups have one height */
    const ow_view *bias, *out;
    const ow_view *out_grad, *x_grad, *weight_grad, *bias_grad;
} ow_layer_call;

opw_status ow_layer_reference(const ow_call *call, const ow_layer_call *op);
opw_status ow_layer_grad_reference(const ow_call *call, const ow_layer_call *op);

#endif
