/* The causal convolution, its gradient and its update.
 *
 *     for each part of the chunks, and range of channels     a task
 *         for each chunk of the part                         consecutive tokens of one row
 *             for each block of the chunk's tokens           about 16 KiB, for L1
 *                 stage x as a row of channels for each token, whatever its layout
 *                 for each token, and vector of channels: the sum over the w taps
 *
 * Tokens below 0 are the history. Backward, each part sums the taps' gradients in doubles, and the
 * parts are added in order. */
#ifndef OW_OPS_CONV_KERNEL_H
#define OW_OPS_CONV_KERNEL_H

#include "ops/conv/call.h"
#include "simd/blocks.h"

typedef struct ow_conv_task {
    const ow_conv *op;
    int64_t block_tokens;
    int64_t b, state_row, channel, channels;
    ow_floats taps;   /* w rows, then the bias */
    ow_floats signal; /* starts `length` tokens before the block */
    ow_floats result; /* out, or the gradient of the signal */
    uint64_t *masks;  /* for each token, a bit for each tap that falls within its sequence */
    /* Backward. */
    ow_floats grads; /* before the activation; starts w - 1 tokens before the block */
    ow_floats dtaps;
    double *sums; /* of dtaps, with rows `dim` apart */
} ow_conv_task;

typedef struct ow_conv_kernels {
    /* Tokens [first, end) of the task's channels. */
    void (*forward)(const ow_conv_task *task, int64_t first, int64_t end);
    void (*backward)(const ow_conv_task *task, int64_t first, int64_t end);
} ow_conv_kernels;

OW_SIMD_DECLARE(ow_conv_kernels, ow_conv_blocks);

#endif
