#include "ops/indexer/chosen.h"

#include "gemm/float/small.h"
#include "simd/convert.h"
#include "simd/rows.h"

static void list_entries(ow_chosen *chosen, const ow_view *indices, const ow_indexer_token *token) {
    const ow_block row = ow_indexer_part(indices, token);
    chosen->count = 0;
    for (int64_t place = 0; place < indices->shape[3]; place++) {
        const int64_t index = ow_load_index(ow_block_from(row, 0, place).data, row.dtype);
        chosen->place[chosen->count] = place;
        chosen->entry[chosen->count] = token->first + index;
        chosen->count += index >= 0;
    }
}

static void multiply(ow_chosen *chosen, const ow_indexer_batch *batch, const ow_view *indices,
                     const ow_indexer_token *token) {
    enum { ROWS_AHEAD = 8 };
    const ow_block k = ow_indexer_entries(batch->k, token->row, 0);
    const int64_t row_bytes = ow_view_rows_are_dense(batch->k) ? batch->D * k.column_stride : 0;
    list_entries(chosen, indices, token);
    vf_load_block(chosen->q_by_heads, ow_indexer_part(batch->q, token), batch->H, batch->D);
    vf_transpose_block(chosen->q, chosen->q_by_heads, batch->H, batch->D);
    for (int64_t first = 0; first < chosen->count; first += OW_CHOSEN_BLOCK) {
        const int64_t rows = ow_min(OW_CHOSEN_BLOCK, chosen->count - first);
        for (int64_t j = first; j < first + rows; j++) {
            const int64_t later = chosen->entry[ow_min(j + ROWS_AHEAD, chosen->count - 1)];
            ow_prefetch_span((uintptr_t)ow_block_from(k, later, 0).data, row_bytes);
            vf_load_block(ow_floats_from(chosen->k, j), ow_block_from(k, chosen->entry[j], 0), 1,
                          batch->D);
        }
        OW_SIMD_NAME(ow_float_small)
            .multiply(&(ow_small_product){rows, batch->H, batch->D,
                                          ow_floats_from(chosen->k, first), chosen->q,
                                          .sums = ow_floats_from(chosen->dots, first)},
                      &(ow_prefetch_queue){0});
    }
}

static void scatter(const ow_chosen *chosen, const ow_view *to, const ow_indexer_token *token,
                    const float *values) {
    const ow_block row = ow_indexer_part(to, token);
    ow_span_zero((ow_span){row.data, row.dtype, row.column_stride}, to->shape[3]);
    for (int64_t j = 0; j < chosen->count; j++)
        ow_store_f32(ow_block_from(row, 0, chosen->place[j]).data, row.dtype, values[j]);
}

const ow_chosen_kernel OW_SIMD_NAME(ow_indexer_chosen) = {multiply, scatter};
