/* What the arguments of pack_groups say about its matrix. */
#ifndef OW_OPS_LINEAR_PACK_GROUPS_ARGUMENTS_H
#define OW_OPS_LINEAR_PACK_GROUPS_ARGUMENTS_H

#include "gemm/lowbit/header.h"
#include "generated/groups.h"

static_assert((int)OW_GROUPS_KIND_U4 == OW_LOWBIT_U4 && (int)OW_GROUPS_KIND_U8 == OW_LOWBIT_U8 &&
                  (int)OW_GROUPS_KIND_E4M3 == OW_LOWBIT_E4M3,
              "`kind` lists its choices in the order of ow_lowbit_kind");

static inline int64_t ow_codes_per_byte(ow_groups_kind kind) {
    return kind == OW_GROUPS_KIND_U4 ? 2 : 1;
}

/* k, from the first argument that tells it. */
static inline int64_t ow_pack_groups_depth(const ow_pack_groups *op) {
    const int64_t room = op->code_bytes * ow_codes_per_byte(op->kind);
    if (op->in_features >= 0)
        return op->in_features;
    if (op->order)
        return op->order->numel;
    return op->kind == OW_GROUPS_KIND_U4 && op->group_size == room - 1 ? room - 1 : room;
}

static inline ow_lowbit_header ow_pack_groups_header(const ow_pack_groups *op) {
    ow_lowbit_header header =
        ow_lowbit_header_for((ow_lowbit_kind)op->kind, op->n, ow_pack_groups_depth(op),
                             op->group_size, op->scale->dtype);
    header.has_zero = op->zero != NULL;
    header.has_table = op->table != NULL;
    header.has_channel_scale = op->channel_scale != NULL;
    header.has_order = op->order != NULL;
    return header;
}

#endif
