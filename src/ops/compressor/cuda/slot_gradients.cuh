/* dV, dZ and d_ape from what the forward pass saved. */
#ifndef OW_OPS_COMPRESSOR_CUDA_SLOT_GRADIENTS_CUH
#define OW_OPS_COMPRESSOR_CUDA_SLOT_GRADIENTS_CUH

#include "ops/compressor/cuda/slots.cuh"

namespace ow_compress {

struct slot_gradients {
    ow_compress::batch batch;
    ow_view grad, scores, values, d_ape;
    ow_compress::team team;
    int64_t slot_blocks; /* that share a window */
    int64_t groups;      /* of blocks, which take turns at the windows */
    double *ape_sums;    /* [groups, r, C], or NULL without d_ape */
    float *pooled;       /* [out_rows, D], or NULL if one block has a whole window */

    /* Takes its arrays from the arena. */
    slot_gradients(const ow_compressor_grad &op, const ow_compress::batch &of, const ow_gpu &gpu,
                   ow_gpu_arena &arena);

    /* Writes [dV | dZ] of the chunk's tokens into `to`, but for rows in no emitted window. `to` may
     * be absent. Chunks must come in order, from row 0. */
    opw_status spread(const ow_queue *queue, const ow_view &to, chunk rows) const;

    /* After the last chunk. */
    opw_status finish_d_ape(const ow_queue *queue) const;
};

} // namespace ow_compress

#endif
