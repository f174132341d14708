/* The loop that all ops on whole experts and their gradients share:
 *
 *     sort the routes by expert; each becomes a row
 *     for each chunk of rows
 *         a grouped product into the chunk's buffer
 *         visit each row                              the activation
 *         a grouped product into the buffer
 *         add each row to the f32 sums of its token
 *
 * So each expert's weights are read about once, and the rows between the products stay in cache. A
 * token's rows arrive in the order of their experts, however the chunks are cut. */
#ifndef OW_OPS_MOE_EXPERTS_CHUNKS_H
#define OW_OPS_MOE_EXPERTS_CHUNKS_H

#include "gemm/gemm.h"
#include "ops/moe/ids.h"

typedef struct ow_chunks_plan {
    int64_t experts, routes, top_k;
    int64_t tokens, token_width; /* of the sums */
    int64_t mc;                  /* a chunk is whole blocks of the products */
    int64_t buffer_rows, buffer_width;
    int threads;
    const ow_converter *convert;
} ow_chunks_plan;

/* `buffer_width` is the most floats in a row of either product. Reads the final plan->threads. */
ow_chunks_plan ow_chunks_choose(const opw_plan *plan, const ow_view *top_k_index, int64_t experts,
                                int64_t token_width, int64_t buffer_width);

typedef struct ow_chunks {
    const ow_chunks_plan *plan;
    ow_routes routes;
    ow_rows sums;
    char *buffer;
    const ow_team *team;
    ow_row_range chunk, rest; /* the present rows, and those after them */
} ow_chunks;

ow_chunks ow_chunks_take(ow_arena *shared, const ow_chunks_plan *plan);

/* Sorts the routes and starts on the first chunk, which is empty if there are none. */
void ow_chunks_begin(ow_chunks *chunks, const ow_view *top_k_index, const ow_team *team);

/* Moves on to the next chunk. Returns false if there is none. */
bool ow_chunks_next(ow_chunks *chunks);

/* The chunk's buffer, as rows of `width` floats. */
ow_rows ow_chunks_buffer(const ow_chunks *chunks, int64_t width);

/* Runs a product on the chunk's rows, with the buffer as its `out`. */
void ow_chunks_multiply(const ow_chunks *chunks, const ow_gemm_plan *plan, ow_gemm gemm);

/* Calls `visit` for each row of the chunk, with a worker's scratch. Each takes about `cycles`. */
typedef void ow_row_visitor(const void *job, int64_t row, char *scratch);
void ow_chunks_visit(const ow_chunks *chunks, int64_t cycles, ow_row_visitor *visit,
                     const void *job);

/* Adds the buffer's rows, times their `weights` unless NULL, to the sums of their tokens. After the
 * last chunk it stores those in `out`. */
void ow_chunks_combine(const ow_chunks *chunks, const ow_view *weights, const ow_view *out);

#endif
