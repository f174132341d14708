/* The host's side of a verdict: a mailbox for each stream, so that a refusal reaches the caller who
 * caused it. The device must be the current one. */
#ifndef OW_CUDA_MAILBOXES_CUH
#define OW_CUDA_MAILBOXES_CUH

#include "cuda/queue.cuh"

/* For a run that is about to be queued. */
opw_status ow_mailbox_for(const ow_queue *queue, ow_mailbox **mailbox);

/* Fails with the message of an earlier run that was refused, and forgets it. Does not wait. */
opw_status ow_mailbox_collect(int device_id, cudaStream_t stream);

#endif
