/* The state that CUDA keeps for each thread of the host, changed for a scope. */
#ifndef OW_CUDA_DEVICES_CUH
#define OW_CUDA_DEVICES_CUH

#include "cuda/queue.cuh"

constexpr int OW_MAX_GPUS = 64;

/* Runs `body` with a device current, and then gives the caller its own back. */
template <typename Body> opw_status ow_on_device(int device_id, const char *subject, Body body) {
    int callers;
    OW_CUDA_TRY(subject, cudaGetDevice, &callers);
    OW_CUDA_TRY(subject, cudaSetDevice, device_id);
    const opw_status status = body();
    if (callers != device_id)
        OW_CUDA_TRY(subject, cudaSetDevice, callers);
    return status;
}

/* Whether a stream records a graph, in place of running what it is given. */
opw_status ow_gpu_is_capturing(int device_id, void *stream, bool *is_capturing);

/* Allows what is set up once, at first use, even if some stream records a graph just then. The
 * exchange fails only on a value that is no mode. */
class ow_outside_capture {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;

  public:
    ow_outside_capture() { (void)cudaThreadExchangeStreamCaptureMode(&mode); }
    ~ow_outside_capture() { (void)cudaThreadExchangeStreamCaptureMode(&mode); }
};

#endif
