#include "base/element.h"
#include "generated/activation.h"

static void set_if_present(const ow_call *call, int name, int64_t i, double value) {
    const ow_view *view = ow_named_tensor(call, name);
    if (view)
        ow_set(view, i, value);
}

static double get_or(const ow_call *call, int name, int64_t i, double otherwise) {
    const ow_view *view = ow_named_tensor(call, name);
    return view ? ow_get(view, i) : otherwise;
}

opw_status ow_products_reference(const ow_call *call) {
    const ow_view *input = &call->tensor[0];
    const double scale = ow_named_attr(call, OW_ACTIVATION_scale).real;
    const bool is_backward = ow_named_tensor(call, OW_ACTIVATION_out_grad);
    for (int64_t i = 0; i < input->numel; i++) {
        const double x = ow_get(input, i), factor = get_or(call, OW_ACTIVATION_factor, i, 1);
        if (is_backward) {
            const double grad = get_or(call, OW_ACTIVATION_out_grad, i, 0);
            set_if_present(call, OW_ACTIVATION_input_grad, i, scale * factor * grad);
            set_if_present(call, OW_ACTIVATION_factor_grad, i, scale * x * grad);
            set_if_present(call, OW_ACTIVATION_addend_grad, i, grad);
        } else {
            const double addend = get_or(call, OW_ACTIVATION_addend, i, 0);
            set_if_present(call, OW_ACTIVATION_out, i, scale * x * factor + addend);
        }
    }
    return OPW_OK;
}
