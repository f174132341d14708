#include <inttypes.h>

#include "base/status.h"
#include "generated/moe.h"
#include "ops/moe/ids.h"
#include "sequence/packed.h"

static opw_status check_edges(const ow_call *call, int64_t edges, int64_t groups) {
    if (edges != groups + 1)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`offsets` must have E + 1 = %" PRId64 " elements, got %" PRId64, groups + 1,
                       edges);
    return OPW_OK;
}

static opw_status check_offsets(const ow_call *call, const ow_view *offsets, int64_t rows) {
    OW_TRY(ow_ids_check(offsets, 0, rows, call->op->info.name, "offsets"));
    return ow_check_ascending(offsets, 0, offsets->numel, call->op->info.name, "offsets");
}

opw_status ow_grouped_matmul_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_grouped_matmul op = ow_grouped_matmul_operands(call);
    (void)shapes;
    return check_edges(call, op.edges, op.E);
}

opw_status ow_grouped_matmul_check(const ow_call *call) {
    const ow_grouped_matmul op = ow_grouped_matmul_operands(call);
    return check_offsets(call, op.offsets, op.M);
}

opw_status ow_grouped_matmul_grad_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_grouped_matmul_grad op = ow_grouped_matmul_grad_operands(call);
    (void)shapes;
    return check_edges(call, op.edges, op.E);
}

opw_status ow_grouped_matmul_grad_check(const ow_call *call) {
    const ow_grouped_matmul_grad op = ow_grouped_matmul_grad_operands(call);
    return check_offsets(call, op.offsets, op.M);
}
