/* A call of any of the five ops on decays. */
#ifndef OW_OPS_MAMBA_DECAY_CALL_H
#define OW_OPS_MAMBA_DECAY_CALL_H

#include "core/call.h"
#include "sequence/packed.h"

/* Tensors that the op lacks are NULL. */
typedef struct ow_decay_call {
    const ow_view *tokens; /* an input of [b, H, S] */
    const ow_view *da, *dA_cs, *dA_cs_rev, *segsum;
    const ow_view *ddA_cs, *ddA_cs_rev, *dSSdA;
    const ow_view *addend; /* the input `ddt_out` of bwd_segsum_dadt */
    const ow_view *result; /* the first output */
    const ow_view *trap, *dt, *dfactor, *dgamma, *dtrap;
    ow_sequences sequences; /* of each row */
    int64_t rows, S;        /* rows = b * H */
    int64_t L;
    int64_t slots; /* of a row; each holds one chunk of up to L tokens, or none */
} ow_decay_call;

ow_decay_call ow_decay_call_of(const ow_call *call);

#endif
