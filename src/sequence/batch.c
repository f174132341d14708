#include "sequence/batch.h"

#include <inttypes.h>

#include "base/status.h"

opw_status ow_batch_check(const ow_batch *batch, const char *op) {
    OW_TRY(ow_sequences_check(&batch->sequences, op));
    const bool has_values = batch->seqused || batch->start_pos;
    for (int64_t b = 0; has_values && b < batch->sequences.count; b++) {
        const int64_t length = ow_sequence_length(&batch->sequences, b);
        const int64_t used = batch->seqused ? ow_view_index(batch->seqused, b) : 0;
        if (used < 0 || used > length)
            return ow_fail(OPW_ERROR_ARGUMENT, op,
                           "`seqused`[%" PRId64 "] must be in [0, %" PRId64 "], got %" PRId64, b,
                           length, used);
        const int64_t start = batch->start_pos ? ow_view_index(batch->start_pos, b) : 0;
        if (start < 0 || start > OW_LAST_START_POS)
            return ow_fail(OPW_ERROR_ARGUMENT, op,
                           "`start_pos`[%" PRId64 "] must be in [0, 2^62], got %" PRId64, b, start);
    }
    return OPW_OK;
}
