/* The state that CUDA keeps for each thread of the host, changed for a scope. */
#ifndef OW_CUDA_DEVICES_CUH
#define OW_CUDA_DEVICES_CUH

#include <optional>

#include "cuda/queue.cuh"

constexpr int OW_MAX_GPUS = 64;

/* Makes a device current. `callers` gets the driver's context to go back to, which may be NULL,
 * unless that is one of this device already. */
opw_status ow_enter_device(int device_id, const char *subject, std::optional<void *> &callers);
opw_status ow_return_to_context(void *context, const char *subject);

/* Runs `body` with a device current, and leaves the thread as it was. */
template <typename Body> opw_status ow_on_device(int device_id, const char *subject, Body body) {
    std::optional<void *> callers;
    OW_TRY(ow_enter_device(device_id, subject, callers));
    const opw_status status = body();
    if (callers)
        OW_TRY(ow_return_to_context(*callers, subject));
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
