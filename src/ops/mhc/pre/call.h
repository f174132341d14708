/* The operands of mhc_pre_sinkhorn, mhc_head or their gradients. */
#ifndef OW_OPS_MHC_PRE_CALL_H
#define OW_OPS_MHC_PRE_CALL_H

#include "core/call.h"

/* Tensors that the call lacks are NULL. */
typedef struct ow_mhc_pre {
    const ow_view *x, *phi, *alpha, *bias, *h_in, *h_post, *h_res, *mixes, *inv_rms;
    const ow_view *h_in_grad, *h_post_grad, *h_res_grad;
    const ow_view *x_grad, *phi_grad, *alpha_grad, *bias_grad;
    int64_t tokens, n, C, R;
    bool is_head;
    int64_t steps; /* of Sinkhorn's iteration */
    double hc_eps, norm_eps;
} ow_mhc_pre;

ow_mhc_pre ow_mhc_pre_of(const ow_call *call);

/* The element of alpha for row r of phi. */
static inline int64_t ow_mhc_part(const ow_mhc_pre *op, int64_t r) {
    return (r >= op->n) + (r >= 2 * op->n);
}

#endif
