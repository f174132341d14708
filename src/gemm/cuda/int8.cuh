/* The int8 engine on CUDA: out = total * b_scale * a_scale + bias, as quant_matmul defines it. */
#ifndef OW_GEMM_CUDA_INT8_CUH
#define OW_GEMM_CUDA_INT8_CUH

#include "cuda/copy.cuh"
#include "cuda/matrix.cuh"
#include "cuda/ptx.cuh"
#include "cuda/warp.cuh"

/* ---- Operands ---- */

constexpr int OW_I8_CHUNK = OW_WIDEST_ACCESS;

/* The rows of a, or the columns of b: each is dense along k. The pitch and the product's depth are
 * whole chunks; what that adds to k must be zeros in b, and may be anything in a. */
struct ow_i8_codes {
    char *data;
    int64_t pitch;
};

/* Floats of any dtype. They are fetched and widened in two steps, so that loads overlap. */
struct ow_i8_floats {
    const char *data; /* NULL if each is `neutral` */
    int64_t stride;
    opw_dtype dtype;
    float neutral;

    static ow_i8_floats of(const ow_view *vector, float neutral) {
        return vector ? ow_i8_floats{vector->data, vector->stride[0], vector->dtype}
                      : ow_i8_floats{nullptr, 0, OPW_FLOAT32, neutral};
    }

    __device__ uint32_t fetch(int64_t i) const {
        return !data                  ? __float_as_uint(neutral)
               : dtype == OPW_FLOAT32 ? ow_at<uint32_t>(data + i * stride)
                                      : ow_at<uint16_t>(data + i * stride);
    }

    __device__ float widen(uint32_t bits) const {
        return dtype == OPW_FLOAT16 ? ow_widen(__ushort_as_half((uint16_t)bits))
                                    : __uint_as_float(dtype == OPW_FLOAT32 ? bits : bits << 16);
    }
};

struct ow_i8_results : ow_matrix {
    opw_dtype dtype;
    bool is_aligned; /* rows are dense, and take 16-byte stores */
};

struct ow_i8_problem {
    int64_t m, n;
    int depth;      /* k, in whole chunks */
    int block_size; /* or 0 */

    __host__ __device__ int blocks() const {
        return block_size ? (depth + block_size - 1) / block_size : 0;
    }

    /* In floats: block scales lie as [blocks, m]. */
    __host__ __device__ int64_t scales_pitch() const { return (m + 3) & ~int64_t{3}; }
};

struct ow_i8_product : ow_i8_problem {
    ow_i8_codes a, b;
    float *block_scales;
    ow_i8_floats a_scale, b_scale, bias;
    ow_i8_results out;

    __host__ __device__ bool codes_are_aligned() const {
        return ((uintptr_t)a.data | (uintptr_t)b.data) % OW_I8_CHUNK == 0;
    }
};

/* Each step is rounded. Without a bias it is -0, which changes no value. */
__device__ inline float ow_i8_result(float total, float b_scale, float a_scale, float bias) {
    return total * b_scale * a_scale + bias;
}

/* ---- Laying operands out: int8_layout.cu ---- */

/* Whether kernels can take a view [rows, k] as it lies. */
bool ow_i8_takes(const ow_view &codes);

ow_i8_codes ow_i8_take_codes(ow_gpu_arena *arena, int64_t rows, int depth);

/* From any view [rows, k]; with zeros up to a whole chunk. */
opw_status ow_i8_copy_codes(const ow_queue *queue, const ow_i8_codes &to, const ow_view &from);

/* From any view [m, blocks]. */
opw_status ow_i8_copy_block_scales(const ow_queue *queue, const ow_i8_product &to,
                                   const ow_view &from);

/* ---- The kernels. All but the first need `codes_are_aligned`. ---- */

opw_status ow_i8_multiply_tiles(const ow_queue *queue, const ow_i8_product &product);

/* Reads b once for so many rows. */
constexpr int OW_I8_STREAM_ROWS = 16;
opw_status ow_i8_multiply_streams(const ow_queue *queue, const ow_i8_product &product);

bool ow_i8_blas_takes(const ow_i8_problem &problem);
int64_t ow_i8_blas_scratch_bytes(const ow_gpu &gpu, const ow_i8_problem &problem);
opw_status ow_i8_multiply_blas(const ow_queue *queue, const ow_i8_product &product, char *scratch);

#endif
