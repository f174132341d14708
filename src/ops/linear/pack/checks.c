#include <inttypes.h>

#include "base/status.h"
#include "gemm/format.h"
#include "generated/quant.h"

opw_status ow_pack_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_view *b = ow_pack_operands(call).b;
    ow_cpu cpu;
    OW_TRY(ow_cpu_get(&cpu, "pack"));
    const ow_dim k = ow_dim_of(call, b, 0), n = ow_dim_of(call, b, 1);
    ow_shapes_bind(shapes, OW_QUANT_packed_size, ow_format_packed_int8.bytes(shapes, n, k, &cpu));
    return OPW_OK;
}

opw_status ow_pack_check(const ow_call *call) {
    const ow_view *packed = ow_pack_operands(call).packed;
    if (packed->stride[0] != 1)
        return ow_fail(OPW_ERROR_ARGUMENT, "pack", "`packed` must have stride 1, got %" PRId64,
                       packed->stride[0]);
    return OPW_OK;
}

opw_status ow_unpack_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_view *packed = ow_unpack_operands(call).packed;
    int64_t n = 0, k = 0;
    if (!shapes->is_symbolic)
        OW_TRY(ow_format_packed_int8.read_header(packed, &n, &k, "unpack", "packed"));
    ow_shapes_bind(shapes, OW_QUANT_k, ow_dim_from_data(k));
    ow_shapes_bind(shapes, OW_QUANT_n, ow_dim_from_data(n));
    return OPW_OK;
}

opw_status opw_packed_size(int64_t k, int64_t n, int64_t *size) {
    if (!size)
        return ow_fail(OPW_ERROR_ARGUMENT, "packed_size", "`size` is NULL");
    if (k < 0 || n < 0)
        return ow_fail(OPW_ERROR_ARGUMENT, "packed_size",
                       "k and n must be at least 0, got %" PRId64 " and %" PRId64, k, n);
    const int64_t shape[] = {k, n};
    const opw_tensor b = opw_dense_tensor(NULL, OPW_INT8, 2, shape);
    opw_pack_args args = opw_pack_defaults();
    args.b = &b;
    opw_shape packed;
    OW_TRY(opw_pack_infer(&args, &packed, 1));
    *size = packed.dims[0];
    return OPW_OK;
}
