#include "ops/mamba/checks.h"

#include <inttypes.h>

#include "generated/mamba.h"

static opw_status infer_sequences(const ow_call *call, ow_shapes *shapes, const ow_scan *scan) {
    const ow_view *cu_seqlens = ow_named_tensor(call, OW_MAMBA_cu_seqlens);
    ow_dim n = ow_dim_of(call, scan->value[OW_V].view, 0);
    OW_TRY(ow_expect_packed(call, cu_seqlens, scan->b));
    if (cu_seqlens)
        n = ow_dim_apply(shapes, ow_dim_of(call, cu_seqlens, 0), OW_ADD, ow_dim_constant(-1));
    for (ow_role role = OW_FIRST_ANGLE; role <= OW_LAST_V; role++) {
        const ow_view *states = (role < OW_LAST_ANGLE ? scan->value : scan->grad)[role].view;
        if (states && states->shape[0] != scan->sequences.count)
            return ow_refuse(
                call, "`%s` must have a row for each of the %" PRId64 " sequences, got %" PRId64,
                ow_call_name_of(call, states), scan->sequences.count, states->shape[0]);
    }
    ow_shapes_bind(shapes, OW_MAMBA_n, n);
    return OPW_OK;
}

opw_status ow_scan_infer(const ow_call *call, ow_shapes *shapes) {
    ow_scan scan;
    ow_scan_of(&scan, call);
    OW_TRY(ow_scan_check_sizes(call, &scan));
    OW_TRY(infer_sequences(call, shapes, &scan));
    const ow_view *D = scan.value[OW_SKIP].view;
    if (D && !ow_view_has_shape(D, OW_SIZES(scan.H)))
        OW_TRY(ow_expect_shape(call, D, "[H] or [H, P]", OW_SIZES(scan.H, scan.P)));
    if (scan.dt_min > scan.dt_max)
        return ow_refuse(call, "`dt_limit` must not decrease, got (%g, %g)", scan.dt_min,
                         scan.dt_max);
    if (!scan.is_mimo)
        return OPW_OK;
    const int64_t divisor = ow_named_attr(call, OW_MAMBA_rotary_dim_divisor).integer;
    if (divisor == 3)
        return ow_refuse(call, "`rotary_dim_divisor` must be 2 or 4, got 3");
    if (scan.pairs * divisor != scan.N)
        return ow_refuse(call,
                         "`Angles` must have N / rotary_dim_divisor = %" PRId64 " / %" PRId64
                         " angles, got %" PRId64,
                         scan.N, divisor, scan.pairs);
    return ow_scan_infer_out(call, shapes, &scan);
}

opw_status ow_scan_check(const ow_call *call) {
    const char *op = call->op->info.name;
    ow_scan scan;
    ow_scan_of(&scan, call);
    OW_TRY(ow_scan_check_seq_idx(call, scan.seq_idx));
    return ow_sequences_check(scan.is_mamba3 ? &scan.sequences : &scan.edges, op);
}
