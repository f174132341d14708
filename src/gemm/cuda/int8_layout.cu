/* Copies that give the operands of the int8 engine its layout.
 *
 * Codes: a thread makes one chunk of each of four rows. A warp covers 32 rows by 64 bytes, so it
 * reads and writes whole sectors whichever axis is dense, and needs no shared memory. */
#include "gemm/cuda/int8.cuh"

namespace {

constexpr int THREADS = 256, PATCH_ROWS = 4, TILE = 128;

using chunk = ow_vector<uint32_t>;

/* Word i of the result has byte i of each of the four. */
__device__ chunk transposed(const uint32_t *words) {
    const uint32_t a = __byte_perm(words[0], words[1], 0x5140);
    const uint32_t b = __byte_perm(words[2], words[3], 0x5140);
    const uint32_t c = __byte_perm(words[0], words[1], 0x7362);
    const uint32_t d = __byte_perm(words[2], words[3], 0x7362);
    return {{__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632), __byte_perm(c, d, 0x5410),
             __byte_perm(c, d, 0x7632)}};
}

/* The four rows are neighbours in memory, and share a word. */
__device__ void read_across(chunk (&patch)[PATCH_ROWS], const char *from, int64_t step) {
    uint32_t words[OW_I8_CHUNK];
    OW_UNROLL
    for (int i = 0; i < OW_I8_CHUNK; i++)
        words[i] = ow_at<uint32_t>(from + i * step);
    OW_UNROLL
    for (int i = 0; i < chunk::length; i++) {
        const chunk turned = transposed(words + 4 * i);
        OW_UNROLL
        for (int r = 0; r < PATCH_ROWS; r++)
            patch[r].at[i] = turned.at[r];
    }
}

/* From the five aligned words that hold it. */
__device__ chunk read_shifted(const char *from) {
    const uint32_t shift = (uintptr_t)from % 4;
    const uint32_t *words = &ow_at<uint32_t>(from - shift);
    chunk it;
    OW_UNROLL
    for (int i = 0; i < chunk::length; i++)
        it.at[i] = __byte_perm(words[i], words[i + 1], 0x3210 + 0x1111 * shift);
    return it;
}

__device__ chunk read_bytes(const char *from, int64_t step, int count) {
    chunk it = {};
    OW_UNROLL
    for (int i = 0; i < OW_I8_CHUNK; i++)
        if (i < count)
            it.at[i / 4] |= (uint32_t)(uint8_t)from[i * step] << i % 4 * 8;
    return it;
}

__global__ void __launch_bounds__(THREADS)
    copy_codes(ow_i8_codes to, const __grid_constant__ ow_view from, unsigned tiles_across) {
    ow_let_next_kernel_start();
    const int64_t top = (int64_t)(blockIdx.x / tiles_across) * TILE +
                        (ow_warp() % 4 * 8 + ow_lane() / 4) * PATCH_ROWS;
    const int left =
        (int)(blockIdx.x % tiles_across) * TILE + (ow_warp() / 4 * 4 + ow_lane() % 4) * OW_I8_CHUNK;
    const int64_t rows = from.shape[0] - top, pitch = from.stride[0], step = from.stride[1];
    const int count = (int)from.shape[1] - left;
    if (rows <= 0 || count <= 0)
        return;
    const char *first = from.data + top * pitch + left * step;
    chunk patch[PATCH_ROWS];
    if (pitch == 1 && ((int64_t)first | step) % 4 == 0 && rows >= PATCH_ROWS &&
        count >= OW_I8_CHUNK) {
        read_across(patch, first, step);
    } else if (step == 1 && left > 0 && count >= OW_I8_CHUNK + 4) {
        OW_UNROLL
        for (int r = 0; r < PATCH_ROWS; r++)
            patch[r] = read_shifted(first + ow_min(r, rows - 1) * pitch);
    } else {
        OW_UNROLL
        for (int r = 0; r < PATCH_ROWS; r++)
            patch[r] = read_bytes(first + ow_min(r, rows - 1) * pitch, step, count);
    }
    OW_UNROLL
    for (int r = 0; r < PATCH_ROWS; r++)
        if (r < rows)
            ow_at<chunk>(to.data + (top + r) * to.pitch + left) = patch[r];
}

__global__ void copy_block_scales(float *to, int64_t pitch, const __grid_constant__ ow_view from) {
    ow_let_next_kernel_start();
    const int64_t row = ow_thread_in_grid() % from.shape[0];
    const int64_t block = ow_thread_in_grid() / from.shape[0];
    if (block < from.shape[1])
        to[block * pitch + row] =
            ow_read_float(from.data + row * from.stride[0] + block * from.stride[1], from.dtype);
}

} // namespace

bool ow_i8_takes(const ow_view &codes) {
    const int64_t k = codes.shape[1], pitch = codes.stride[0];
    return codes.stride[1] == 1 && (k | pitch) % OW_I8_CHUNK == 0 && pitch >= k &&
           pitch <= INT32_MAX;
}

ow_i8_codes ow_i8_take_codes(ow_gpu_arena *arena, int64_t rows, int depth) {
    constexpr int CACHE_LINE = 128;
    const int64_t pitch = depth < CACHE_LINE ? depth : ow_round_up(depth, CACHE_LINE);
    return {arena->take<char>(ow_capped_product(rows, pitch)), pitch};
}

opw_status ow_i8_copy_codes(const ow_queue *queue, const ow_i8_codes &to, const ow_view &from) {
    const int64_t across = ow_ceil_div(from.shape[1], TILE);
    return ow_launch(queue, {ow_ceil_div(from.shape[0], TILE) * across, THREADS}, copy_codes, to,
                     from, (unsigned)across);
}

opw_status ow_i8_copy_block_scales(const ow_queue *queue, const ow_i8_product &to,
                                   const ow_view &from) {
    return ow_launch(queue, {ow_ceil_div(from.numel, THREADS), THREADS}, copy_block_scales,
                     to.block_scales, to.scales_pitch(), from);
}
