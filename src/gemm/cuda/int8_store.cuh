/* What the int8 engine's tiled kernels share: the order of tiles, and the way of a tile's totals
 * from the registers of tensor cores to `out`. */
#ifndef OW_GEMM_CUDA_INT8_STORE_CUH
#define OW_GEMM_CUDA_INT8_STORE_CUH

#include <algorithm>

#include "cuda/strided.cuh"
#include "gemm/cuda/int8.cuh"

struct ow_i8_corner {
    int64_t top, left;
};

/* Tiles run down bands of 2048 rows, so that those which run at once share operands in L2. */
template <int ROWS, int COLUMNS> struct ow_i8_tile_order {
    int64_t count; /* which must fit an int before `corner` is called */
    unsigned down, across;

    explicit ow_i8_tile_order(const ow_i8_problem &p)
        : count(ow_ceil_div(p.m, ROWS) * ow_ceil_div(p.n, COLUMNS)),
          down((unsigned)ow_ceil_div(p.m, ROWS)), across((unsigned)ow_ceil_div(p.n, COLUMNS)) {}

    __device__ ow_i8_corner corner(unsigned tile) const {
        const unsigned band = min(down, 2048u / ROWS), first = tile / (band * across) * band;
        const unsigned height = min(band, down - first), within = tile - first * across;
        return {(int64_t)(first + within % height) * ROWS, (int64_t)(within / height) * COLUMNS};
    }
};

/* ---- A tile's scales, bias and addresses, in shared memory ---- */

struct alignas(8) ow_i8_column {
    float scale, bias;
};

struct alignas(16) ow_i8_row {
    char *out; /* the tile's first column; NULL past the last row */
    float scale;
};

template <int ROWS, int COLUMNS> struct ow_i8_terms {
    ow_i8_row rows[ROWS];
    ow_i8_column columns[COLUMNS];

    /* By `threads` threads, of which this is number `thread`. */
    __device__ void load(const ow_i8_product &p, ow_i8_corner at, int thread, int threads) {
        const int height = (int)ow_min(p.m - at.top, ROWS);
        const int width = (int)ow_min(p.n - at.left, COLUMNS);
#pragma unroll 1
        for (int i = thread; i < std::max(ROWS, COLUMNS); i += threads) {
            const uint32_t a_scale = i < height ? p.a_scale.fetch(at.top + i) : 0;
            const uint32_t b_scale = i < width ? p.b_scale.fetch(at.left + i) : 0;
            const uint32_t bias = i < width ? p.bias.fetch(at.left + i) : 0;
            if (i < COLUMNS)
                columns[i] = {p.b_scale.widen(b_scale), p.bias.widen(bias)};
            if (i < ROWS)
                rows[i] = {i < height ? p.out.at(at.top + i, at.left) : nullptr,
                           p.a_scale.widen(a_scale)};
        }
    }
};

/* ---- Storing a warp's strip of 16 rows ---- */

/* Results pass through shared memory, a cache line of each row at a time, to leave in 16-byte
 * stores. The padding spreads the rows over the banks. */
struct alignas(16) ow_i8_lines {
    static constexpr int BYTES = 128;
    char row[16][BYTES + 16];

    /* The first `count` elements of each row go to the tile's column `first` and on. */
    template <typename T, int COUNT>
    __device__ void write(const ow_i8_product &p, const ow_i8_row *rows, int first,
                          int64_t count) const {
        using vector = ow_vector<T>;
        constexpr int LANES = COUNT / vector::length; /* for each row */
        if (p.out.is_aligned && count >= COUNT) {
            const int byte = ow_lane() % LANES * (int)sizeof(vector);
            OW_UNROLL
            for (int top = 0; top < 16; top += OW_WARP / LANES) {
                const int r = top + ow_lane() / LANES;
                const ow_vector<uint32_t> bits = ow_at<ow_vector<uint32_t>>(row[r] + byte);
                if (char *out = rows[r].out)
                    ow_store_global(out + first * sizeof(T) + byte, bits);
            }
            return;
        }
#pragma unroll 1
        for (int i = ow_lane(); i < 16 * COUNT; i += OW_WARP) {
            const int r = i / COUNT, c = i % COUNT;
            if (rows[r].out && c < count)
                ow_at<T>(rows[r].out + (first + c) * p.out.step) = ow_at<T>(row[r] + c * sizeof(T));
        }
    }
};

/* `totals` are as ow_mma_int8 leaves them, for each 8 columns. */
template <typename T, typename Total, int COUNT>
__device__ inline void ow_i8_store_as(const ow_i8_product &p, const Total (&totals)[COUNT],
                                      const ow_i8_row *rows, const ow_i8_column *columns, int first,
                                      int64_t left, ow_i8_lines &lines) {
    constexpr int WIDTH = 2 * COUNT, LINE = ow_i8_lines::BYTES / sizeof(T);
    constexpr int PASS = WIDTH < LINE ? WIDTH : LINE;
    const int g = ow_lane() / 4, t = ow_lane() % 4;
    const float a_scales[] = {rows[g].scale, rows[g + 8].scale};
    OW_UNROLL
    for (int start = 0; start < WIDTH; start += PASS) {
        ow_vector<float, PASS / 2> results;
        OW_UNROLL
        for (int c = 0; c < PASS; c += 8) {
            const auto pair = reinterpret_cast<const ow_vector<ow_i8_column> &>(
                columns[first + start + c + 2 * t]);
            const Total *four = &totals[(start + c) / 2];
            OW_UNROLL
            for (int i = 0; i < 4; i++)
                results.at[c / 2 + i] = ow_i8_result((float)four[i], pair.at[i % 2].scale,
                                                     a_scales[i / 2], pair.at[i % 2].bias);
        }
        const auto narrow = ow_narrow_all<T>(results);
        OW_UNROLL
        for (int i = 0; i < PASS / 4; i++) {
            ow_loaded<T, 2> two;
            memcpy(&two, &narrow.words.at[i * sizeof two / 4], sizeof two);
            ow_at<decltype(two)>(lines.row[g + i % 2 * 8] + (i / 2 * 8 + 2 * t) * sizeof(T)) = two;
        }
        __syncwarp();
        lines.write<T, PASS>(p, rows, first + start, p.n - left - first - start);
        __syncwarp();
    }
}

/* The strip begins at `rows`, and at column `first` of a tile that begins at column `left`. */
template <typename Total, int COUNT>
__device__ inline void ow_i8_store(const ow_i8_product &p, const Total (&totals)[COUNT],
                                   const ow_i8_row *rows, const ow_i8_column *columns, int first,
                                   int64_t left, ow_i8_lines &lines) {
    if (p.out.dtype == OPW_BFLOAT16)
        ow_i8_store_as<ow_bf16>(p, totals, rows, columns, first, left, lines);
    else if (p.out.dtype == OPW_FLOAT16)
        ow_i8_store_as<ow_f16>(p, totals, rows, columns, first, left, lines);
    else
        ow_i8_store_as<float>(p, totals, rows, columns, first, left, lines);
}

#endif
