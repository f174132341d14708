/* A call of any of the five ops on decays. */
#ifndef OW_OPS_MAMBA_DECAY_CALL_H
#define OW_OPS_MAMBA_DECAY_CALL_H

#include "core/call.h"

/* Tensors that the op lacks are NULL. */
typedef struct ow_decay_call {
    const ow_view *tokens; /* an input of [b, H, S] */
    const ow_view *cu_seqlens;
    const ow_view *da, *dA_cs, *dA_cs_rev, *segsum;
    const ow_view *ddA_cs, *ddA_cs_rev, *dSSdA, *so_far, *result;
    const ow_view *trap, *dt, *dfactor, *dgamma, *dtrap;
    int64_t rows, S, L, sequences, slots;
} ow_decay_call;

ow_decay_call ow_decay_call_of(const ow_call *call);

/* The first token and the first slot of a sequence. Past the last, they are the totals. */
static inline int64_t ow_decay_token(const ow_decay_call *op, int64_t sequence) {
    return op->cu_seqlens ? ow_view_index(op->cu_seqlens, sequence) : sequence * op->S;
}

static inline int64_t ow_decay_slot(const ow_decay_call *op, int64_t sequence) {
    return op->cu_seqlens ? ow_decay_token(op, sequence) / op->L + sequence : sequence * op->slots;
}

#endif
