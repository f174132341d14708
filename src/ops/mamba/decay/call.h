/* A call of any of the five ops on decays. */
#ifndef OW_OPS_MAMBA_DECAY_CALL_H
#define OW_OPS_MAMBA_DECAY_CALL_H

#include "core/call.h"
#include "sequence/packed.h"

/* Tensors that the op lacks are NULL. */
typedef struct ow_decay_call {
    const ow_view *tokens; /* an input of [b, H, S] */
    const ow_view *da, *dA_cs, *dA_cs_rev, *segsum;
    const ow_view *ddA_cs, *ddA_cs_rev, *dSSdA, *so_far, *result;
    const ow_view *trap, *dt, *dfactor, *dgamma, *dtrap;
    ow_sequences sequences; /* of each row */
    int64_t rows, S, L, slots;
} ow_decay_call;

ow_decay_call ow_decay_call_of(const ow_call *call);

/* The first slot of a sequence. Past the last, it is the total. */
static inline int64_t ow_decay_slot(const ow_decay_call *op, int64_t sequence) {
    return op->sequences.cu_seqlens ? ow_sequence_start(&op->sequences, sequence) / op->L + sequence
                                    : sequence * op->slots;
}

#endif
