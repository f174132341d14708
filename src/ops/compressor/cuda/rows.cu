/* A warp copies a piece of one row, with four loads in flight in each lane. */
#include "ops/compressor/cuda/rows.cuh"

#include <type_traits>

#include "ops/compressor/cuda/slots.cuh"

namespace ow_compress {
namespace {

constexpr int THREADS = 256, WARPS = THREADS / OW_WARP, IN_FLIGHT = 4;

struct copying {
    ow_compress::batch batch;
    transfer transfers[2];
    int64_t pieces[2]; /* in a row of each */
    ow_verdict verdict;
};

template <typename To, typename From> __device__ To convert(From value) {
    if constexpr (std::is_same_v<To, From>)
        return value;
    else
        return ow_narrow<To>(value);
}

template <typename To, typename From, int L>
__device__ void copy_piece(const batch &batch, const transfer &it, int64_t row, int64_t piece) {
    const ow_view &to = it.to.view, &from = it.from.view;
    const bool is_kept = it.masked_as == transfer::UNMASKED || batch.is_pooled(it.masked_as + row);
    if (is_kept && !from.data)
        return;
    const int64_t first = (piece * IN_FLIGHT * OW_WARP + ow_lane()) * L,
                  end = to.shape[to.rank - 1];
    ow_vector<From, L> held[IN_FLIGHT] = {};
    if (is_kept) {
        char *source = ow_view_row(&from, it.from.first + row);
        OW_UNROLL
        for (int k = 0; k < IN_FLIGHT; k++)
            if (const int64_t column = first + k * OW_WARP * L; column < end)
                held[k] = in_row<L, From>(from, source, column);
    }
    char *target = ow_view_row(&to, it.to.first + row);
    OW_UNROLL
    for (int k = 0; k < IN_FLIGHT; k++)
        if (const int64_t column = first + k * OW_WARP * L; column < end)
            in_row<L, To>(to, target, column) =
                each<L>([&](int i) { return convert<To>(held[k].at[i]); });
}

template <typename To, typename From, int L>
__global__ void copy_pieces(const __grid_constant__ copying job) {
    if (job.verdict.is_refused())
        return;
    const int64_t warp = ow_thread_in_grid() / OW_WARP;
    const int64_t in_first = job.transfers[0].count * job.pieces[0];
    const int which = warp >= in_first;
    const int64_t task = which ? warp - in_first : warp, pieces = job.pieces[which];
    if (task < job.transfers[which].count * pieces)
        copy_piece<To, From, L>(job.batch, job.transfers[which], task / pieces, task % pieces);
}

template <typename To, typename From> opw_status enqueue(const ow_queue *queue, copying job) {
    constexpr int L = ow_vector<From>::length;
    bool is_wide = true;
    for (const transfer &it : job.transfers)
        for (const ow_view *view : {&it.to.view, &it.from.view})
            is_wide &= !view->data || (view->shape[view->rank - 1] % L == 0 &&
                                       ow_rows_are_aligned(view, L * ow_dtype_size(view->dtype)));
    int64_t warps = 0;
    for (int i = 0; i < 2; i++) {
        const ow_view &to = job.transfers[i].to.view;
        job.pieces[i] =
            to.data ? ow_ceil_div(to.shape[to.rank - 1], IN_FLIGHT * OW_WARP * (is_wide ? L : 1))
                    : 0;
        warps += job.transfers[i].count * job.pieces[i];
    }
    return ow_launch(queue, {ow_ceil_div(warps, WARPS), THREADS},
                     is_wide ? copy_pieces<To, From, L> : copy_pieces<To, From, 1>, job);
}

} // namespace

opw_status copy_rows(const ow_queue *queue, const batch &batch, const transfer &first,
                     const transfer &second) {
    const copying job = {batch, {first, second}, {}, queue->verdict};
    const opw_dtype dtype = first.to.view.dtype;
    if (dtype != OPW_FLOAT32 && first.from.view.dtype != OPW_FLOAT32)
        return enqueue<uint16_t, uint16_t>(queue, job);
    return ow_with_float_type(dtype, [&]<typename T>(T) { return enqueue<T, float>(queue, job); });
}

opw_status stack_weights(const ow_queue *queue, const batch &batch, const ow_view &stack,
                         const ow_view &wkv, const ow_view &wgate) {
    const int64_t rows = batch.columns;
    return copy_rows(queue, batch, {{stack}, {wkv}, rows}, {{stack, rows}, {wgate}, rows});
}

opw_status multiply(const ow_queue *queue, const ow_view &c, const ow_view &a, const ow_view &b,
                    char *scratch, bool accumulates) {
    if (c.numel > 0 && a.numel > 0)
        return ow_blas_multiply(queue, c, a, b, scratch, accumulates);
    return accumulates ? OPW_OK : clear(queue, c);
}

} // namespace ow_compress
