#include "base/element.h"
#include "generated/activation.h"
#include "reference/dense.h"

/* How many consecutive elements share a slope: element i has slope i / span % count. */
static int64_t slope_span(const ow_view *x, ow_activation_data_format data_format,
                          ow_activation_mode mode) {
    const bool is_channels_first = data_format == OW_ACTIVATION_DATA_FORMAT_NC ||
                                   data_format == OW_ACTIVATION_DATA_FORMAT_NCL ||
                                   data_format == OW_ACTIVATION_DATA_FORMAT_NCHW ||
                                   data_format == OW_ACTIVATION_DATA_FORMAT_NCDHW;
    int64_t span = 1;
    if (mode == OW_ACTIVATION_MODE_CHANNEL && is_channels_first)
        for (int axis = 2; axis < x->rank; axis++)
            span *= x->shape[axis];
    return span;
}

/* to = from where x > 0, and a * from elsewhere. */
typedef struct rectifier {
    const ow_view *x, *alpha, *from, *to;
    int64_t span;
} rectifier;

static void rectify(const void *job, int64_t i, double *scratch) {
    const rectifier *tensors = job;
    const double value = ow_get(tensors->from, i),
                 a = ow_get(tensors->alpha, i / tensors->span % tensors->alpha->numel);
    (void)scratch;
    ow_set(tensors->to, i, ow_get(tensors->x, i) > 0 ? value : a * value);
}

opw_status ow_prelu_reference(const ow_call *call) {
    const ow_prelu op = ow_prelu_operands(call);
    const rectifier tensors = {op.x, op.alpha, op.x, op.out,
                               slope_span(op.x, op.data_format, op.mode)};
    return ow_dense_each(call, op.x->numel, 0, rectify, &tensors);
}

opw_status ow_prelu_grad_reference(const ow_call *call) {
    const ow_prelu_grad op = ow_prelu_grad_operands(call);
    const int64_t span = slope_span(op.x, op.data_format, op.mode);
    ow_dense dense = ow_dense_open(call, 0);
    double *sums = ow_dense_take(&dense, 1, op.alpha->numel);
    for (int64_t i = 0; sums && i < op.x->numel; i++) {
        const double x = ow_get(op.x, i);
        sums[i / span % op.alpha->numel] += x > 0 ? 0 : x * ow_get(op.out_grad, i);
    }
    ow_dense_write(&dense, op.alpha_grad, 0, op.alpha->numel, sums);
    ow_dense_for(&dense, op.x_grad ? op.x->numel : 0, 1, rectify,
                 &(rectifier){op.x, op.alpha, op.out_grad, op.x_grad, span});
    return ow_dense_close(&dense);
}
