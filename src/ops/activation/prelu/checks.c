#include <inttypes.h>

#include "base/status.h"
#include "ops/activation/prelu/space.h"

static opw_status check_slopes(const ow_call *call, const ow_view *x, const ow_view *alpha,
                               ow_activation_data_format data_format, ow_activation_mode mode) {
    const char *op = call->op->info.name, *mode_name = ow_named_choice(call, OW_ACTIVATION_mode);
    const bool is_channel = mode == OW_ACTIVATION_MODE_CHANNEL,
               is_element = mode == OW_ACTIVATION_MODE_ELEMENT;
    const int least_rank = is_channel ? 2 : is_element;
    if (x->rank < least_rank)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`x` must have at least %d ax%s in %s mode, got %d",
                       least_rank, is_channel ? "es" : "is", mode_name, x->rank);

    int64_t want[OPW_MAX_RANK] = {1};
    for (int axis = 1; axis < x->rank; axis++)
        want[axis] = x->shape[axis];
    const int channel_axis = ow_slope_axes_of(x, data_format, mode).first;
    const int64_t count = is_channel ? x->shape[channel_axis] : 1;
    if (is_element ? ow_view_has_shape(alpha, x->rank, want) : alpha->numel == count)
        return OPW_OK;

    ow_text text = ow_error_begin(op);
    if (is_element) {
        ow_text_add(&text, "`alpha` must have shape ");
        ow_text_add_dims(&text, x->rank, want);
    } else if (is_channel) {
        ow_text_add(&text, "`alpha` must have %" PRId64 " elements, as axis %d of `x` has,", count,
                    channel_axis);
    } else {
        ow_text_add(&text, "`alpha` must have 1 element");
    }
    ow_text_add(&text, " in mode \"%s\", got ", mode_name);
    ow_text_add_dims(&text, alpha->rank, alpha->shape);
    return OPW_ERROR_ARGUMENT;
}

opw_status ow_prelu_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_prelu op = ow_prelu_operands(call);
    (void)shapes;
    return check_slopes(call, op.x, op.alpha, op.data_format, op.mode);
}

opw_status ow_prelu_grad_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_prelu_grad op = ow_prelu_grad_operands(call);
    (void)shapes;
    return check_slopes(call, op.x, op.alpha, op.data_format, op.mode);
}
