/* The checks of the three ops. */
#include <inttypes.h>

#include "base/status.h"
#include "gemm/lowbit/header.h"
#include "generated/embedding.h"
#include "ops/ids.h"

static int64_t count_rows(const ow_call *call) {
    const ow_view *weight = ow_named_tensor(call, OW_EMBEDDING_weight);
    OW_ASSUME(weight);
    return weight->shape[0];
}

opw_status ow_embedding_infer(const ow_call *call, ow_shapes *shapes) {
    enum { NO_PADDING = INT32_MAX };
    const int64_t V = count_rows(call);
    const int64_t padding = ow_named_attr(call, OW_EMBEDDING_padding_idx).integer;
    (void)shapes;
    if (padding != NO_PADDING && (padding < -V || padding >= V))
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`padding_idx` must be one of the %" PRId64
                       " rows of `weight`, got %" PRId64,
                       V, padding);
    return OPW_OK;
}

opw_status ow_embedding_check(const ow_call *call) {
    return ow_ids_check(ow_named_tensor(call, OW_EMBEDDING_input), 0, count_rows(call) - 1,
                        call->op->info.name, "input");
}

opw_status ow_group_embedding_check(const ow_call *call) {
    const ow_group_embedding op = ow_group_embedding_operands(call);
    const char *name = call->op->info.name;
    OW_TRY(ow_lowbit_check(op.packed, op.embedding_dim, "`embedding_dim`", name, "packed"));
    return ow_ids_check(op.ids, 0, op.V - 1, name, "ids");
}

void ow_group_embedding_describe(const ow_call *call, ow_text *text) {
    ow_lowbit_add_layout(text, call, ow_group_embedding_operands(call).packed);
}
