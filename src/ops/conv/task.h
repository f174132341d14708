/* The tasks of the causal convolution, its gradient and its update.
 *
 *     for each part of the chunks, and block of channels     a task
 *         for each chunk of the part                         consecutive tokens of one row
 *             load the carry
 *             sweep the tokens where they lie, as far as a fast loop can
 *             stage the others through rows of floats in scratch
 *
 * Tokens below 0 are the history. Only a row's first chunk touches it, and so writes the final
 * states too. Backward, each part sums the taps' gradients in doubles, and the parts are added in
 * order. */
#ifndef OW_OPS_CONV_TASK_H
#define OW_OPS_CONV_TASK_H

#include "ops/conv/call.h"
#include "ops/conv/kernel.h"
#include "simd/convert.h"

/* What the plan has chosen for its tasks. */
typedef struct ow_conv_method {
    const ow_block_mover *mover;
    const ow_converter *convert;
    const ow_conv_sweeps *sweeps;
    const ow_conv_stepper *stepper; /* NULL unless the layouts suit it */
    ow_conv_loop direct;            /* its `run` is NULL unless the layouts suit it */
    ow_conv_loop staged;
    bool has_lines; /* `direct` takes any number of channels */
    bool prefers_nontemporal;
    int64_t direct_tokens, staged_tokens; /* the most in one sweep */
} ow_conv_method;

typedef struct ow_conv_task {
    const ow_conv *op;
    const ow_conv_method *method;
    int64_t b, state_row, channel, channels;
    ow_floats carry;
    ow_floats history;       /* the old one, and then the tokens that enter it */
    ow_floats signal, grads; /* staged x, which becomes the result, and out_grad */
    double *sums;            /* of the carry's dtaps, with rows `dim` apart */
} ow_conv_task;

/* `weight`, `bias` or a gradient of theirs, with a row for each tap. */
static inline ow_block ow_conv_taps(const ow_view *view) {
    return (ow_block){view->data, view->dtype, view->rank == 2 ? view->stride[1] : 0,
                      view->stride[0]};
}

/* Tokens [first, end) of the task's channels. `first` is 0 or at least 2 (w - 1). */
void ow_conv_forward(const ow_conv_task *task, int64_t first, int64_t end);
void ow_conv_backward(const ow_conv_task *task, int64_t first, int64_t end);

#endif
