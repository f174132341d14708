/* How the threads of a GPU walk the elements of a PReLU call.
 *
 * The *line* is the innermost axis, or several that lie end to end in memory. It is cut into
 * vectors of 16 bytes, and these form a matrix in which all vectors of a column have the same
 * slopes. So a thread that stays in one column keeps its slopes, and their sums, in registers.
 *
 *     x, as bfloat16           line         columns           rows
 *     [N, C, 56, 56]           56 * 56      C                 N * 392
 *     [N, C, 7, 7]             C * 49       C * 49 / 8        N
 *     [N, H, W, 64]            64           8                 N * H * W
 *     [N, H, W, 3]             all of x     3                 N * H * W / 8
 *
 * One axis of the rows is cut into four *slabs*. A thread finds a row of the first slab, and loads
 * it together with those a fixed hop away in the others. A block takes a tile of the first slab;
 * tiles that lie side by side are a *part*. */
#ifndef OW_OPS_ACTIVATION_PRELU_CUDA_WALK_CUH
#define OW_OPS_ACTIVATION_PRELU_CUDA_WALK_CUH

#include "cuda/divisor.cuh"
#include "cuda/elements.cuh"

extern "C" {
#include "ops/activation/prelu/space.h"
}

namespace ow_prelu_cuda {

constexpr int THREADS = 256;
constexpr int SLABS = 4;

/* The operands' offsets count bytes. POSITION counts elements along the line, and DEPTH steps along
 * the axis of the slabs. */
enum { X, VALUE, RESULT, SLOPE, SUM, POSITION, DEPTH, COORDINATES };
static_assert(+POSITION == OW_PRELU_OPERANDS);

struct place {
    int64_t at[COORDINATES];
};

__device__ inline void move(place &it, int64_t steps, const place &step) {
    OW_UNROLL
    for (int i = 0; i < COORDINATES; i++)
        it.at[i] += steps * step.at[i];
}

struct axis {
    ow_divisor size;
    place step;
};

/* How a block's threads share `across` columns, `down` of them to each. Consecutive threads take
 * `along` rows of one column, then the same rows of the next. */
struct seating {
    int across, down, along;

    int threads() const { return across * down; }
    __device__ int column() const { return (int)(threadIdx.x / along % across); }
    __device__ int row() const {
        return (int)(threadIdx.x / (along * across) * along + threadIdx.x % along);
    }
};

/* Element p of the line has the line's slope number p / run % slopes. */
struct line {
    int64_t length;
    ow_divisor run, slopes;
    place step; /* to the next element; for SLOPE and SUM, to the next slope */
    /* 15 if lines of one slope start between multiples of 16 bytes, else 0. Their first vector is
     * then cut short, so that the others are aligned. */
    int skew_mask;
};

struct walk {
    line inner;
    place start;
    axis axes[OPW_MAX_RANK]; /* those of the columns, if any, then at least one of the rows */
    int column_rank, rank;
    int64_t columns, rows; /* of a slab */
    place hop;
    int64_t depth; /* of all slabs, of which the last may be thinner */
    int64_t columns_per_line;
    ow_divisor periods; /* how often the line's slopes come round in those columns */
    seating seats;
    ow_divisor tiles_across;
    int64_t tile_rows, parts;
    int sums_per_vector; /* 1 if its elements share a slope */
    bool gathers_slopes;

    __device__ place advance(place from, int first, int end, int64_t index) const {
#pragma unroll 1
        for (int i = end - 1; i > first; i--)
            move(from, axes[i].size.split(index), axes[i].step);
        move(from, index, axes[first].step);
        return from;
    }

    __device__ place top_of(int64_t column) const {
        return column_rank ? advance(start, 0, column_rank, column) : start;
    }
    __device__ place below(place top, int64_t row) const {
        return advance(top, column_rank, rank, row);
    }
};

/* Depends on the layout alone, and not on the GPU, so neither does the order of the sums. */
walk plan_walk(const ow_prelu_space &space, int64_t element_size, bool sums);

/* For a matrix whose memory runs down its columns, or else along its rows. */
seating seat_threads(int64_t rows, int64_t columns, bool is_column_major);

} // namespace ow_prelu_cuda

#endif
