#include <inttypes.h>

#include "base/half.h"
#include "base/status.h"
#include "ops/ids.h"
#include "ops/linear/pack_groups/arguments.h"

static const char PACK[] = "pack_groups";

/* ---- pack_groups: shapes ---- */

static opw_status check_combination(const ow_call *call, const ow_pack_groups *op) {
    const bool has_bytes = op->scale->dtype == OPW_UINT8;
    if (op->table && op->kind != OW_GROUPS_KIND_U4)
        return ow_fail(OPW_ERROR_ARGUMENT, PACK, "`table` belongs to u4, but `kind` is %s",
                       ow_named_choice(call, OW_GROUPS_kind));
    if (op->zero && (op->table || op->kind == OW_GROUPS_KIND_E4M3))
        return ow_fail(OPW_ERROR_ARGUMENT, PACK,
                       "`zero` cannot go with %s, whose values are signed",
                       op->table ? "`table`" : "e4m3");
    if (has_bytes && op->scale_kind != OW_GROUPS_SCALE_KIND_E4M3)
        return ow_fail(OPW_ERROR_TYPE, PACK,
                       "a uint8 `scale` needs `scale_kind` e4m3; convert E8M0 scales to bfloat16");
    if (!has_bytes && op->scale_kind == OW_GROUPS_SCALE_KIND_E4M3)
        return ow_fail(OPW_ERROR_TYPE, PACK,
                       "`scale` must be uint8 if `scale_kind` is e4m3, got %s",
                       opw_dtype_name(op->scale->dtype));
    return OPW_OK;
}

static opw_status check_group_size(const char *op, int64_t group_size, int64_t k) {
    if (ow_lowbit_is_group_size(group_size, k))
        return OPW_OK;
    return ow_fail(OPW_ERROR_ARGUMENT, op,
                   "`group_size` must be a positive multiple of 16, or k = %" PRId64
                   ", got %" PRId64,
                   k, group_size);
}

static int64_t count_groups(int64_t k, int64_t group_size) {
    return k ? ow_ceil_div(k, group_size) : 0;
}

static opw_status check_sizes(const ow_call *call, const ow_pack_groups *op, int64_t k) {
    if (k > OW_LOWBIT_MAX_SIZE)
        return ow_fail(OPW_ERROR_ARGUMENT, PACK, "k must be at most %" PRId64 ", got %" PRId64,
                       OW_LOWBIT_MAX_SIZE, k);
    const int64_t code_bytes = ow_ceil_div(k, ow_codes_per_byte(op->kind));
    if (code_bytes != op->code_bytes)
        return ow_fail(OPW_ERROR_ARGUMENT, PACK,
                       "a row of `codes` must have %" PRId64 " bytes for the %" PRId64
                       " %s codes that `%s` gives, got %" PRId64,
                       code_bytes, k, ow_named_choice(call, OW_GROUPS_kind),
                       op->in_features >= 0 ? "in_features" : "order", op->code_bytes);
    OW_TRY(ow_expect_shape(call, op->order, "[k]", 1, &k));
    OW_TRY(check_group_size(PACK, op->group_size, k));
    return ow_expect_shape(call, op->scale, "[n, ceil(k / group_size)]", 2,
                           (int64_t[]){op->n, count_groups(k, op->group_size)});
}

opw_status ow_pack_groups_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_pack_groups op = ow_pack_groups_operands(call);
    const ow_lowbit_header header = ow_pack_groups_header(&op);
    OW_TRY(check_combination(call, &op));
    OW_TRY(check_sizes(call, &op, header.k));
    /* k is padded to an even number, so half a byte more changes nothing. */
    const ow_dim k = ow_dim_apply(shapes, ow_dim_of(call, op.codes, 1), OW_MULTIPLY,
                                  ow_dim_constant(ow_codes_per_byte(op.kind)));
    ow_shapes_bind(shapes, OW_GROUPS_width,
                   ow_lowbit_width(shapes, &header, ow_dim_of(call, op.codes, 0), k,
                                   ow_dim_of(call, op.scale, 1)));
    return OPW_OK;
}

/* ---- pack_groups: values ---- */

/* An element is bad if its bits under `mask` are at least `least`. */
typedef struct bit_rule {
    uint32_t mask, least;
    const char *fault;
} bit_rule;

static bit_rule finite_rule(opw_dtype dtype) {
    static const char fault[] = "NaN or infinity";
    switch (dtype) {
    case OPW_FLOAT32: return (bit_rule){OW_F32_MAGNITUDE, OW_F32_INFINITY, fault};
    case OPW_BFLOAT16: return (bit_rule){0x7fff, 0x7f80, fault};
    case OPW_FLOAT16: return (bit_rule){0x7fff, 0x7c00, fault};
    default: return (bit_rule){0x7f, 0x7f, "E4M3's NaN"};
    }
}

static bool breaks(bit_rule rule, const char *element, int64_t size) {
    uint32_t bits = 0;
    for (int64_t i = 0; i < size; i++)
        bits |= (uint32_t)(uint8_t)element[i] << 8 * i;
    return (bits & rule.mask) >= rule.least;
}

/* For dense rows. Each rule shows in an element's top byte, so this loop, which compilers
 * vectorise, clears all rows but those with huge values. */
static bool surely_keeps(bit_rule rule, const char *row, int64_t count, int64_t size) {
    OW_ASSUME(size > 0);
    const int shift = 8 * (int)(size - 1);
    const uint8_t mask = (uint8_t)(rule.mask >> shift);
    uint8_t most = 0;
    for (int64_t i = size - 1; size > 1 && i < count * size; i += size)
        most = (uint8_t)ow_max(most, row[i] & mask);
    for (int64_t i = 0; size == 1 && i < count; i++) {
        const uint8_t bits = (uint8_t)row[i] & mask;
        most = bits > most ? bits : most;
    }
    return most < rule.least >> shift;
}

static opw_status check_bits(const ow_call *call, const ow_view *view, bit_rule rule) {
    if (!view || !view->numel)
        return OPW_OK;
    const int64_t size = ow_dtype_size(view->dtype), columns = view->shape[view->rank - 1];
    for (int64_t r = 0; r < view->numel / columns; r++) {
        const char *row = ow_view_row(view, r);
        if (ow_view_rows_are_dense(view) && surely_keeps(rule, row, columns, size))
            continue;
        for (int64_t c = 0; c < columns; c++)
            if (breaks(rule, row + c * ow_view_column_stride(view), size)) {
                ow_text text = ow_error_begin(PACK);
                ow_text_add(&text, "`%s` has %s at ", ow_call_name_of(call, view), rule.fault);
                ow_text_add_dims(&text, view->rank, (int64_t[]){r, c} + 2 - view->rank);
                return OPW_ERROR_ARGUMENT;
            }
    }
    return OPW_OK;
}

/* A check allocates nothing, so each pass marks one window of the inputs. */
static opw_status check_permutation(const ow_view *order) {
    enum { WINDOW = 65536 };
    const int64_t k = order->numel;
    OW_TRY(ow_ids_check(order, 0, k - 1, PACK, "order"));
    for (int64_t first = 0; first < k; first += WINDOW) {
        uint64_t taken[WINDOW / 64] = {0};
        for (int64_t c = 0; c < k; c++) {
            const int64_t at = ow_view_index(order, c) - first;
            if (at < 0 || at >= WINDOW)
                continue;
            if (taken[at / 64] >> at % 64 & 1)
                return ow_fail(OPW_ERROR_ARGUMENT, PACK,
                               "`order` must be a permutation, but has %" PRId64
                               " again at position %" PRId64
                               "; pass the argsort of a `g_idx`, not itself",
                               first + at, c);
            taken[at / 64] |= UINT64_C(1) << at % 64;
        }
    }
    return OPW_OK;
}

opw_status ow_pack_groups_check(const ow_call *call) {
    const ow_pack_groups op = ow_pack_groups_operands(call);
    OW_TRY(ow_lowbit_check_dense(op.packed, PACK, "packed"));
    if (op.kind == OW_GROUPS_KIND_E4M3)
        OW_TRY(check_bits(call, op.codes, finite_rule(OPW_UINT8)));
    OW_TRY(check_bits(call, op.scale, finite_rule(op.scale->dtype)));
    if (op.kind == OW_GROUPS_KIND_U4)
        OW_TRY(check_bits(call, op.zero, (bit_rule){0xff, 16, "more than u4's 15"}));
    OW_TRY(check_bits(call, op.channel_scale, finite_rule(OPW_FLOAT32)));
    return op.order ? check_permutation(op.order) : OPW_OK;
}

/* ---- unpack_group_tensors ---- */

opw_status ow_unpack_group_tensors_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_unpack_group_tensors op = ow_unpack_group_tensors_operands(call);
    OW_TRY(check_group_size(call->op->info.name, op.group_size, op.in_features));
    ow_shapes_bind(shapes, OW_GROUPS_code_bytes,
                   ow_dim_constant(ow_ceil_div(op.in_features, ow_codes_per_byte(op.kind))));
    ow_shapes_bind(shapes, OW_GROUPS_groups,
                   ow_dim_constant(count_groups(op.in_features, op.group_size)));
    return OPW_OK;
}

opw_status ow_unpack_group_tensors_check(const ow_call *call) {
    const ow_unpack_group_tensors op = ow_unpack_group_tensors_operands(call);
    ow_lowbit_header header;
    OW_TRY(ow_lowbit_read_header(&header, op.packed, call->op->info.name, "packed"));
    if (op.n == 0 ||
        (header.kind == op.kind && header.group_size == op.group_size &&
         header.k == op.in_features && ow_lowbit_scale_dtype(&header) == op.scale_dtype))
        return OPW_OK;
    return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                   "the attributes must be those of `packed`: kind=%s group_size=%" PRId64
                   " in_features=%" PRId64 " scale_dtype=%s",
                   ow_lowbit_kind_name(header.kind), header.group_size, header.k,
                   opw_dtype_name(ow_lowbit_scale_dtype(&header)));
}

void ow_unpack_group_tensors_describe(const ow_call *call, ow_text *text) {
    ow_lowbit_add_layout(text, call, ow_unpack_group_tensors_operands(call).packed);
}

opw_status opw_groups_layout_of(const opw_tensor *packed, opw_groups_layout *layout) {
    static const char op[] = "unpack_groups";
    if (!packed || !layout)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`%s` is NULL", packed ? "layout" : "packed");
    if (packed->device.device_type != OPW_DEVICE_CPU)
        return ow_fail(OPW_ERROR_DEVICE, op, "`packed` must be on the CPU");
    ow_view view;
    OW_TRY(ow_view_init(&view, packed, op, "packed"));
    if (view.dtype != OPW_UINT8 || view.rank != 2) {
        ow_text text = ow_error_begin(op);
        ow_text_add(&text, "`packed` must be the result of `pack_groups`, a uint8 matrix, got ");
        ow_text_add_view(&text, &view);
        return OPW_ERROR_TYPE;
    }
    if (view.numel && !ow_view_has_data(&view))
        return ow_fail(OPW_ERROR_ARGUMENT, op, "the data of `packed` is NULL");
    ow_lowbit_header header;
    OW_TRY(ow_lowbit_read_header(&header, &view, op, "packed"));
    *layout = (opw_groups_layout){
        .out_features = header.n,
        .in_features = header.k,
        .group_size = header.group_size,
        .kind = ow_lowbit_kind_name(header.kind),
        .scale_dtype = ow_lowbit_scale_dtype(&header),
        .has_zero = header.has_zero,
        .has_table = header.has_table,
        .has_channel_scale = header.has_channel_scale,
        .has_order = header.has_order,
    };
    return OPW_OK;
}
