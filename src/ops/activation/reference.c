#include <stdlib.h>

#include "core/dense.h"
#include "core/element.h"
#include "core/status.h"
#include "ops/activation/generated.h"

/* Flat element i has slope i / run % count. */
static int64_t run_length(const ow_view *x, const char *data_format, const char *mode) {
    int64_t run = 1;
    if (strcmp(mode, "channel") == 0 && strncmp(data_format, "NC", 2) == 0)
        for (int axis = 2; axis < x->rank; axis++)
            run *= x->shape[axis];
    return run;
}

opw_status ow_prelu_reference(const ow_call *call) {
    const ow_prelu op = ow_prelu_operands(call);
    const int64_t run = run_length(op.x, op.data_format, op.mode);
    for (int64_t i = 0; i < op.x->numel; i++) {
        const double x = ow_get(op.x, i);
        ow_set(op.out, i, x > 0 ? x : ow_get(op.alpha, i / run % op.alpha->numel) * x);
    }
    return OPW_OK;
}

opw_status ow_prelu_grad_reference(const ow_call *call) {
    const ow_prelu_grad op = ow_prelu_grad_operands(call);
    const int64_t run = run_length(op.x, op.data_format, op.mode);
    double *sums = ow_dense_zeros(1, op.alpha->numel);
    if (!sums)
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, "prelu_grad", "no memory for the sums");
    for (int64_t i = 0; i < op.x->numel; i++) {
        const int64_t slope = i / run % op.alpha->numel;
        const double x = ow_get(op.x, i), grad = ow_get(op.out_grad, i);
        if (op.x_grad)
            ow_set(op.x_grad, i, x > 0 ? grad : ow_get(op.alpha, slope) * grad);
        sums[slope] += x > 0 ? 0 : x * grad;
    }
    for (int64_t slope = 0; op.alpha_grad && slope < op.alpha->numel; slope++)
        ow_set(op.alpha_grad, slope, sums[slope]);
    free(sums);
    return OPW_OK;
}
