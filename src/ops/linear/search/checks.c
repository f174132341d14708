#include <float.h>
#include <inttypes.h>

#include "base/status.h"
#include "gemm/lowbit/header.h"
#include "generated/quant.h"
#include "simd/convert.h"

opw_status ow_quantize_groups_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_quantize_groups op = ow_quantize_groups_operands(call);
    const ow_dim k = ow_dim_of(call, op.weight, 1);
    if (op.bits != 4 && op.bits != 8)
        return ow_fail(OPW_ERROR_ARGUMENT, "quantize_groups", "`bits` must be 4 or 8, got %" PRId64,
                       op.bits);
    if (!ow_lowbit_is_group_size(op.group_size, k.size))
        return ow_fail(OPW_ERROR_ARGUMENT, "quantize_groups",
                       "`group_size` must be a multiple of 16, or k = %" PRId64 ", got %" PRId64,
                       k.size, op.group_size);
    ow_shapes_bind(shapes, OW_QUANT_code_bytes, ow_dim_ceil_div(shapes, k, 8 / op.bits));
    ow_shapes_bind(shapes, OW_QUANT_groups, ow_dim_ceil_div(shapes, k, op.group_size));
    return OPW_OK;
}

opw_status ow_quantize_groups_check(const ow_call *call) {
    const ow_view *importance = ow_quantize_groups_operands(call).importance;
    for (int64_t c = 0; importance && c < importance->numel; c++) {
        const float value = ow_element_f32(importance, c);
        if (!(value >= 0 && value <= FLT_MAX))
            return ow_fail(OPW_ERROR_ARGUMENT, "quantize_groups",
                           "`importance` must be finite and not negative, got %g at %" PRId64,
                           (double)value, c);
    }
    return OPW_OK;
}
