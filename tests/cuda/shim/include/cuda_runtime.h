/* CUDA C++ for a host compiler: the keywords, the launch, and what device code calls. */
#ifndef OW_SHIM_CUDA_RUNTIME_H
#define OW_SHIM_CUDA_RUNTIME_H

#include <cstring>
#include <tuple>

#include "cuda_runtime_api.h"
#include "shim/intrinsics.h"
#include "shim/threads.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __noinline__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ __attribute__((weak)) /* compiles only on the one extern array */
// NOLINTEND(bugprone-reserved-identifier)

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization };

struct cudaLaunchAttribute {
    cudaLaunchAttributeID id;
    struct {
        int programmaticStreamSerializationAllowed;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute *attrs;
    unsigned numAttrs;
};

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

namespace shim {
cudaError_t allow_shared_bytes(void (*kernel)(), int bytes);
cudaError_t launch(const cudaLaunchConfig_t &config, void (*kernel)(),
                   const std::function<void()> &thread);
} // namespace shim

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel *kernel, cudaFuncAttribute /*which*/, int value) {
    return shim::allow_shared_bytes(reinterpret_cast<void (*)()>(kernel), value);
}

template <typename... Params, typename... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Params...),
                               const Args &...args) {
    static_assert(sizeof(std::tuple<Params...>) <= 4096, "the limit on a kernel's parameters");
    return shim::launch(
        *config, reinterpret_cast<void (*)()>(kernel),
        [kernel, params = std::tuple<Params...>(args...)] { std::apply(kernel, params); });
}

#endif
