/* One device with an H100's limits but few multiprocessors, so that small problems fill it. Work is
 * done as it is queued. */
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <memory>

#include "cuda_runtime.h"
#include "shim/memory.h"

struct shim_stream {};

const char *cudaGetErrorString(cudaError_t error) {
    static const char *const words[] = {"no error",
                                        "invalid argument",
                                        "out of memory",
                                        "insufficient driver",
                                        "invalid configuration argument",
                                        "invalid device ordinal"};
    return words[error];
}

/* ---- The device ---- */

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    *properties = {"the host shim", 9, 0, 5, 1 << 20, shim::MOST_SHARED_BYTES};
    return device ? cudaErrorInvalidDevice : cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = 0;
    return cudaSuccess;
}

static void *current_context;

extern "C" __attribute__((visibility("default"))) int cuCtxGetCurrent(void **context) {
    *context = current_context;
    return 0;
}

extern "C" __attribute__((visibility("default"))) int cuCtxSetCurrent(void *context) {
    current_context = context;
    return 0;
}

cudaError_t cudaSetDevice(int device) {
    static char primary_context;
    current_context = &primary_context;
    return device ? cudaErrorInvalidDevice : cudaSuccess;
}

/* ---- Streams ---- */

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned /*flags*/) {
    *stream = new shim_stream;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) {
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode * /*mode*/) {
    return cudaSuccess;
}

/* ---- Launches ---- */

static std::map<void (*)(), size_t> allowed_shared_bytes;

static char *end_of_stack() {
    pthread_attr_t attributes;
    void *start;
    size_t bytes;
    if (pthread_getattr_np(pthread_self(), &attributes) ||
        pthread_attr_getstack(&attributes, &start, &bytes))
        shim::fault("cannot find the host's stack");
    pthread_attr_destroy(&attributes);
    return static_cast<char *>(start) + bytes;
}

/* A call's views and a run's locals lie on the host's stack, which a GPU cannot reach. So the
 * callers' frames fault while the grid runs, and it works on a copy of its arguments. */
static void run_apart_from_callers(cudaLaunchConfig_t config, const std::function<void()> &thread) {
    static thread_local char *const end = end_of_stack();
    const auto page = (uintptr_t)sysconf(_SC_PAGESIZE);
    const auto copy = std::make_unique<std::function<void()>>(thread);
    /* The frames of the functions that are called below lie under this gap. */
    char *const gap = static_cast<char *>(alloca(page));
    char *const start = gap + -(uintptr_t)gap % page;
    shim::run_grid(config.gridDim.x, config.blockDim.x, config.dynamicSmemBytes, *copy,
                   {start, end});
}

cudaError_t shim::allow_shared_bytes(void (*kernel)(), int bytes) {
    if (bytes < 0 || bytes > MOST_SHARED_BYTES)
        return cudaErrorInvalidValue;
    allowed_shared_bytes[kernel] = (size_t)bytes;
    return cudaSuccess;
}

cudaError_t shim::launch(const cudaLaunchConfig_t &config, void (*kernel)(),
                         const std::function<void()> &thread) {
    const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
    if (blocks < 1 || blocks > INT32_MAX || threads < 1 || threads > MOST_THREADS)
        return cudaErrorInvalidConfiguration;
    if (config.dynamicSmemBytes > allowed_shared_bytes.try_emplace(kernel, 48 << 10).first->second)
        return cudaErrorInvalidValue;
    if (!current_context)
        fault("a launch that would make the first device current, and leave it so");
    const device_at_work reachable;
    run_apart_from_callers(config, thread);
    return cudaSuccess;
}
