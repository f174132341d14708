#ifndef OW_OPS_LINEAR_W8A8_WEIGHTS_H
#define OW_OPS_LINEAR_W8A8_WEIGHTS_H

#include "gemm/format.h"

/* The operand `b`, which is packed or a plain [k, n], with its scales. */
static inline ow_weights ow_w8a8_weights(const ow_view *b, const ow_view *b_scale, int64_t n,
                                         int64_t k) {
    ow_weights weights = ow_is_packed(b) ? ow_packed_weights(&ow_format_packed_int8, b, n, k)
                                         : ow_weights_transposed(ow_plain_weights(b));
    weights.scale = b_scale;
    return weights;
}

#endif
