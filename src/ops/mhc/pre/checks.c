#include <inttypes.h>

#include "base/status.h"
#include "generated/mhc.h"
#include "ops/mhc/pre/call.h"

ow_mhc_pre ow_mhc_pre_of(const ow_call *call) {
    const ow_view *x = &call->tensor[0], *phi = &call->tensor[1];
    const int64_t n = x->shape[x->rank - 2], C = x->shape[x->rank - 1];
    const bool is_head = call->op == &ow_mhc_head_op || call->op == &ow_mhc_head_grad_op;
    return (ow_mhc_pre){
        .x = x,
        .phi = phi,
        .alpha = ow_named_tensor(call, OW_MHC_alpha),
        .bias = ow_named_tensor(call, OW_MHC_bias),
        .h_in = ow_named_tensor(call, OW_MHC_h_in),
        .h_post = ow_named_tensor(call, OW_MHC_h_post),
        .h_res = ow_named_tensor(call, OW_MHC_h_res),
        .mixes = ow_named_tensor(call, OW_MHC_mixes),
        .inv_rms = ow_named_tensor(call, OW_MHC_inv_rms),
        .h_in_grad = ow_named_tensor(call, OW_MHC_h_in_grad),
        .h_post_grad = ow_named_tensor(call, OW_MHC_h_post_grad),
        .h_res_grad = ow_named_tensor(call, OW_MHC_h_res_grad),
        .x_grad = ow_named_tensor(call, OW_MHC_x_grad),
        .phi_grad = ow_named_tensor(call, OW_MHC_phi_grad),
        .alpha_grad = ow_named_tensor(call, OW_MHC_alpha_grad),
        .bias_grad = ow_named_tensor(call, OW_MHC_bias_grad),
        .tokens = x->numel ? x->numel / (n * C) : 0,
        .n = n,
        .C = C,
        .R = phi->shape[0],
        .is_head = is_head,
        .steps = is_head ? 0 : 2 * ow_named_attr(call, OW_MHC_num_iters).integer - 1,
        .hc_eps = ow_named_attr(call, OW_MHC_hc_eps).real,
        .norm_eps = ow_named_attr(call, OW_MHC_norm_eps).real,
    };
}

opw_status ow_mhc_pre_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_mhc_pre op = ow_mhc_pre_of(call);
    const int64_t hc_mult = ow_named_attr(call, OW_MHC_hc_mult).integer;
    (void)shapes;
    if (op.n == 0 || op.C == 0)
        return ow_fail_on_shape(call, op.x, "[..., n, C] with n > 0 and C > 0");
    if (hc_mult && hc_mult != op.n)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`hc_mult` is %" PRId64 ", but `x` has %" PRId64 " streams", hc_mult, op.n);
    return ow_expect_shape(call, op.phi, op.is_head ? "[n, n * C]" : "[2 n + n * n, n * C]", 2,
                           (int64_t[]){op.is_head ? op.n : (2 + op.n) * op.n, op.n * op.C});
}
