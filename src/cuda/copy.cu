#include "cuda/copy.cuh"

#include "cuda/elements.cuh"
#include "cuda/warp.cuh"

namespace {

constexpr int THREADS = 256, TILE = 64;

struct matrix {
    ow_view view;
    int64_t rows, columns;
    bool is_column_major; /* neighbouring threads then take neighbouring rows */

    explicit matrix(const ow_view &of) : view(of), rows(1), columns(of.shape[of.rank - 1]) {
        for (int axis = 0; axis + 1 < of.rank; axis++)
            rows *= of.shape[axis];
        is_column_major =
            of.rank > 1 && ow_abs(of.stride[of.rank - 2]) < ow_abs(of.stride[of.rank - 1]);
    }

    /* Calls visit(r, c, address) for this thread's share of a tile; NULL outside the matrix. */
    template <typename Visit> __device__ void walk(int64_t top, int64_t left, Visit visit) const {
        for (int i = (int)threadIdx.x; i < TILE * TILE; i += THREADS) {
            const int r = is_column_major ? i % TILE : i / TILE;
            const int c = is_column_major ? i / TILE : i % TILE;
            const bool is_inside = top + r < rows && left + c < columns;
            visit(r, c,
                  is_inside
                      ? ow_view_row(&view, top + r) + (left + c) * ow_view_column_stride(&view)
                      : nullptr);
        }
    }
};

/* The extra column spreads a column's elements over the banks. */
template <typename T> using tile = T[TILE][TILE + 1];

/* Through shared memory, so that reads and writes are both coalesced whatever the two layouts. */
template <typename T>
__global__ void copy_tiles(const __grid_constant__ matrix to, const __grid_constant__ matrix from,
                           ow_verdict verdict) {
    if (verdict.is_refused())
        return;
    tile<T> &held = ow_shared<tile<T>>();
    const int64_t across = ow_ceil_div(to.columns, TILE);
    const int64_t top = blockIdx.x / across * TILE, left = blockIdx.x % across * TILE;
    from.walk(top, left, [&](int r, int c, char *at) { held[r][c] = at ? ow_at<T>(at) : 0; });
    __syncthreads();
    to.walk(top, left, [&](int r, int c, char *at) {
        if (at)
            ow_at<T>(at) = held[r][c];
    });
}

template <typename T> opw_status copy(const ow_queue *queue, const matrix &to, const matrix &from) {
    const int64_t tiles = ow_ceil_div(to.rows, TILE) * ow_ceil_div(to.columns, TILE);
    return ow_launch(queue, {tiles, THREADS, sizeof(tile<T>)}, copy_tiles<T>, to, from,
                     queue->verdict);
}

} // namespace

opw_status ow_copy_matrix(const ow_queue *queue, const ow_view &to, const ow_view &from) {
    switch (ow_dtype_size(to.dtype)) {
    case 1: return copy<uint8_t>(queue, matrix(to), matrix(from));
    case 2: return copy<uint16_t>(queue, matrix(to), matrix(from));
    case 8: return copy<uint64_t>(queue, matrix(to), matrix(from));
    default: return copy<uint32_t>(queue, matrix(to), matrix(from));
    }
}
