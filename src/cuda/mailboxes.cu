#include "cuda/mailboxes.cuh"

#include <atomic>
#include <cinttypes>
#include <mutex>

#include "cuda/devices.cuh"

namespace {

/* A graph may be replayed on any stream, so its runs write to a common mailbox, which every stream
 * collects from. So do streams that come when all others are taken. */
constexpr int MAILBOXES = 1024, COMMON = 0;

struct post_office {
    std::mutex lock;
    ow_mailbox *boxes = nullptr; /* pinned, and kept until the process ends */
    cudaStream_t owner[MAILBOXES] = {};
    int taken = COMMON + 1;

    int find(cudaStream_t stream) const {
        for (int i = COMMON + 1; i < taken; i++)
            if (owner[i] == stream)
                return i;
        return COMMON;
    }
};

post_office offices[OW_MAX_GPUS];

opw_status open(post_office &office, const char *op) {
    constexpr size_t BYTES = MAILBOXES * sizeof(ow_mailbox);
    void *memory;
    const ow_outside_capture allowed;
    OW_CUDA_TRY(op, cudaHostAlloc, &memory, BYTES, cudaHostAllocMapped);
    office.boxes = static_cast<ow_mailbox *>(memset(memory, 0, BYTES));
    return OPW_OK;
}

opw_status collect(ow_mailbox &box) {
    volatile auto &state = box.state;
    if (state != ow_mailbox::FULL)
        return OPW_OK;
    std::atomic_thread_fence(std::memory_order_acquire);
    ow_text text = ow_error_begin(box.op);
    const char *rest = box.message.text;
    for (const int64_t number : box.numbers)
        if (const char *gap = strstr(rest, "{}")) {
            ow_text_add(&text, "%.*s%" PRId64, (int)(gap - rest), rest, number);
            rest = gap + 2;
        }
    ow_text_add(&text, "%s (found on the GPU after that call had returned)", rest);
    std::atomic_thread_fence(std::memory_order_release);
    state = ow_mailbox::EMPTY;
    return OPW_ERROR_ARGUMENT;
}

} // namespace

opw_status ow_mailbox_for(const ow_queue *queue, ow_mailbox **mailbox) {
    bool is_capturing;
    OW_TRY(ow_gpu_is_capturing(queue->device_id, queue->stream, &is_capturing));
    post_office &office = offices[queue->device_id];
    const std::lock_guard held(office.lock);
    if (!office.boxes)
        OW_TRY(open(office, queue->op));
    int box = is_capturing ? COMMON : office.find(queue->stream);
    if (box == COMMON && !is_capturing && office.taken < MAILBOXES) {
        box = office.taken++;
        office.owner[box] = queue->stream;
    }
    *mailbox = &office.boxes[box]; /* with unified addressing, the device's address too */
    return OPW_OK;
}

opw_status ow_mailbox_collect(int device_id, cudaStream_t stream) {
    post_office &office = offices[device_id];
    const std::lock_guard held(office.lock);
    if (!office.boxes)
        return OPW_OK;
    OW_TRY(collect(office.boxes[office.find(stream)]));
    return collect(office.boxes[COMMON]);
}
