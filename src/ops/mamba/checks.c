/* The shape rules and value checks of the scans and steps. */
#include <inttypes.h>

#include "base/status.h"
#include "generated/mamba.h"
#include "ops/mamba/scan/call.h"

#define SIZES(...) OW_COUNT(((int64_t[]){__VA_ARGS__})), ((const int64_t[]){__VA_ARGS__})
#define refuse(call, ...) ow_fail(OPW_ERROR_ARGUMENT, (call)->op->info.name, __VA_ARGS__)

static opw_status check_groups(const ow_call *call, const ow_view *keys, int64_t H, int64_t G) {
    if (G ? H % G : H)
        return refuse(call, "the %" PRId64 " groups of `%s` must divide the %" PRId64 " heads", G,
                      ow_call_name_of(call, keys), H);
    return OPW_OK;
}

static opw_status check_sizes(const ow_call *call, const ow_scan *scan) {
    OW_TRY(check_groups(call, scan->value[OW_K].view, scan->H, scan->G));
    if (scan->R == 0)
        return refuse(call, "the rank R must be at least 1");
    if (scan->pairs > scan->N / 2)
        return refuse(call, "`Angles` may have at most N / 2 = %" PRId64 " angles, got %" PRId64,
                      scan->N / 2, scan->pairs);
    if (scan->is_mimo && scan->N % 2)
        return refuse(call, "N must be even, got %" PRId64, scan->N);
    return OPW_OK;
}

/* The result has the axes of V, and R before the heads unless MIMO_Out sums over it. */
static opw_status infer_out(const ow_call *call, ow_shapes *shapes, const ow_scan *scan) {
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

/* ---- The scans ---- */

static opw_status infer_sequences(const ow_call *call, ow_shapes *shapes, const ow_scan *scan) {
    const ow_view *cu_seqlens = ow_named_tensor(call, OW_MAMBA_cu_seqlens);
    ow_dim n = ow_dim_of(call, scan->value[OW_V].view, 0);
    if (cu_seqlens && cu_seqlens->numel == 0)
        return ow_fail_on_shape(call, cu_seqlens, "[n + 1]");
    if (cu_seqlens && scan->b != 1)
        return refuse(call, "`cu_seqlens` needs a batch of 1, got %" PRId64, scan->b);
    if (cu_seqlens)
        n = ow_dim_apply(shapes, ow_dim_of(call, cu_seqlens, 0), OW_ADD, ow_dim_constant(-1));
    for (ow_role role = OW_FIRST_ANGLE; role <= OW_LAST_V; role++) {
        const ow_view *states = (role < OW_LAST_ANGLE ? scan->value : scan->grad)[role].view;
        if (states && states->shape[0] != scan->sequences.count)
            return refuse(
                call, "`%s` must have a row for each of the %" PRId64 " sequences, got %" PRId64,
                ow_call_name_of(call, states), scan->sequences.count, states->shape[0]);
    }
    ow_shapes_bind(shapes, OW_MAMBA_n, n);
    return OPW_OK;
}

opw_status ow_scan_infer(const ow_call *call, ow_shapes *shapes) {
    ow_scan scan;
    ow_scan_of(&scan, call);
    OW_TRY(check_sizes(call, &scan));
    OW_TRY(infer_sequences(call, shapes, &scan));
    const ow_view *D = scan.value[OW_SKIP].view;
    if (D && !ow_view_has_shape(D, SIZES(scan.H)))
        OW_TRY(ow_expect_shape(call, D, "[H] or [H, P]", SIZES(scan.H, scan.P)));
    if (scan.dt_min > scan.dt_max)
        return refuse(call, "`dt_limit` must not decrease, got (%g, %g)", scan.dt_min, scan.dt_max);
    if (!scan.is_mimo)
        return OPW_OK;
    const int64_t divisor = ow_named_attr(call, OW_MAMBA_rotary_dim_divisor).integer;
    if (divisor == 3)
        return refuse(call, "`rotary_dim_divisor` must be 2 or 4, got 3");
    if (scan.pairs * divisor != scan.N)
        return refuse(call,
                      "`Angles` must have N / rotary_dim_divisor = %" PRId64 " / %" PRId64
                      " angles, got %" PRId64,
                      scan.N, divisor, scan.pairs);
    return infer_out(call, shapes, &scan);
}

opw_status ow_scan_check(const ow_call *call) {
    const char *op = call->op->info.name;
    ow_scan scan;
    ow_scan_of(&scan, call);

    for (int64_t b = 0; scan.seq_idx && scan.S && b < scan.b; b++) {
        const int64_t first = ow_sequence_id(scan.seq_idx, b, 0);
        if (first < 0)
            return refuse(call, "`seq_idx` must not be negative, got %" PRId64 " in row %" PRId64,
                          first, b);
        OW_TRY(ow_check_ascending(scan.seq_idx, b * scan.S, scan.S, op, "seq_idx"));
    }
    return ow_sequences_check(scan.is_mamba3 ? &scan.sequences : &scan.edges, op);
}

/* ---- The steps ---- */

static opw_status check_state_rows(const ow_call *call, const ow_view *state,
                                   const ow_view *indices, int64_t b) {
    OW_TRY(ow_expect_shape(call, indices, "[b]", SIZES(b)));
    if (!indices && state->shape[0] != b)
        return refuse(call,
                      "without `state_batch_indices`, `%s` must have b = %" PRId64
                      " rows, got %" PRId64,
                      ow_call_name_of(call, state), b, state->shape[0]);
    return OPW_OK;
}

opw_status ow_selective_state_update_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_selective_state_update op = ow_selective_state_update_operands(call);
    (void)shapes;
    if (op.state->rank != 3 && op.state->rank != 4)
        return ow_fail_on_shape(call, op.state, "[n, H, P, N] or [n, P, N]");
    const int rank = op.state->rank - 1; /* of x, A and B */
    const bool has_heads = rank == 3;
    const int64_t *sizes = op.state->shape, N = sizes[rank], b = op.x->rank ? op.x->shape[0] : 1;
    const int64_t G = has_heads && op.B->rank == 3 ? op.B->shape[1] : 1;
    OW_TRY(ow_expect_shape(call, op.x, has_heads ? "[b, H, P]" : "[b, P]", rank,
                           (int64_t[]){b, sizes[1], sizes[2]}));
    OW_TRY(ow_expect_shape(call, op.A, has_heads ? "[H, P, N]" : "[P, N]", rank, sizes + 1));
    OW_TRY(ow_expect_shape(call, op.B, has_heads ? "[b, G, N]" : "[b, N]", rank,
                           (int64_t[]){b, has_heads ? G : N, N}));
    OW_TRY(ow_expect_shape(call, op.D, has_heads ? "[H, P]" : "[P]", rank - 1, sizes + 1));
    OW_TRY(ow_expect_shape(call, op.dt_bias, has_heads ? "[H, P]" : "[P]", rank - 1, sizes + 1));
    OW_TRY(check_groups(call, op.B, has_heads ? sizes[1] : 1, G));
    return check_state_rows(call, op.state, op.state_batch_indices, b);
}

opw_status ow_mamba3_step_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_mamba3_step op = ow_mamba3_step_operands(call);
    const int64_t G = op.Q->rank > 2 ? op.Q->shape[op.Q->rank - 2] : 1;
    if (op.MIMO_V) {
        OW_TRY(ow_expect_shape(call, op.Q, "[b, R, G, N]", SIZES(op.b, op.R, G, op.N)));
        OW_TRY(ow_expect_shape(call, op.Q_bias, "[H, R, N]", SIZES(op.H, op.R, op.N)));
        OW_TRY(ow_expect_shape(call, op.k_state, "[n, R, H, N]", SIZES(op.n, op.R, op.H, op.N)));
    } else if (op.MIMO_Z || op.MIMO_Out) {
        return ow_fail(OPW_ERROR_TYPE, call->op->info.name, "`%s` needs `MIMO_V`",
                       op.MIMO_Z ? "MIMO_Z" : "MIMO_Out");
    } else {
        OW_TRY(ow_expect_shape(call, op.Q, "[b, G, N]", SIZES(op.b, G, op.N)));
        OW_TRY(ow_expect_shape(call, op.Q_bias, "[H, N]", SIZES(op.H, op.N)));
        OW_TRY(ow_expect_shape(call, op.k_state, "[n, H, N]", SIZES(op.n, op.H, op.N)));
    }
    OW_TRY(check_state_rows(call, op.ssm_state, op.state_batch_indices, op.b));
    ow_scan scan;
    ow_scan_of(&scan, call);
    OW_TRY(check_sizes(call, &scan));
    return infer_out(call, shapes, &scan);
}

/* Repeats are sought with a bit for each row, a window of rows at a time. */
opw_status ow_step_check(const ow_call *call) {
    enum { WINDOW = 1 << 15 };
    const ow_view *indices = ow_named_tensor(call, OW_MAMBA_state_batch_indices);
    const ow_view *state = ow_named_tensor(call, OW_MAMBA_ssm_state);
    const int64_t rows = (state ? state : &call->tensor[0])->shape[0];
    for (int64_t first = 0, next; indices && first < INT64_MAX; first = next) {
        uint64_t taken[WINDOW / 64] = {0};
        next = INT64_MAX;
        for (int64_t i = 0; i < indices->numel; i++) {
            const int64_t row = ow_view_index(indices, i), bit = ow_max(row, -1) - first;
            if (row >= rows)
                return refuse(call,
                              "`state_batch_indices`[%" PRId64 "] must be below %" PRId64
                              ", got %" PRId64,
                              i, rows, row);
            if (bit >= WINDOW)
                next = ow_min(next, row);
            else if (bit >= 0 && taken[bit / 64] >> bit % 64 & 1)
                return refuse(call, "`state_batch_indices` names row %" PRId64 " twice", row);
            else if (bit >= 0)
                taken[bit / 64] |= UINT64_C(1) << bit % 64;
        }
    }
    return OPW_OK;
}
