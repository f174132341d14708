/* The Mamba-1 scan. No two elements of a state share a decay, so there are no matrix products, and
 * the exponentials bound it.
 *
 * The channels lie along the vector lanes. So the recurrence and the sum over N need no shuffle, B
 * and C are broadcast, and any N fills the vectors. A *strip* is 16 channels, a *tile* a strip's
 * part of a chunk of tokens, and a task takes a *block* of strips through one row of the batch:
 *
 *   for each chunk                       load B and C
 *     for each strip                     load the tile, transposed if its tokens are dense
 *       for a few of the N at a time     their decays for all tokens, then their recurrence
 *
 * Backward, a first sweep keeps the state before each chunk. The second goes from the last chunk to
 * the first, and repeats each tile's recurrence before it goes back through it. Each block leaves
 * its share of the gradients of B and C, and each row of the batch its share of the parameters'.
 * Those are then added in their order. */
#ifndef OW_OPS_MAMBA_SELECTIVE_KERNEL_H
#define OW_OPS_MAMBA_SELECTIVE_KERNEL_H

#include "ops/mamba/field.h"

enum {
    OW_SELECTIVE_STRIP = OW_LINE_FLOATS,
    OW_SELECTIVE_CHUNK = 64, /* a bit of a uint64_t for each token */
    OW_SELECTIVE_ROWS = 4    /* the most of the N that are taken at a time */
};

/* A tensor and its gradient. The channels are their columns, and the tokens or the N their rows. */
typedef struct ow_operand {
    ow_field value, grad;
} ow_operand;

/* The operands that have the same values for all tokens. B and C are such if they are [dim, N]. */
typedef enum ow_constant {
    OW_CONSTANT_B,
    OW_CONSTANT_C,
    OW_CONSTANT_A,
    OW_CONSTANT_D,
    OW_CONSTANT_BIAS,
    OW_CONSTANTS
} ow_constant;

enum { OW_KEYS = 2 }; /* B and C, with the indices of their constants */

/* A call of either op. */
typedef struct ow_selective {
    ow_operand u, delta, z, out, first_state, last_state, constant[OW_CONSTANTS];
    ow_operand keys[OW_KEYS]; /* if they vary with the token. Their columns are the N. */
    const ow_view *seq_idx;
    int64_t b, dim, L, N, groups[OW_KEYS];
    bool has_softplus, is_backward;
} ow_selective;

/* A *band* is channels that share their groups of both B and C. No strip or block leaves one. */
typedef struct ow_selective_tiling {
    const struct ow_selective_kernels *kernels;
    int64_t bands, band_channels, band_strips, band_blocks;
    int64_t block_strips; /* at most */
    int64_t chunks;
    int64_t state_rows; /* N, and rows of zeros up to a multiple of OW_SELECTIVE_ROWS */
    int64_t constant_row[OW_CONSTANTS + 1]; /* where each starts among a strip's, then the total */
} ow_selective_tiling;

typedef struct ow_selective_job {
    ow_selective op;
    ow_selective_tiling tiling;
    /* The shares of the gradients. */
    ow_floats constant_shares;     /* [b, strips, rows of constants] */
    ow_floats key_shares[OW_KEYS]; /* [b, blocks, L] */
} ow_selective_job;

/* A task and its scratch. Unless it says otherwise, a row is a strip wide. */
typedef struct ow_selective_task {
    const ow_selective_job *job;
    int64_t b, block;
    int64_t first_strip, strips; /* counted through all bands */

    ow_floats constants;     /* [strips, rows of constants]. A is in base 2. */
    ow_floats states;        /* [strips, state rows]; then their gradients, going back */
    ow_floats keys[OW_KEYS]; /* [tokens], N wide */
    ow_floats u, dt, z, y;   /* [tokens] */
    ow_floats x;             /* Delta * u */
    ow_floats decays;        /* [tokens, OW_SELECTIVE_ROWS] */

    /* Backward only. */
    ow_floats checkpoints;        /* [chunks, strips, state rows] */
    ow_floats history;            /* like `decays`: the state before each token */
    ow_floats slopes;             /* of the gate, then of softplus */
    ow_floats dy, dx, ddt;        /* [tokens] */
    ow_floats lane_sums[OW_KEYS]; /* [N], with a vector for each token: a gradient of B or C */
} ow_selective_task;

typedef struct ow_selective_kernels {
    void (*forward)(const ow_selective_task *task);
    void (*backward)(const ow_selective_task *task);
    /* These add up the shares. */
    void (*finish_constants)(const ow_selective_task *task); /* of its first strip */
    void (*finish_keys)(const ow_selective_task *task, int which, int64_t group, int64_t chunk);
} ow_selective_kernels;

OW_SIMD_DECLARE(ow_selective_kernels, ow_selective);

#endif
