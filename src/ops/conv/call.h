/* The operands of the causal convolution, its gradient or its update. */
#ifndef OW_OPS_CONV_CALL_H
#define OW_OPS_CONV_CALL_H

#include "core/call.h"
#include "sequence/packed.h"
#include "sequence/state_rows.h"

/* Tensors that the call lacks are NULL. `history` is `initial_states` and `final` is
 * `final_states`; in an update both are `conv_state`, and `counts` is `cache_seqlens` and
 * `state_rows` is `conv_state_indices`. */
typedef struct ow_conv {
    const ow_view *x, *weight, *bias, *seq_idx, *history, *counts, *state_rows, *out, *final;
    const ow_view *out_grad, *final_grad, *x_grad, *weight_grad, *bias_grad, *history_grad;
    int64_t b, dim, S, w;
    int64_t length; /* tokens of history */
    int64_t active; /* rows to process: b, or 0 if they have neither tokens nor states to write */
    bool has_silu;
} ow_conv;

ow_conv ow_conv_of(const ow_call *call);

#endif
