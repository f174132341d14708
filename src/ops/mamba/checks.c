#include "ops/mamba/checks.h"

#include <inttypes.h>

#include "generated/mamba.h"

opw_status ow_scan_check_groups(const ow_call *call, const ow_view *keys, int64_t H, int64_t G) {
    if (G ? H % G : H)
        return ow_refuse(call, "the %" PRId64 " groups of `%s` must divide the %" PRId64 " heads",
                         G, ow_call_name_of(call, keys), H);
    return OPW_OK;
}

opw_status ow_scan_check_sizes(const ow_call *call, const ow_scan *scan) {
    OW_TRY(ow_scan_check_groups(call, scan->value[OW_K].view, scan->H, scan->G));
    if (scan->R == 0)
        return ow_refuse(call, "the rank R must be at least 1");
    if (scan->pairs > scan->N / 2)
        return ow_refuse(call, "`Angles` may have at most N / 2 = %" PRId64 " angles, got %" PRId64,
                         scan->N / 2, scan->pairs);
    if (scan->is_mimo && scan->N % 2)
        return ow_refuse(call, "N must be even, got %" PRId64, scan->N);
    return OPW_OK;
}

opw_status ow_scan_infer_out(const ow_call *call, ow_shapes *shapes, const ow_scan *scan) {
    const ow_view *V = scan->value[OW_V].view, *grad = scan->grad[OW_OUT].view;
    ow_dim dims[5];
    int64_t sizes[5];
    int rank = 0;
    for (int axis = 0; axis < V->rank; axis++) {
        if (axis == V->rank - 2 && scan->is_mimo && !ow_scan_has(scan, OW_MIMO_OUT))
            dims[rank++] = ow_dim_of(call, scan->value[OW_MIMO_V].view, 1);
        dims[rank++] = ow_dim_of(call, V, axis);
    }
    for (int axis = 0; axis < rank; axis++)
        sizes[axis] = dims[axis].size;
    if (!grad)
        ow_shapes_set(shapes, OW_MAMBA_out, rank, dims);
    return ow_expect_shape(call, grad, NULL, rank, sizes);
}

opw_status ow_scan_check_seq_idx(const ow_call *call, const ow_view *seq_idx) {
    for (int64_t b = 0; seq_idx && seq_idx->numel && b < seq_idx->shape[0]; b++) {
        const int64_t first = ow_sequence_id(seq_idx, b, 0), S = seq_idx->shape[1];
        if (first < 0)
            return ow_refuse(
                call, "`seq_idx` must not be negative, got %" PRId64 " in row %" PRId64, first, b);
        OW_TRY(ow_check_ascending(seq_idx, b * S, S, call->op->info.name, "seq_idx"));
    }
    return OPW_OK;
}
