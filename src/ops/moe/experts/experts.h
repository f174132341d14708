/* What moe_experts, its gradient and its int8 form share.
 *
 * The routes are sorted by expert, and their rows go through the products in chunks, so each
 * expert's weights are read once and the rows between the steps stay in cache. The last step of a
 * chunk adds its rows to float32 sums of their tokens. A token's rows arrive in one order however
 * the chunks are cut. */
#ifndef OW_OPS_MOE_EXPERTS_EXPERTS_H
#define OW_OPS_MOE_EXPERTS_EXPERTS_H

#include "ops/moe/experts/activation.h"
#include "ops/moe/experts/grouped.h"
#include "ops/moe/ids.h"

/* From the attributes of any of the three ops, for N channels. */
ow_activation ow_activation_of(const ow_call *call, int64_t channels);

/* Offsets into the shared memory. The op's own part starts at `end`. */
typedef struct ow_chunking {
    int64_t experts, tokens, token_width, chunk_rows;
    int64_t blocks_at, sums_at, rows_at, end;
} ow_chunking;

/* `row_width` is the most floats in a row of a chunk. Reads the plan's final thread count. */
ow_chunking ow_chunking_for(const opw_plan *plan, const ow_view *top_k_index, int64_t experts,
                            int64_t token_width, int64_t row_width);

typedef struct ow_chunks {
    const ow_chunking *layout;
    const ow_team *team;
    const ow_converter *convert;
    ow_routes routes;
    int64_t k;
    ow_row_blocks all, blocks; /* `blocks` is the chunk */
    int64_t first, end;        /* its rows */
} ow_chunks;

/* Sorts the routes. for (ow_chunks at = ow_chunks_begin(...); ow_chunks_next(&at);) visits at
 * least one chunk, which is empty if there are no routes. */
ow_chunks ow_chunks_begin(const ow_chunking *layout, const ow_view *top_k_index, const ow_cpu *cpu,
                          const ow_team *team);
bool ow_chunks_next(ow_chunks *chunks);

/* The chunk's buffer, as rows of `width` floats. */
ow_rows ow_chunks_rows(const ow_chunks *chunks, int64_t width);

/* Calls `visit` for each row of the chunk, with a worker's scratch. */
typedef void ow_row_visitor(const void *job, int64_t row, char *scratch);
void ow_chunks_visit(const ow_chunks *chunks, int64_t width, ow_row_visitor *visit,
                     const void *job);

/* Adds the chunk's buffer to the sums of the tokens, and after the last chunk stores those.
 * `weights` may be NULL. */
void ow_chunks_combine(const ow_chunks *chunks, const ow_view *weights, const ow_view *out);

#endif
