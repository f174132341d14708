/* Refusing a run for the values in its tensors, without the host having to wait.
 *
 * The first thread that finds a bad value sets the run's flag, which lies in the workspace, and
 * leaves its message in a mailbox in the host's memory. Every later kernel of the run returns at
 * that flag, so no output and no cache changes. The host looks into the mailbox at the stream's
 * next run, and in opw_synchronize. */
#ifndef OW_CUDA_VERDICT_CUH
#define OW_CUDA_VERDICT_CUH

#include <cuda_runtime.h>

#include <cstdint>

/* Text in which each "{}" stands for a number. */
struct ow_message {
    char text[192];
};

struct ow_mailbox {
    enum : int { EMPTY, BEING_WRITTEN, FULL } state;
    const char *op;
    int64_t numbers[4];
    ow_message message;
};

struct ow_verdict {
    int *flag; /* NULL unless the plan has `checks_values` */
    ow_mailbox *mailbox;
    const char *op; /* the host's string, which kernels only pass on */

    /* The same for all threads, except in a kernel that may itself refuse. */
    __device__ bool is_refused() const { return flag && *flag; }

    __device__ __noinline__ void refuse(const char *text, int64_t first = 0, int64_t second = 0,
                                        int64_t third = 0, int64_t fourth = 0) const {
        volatile ow_mailbox *box = mailbox;
        if (atomicExch(flag, 1) || box->state != ow_mailbox::EMPTY)
            return;
        box->state = ow_mailbox::BEING_WRITTEN;
        box->op = op;
        box->numbers[0] = first;
        box->numbers[1] = second;
        box->numbers[2] = third;
        box->numbers[3] = fourth;
        unsigned length = 0;
        for (; text[length] && length + 1 < sizeof(ow_message); length++)
            box->message.text[length] = text[length];
        box->message.text[length] = '\0';
        __threadfence_system();
        box->state = ow_mailbox::FULL;
    }
};

#endif
