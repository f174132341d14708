/* Instructions that CUDA C++ has no words for. All serve sm_80 and later. The host's test shim has
 * a header of the same name. */
#ifndef OW_CUDA_PTX_CUH
#define OW_CUDA_PTX_CUH

#include <type_traits>

#include "cuda/elements.cuh"

__device__ inline uint32_t ow_shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* ---- Kernels that overlap, from sm_90 on ---- */

/* A kernel that `starts_early` must call this before it reads or writes global memory. */
__device__ inline void ow_await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Once all blocks have called it, a next kernel that `starts_early` may get that far. */
__device__ inline void ow_let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* A hint, and so allowed before the wait. The address and the size are multiples of 16. */
__device__ inline void ow_prefetch_to_l2(const char *from, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

/* ---- Loads, stores and copies of 16 bytes ---- */

/* For what is read once: it takes no room in L1. */
__device__ inline ow_vector<uint32_t> ow_load_once(const char *from) {
    ow_vector<uint32_t> it;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(it.at[0]), "=r"(it.at[1]), "=r"(it.at[2]), "=r"(it.at[3])
                 : "l"(from));
    return it;
}

/* For an address that came from memory, and so might be a shared one for all the compiler knows. */
__device__ inline void ow_store_global(char *to, const ow_vector<uint32_t> &it) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(it.at[0]), "r"(it.at[1]),
                 "r"(it.at[2]), "r"(it.at[3]));
}

/* From global to shared memory. Unless `is_inside`, it reads nothing and writes zeros. */
__device__ inline void ow_copy_async(char *to, const char *from, bool is_inside) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(ow_shared_address(to)), "l"(from), "r"(is_inside ? 16 : 0)
                 : "memory");
}

/* Closes a group of this thread's copies. */
__device__ inline void ow_commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all of this thread's groups but the newest `PENDING`. */
template <int PENDING> __device__ inline void ow_await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* ---- Tensor cores. The whole warp calls these; its lane 4 g + t is (g, t). ---- */

/* Four matrices of 8 rows of 16 bytes, in shared memory. Lane 8 i + r points to row r of matrix i,
 * and (g, t) gets word t of row g of each. */
__device__ inline ow_vector<uint32_t> ow_load_matrices(const char *row) {
    ow_vector<uint32_t> it;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(it.at[0]), "=r"(it.at[1]), "=r"(it.at[2]), "=r"(it.at[3])
                 : "r"(ow_shared_address(row))
                 : "memory");
    return it;
}

/* sums [16, 8] += a [16, 32] . b [8, 32]^T in int8. In words of four codes, (g, t) holds
 *     a[g, t], a[g + 8, t], a[g, t + 4], a[g + 8, t + 4];    b[g, t], b[g, t + 4];
 *     sums[g, 2 t], sums[g, 2 t + 1], sums[g + 8, 2 t], sums[g + 8, 2 t + 1]. */
__device__ inline void ow_mma_int8(int *sums, const ow_vector<uint32_t> &a, uint32_t b0,
                                   uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
}

/* The same for a [16, 16] and b [8, 16] of 16-bit floats, two to a word. */
template <typename T>
__device__ inline void ow_mma_halves(float *sums, const ow_vector<uint32_t> &a, uint32_t b0,
                                     uint32_t b1) {
#define OW_MMA(type)                                                                               \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"                              \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))
    if constexpr (std::is_same_v<T, ow_bf16>)
        OW_MMA("bf16");
    else
        OW_MMA("f16");
#undef OW_MMA
}

#endif
