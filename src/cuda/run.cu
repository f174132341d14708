/* What every op's plan and run go through on CUDA. */
#include "cuda/devices.cuh"
#include "cuda/mailboxes.cuh"

namespace {

/* The verdict's flag comes first in the workspace. */
constexpr int64_t FLAG_BYTES = OW_GPU_ALIGNMENT;

/* The call's device was checked against the op's declaration, so it has an entry. */
const ow_gpu_op &back_end_of(const ow_op *op) {
    const ow_gpu_op *entry = ow_gpu_registry;
    while (entry->op != op)
        entry++;
    return *entry;
}

/* A GPU faults on any other address. Strides count elements, so the first decides. */
opw_status check_alignment(const ow_call *call) {
    for (int i = 0; i < ow_tensor_count(call->op); i++) {
        const ow_view &view = call->tensor[i];
        if (ow_call_uses_data(call, i) && (uintptr_t)view.data % opw_dtype_size(view.dtype))
            return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                           "on CUDA, the address of `%s` must be a multiple of %zu",
                           call->op->params[i].info.name, opw_dtype_size(view.dtype));
    }
    return OPW_OK;
}

/* All ones are a NaN in every float format; the lowest integer has only its top bit set. */
__global__ void mark_if_refused(const __grid_constant__ ow_view result, int size, bool is_float,
                                ow_verdict verdict) {
    if (!verdict.is_refused())
        return;
    for (int64_t i = ow_thread_in_grid(); i < result.numel; i += ow_threads_in_grid())
        for (int byte = 0; byte < size; byte++)
            ow_view_element(&result, i)[byte] = (char)(is_float          ? 0xff
                                                       : byte + 1 < size ? 0
                                                                         : 0x80);
}

opw_status mark_results(const ow_queue *queue, const ow_call *call) {
    constexpr int THREADS = 256;
    for (int i = call->op->info.input_count; i < ow_tensor_count(call->op); i++) {
        const ow_view *result = ow_call_tensor(call, i);
        if (!result)
            continue;
        const int64_t blocks =
            ow_min(ow_ceil_div(result->numel, THREADS), queue->gpu.multiprocessors);
        OW_TRY(ow_launch(queue, {blocks, THREADS}, mark_if_refused, *result,
                         (int)ow_dtype_size(result->dtype), ow_dtype_is_float(result->dtype),
                         queue->verdict));
    }
    return OPW_OK;
}

opw_status run_with_verdict(const opw_plan *plan, const ow_call *call, ow_queue queue,
                            bool marks_refusal) {
    queue.verdict.flag = reinterpret_cast<int *>(queue.workspace);
    queue.verdict.op = queue.op;
    queue.workspace += FLAG_BYTES;
    OW_TRY(ow_mailbox_for(&queue, &queue.verdict.mailbox));
    OW_CUDA_TRY(queue.op, cudaMemsetAsync, queue.verdict.flag, 0, sizeof(int), queue.stream);
    OW_TRY(back_end_of(call->op).run(plan, call, &queue));
    return marks_refusal ? mark_results(&queue, call) : OPW_OK;
}

} // namespace

opw_status ow_gpu_plan(opw_plan *plan) {
    const ow_op *op = plan->call.op;
    for (int i = 0; i < op->info.input_count; i++)
        if (op->params[i].packed_by && ow_call_tensor(&plan->call, i) &&
            ow_is_packed(&plan->call.tensor[i]))
            return ow_fail(OPW_ERROR_DEVICE, op->info.name,
                           "`%s` is packed, which is for the CPU; on CUDA, give the plain weights",
                           op->params[i].info.name);
    OW_TRY(back_end_of(op).plan(plan));
    plan->shared.used += plan->checks_values ? FLAG_BYTES : 0;
    return OPW_OK;
}

opw_status ow_gpu_enqueue(const opw_plan *plan, const ow_call *call, const opw_exec *exec,
                          bool marks_refusal) {
    OW_TRY(check_alignment(call));
    char *workspace = plan->shared.used ? static_cast<char *>(exec->workspace) : nullptr;
    const ow_queue queue = {
        .op = call->op->info.name,
        .device_id = call->device.device_id,
        .gpu = plan->gpu,
        .stream = static_cast<cudaStream_t>(exec->stream),
        .workspace = workspace + -(uintptr_t)workspace % OW_GPU_ALIGNMENT,
        .verdict = {},
    };
    OW_TRY(ow_mailbox_collect(queue.device_id, queue.stream));
    return ow_on_device(queue.device_id, queue.op, [&] {
        return plan->checks_values ? run_with_verdict(plan, call, queue, marks_refusal)
                                   : back_end_of(call->op).run(plan, call, &queue);
    });
}
