/* The attributes, shape rules and value checks of the ops on whole experts. */
#include <inttypes.h>
#include <math.h>

#include "base/status.h"
#include "gemm/format.h"
#include "gemm/lowbit/header.h"
#include "gemm/quantize.h"
#include "ops/moe/experts/kernel.h"
#include "ops/moe/ids.h"

/* ---- Attributes. All ops declare the same ones. ---- */

ow_activation ow_activation_of(const ow_call *call, int64_t channels) {
    const ow_moe_gate_layout layout =
        (ow_moe_gate_layout)ow_named_attr(call, OW_MOE_gate_layout).integer;
    const ow_gating gating = {(ow_nonlinearity)ow_named_attr(call, OW_MOE_activation).integer,
                              (float)ow_named_attr(call, OW_MOE_alpha).real,
                              (float)ow_named_attr(call, OW_MOE_limit).real,
                              (float)ow_named_attr(call, OW_MOE_up_offset).real,
                              ow_named_attr(call, OW_MOE_limit_after_activation).integer,
                              layout != OW_MOE_GATE_LAYOUT_NONE};
    return (ow_activation){gating, layout, gating.has_up ? channels / 2 : channels};
}

/* An attribute that would have no effect is a mistake. */
static opw_status check_attrs(const ow_call *call, const ow_activation *activation) {
    const char *op = call->op->info.name;
    if (activation->gating.alpha != 1 && activation->gating.function != OW_SILU)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`alpha` belongs to silu, but `activation` is %s",
                       ow_named_choice(call, OW_MOE_activation));
    if (activation->gating.up_offset != 0 && !activation->gating.has_up)
        return ow_fail(OPW_ERROR_ARGUMENT, op,
                       "`up_offset` needs a gate, but `gate_layout` is none");
    return OPW_OK;
}

/* ---- Floats ---- */

static opw_status check_widths(const ow_call *call, int64_t channels, int64_t width) {
    const ow_activation activation = ow_activation_of(call, channels);
    const bool has_gate = activation.layout != OW_MOE_GATE_LAYOUT_NONE;
    if (channels != (has_gate ? 2 : 1) * width)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`gate_up_proj` must have shape [E, %s, H] with I = %" PRId64
                       " as in `down_proj`, %s; got %" PRId64 " channels",
                       has_gate ? "2I" : "I", width,
                       has_gate ? "unless `gate_layout` is none" : "since there is no gate",
                       channels);
    return check_attrs(call, &activation);
}

static opw_status check_routes(const ow_call *call, const ow_view *top_k_index, int64_t experts) {
    return ow_ids_check(top_k_index, -1, experts, call->op->info.name, "top_k_index");
}

opw_status ow_moe_experts_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_moe_experts op = ow_moe_experts_operands(call);
    (void)shapes;
    return check_widths(call, op.N, op.I);
}

opw_status ow_moe_experts_check(const ow_call *call) {
    const ow_moe_experts op = ow_moe_experts_operands(call);
    return check_routes(call, op.top_k_index, op.E);
}

opw_status ow_moe_experts_grad_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_moe_experts_grad op = ow_moe_experts_grad_operands(call);
    (void)shapes;
    return check_widths(call, op.N, op.I);
}

opw_status ow_moe_experts_grad_check(const ow_call *call) {
    const ow_moe_experts_grad op = ow_moe_experts_grad_operands(call);
    return check_routes(call, op.top_k_index, op.E);
}

/* ---- int8 ---- */

/* `shape` is that of plain weights. */
static opw_status check_weights_shape(const ow_view *weights, const char *name,
                                      const int64_t shape[3]) {
    if (weights->dtype == OPW_UINT8 ? weights->rank == 2 && weights->shape[0] == shape[0]
                                    : ow_view_has_shape(weights, 3, shape))
        return OPW_OK;
    ow_text text = ow_error_begin("quant_moe_experts");
    ow_text_add(&text, "`%s` must be int8", name);
    ow_text_add_dims(&text, 3, shape);
    ow_text_add(&text, ", or uint8 with a packed row for each expert, got ");
    ow_text_add_view(&text, weights);
    return OPW_ERROR_ARGUMENT;
}

opw_status ow_quant_moe_experts_infer(const ow_call *call, ow_shapes *shapes) {
    enum { MAX_K = 131071 }; /* so that a sum of k products of int8 fits an int32 */
    const ow_quant_moe_experts op = ow_quant_moe_experts_operands(call);
    const ow_activation activation = ow_activation_of(call, op.N);
    (void)shapes;
    if (activation.layout != OW_MOE_GATE_LAYOUT_NONE && op.N % 2)
        return ow_fail(
            OPW_ERROR_ARGUMENT, call->op->info.name,
            "`gate_up_scale` must have 2I channels unless `gate_layout` is none, got %" PRId64,
            op.N);
    if (activation.width > MAX_K)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "I must be at most %d, got %" PRId64, MAX_K, activation.width);
    OW_TRY(ow_check_block_size(call->op->info.name, op.block_size));
    OW_TRY(check_weights_shape(op.gate_up_proj, "gate_up_proj", (int64_t[]){op.E, op.N, op.H}));
    OW_TRY(
        check_weights_shape(op.down_proj, "down_proj", (int64_t[]){op.E, op.H, activation.width}));
    return check_attrs(call, &activation);
}

static opw_status check_packed(const ow_view *weights, const char *name, int64_t n, int64_t k) {
    const ow_format *format = &ow_format_packed_int8;
    for (int64_t e = 0; weights->dtype == OPW_UINT8 && e < weights->shape[0]; e++) {
        /* An expert whose header is that of the first needs no check of its own. */
        const ow_view row = {ow_view_row(weights, e), OPW_UINT8,           1,
                             weights->shape[1],       {weights->shape[1]}, {weights->stride[1]}};
        int64_t packed_n, packed_k;
        if (e > 0 && memcmp(row.data, weights->data, (size_t)format->header_bytes) == 0)
            continue;
        OW_TRY(format->read_header(&row, &packed_n, &packed_k, "quant_moe_experts", name));
        if (packed_k != k || packed_n != n)
            return ow_fail(OPW_ERROR_ARGUMENT, "quant_moe_experts",
                           "row %" PRId64 " of `%s` must be packed from [%" PRId64 ",%" PRId64
                           "], the transpose of an expert's matrix, got [%" PRId64 ",%" PRId64 "]",
                           e, name, k, n, packed_k, packed_n);
    }
    return OPW_OK;
}

opw_status ow_quant_moe_experts_check(const ow_call *call) {
    const ow_quant_moe_experts op = ow_quant_moe_experts_operands(call);
    OW_TRY(check_packed(op.gate_up_proj, "gate_up_proj", op.N, op.H));
    OW_TRY(check_packed(op.down_proj, "down_proj", op.H, ow_activation_of(call, op.N).width));
    return check_routes(call, op.top_k_index, op.E);
}

/* ---- Low-bit groups, forward and backward ---- */

static const ow_view *required(const ow_call *call, int name) {
    const ow_view *view = ow_named_tensor(call, name);
    OW_ASSUME(view);
    return view;
}

opw_status ow_group_moe_experts_infer(const ow_call *call, ow_shapes *shapes) {
    const int64_t N = required(call, OW_MOE_gate_up_proj)->shape[1];
    const ow_activation activation = ow_activation_of(call, N);
    (void)shapes;
    if (activation.layout != OW_MOE_GATE_LAYOUT_NONE && N % 2)
        return ow_fail(
            OPW_ERROR_ARGUMENT, call->op->info.name,
            "`gate_up_proj` must have 2I channels unless `gate_layout` is none, got %" PRId64, N);
    return check_attrs(call, &activation);
}

opw_status ow_group_moe_experts_check(const ow_call *call) {
    const char *op = call->op->info.name;
    const ow_view *up = required(call, OW_MOE_gate_up_proj),
                  *down = required(call, OW_MOE_down_proj);
    const ow_activation activation = ow_activation_of(call, up->shape[1]);
    OW_TRY(ow_lowbit_check(up, down->shape[1], "`x`", op, "gate_up_proj"));
    OW_TRY(ow_lowbit_check(down, activation.width,
                           activation.gating.has_up ? "`gate_up_proj`, with a gate,"
                                                    : "`gate_up_proj`, without a gate,",
                           op, "down_proj"));
    return check_routes(call, required(call, OW_MOE_top_k_index), up->shape[0]);
}

void ow_group_moe_experts_describe(const ow_call *call, ow_text *text) {
    ow_lowbit_add_layout(text, call, required(call, OW_MOE_gate_up_proj));
    ow_lowbit_add_layout(text, call, required(call, OW_MOE_down_proj));
}
