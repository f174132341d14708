#include "ops/linear/pack_groups/arguments.h"
#include "reference/groups.h"

static void copy_element(char *to, const char *from, opw_dtype dtype) {
    memcpy(to, from, opw_dtype_size(dtype));
}

static void pack_group(const ow_pack_groups *op, const ow_reference_groups *matrix, int64_t j,
                       int64_t g) {
    const ow_reference_group group = ow_reference_group_of(matrix, j, g);
    copy_element(group.scale, ow_view_element(op->scale, j * op->groups + g), op->scale->dtype);
    if (op->zero)
        copy_element(group.zero, ow_view_element(op->zero, j * op->groups + g), OPW_UINT8);
    for (int64_t i = 0, c = group.first; i < group.size; i++, c++) {
        const bool is_nibble = op->kind == OW_GROUPS_KIND_U4;
        const int byte = (int)ow_get(op->codes, j * op->code_bytes + (is_nibble ? c / 2 : c));
        ow_reference_set_code(&group, i, !is_nibble ? byte : c % 2 ? byte / 16 : byte % 16);
    }
}

opw_status ow_pack_groups_reference(const ow_call *call) {
    const ow_pack_groups op = ow_pack_groups_operands(call);
    ow_lowbit_header header = ow_pack_groups_header(&op);
    for (int code = 0; op.table && code < 16; code++)
        header.table[code] = (int8_t)ow_get(op.table, code);
    memset(op.packed->data, 0, (size_t)op.packed->numel);
    memcpy(op.packed->data, &header, sizeof header);

    const ow_reference_groups matrix = ow_reference_groups_of(op.packed, 0);
    for (int64_t j = 0; op.channel_scale && j < op.n; j++)
        ow_write(matrix.channel_scales + 4 * j, OPW_FLOAT32, ow_get(op.channel_scale, j));
    for (int64_t c = 0; op.order && c < header.k; c++)
        ow_write(matrix.order + 4 * c, OPW_INT32, ow_get(op.order, c));
    for (int64_t i = 0; i < op.scale->numel; i++)
        pack_group(&op, &matrix, i / op.groups, i % op.groups);
    return OPW_OK;
}

static void unpack_group(const ow_unpack_group_tensors *op, const ow_reference_groups *matrix,
                         int64_t j, int64_t g) {
    const ow_reference_group group = ow_reference_group_of(matrix, j, g);
    const int64_t per_byte = op->kind == OW_GROUPS_KIND_U4 ? 2 : 1;
    ow_set(op->scale, j * op->groups + g, ow_read(group.scale, matrix->scale_dtype));
    if (op->zero)
        ow_set(op->zero, j * op->groups + g, ow_reference_zero(matrix, &group));
    for (int64_t i = 0; i < group.size; i += per_byte)
        ow_set(op->codes, j * op->code_bytes + (group.first + i) / per_byte,
               ow_reference_code(&group, i) +
                   (per_byte == 2 ? 16 * ow_reference_code(&group, i + 1) : 0));
}

opw_status ow_unpack_group_tensors_reference(const ow_call *call) {
    const ow_unpack_group_tensors op = ow_unpack_group_tensors_operands(call);
    const ow_reference_groups matrix = op.n ? ow_reference_groups_of(op.packed, 0)
                                            : (ow_reference_groups){.header.k = op.in_features};
    for (int code = 0; op.table && code < 16; code++)
        ow_set(op.table, code, matrix.header.has_table ? matrix.header.table[code] : code);
    for (int64_t j = 0; op.channel_scale && j < op.n; j++)
        ow_set(op.channel_scale, j, ow_reference_channel_scale(&matrix, j));
    for (int64_t c = 0; op.order && c < op.in_features; c++)
        ow_set(op.order, c, (double)ow_reference_input(&matrix, c));
    for (int64_t i = 0; i < op.scale->numel; i++)
        unpack_group(&op, &matrix, i / op.groups, i % op.groups);
    return OPW_OK;
}
