/* Stands in for src/cuda/ptx.cuh, with the layouts of the PTX manual. An asynchronous copy spoils
 * its target at once and lands only at its wait, so that a missing wait or barrier shows. */
#ifndef OW_CUDA_PTX_CUH
#define OW_CUDA_PTX_CUH

#include <deque>
#include <vector>

#include "cuda/elements.cuh"
#include "shim/memory.h"

namespace shim {

/* What each thread has begun, in groups. */
struct pending_work {
    using group = std::vector<std::function<void()>>;
    group open;
    std::deque<group> closed;

    void commit() {
        closed.push_back(std::move(open));
        open.clear();
    }

    void finish_all_but(size_t newest) {
        for (; closed.size() > newest; closed.pop_front())
            for (const auto &work : closed.front())
                work();
    }
};

inline pending_work copies[MOST_THREADS];

inline int dot(const void *a, const void *b, int count) {
    int sum = 0;
    OW_UNROLL
    for (int i = 0; i < count; i++)
        sum += static_cast<const int8_t *>(a)[i] * static_cast<const int8_t *>(b)[i];
    return sum;
}

} // namespace shim

/* ---- Kernels that overlap: here none do ---- */

inline void ow_await_earlier_kernels() {}
inline void ow_let_next_kernel_start() {}

inline void ow_prefetch_to_l2(const char *from, int bytes) {
    if (((uintptr_t)from | (uintptr_t)bytes) % 16 || !shim::is_on_device(from, (size_t)bytes))
        shim::fault("a prefetch that is misaligned or out of bounds");
}

/* ---- Loads, stores and copies ---- */

inline ow_vector<uint32_t> ow_load_once(const char *from) {
    return ow_at<ow_vector<uint32_t>>(from);
}

inline void ow_store_global(char *to, const ow_vector<uint32_t> &it) {
    ow_at<ow_vector<uint32_t>>(to) = it;
}

inline void ow_copy_async(char *to, const char *from, bool is_inside) {
    using chunk = ow_vector<uint32_t>;
    memset(to, -1, sizeof(chunk));
    shim::copies[threadIdx.x].open.emplace_back(
        [=] { ow_at<chunk>(to) = is_inside ? ow_at<chunk>(from) : chunk{}; });
}

inline void ow_commit_copies() {
    shim::copies[threadIdx.x].commit();
}

template <int PENDING> void ow_await_copies() {
    shim::copies[threadIdx.x].finish_all_but(PENDING);
}

/* ---- Tensor cores ---- */

inline ow_vector<uint32_t> ow_load_matrices(const char *row) {
    const auto rows = shim::gather(~0u, ow_at<ow_vector<uint32_t>>(row));
    ow_vector<uint32_t> it;
    for (int i = 0; i < 4; i++)
        it.at[i] = rows[8 * i + shim::lane() / 4].at[shim::lane() % 4];
    return it;
}

inline void ow_mma_int8(int *sums, const ow_vector<uint32_t> &a, uint32_t b0, uint32_t b1) {
    struct share {
        uint32_t a[2][2], b[2]; /* a[row / 8] */
    };
    const auto all = shim::gather(~0u, share{{{a.at[0], a.at[2]}, {a.at[1], a.at[3]}}, {b0, b1}});
    for (int i = 0; i < 4; i++) {
        const int g = shim::lane() / 4, column = shim::lane() % 4 * 2 + i % 2;
        for (int t = 0; t < 4; t++)
            sums[i] += shim::dot(all[4 * g + t].a[i / 2], all[4 * column + t].b, 8);
    }
}

template <typename T>
void ow_mma_halves(float *sums, const ow_vector<uint32_t> &a, uint32_t b0, uint32_t b1) {
    struct share {
        T a[2][4], b[4]; /* a[row / 8] */
    };
    const std::array words = {a.at[0], a.at[2], a.at[1], a.at[3], b0, b1};
    const auto all = shim::gather(~0u, std::bit_cast<share>(words));
    for (int i = 0; i < 4; i++) {
        const int g = shim::lane() / 4, column = shim::lane() % 4 * 2 + i % 2;
        for (int t = 0; t < 4; t++)
            for (int k = 0; k < 4; k++)
                sums[i] +=
                    ow_widen(all[4 * g + t].a[i / 2][k]) * ow_widen(all[4 * column + t].b[k]);
    }
}

#endif
