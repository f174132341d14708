/* The shim must find what a GPU would fault on or get wrong. Each kernel is run as it should be,
 * and then with one fault planted, in a child process. */
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "cuda/elements.cuh"

namespace {

constexpr int THREADS = 64;
constexpr size_t BYTES = THREADS * sizeof(int);

/* Each should leave out[i] = i. */
using kernel = void(int *out, bool is_faulty);

/* Thread i takes its value from thread i - 32, so ascending order alone would hide this. */
__global__ void without_barrier(int *out, bool is_faulty) {
    auto &values = ow_shared<int[THREADS]>();
    const int i = (int)threadIdx.x;
    if (i < 32)
        values[i] = i + 32;
    if (!is_faulty)
        __syncthreads();
    out[i] = i < 32 ? i : values[i - 32];
}

__global__ void without_warp_barrier(int *out, bool is_faulty) {
    auto &values = ow_shared<int[THREADS]>();
    const int i = (int)threadIdx.x;
    values[i] = i + 1;
    if (!is_faulty)
        __syncwarp();
    out[i] = i % 32 ? values[i - 1] : i;
}

__global__ void with_a_lane_missing(int *out, bool is_faulty) {
    out[threadIdx.x] = (int)threadIdx.x;
    if (threadIdx.x != 5 || !is_faulty)
        __shfl_xor_sync(~0u, 0, 1);
    __syncthreads();
}

__global__ void past_the_end(int *out, bool is_faulty) {
    out[threadIdx.x + is_faulty] = (int)threadIdx.x + is_faulty;
    out[0] = 0;
}

__global__ void past_shared_memory(int *out, bool is_faulty) {
    ow_at<int>(ow_shared_memory + sizeof(int) * (threadIdx.x + is_faulty)) = 0;
    out[threadIdx.x] = (int)threadIdx.x;
}

__global__ void misaligned(int *out, bool is_faulty) {
    const auto four = ow_at<ow_vector<int>>(reinterpret_cast<char *>(out + is_faulty));
    __syncthreads();
    out[threadIdx.x] = (int)threadIdx.x + four.at[0];
}

const int *on_the_hosts_stack;

__global__ void with_a_host_pointer(int *out, bool is_faulty) {
    out[threadIdx.x] = (int)threadIdx.x + (is_faulty ? *on_the_hosts_stack : 0);
}

bool is_right_in_every_order(kernel *planted, bool is_faulty) {
    const ow_queue queue = {.op = "test"};
    int *out, got[THREADS];
    bool is_right = !cudaSetDevice(0) && !cudaMalloc(reinterpret_cast<void **>(&out), BYTES);
    for (unsigned order = 0; is_right && order < 3; order++) {
        shim_set_order(order);
        is_right = !cudaMemsetAsync(out, 0, BYTES, nullptr) &&
                   !ow_launch(&queue, {1, THREADS, BYTES}, planted, out, is_faulty) &&
                   !cudaMemcpyAsync(got, out, BYTES, cudaMemcpyDeviceToHost, nullptr);
        for (int i = 0; is_right && i < THREADS; i++)
            is_right = got[i] == i;
    }
    return is_right;
}

bool passes(kernel *planted, bool is_faulty) {
    const pid_t child = fork();
    if (child == 0) {
        close(STDERR_FILENO);
        _exit(!is_right_in_every_order(planted, is_faulty));
    }
    int status;
    if (waitpid(child, &status, 0) != child)
        abort();
    return status == 0;
}

} // namespace

int main() {
    kernel *const kernels[] = {without_barrier,    without_warp_barrier, with_a_lane_missing,
                               past_the_end,       past_shared_memory,   misaligned,
                               with_a_host_pointer};
    const int zero = 0;
    on_the_hosts_stack = &zero;
    int failures = 0;
    for (int i = 0; i < OW_COUNT(kernels); i++)
        for (const bool is_faulty : {false, true})
            if (passes(kernels[i], is_faulty) == is_faulty) {
                printf("kernel %d %s\n", i,
                       is_faulty ? "passes with its fault" : "fails without one");
                failures++;
            }
    on_the_hosts_stack = nullptr;
    return failures != 0;
}
