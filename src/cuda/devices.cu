/* Finding GPUs, and what the core asks of one apart from runs. */
#include "cuda/devices.cuh"

#include <dlfcn.h>

#include <mutex>

#include "cuda/mailboxes.cuh"

opw_status ow_cuda_status(cudaError_t error, const char *subject, const char *what) {
    if (error == cudaSuccess)
        return OPW_OK;
    return ow_fail(error == cudaErrorMemoryAllocation ? OPW_ERROR_OUT_OF_MEMORY : OPW_ERROR_CUDA,
                   subject, "%s failed: %s", what, cudaGetErrorString(error));
}

/* ---- Finding ---- */

namespace {

constexpr int LEAST_CAPABILITY = 80;

struct found_gpu {
    ow_gpu gpu; /* all zero until it is asked for */
    char name[sizeof(cudaDeviceProp::name)];
};

std::mutex lock;
found_gpu found[OW_MAX_GPUS];
ow_gpu pretended;

opw_status find(int device_id, const char *subject) {
    const bool is_in_table = device_id >= 0 && device_id < OW_MAX_GPUS;
    const std::lock_guard held(lock);
    if (is_in_table && found[device_id].gpu.capability)
        return OPW_OK;
    int count;
    const cudaError_t error = cudaGetDeviceCount(&count);
    if (error == cudaErrorInsufficientDriver) /* CUDA's own words do not cover a missing one */
        return ow_fail(OPW_ERROR_CUDA, subject,
                       "looking for a GPU failed: there is no NVIDIA driver, or it is older than "
                       "the CUDA of this build");
    OW_TRY(ow_cuda_status(error, subject, "looking for a GPU"));
    if (!is_in_table || device_id >= count)
        return ow_fail(OPW_ERROR_DEVICE, subject, "there is no cuda:%d; the last is cuda:%d",
                       device_id, (int)ow_min(count, OW_MAX_GPUS) - 1);
    cudaDeviceProp its;
    OW_CUDA_TRY(subject, cudaGetDeviceProperties, &its, device_id);
    const int capability = 10 * its.major + its.minor;
    if (capability < LEAST_CAPABILITY)
        return ow_fail(OPW_ERROR_DEVICE, subject,
                       "cuda:%d (%s) is sm_%d; sm_%d is the oldest that works", device_id, its.name,
                       capability, LEAST_CAPABILITY);
    memcpy(found[device_id].name, its.name, sizeof its.name);
    found[device_id].gpu = {capability, its.multiProcessorCount, (int)its.sharedMemPerBlockOptin,
                            its.l2CacheSize};
    return OPW_OK;
}

} // namespace

opw_status ow_gpu_get(ow_gpu *gpu, int device_id, const char *subject) {
    OW_TRY(find(device_id, subject));
    *gpu = pretended.capability ? pretended : found[device_id].gpu;
    return OPW_OK;
}

void ow_gpu_pretend(const ow_gpu *gpu) {
    pretended = gpu ? *gpu : ow_gpu{};
}

const char *ow_gpu_name(int device_id) {
    return find(device_id, "opwright") == OPW_OK ? found[device_id].name : nullptr;
}

/* ---- The current device ----
 *
 * The runtime cannot go back to having no device: cudaSetDevice(0) would create a context there,
 * and take some hundred MB of a GPU that the process may never use. The driver can. It is loaded by
 * now, since the runtime has found a GPU. */

template <typename Function> static Function *in_driver(const char *name) {
    return reinterpret_cast<Function *>(dlsym(dlopen(OW_CUDA_DRIVER_SONAME, RTLD_NOW), name));
}

static opw_status driver_status(int result, const char *subject, const char *what) {
    return result ? ow_fail(OPW_ERROR_CUDA, subject, "%s failed with error %d", what, result)
                  : OPW_OK;
}

opw_status ow_enter_device(int device_id, const char *subject, std::optional<void *> &callers) {
    static const auto get_context = in_driver<int(void **)>("cuCtxGetCurrent");
    void *context;
    int current;
    OW_TRY(driver_status(get_context(&context), subject, "cuCtxGetCurrent"));
    OW_CUDA_TRY(subject, cudaGetDevice, &current);
    if (context && current == device_id)
        return OPW_OK;
    callers = context;
    OW_CUDA_TRY(subject, cudaSetDevice, device_id);
    return OPW_OK;
}

opw_status ow_return_to_context(void *context, const char *subject) {
    static const auto set_context = in_driver<int(void *)>("cuCtxSetCurrent");
    return driver_status(set_context(context), subject, "cuCtxSetCurrent");
}

/* ---- Streams ---- */

opw_status ow_gpu_synchronize(int device_id, void *stream) {
    OW_TRY(find(device_id, "opwright"));
    return ow_on_device(device_id, "opwright", [&] {
        OW_CUDA_TRY("opwright", cudaStreamSynchronize, static_cast<cudaStream_t>(stream));
        return ow_mailbox_collect(device_id, static_cast<cudaStream_t>(stream));
    });
}

opw_status ow_gpu_is_capturing(int device_id, void *stream, bool *is_capturing) {
    return ow_on_device(device_id, "opwright", [&] {
        cudaStreamCaptureStatus status;
        OW_CUDA_TRY("opwright", cudaStreamIsCapturing, static_cast<cudaStream_t>(stream), &status);
        *is_capturing = status != cudaStreamCaptureStatusNone;
        return OPW_OK;
    });
}

/* ---- Memory ---- */

static opw_status check_pointer(const ow_call *call, const void *pointer, const char *name) {
    const char *op = call->op->info.name;
    const int device_id = call->device.device_id;
    cudaPointerAttributes its;
    OW_CUDA_TRY(op, cudaPointerGetAttributes, &its, pointer);
    if (its.type == cudaMemoryTypeUnregistered)
        return ow_fail(OPW_ERROR_DEVICE, op, "`%s` must be on cuda:%d, but points to host memory",
                       name, device_id);
    if (its.type == cudaMemoryTypeDevice && its.device != device_id)
        return ow_fail(OPW_ERROR_DEVICE, op, "`%s` must be on cuda:%d, but points to cuda:%d", name,
                       device_id, its.device);
    return OPW_OK;
}

opw_status ow_gpu_check_pointers(const ow_call *call, const opw_exec *exec) {
    bool is_capturing; /* what a graph allocates does not exist until it runs */
    OW_TRY(ow_gpu_is_capturing(call->device.device_id, exec->stream, &is_capturing));
    if (is_capturing)
        return OPW_OK;
    for (int i = 0; i < ow_tensor_count(call->op); i++)
        if (ow_call_uses_data(call, i))
            OW_TRY(check_pointer(call, call->tensor[i].data, call->op->params[i].info.name));
    return exec->workspace_size ? check_pointer(call, exec->workspace, "exec.workspace") : OPW_OK;
}

opw_status ow_gpu_allocate(const ow_call *call, size_t bytes, void **memory) {
    const char *op = call->op->info.name;
    *memory = nullptr;
    return ow_on_device(call->device.device_id, op, [&] {
        if (bytes)
            OW_CUDA_TRY(op, cudaMallocAsync, memory, bytes, nullptr);
        return OPW_OK;
    });
}

opw_status ow_gpu_free(const ow_call *call, void *memory) {
    const char *op = call->op->info.name;
    return ow_on_device(call->device.device_id, op, [&] {
        if (memory)
            OW_CUDA_TRY(op, cudaFreeAsync, memory, nullptr);
        return OPW_OK;
    });
}
