#include "ops/mamba/checks.h"

#include <inttypes.h>

#include "generated/mamba.h"

static opw_status check_keys(const ow_call *call, const ow_view *keys) {
    const ow_view *u = ow_named_tensor(call, OW_MAMBA_u), *A = ow_named_tensor(call, OW_MAMBA_A);
    OW_ASSUME(u && A && keys);
    const int64_t b = u->shape[0], dim = u->shape[1], L = u->shape[2], N = A->shape[1];
    if (keys->rank == 2)
        return ow_expect_shape(call, keys, "[dim, N]", OW_SIZES(dim, N));
    if (keys->rank == 3)
        return ow_expect_shape(call, keys, "[b, N, L]", OW_SIZES(b, N, L));
    if (keys->rank != 4)
        return ow_fail_on_shape(call, keys, "[b, N, L], [b, G, N, L] or [dim, N]");
    const int64_t G = keys->shape[1];
    OW_TRY(ow_expect_shape(call, keys, "[b, G, N, L]", OW_SIZES(b, G, N, L)));
    if (G ? dim % G : dim)
        return ow_refuse(call,
                         "the %" PRId64 " groups of `%s` must divide the %" PRId64 " channels", G,
                         ow_call_name_of(call, keys), dim);
    return OPW_OK;
}

opw_status ow_selective_infer(const ow_call *call, ow_shapes *shapes) {
    (void)shapes;
    OW_TRY(check_keys(call, ow_named_tensor(call, OW_MAMBA_B)));
    return check_keys(call, ow_named_tensor(call, OW_MAMBA_C));
}

opw_status ow_selective_check(const ow_call *call) {
    return ow_scan_check_seq_idx(call, ow_named_tensor(call, OW_MAMBA_seq_idx));
}
