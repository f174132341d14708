/* The causal convolution, its gradient and its update. A worker stages a tile as a row of channels
 * for each token, whatever the layout. Tokens below 0 are the history. */
#ifndef OW_OPS_CONV_KERNEL_H
#define OW_OPS_CONV_KERNEL_H

#include "core/call.h"
#include "sequence/packed.h"
#include "simd/blocks.h"

/* Tensors that the call lacks are NULL. In an update, `final` is `history`. */
typedef struct ow_conv {
    const ow_view *x, *weight, *bias, *seq_idx, *history, *counts, *out, *final;
    const ow_view *out_grad, *final_grad, *x_grad, *weight_grad, *bias_grad, *history_grad;
    int64_t b, dim, S, w;
    int64_t kept;    /* tokens of history */
    int64_t visited; /* b, or 0 if the rows have neither tokens nor states to write */
    bool has_silu;
} ow_conv;

ow_conv ow_conv_of(const ow_call *call);

/* The column of the history's oldest token. */
static inline int64_t ow_conv_oldest(const ow_conv *op, int64_t b) {
    return op->counts && op->kept ? ow_view_index(op->counts, b) % op->kept : 0;
}

typedef struct ow_conv_work {
    const ow_conv *op;
    int64_t tile_tokens;
    int64_t b, channel, channels;
    ow_floats taps;   /* w rows, then the bias */
    ow_floats signal; /* starts `kept` tokens before the tile */
    ow_floats result; /* out, or the gradient of the signal */
    uint64_t *masks;  /* the taps that count, for each token */
    /* Backward. */
    ow_floats grads; /* before the activation; starts w - 1 tokens before the tile */
    ow_floats dtaps;
    double *sums; /* of dtaps, with rows `dim` apart */
} ow_conv_work;

typedef struct ow_conv_kernels {
    /* Tokens [first, end) of the work's channels. */
    void (*forward)(const ow_conv_work *work, int64_t first, int64_t end);
    void (*backward)(const ow_conv_work *work, int64_t first, int64_t end);
} ow_conv_kernels;

OW_SIMD_DECLARE(ow_conv_kernels, ow_conv_tiles);

#endif
