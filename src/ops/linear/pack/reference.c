#include "gemm/formats/packed_int8.h"
#include "generated/quant.h"
#include "reference/int8.h"

opw_status ow_pack_reference(const ow_call *call) {
    const ow_pack op = ow_pack_operands(call);
    ow_cpu cpu;
    OW_TRY(ow_cpu_get(&cpu, "pack"));
    const ow_packed_header header = ow_packed_header_for(ow_i8_tier_for(&cpu), op.k, op.n);
    memset(op.packed->data, OW_REFERENCE_PACKED_OFFSET, (size_t)op.packed_size);
    memcpy(op.packed->data, &header, sizeof header);
    for (int64_t j = 0; op.k && j < op.n; j++)
        for (int64_t k = 0; k < op.k; k++)
            *ow_reference_packed_byte(op.packed, k, j) =
                (uint8_t)(ow_reference_weight(op.b, k, j) + OW_REFERENCE_PACKED_OFFSET);
    return OPW_OK;
}

opw_status ow_unpack_reference(const ow_call *call) {
    const ow_unpack op = ow_unpack_operands(call);
    for (int64_t i = 0; i < op.b->numel; i++)
        ow_set(op.b, i, ow_reference_weight(op.packed, i / op.n, i % op.n));
    return OPW_OK;
}
