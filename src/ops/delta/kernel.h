/* The delta rule in chunks. A task takes one value head through one sequence.
 *
 * For the tokens i and j of a chunk, and the state S before it, these are vectors over K:
 *
 *     E[i,j] = product of exp(g[t]) over j < t <= i        G[i] = E[i,-1]
 *
 * They are running products. A quotient G[i] / G[j] would overflow under strong decay, and a
 * difference of running sums of g would lose the small terms after a large one. With the last token
 * l, a chunk is then
 *
 *     scores     Ak[i,j] = sum(k[i] E[i,j] k[j]), j < i        Aq[i,j] likewise of q[i], j <= i
 *     reads      (G k) S and (G q) S                           one product
 *     solve      u[i] = beta[i] (v[i] - (G k)[i] S - Ak[i] u)  by forward substitution
 *                o[i] = (G q)[i] S + Aq[i] u
 *     update     S = G[l] S + (E[l] k)^T u                     one product
 *
 * The two products are 6 K V operations a token. The rest grows with the chunk, so chunks are
 * short. The gated rule is KDA with the same decay for all K, so one kernel serves both.
 * Columns of S never mix, so the forward pass may give each task only some. */
#ifndef OW_OPS_DELTA_KERNEL_H
#define OW_OPS_DELTA_KERNEL_H

#include "ops/delta/call.h"
#include "simd/blocks.h"

/* A whole number of vectors on every ISA, since the backward pass lays tokens along the lanes. */
enum { OW_DELTA_CHUNK = 16 };

/* A matrix of pairs has two rows for each token: one that belongs to its key, then one to its
 * query. */
enum { OW_KEY, OW_QUERY, OW_PAIR };

/* A gate for each token and channel. If a token's channels are all alike, its row is one vector and
 * the step from vector to vector is 0. */
typedef struct ow_delta_gate {
    ow_floats rows;
    int64_t step;
} ow_delta_gate;

/* A task's place, and its chunk in float32. Past a row's end, its last vector holds zeros, or in a
 * gate something finite. */
typedef struct ow_delta_task {
    const ow_delta *op;
    int64_t sequence, head;
    int64_t column, columns; /* of V */
    int64_t token, tokens;   /* of the chunk, within its row of the batch */

    ow_floats keys;        /* pairs [K]: k and q, normalised */
    float *norm_factors;   /* pairs */
    ow_delta_gate decays;  /* [tokens, K]: exp(g) */
    ow_floats chunk_decay; /* [K]: G[l] */
    ow_delta_gate beta;    /* [tokens, columns] */
    ow_floats given, bias; /* room for a gate as it is given; the head's dt_bias, as wide as g */
    float rate;            /* exp(A_log) */
    ow_floats values;      /* [tokens, columns] */
    ow_floats readers; /* pairs [K]: G k and G q. In the forward pass they overwrite the keys. */
    ow_floats writers; /* [tokens, K]: E[l] k */
    ow_floats scores;  /* pairs [tokens]: Ak and Aq */
    ow_floats reads;   /* pairs [columns], whose halves become u and o */
    ow_floats state;   /* [K, columns] */
} ow_delta_task;

/* What the backward pass needs besides. Its task has all columns. */
typedef struct ow_delta_grad_task {
    ow_delta_task chunk; /* whose state, values and scores are those kept for the chunk */

    /* For each chunk of the sequence, one below the other: S, u / beta and the scores. */
    ow_floats kept_states, kept_residuals, kept_scores;

    ow_floats state_grad;       /* [K, V] */
    ow_floats reads_grad;       /* pairs [V]: -dv and do */
    ow_floats scores_grad;      /* pairs [tokens] */
    ow_floats keys_grad;        /* pairs [K]: first of the readers, then of k and q */
    ow_floats gates_grad;       /* [tokens, K]: first of the writers, then of g */
    ow_floats through_chunk;    /* [K]: the gradient of G[l] */
    ow_floats operand, product; /* [V] and [K] rows of pairs: transposed, for products over V */

    /* Where the gradients of q and k go, as [b, T, heads, K]; NULL if they are not wanted. */
    const ow_view *key_grads[OW_PAIR];
    double *rate_grad, *bias_grad; /* the task's own sums, or NULL */
} ow_delta_grad_task;

typedef struct ow_delta_kernels {
    void (*forward)(ow_delta_task *task);
    /* The only token of a sequence, from the first state straight to the last. Meanwhile it
     * prefetches the bytes from `next` on, as many as a state has. */
    void (*step)(ow_delta_task *task, uintptr_t next);
} ow_delta_kernels;

OW_SIMD_DECLARE(ow_delta_kernels, ow_delta_forward);

typedef struct ow_delta_grad_kernels {
    void (*backward)(ow_delta_grad_task *task);
} ow_delta_grad_kernels;

OW_SIMD_DECLARE(ow_delta_grad_kernels, ow_delta_backward);

/* `step` takes float32 states with dense rows, whose sides are multiples of this. */
enum { OW_DELTA_STEP_MULTIPLE = OW_LINE_FLOATS };

/* The state of a row and head as the tensor has it: [K, V], or [V, K]. */
static inline ow_block ow_delta_stored_state(const ow_view *states, int64_t row, int64_t head) {
    return (ow_block){states->data + row * states->stride[0] + head * states->stride[1],
                      states->dtype, states->stride[2], states->stride[3]};
}

/* The arrays of a task with up to so many columns, but for its state, values, readers and scores.
 */
void ow_delta_lay_out(ow_delta_task *task, const ow_delta *op, int64_t columns, ow_arena *arena);

#endif
