/* The sequences and the cache of a compressor call, as kernels see them. */
#ifndef OW_OPS_COMPRESSOR_CUDA_BATCH_CUH
#define OW_OPS_COMPRESSOR_CUDA_BATCH_CUH

#include "cuda/divisor.cuh"
#include "cuda/elements.cuh"

extern "C" {
#include "ops/compressor/windows.h"
}

namespace ow_compress {

/* Views go to kernels by value. An absent one has no data. */
inline ow_view or_none(const ow_view *view) {
    return view ? *view : ow_view{};
}

/* What a row of the results holds. */
struct window {
    int64_t sequence, start; /* its sequence, and that one's first new position */
    int64_t position;        /* of slot 0; negative in window 0 of an overlapping call */
    int64_t row;             /* of x, where that position would lie */
    int64_t later;           /* windows that the sequence emits after it; negative in padding */

    __device__ bool is_emitted() const { return later >= 0; }
};

struct batch {
    /* Filled by the checks: each sequence, then the totals. Without index tensors there is no
     * table, and the sequences differ from `first` only in their rows. */
    ow_windowed_sequence *table = nullptr;
    ow_windowed_sequence first;
    bool is_packed;
    int overlap, ratio, slots;       /* c, r and N */
    int64_t width, columns;          /* D and C */
    int64_t count, rows;             /* sequences, and rows of x */
    int64_t out_rows, out_rows_each; /* of the results: in all, and for an unpacked sequence */
    ow_divisor per_sequence;         /* cuts a row of the results into its leading indices */

    explicit batch(const ow_windowing &of)
        : first(ow_windowed({0, of.batch.sequences.row_length, 0, of.batch.sequences.row_length},
                            of.ratio, of.overlap)),
          is_packed(of.batch.sequences.cu_seqlens), overlap((int)of.overlap), ratio((int)of.ratio),
          slots(overlap * ratio), width(of.width), columns(overlap * width),
          count(of.batch.sequences.count), rows(of.rows),
          out_rows_each(ow_ceil_div(first.length, ratio)) {
        out_rows = is_packed ? ow_min(rows, rows / ratio + count) : count * out_rows_each;
        per_sequence = is_packed ? 1 : ow_max(out_rows_each, 1);
    }

    __device__ ow_windowed_sequence at(int64_t b) const {
        if (table)
            return table[b];
        ow_windowed_sequence s = first;
        s.row = b * s.length;
        s.out_row = b * out_rows_each;
        return s;
    }

    /* The sequence that has a row of x. */
    __device__ int64_t holding(int64_t row) const {
        return is_packed ? last_within<&ow_windowed_sequence::row>(row) : row / first.length;
    }

    /* Whether a row of x is a token of an emitted window. */
    __device__ bool is_pooled(int64_t row) const {
        const ow_windowed_sequence s = at(holding(row));
        return row - s.row < ow_emitted_tokens(&s, ratio);
    }

    __device__ window window_of(int64_t b, const ow_windowed_sequence &s, int64_t index) const {
        const int64_t position = (s.window + index - (overlap - 1)) * ratio;
        return {b, s.start, position, s.row + (position - s.start), s.windows - 1 - index};
    }

    __device__ window window_at(int64_t out_row) const {
        int64_t b = out_row;
        if (is_packed)
            b = last_within<&ow_windowed_sequence::out_row>(out_row);
        else
            per_sequence.split(b);
        const ow_windowed_sequence s = at(b);
        return window_of(b, s, out_row - s.out_row);
    }

    /* Where a row starts in a tensor [rows..., ...] of results. */
    __device__ char *row_in(const ow_view &results, int64_t out_row) const {
        const int64_t index = per_sequence.split(out_row);
        return results.data + out_row * results.stride[0] + index * results.stride[1];
    }

    /* Cuts the results where `row` cuts x: the windows before the cut end before that row. */
    __device__ int64_t out_rows_before(int64_t row) const {
        if (row == 0 || row >= rows)
            return row ? out_rows : 0;
        const ow_windowed_sequence s = at(holding(row));
        return s.out_row + ow_min((s.start + row - s.row) / ratio - s.window, s.windows);
    }

    /* Slot j*c + h takes half h of the token that lies h*r + j after that of slot 0. */
    __host__ __device__ int half_of(int slot) const { return slot & (overlap - 1); }
    __host__ __device__ int phase_of(int slot) const { return slot >> (overlap - 1); }
    __host__ __device__ int token_of(int slot) const {
        return half_of(slot) * ratio + phase_of(slot);
    }

  private:
    template <int64_t ow_windowed_sequence::*FIELD>
    __device__ int64_t last_within(int64_t bound) const {
        int64_t low = 0;
        for (int64_t high = count; high - low > 1;) {
            const int64_t middle = low + (high - low) / 2;
            (table[middle].*FIELD <= bound ? low : high) = middle;
        }
        return low;
    }
};

/* Rows of x that go through the workspace together. */
struct chunk {
    int64_t first, end;
};

/* The rows in each of the fewest equal chunks that keep within a few times the size of L2. Each is
 * long enough for the windows that straddle its ends to cost little. */
inline int64_t chunk_rows(const batch &of, const ow_gpu &gpu, int64_t row_bytes) {
    constexpr int64_t TIMES_L2 = 4, FEWEST_ROWS = 64, FEWEST_WINDOWS = 4;
    const int64_t most = ow_max(TIMES_L2 * gpu.l2_bytes / ow_max(row_bytes, 1),
                                ow_max(FEWEST_ROWS, FEWEST_WINDOWS * of.slots));
    return of.rows ? ow_ceil_div(of.rows, ow_ceil_div(of.rows, most)) : 0;
}

struct cache {
    ow_view state, table; /* both absent, or both there */
    ow_cache_mode mode;
    ow_divisor block_size;

    __host__ __device__ int64_t pages() const { return mode == OW_PAGED ? table.shape[1] : 1; }

    /* A ring has one page. */
    __device__ int64_t page_of(int64_t position) const {
        block_size.split(position);
        return mode == OW_PAGED ? position : 0;
    }

    __device__ int64_t block_of(int64_t b, int64_t page) const {
        return ow_read_index(table.data + b * table.stride[0] + page * table.stride[1],
                             table.dtype);
    }

    __device__ bool is_unallocated(int64_t block) const { return mode == OW_PAGED && block == 0; }

    __device__ char *row_in(int64_t block, int64_t position) const {
        return state.data + block * state.stride[0] + block_size.split(position) * state.stride[1];
    }

    __device__ int64_t first_stored(const batch &of, const ow_windowed_sequence &s) const {
        return ow_first_stored(&s, mode, block_size.value, of.ratio, of.overlap);
    }
};

} // namespace ow_compress

#endif
