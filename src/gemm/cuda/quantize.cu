/* A span of x, which is a row or one scale block of it, goes to a team of threads: some lanes of a
 * warp, or a whole block. Each thread holds four 16-byte packets, or in odd layouts twelve single
 * elements, while the team finds the peak. So x is read once, but for what a block of 1024 threads
 * cannot hold. */
#include "gemm/cuda/quantize.cuh"

#include <bit>
#include <cfloat>
#include <type_traits>

#include "cuda/matrix.cuh"
#include "cuda/ptx.cuh"
#include "cuda/warp.cuh"

namespace {

constexpr int MOST_THREADS = 1024, THREADS_OF_SMALL_TEAMS = 256;
constexpr uint32_t MAGNITUDE = 0x7fffffff;

struct job {
    ow_matrix x, q, scales;
    int64_t k, spans, span_length;
    ow_divisor spans_in_row;
    int team; /* a power of two within a warp, or else the block's size */
};

struct larger {
    __device__ uint32_t operator()(uint32_t a, uint32_t b) const { return max(a, b); }
};

/* The rule of quantize.simd.c. */
struct coder {
    float lift, factor;
    bool has_codes;

    __device__ explicit coder(float peak)
        : lift(peak < 0x1p-100f ? 0x1p64f : 1), factor(127 / (peak * lift)),
          has_codes(peak > 0 && peak <= FLT_MAX) {}

    /* Adding 1.5 * 2^23 rounds to nearest even, and leaves the code in the low byte. */
    __device__ uint32_t operator()(float value) const {
        return __float_as_uint(value * lift * factor + 0x1.8p23f);
    }
};

/* ---- What a thread reads at once. `peak` gives the bits of the largest magnitude, as a float32:
 * those order as the magnitudes do, with NaN above infinity. ---- */

template <typename T> struct single {
    static constexpr int LENGTH = 1, HELD = 12;
    T value;

    __device__ uint32_t peak() const { return __float_as_uint(ow_widen(value)) & MAGNITUDE; }

    __device__ void write(char *q, const coder &code) const {
        *q = (char)(code.has_codes ? code(ow_widen(value)) : 0);
    }
};

/* Kept as words, or the compiler would give each 16-bit element a register. */
template <typename T> struct alignas(OW_WIDEST_ACCESS) packet {
    static constexpr int LENGTH = ow_vector<T>::length, HELD = 4;
    uint32_t words[4];

    __device__ static float widen(uint32_t low_bits) {
        if constexpr (std::is_same_v<T, ow_f16>)
            return ow_widen(__ushort_as_half((uint16_t)low_bits));
        return __uint_as_float(low_bits << (32 - 8 * sizeof(T)));
    }

    /* Each element in turn is shifted until its sign falls off the top of the word. */
    __device__ uint32_t peak() const {
        uint32_t most = 0;
        OW_UNROLL
        for (const uint32_t word : words)
            most = max(most, max(word << 1, sizeof(T) == 2 ? word << 17 : 0));
        return __float_as_uint(widen(most >> (33 - 8 * sizeof(T))));
    }

    __device__ void write(char *q, const coder &code) const {
        const auto of = [&](int i) {
            return code(widen(words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8));
        };
        ow_vector<uint32_t, LENGTH / 4> codes;
        OW_UNROLL
        for (int i = 0; i < LENGTH; i += 4) {
            const uint32_t low = __byte_perm(of(i), of(i + 1), 0x40);
            const uint32_t high = __byte_perm(of(i + 2), of(i + 3), 0x40);
            codes.at[i / 4] = code.has_codes ? __byte_perm(low, high, 0x5410) : 0;
        }
        ow_at<decltype(codes)>(q) = codes;
    }
};

template <typename Unit>
__global__ void __launch_bounds__(MOST_THREADS) quantize(const __grid_constant__ job it) {
    ow_let_next_kernel_start();
    const bool is_block = it.team > OW_WARP;
    const int member = (int)threadIdx.x & (is_block ? ~0 : it.team - 1);
    const int64_t span = is_block ? blockIdx.x : ow_thread_in_grid() >> (__ffs(it.team) - 1);
    int64_t row = ow_min(span, it.spans - 1);
    const int64_t block = it.spans_in_row.split(row), start = block * it.span_length;
    const int64_t first = start + member * Unit::LENGTH;
    /* Indices count from this thread's first element. */
    const int64_t end = span < it.spans ? ow_min(start + it.span_length, it.k) - first : 0;
    const int64_t x_step = Unit::LENGTH > 1 ? sizeof(Unit) / Unit::LENGTH : it.x.step;
    const int64_t q_step = Unit::LENGTH > 1 ? 1 : it.q.step;
    const char *x = it.x.at(row, first);
    const int stride = it.team * Unit::LENGTH;

    Unit held[Unit::HELD];
    uint32_t bits = 0;
    OW_UNROLL
    for (int i = 0; i < Unit::HELD; i++)
        held[i] = i * stride < end ? ow_at<Unit>(x + i * stride * x_step) : Unit{};
#pragma unroll 1
    for (int64_t at = Unit::HELD * stride; at < end; at += stride)
        bits = max(bits, Unit(ow_at<Unit>(x + at * x_step)).peak());
    OW_UNROLL
    for (const Unit &unit : held)
        bits = max(bits, unit.peak());
    const float peak =
        __uint_as_float(is_block ? ow_block_reduce(bits, larger(), &ow_shared<uint32_t>())
                                 : ow_warp_reduce(bits, larger(), it.team));

    const coder code(peak);
    char *q = it.q.at(row, first);
    OW_UNROLL
    for (int i = 0; i < Unit::HELD; i++)
        if (i * stride < end)
            held[i].write(q + i * stride * q_step, code);
#pragma unroll 1
    for (int64_t at = Unit::HELD * stride; at < end; at += stride)
        Unit(ow_at<Unit>(x + at * x_step)).write(q + at * q_step, code);
    if (member == 0 && span < it.spans)
        ow_at<float>(it.scales.at(row, block)) = ow_narrow<float>(peak / 127);
}

template <typename Unit> opw_status launch(const ow_queue *queue, job it) {
    /* With fewer than four lanes, a team's stores would not fill a sector. */
    const int64_t wanted = ow_max(ow_ceil_div(it.span_length, Unit::HELD * Unit::LENGTH), 4);
    const bool is_block = wanted > OW_WARP;
    it.team = is_block ? (int)ow_min(ow_round_up(wanted, OW_WARP), MOST_THREADS)
                       : (int)std::bit_ceil((uint64_t)wanted);
    const int threads = is_block ? it.team : THREADS_OF_SMALL_TEAMS;
    const ow_grid grid = {ow_ceil_div(it.spans, threads / it.team), threads,
                          MOST_THREADS / OW_WARP * sizeof(uint32_t)};
    return ow_launch(queue, grid, quantize<Unit>, it);
}

} // namespace

opw_status ow_quantize_rows(const ow_queue *queue, const ow_view &q, const ow_view &scale,
                            const ow_view &x, int block_size, int64_t block_stride) {
    const int64_t k = x.shape[x.rank - 1],
                  spans_in_row = block_size ? ow_ceil_div(k, block_size) : 1;
    const job it = {.x = ow_matrix::of(x),
                    .q = ow_matrix::of(q),
                    .scales = ow_matrix::of(scale, scale.rank, block_stride),
                    .k = k,
                    .spans = scale.numel * spans_in_row,
                    .span_length = block_size ? block_size : k,
                    .spans_in_row = ow_max(spans_in_row, 1)};
    return ow_with_float_type(x.dtype, [&]<typename T>(T) {
        constexpr int LENGTH = packet<T>::LENGTH;
        return k % LENGTH == 0 && ow_rows_are_aligned(&x) && ow_rows_are_aligned(&q, LENGTH)
                   ? launch<packet<T>>(queue, it)
                   : launch<single<T>>(queue, it);
    });
}
