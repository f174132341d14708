#include "reference/layer.h"

ow_layer ow_layer_take(ow_dense *dense, const ow_view *weights, const ow_view *biases, int64_t n,
                       int64_t k) {
    double *weight = ow_dense_take(dense, n, k);
    return (ow_layer){dense, weights, biases, n, k, weight, ow_dense_take(dense, 1, n)};
}

static ow_factor weight_of(const ow_layer *layer, int64_t g) {
    const int64_t size = layer->n * layer->k;
    return ow_as_is(ow_dense_read(layer->dense, layer->weight, layer->weights, g * size, size),
                    layer->k);
}

void ow_layer_apply(double *out, const ow_layer *layer, int64_t g, const double *in, int64_t rows) {
    for (int64_t r = 0; r < rows; r++)
        ow_dense_read(layer->dense, out + r * layer->n, layer->biases, g * layer->n, layer->n);
    if (rows)
        ow_dense_multiply(layer->dense, out, ow_as_is(in, layer->k),
                          ow_transposed(weight_of(layer, g).data, layer->k), rows, layer->n,
                          layer->k);
}

void ow_layer_input_grad(double *in_grad, const ow_layer *layer, int64_t g, const double *out_grad,
                         int64_t rows) {
    ow_dense_read(layer->dense, in_grad, NULL, 0, rows * layer->k);
    if (rows)
        ow_dense_multiply(layer->dense, in_grad, ow_as_is(out_grad, layer->n), weight_of(layer, g),
                          rows, layer->k, layer->n);
}

void ow_layer_store_grads(const ow_view *weights_grad, const ow_view *biases_grad,
                          const ow_layer *layer, int64_t g, const double *out_grad,
                          const double *in, const double *factors, int64_t rows) {
    const int64_t size = layer->n * layer->k;
    ow_dense_multiply(layer->dense, ow_dense_read(layer->dense, layer->weight, NULL, 0, size),
                      ow_transposed(out_grad, layer->n), ow_as_is(in, layer->k), layer->n, layer->k,
                      rows);
    ow_dense_write(layer->dense, weights_grad, g * size, size, layer->weight);
    ow_dense_multiply(layer->dense, ow_dense_read(layer->dense, layer->bias, NULL, 0, layer->n),
                      factors ? ow_as_is(factors, rows) : (ow_factor){&(double){1}, 0, 0},
                      ow_as_is(out_grad, layer->n), 1, layer->n, rows);
    ow_dense_write(layer->dense, biases_grad, g * layer->n, layer->n, layer->bias);
}

/* ---- Whole ops ---- */

/* Group g has the rows from this up to that of g + 1. */
static int64_t first_row(const ow_layer_call *op, int64_t g) {
    return op->offsets ? ow_view_index(op->offsets, g) : g * (op->m / op->groups);
}

static double *read_rows(ow_dense *dense, const ow_view *view, int64_t m, int64_t columns) {
    return ow_dense_read(dense, ow_dense_take(dense, m, columns), view, 0, view->numel);
}

opw_status ow_layer_reference(const ow_call *call, const ow_layer_call *op) {
    const int64_t m = op->m, n = op->n, k = op->k;
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    const ow_layer layer = ow_layer_take(&dense, op->weight, op->bias, n, k);
    const double *x = read_rows(&dense, op->x, m, k);
    double *out = ow_dense_take(&dense, m, n);
    for (int64_t g = 0; !dense.lacks_memory && g < op->groups; g++) {
        const int64_t r = first_row(op, g), rows = first_row(op, g + 1) - r;
        ow_layer_apply(out + r * n, &layer, g, x + r * k, rows);
    }
    ow_dense_write(&dense, op->out, 0, op->out->numel, out);
    return ow_dense_close(&dense);
}

opw_status ow_layer_grad_reference(const ow_call *call, const ow_layer_call *op) {
    const int64_t m = op->m, n = op->n, k = op->k;
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    const ow_layer layer = ow_layer_take(&dense, op->weight, NULL, n, k);
    const double *x = read_rows(&dense, op->x, m, k), *grad = read_rows(&dense, op->out_grad, m, n);
    double *x_grad = ow_dense_take(&dense, m, k);
    for (int64_t g = 0; !dense.lacks_memory && g < op->groups; g++) {
        const int64_t r = first_row(op, g), rows = first_row(op, g + 1) - r;
        ow_layer_input_grad(x_grad + r * k, &layer, g, grad + r * n, rows);
        ow_layer_store_grads(op->weight_grad, op->bias_grad, &layer, g, grad + r * n, x + r * k,
                             NULL, rows);
    }
    ow_dense_write(&dense, op->x_grad, 0, op->x->numel, x_grad);
    return ow_dense_close(&dense);
}
