#include "gemm/gemm.h"
#include "generated/quant.h"
#include "machine/os.h"

static ow_weights plain_weights(const ow_view *b) {
    return ow_weights_transposed(ow_plain_weights(b));
}

static void plan_copy(opw_plan *plan, const ow_view *b, const ow_view *packed, const char *kernel) {
    enum { BYTES_PER_CYCLE = 8 };
    const ow_weights weights =
        ow_packed_weights(&ow_format_packed_int8, packed, b->shape[1], b->shape[0]);
    ow_gemm_plan *state = OW_PLAN_STATE(plan, ow_gemm_plan);
    ow_gemm_plan_weights(state, &weights, &plan->cpu);
    plan->kernel = kernel;
    plan->isa = state->isa;
    plan->threads = ow_threads_worth(plan->threads, (double)b->numel / BYTES_PER_CYCLE);
}

void ow_pack_plan(opw_plan *plan) {
    const ow_pack op = ow_pack_operands(&plan->call);
    plan_copy(plan, op.b, op.packed, "pack");
}

void ow_pack_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_gemm_plan *state = OW_PLAN_STATE(plan, const ow_gemm_plan);
    const ow_pack op = ow_pack_operands(call);
    const ow_weights plain = plain_weights(op.b);
    ow_advise_huge_pages(op.packed->data, op.packed->numel);
    state->format->pack(state, op.packed->data, &plain, team);
}

void ow_unpack_plan(opw_plan *plan) {
    const ow_unpack op = ow_unpack_operands(&plan->call);
    plan_copy(plan, op.b, op.packed, "unpack");
}

void ow_unpack_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_gemm_plan *state = OW_PLAN_STATE(plan, const ow_gemm_plan);
    const ow_unpack op = ow_unpack_operands(call);
    const ow_weights plain = plain_weights(op.b);
    state->format->unpack(state, op.packed->data, &plain, team);
}
