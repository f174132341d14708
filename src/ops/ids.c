#include "ops/ids.h"

#include <inttypes.h>

#include "base/status.h"
#include "ops/bounds.h"

const int64_t *ow_ids_load(const ow_view *ids, int64_t first, int64_t count, int64_t *buffer) {
    int64_t stride;
    if (!ow_view_merge_axes(ids, ids->rank, &stride)) {
        for (int64_t i = 0; i < count; i++)
            buffer[i] = ow_view_index(ids, first + i);
        return buffer;
    }
    const char *from = ids->data + first * stride;
    if (ids->dtype == OPW_INT32 && stride == sizeof(int32_t))
        for (int64_t i = 0; i < count; i++)
            buffer[i] = ow_load_index(from + i * sizeof(int32_t), OPW_INT32);
    else if (ids->dtype == OPW_INT32 || stride != sizeof(int64_t) || (uintptr_t)from % stride)
        for (int64_t i = 0; i < count; i++)
            buffer[i] = ow_load_index(from + i * stride, ids->dtype);
    else
        return (const int64_t *)from;
    return buffer;
}

void ow_ids_store(const ow_view *ids, int64_t first, int64_t count, const int64_t *values) {
    const int64_t size = ow_dtype_size(ids->dtype);
    int64_t stride;
    /* Little-endian: the first four bytes of a value are its int32. */
    if (!ow_view_merge_axes(ids, ids->rank, &stride))
        for (int64_t i = 0; i < count; i++)
            memcpy(ow_view_element(ids, first + i), values + i, (size_t)size);
    else if (count)
        ow_copy_strided(ids->data + first * stride, stride, (const char *)values, sizeof *values,
                        count, size);
}

/* ---- Checking ---- */

opw_status ow_ids_check(const ow_view *ids, int64_t least, int64_t most, const char *op,
                        const char *name) {
    ow_cpu cpu;
    OW_TRY(ow_cpu_get(&cpu, op));
    if (ow_view_is_dense(ids) && OW_SIMD_SELECT(ow_id_bounds, &cpu)
                                     ->surely_hold(ids->data, ids->dtype, ids->numel, least, most))
        return OPW_OK;
    int64_t buffer[OW_ID_PIECE];
    for (int64_t first = 0; first < ids->numel; first += OW_ID_PIECE) {
        const int64_t count = ow_min(OW_ID_PIECE, ids->numel - first);
        const int64_t *id = ow_ids_load(ids, first, count, buffer);
        for (int64_t i = 0; i < count; i++)
            if (id[i] < least || id[i] > most)
                return ow_fail(OPW_ERROR_ARGUMENT, op,
                               "`%s` has %" PRId64 " at flat position %" PRId64
                               "; the %s allowed is %" PRId64,
                               name, id[i], first + i, id[i] < least ? "least" : "most",
                               id[i] < least ? least : most);
    }
    return OPW_OK;
}
