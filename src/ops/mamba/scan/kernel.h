/* The chunked scan. docs/mamba.md gives its mathematics.
 *
 * A worker takes a block of heads of one group through a sequence, chunk by chunk. A chunk's *rows*
 * are its tokens times the ranks, with the rank running fastest. */
#ifndef OW_OPS_MAMBA_SCAN_KERNEL_H
#define OW_OPS_MAMBA_SCAN_KERNEL_H

#include "gemm/float/small.h"
#include "ops/mamba/scan/call.h"

enum { OW_MOST_HEADS = 16 };

typedef struct ow_scan_tiling {
    int64_t chunk;         /* tokens */
    int64_t heads, blocks; /* at most so many heads in each of a group's blocks */
    int64_t parts;  /* of the sequences; backward, each has its own sums for the parameters */
    int64_t width;  /* of a task's P */
    int64_t slices; /* forward: of P; backward: of each span's segments */
    /* Backward. */
    int64_t segments; /* of a span's chunks, each with its own sums for the parameters */
    int64_t sums_per_head;
    int64_t bundles; /* of a group's heads, which fix the order of sums; blocks, or more heads */
    int64_t partials_at, partial_rows, partial_stride;
    int64_t waiting_at; /* see ow_scan_waiting */
} ow_scan_tiling;

/* What a worker keeps for each of its heads. */
typedef struct ow_scan_head {
    int64_t index;
    ow_floats parameter[OW_PARAMETERS];
    ow_floats state;          /* forward: M transposed; backward: the gradient of M */
    ow_floats turns;          /* theta / (2 pi); backward: a row for the start of each chunk */
    ow_floats last_k, last_v; /* backward: their gradients */
    /* Backward. */
    ow_floats states;              /* M at the start of each of the task's chunks */
    ow_floats dtheta;              /* summed over the later tokens */
    float *dfactor, *dgamma, *ddt; /* of each token, until the span is done */
    double *sums;                  /* of each segment */
} ow_scan_head;

/* A chunk's numbers, for each token and then for each row. */
typedef struct ow_chunk_numbers {
    float *raw_dt, *dt, *trap;
    float *a, *factor, *gamma;
    float *up_to, *after;              /* sums of a */
    float *step, *from_start, *to_end; /* the exponentials of these three */
    float *carried;                    /* to_end * factor: a row's weight in the next state */
    float *decay;                      /* of the whole chunk, once for each row of a state */
    /* Backward. */
    float *da, *dfactor, *dgamma, *dfrom_start, *dto_end;
} ow_chunk_numbers;

typedef struct ow_scan_work {
    const ow_scan *scan;
    const ow_scan_tiling *tiling;
    char *shared;

    /* The task. */
    int64_t group, block, slice;
    int head_count;
    ow_scan_head head[OW_MOST_HEADS];

    /* The chunk. Capitals are as loaded; small letters are a head's, and may be the same. */
    ow_scan_span span;
    int64_t first, tokens, rows;
    ow_chunk_numbers number;
    ow_floats Q, K, V, Z, q, k, v;
    ow_floats rates, cos, sin;
    ow_floats transposed, scores, weighted, y, scaled;
    ow_prefetch_queue ahead;

    /* Backward. */
    int64_t first_chunk, end_chunk; /* of the span, that are the task's */
    int64_t segment;
    ow_floats dQ, dK, dq, dk, dv, dy, dout, dZ, dtheta;
    ow_floats dscores, dscores_sum, terms;
    ow_floats dparameter[OW_PARAMETERS]; /* of this chunk */
} ow_scan_work;

typedef enum ow_pass { OW_STEP, OW_FORWARD, OW_BACKWARD } ow_pass;

/* Needs `scan` and `tiling`. Returns the bytes; `scratch` may be NULL. */
int64_t ow_scan_lay_out(ow_scan_work *work, ow_pass pass, char *scratch);

/* The size of a head's parameter. One number for the head is repeated along a row. */
int64_t ow_parameter_rows(const ow_scan *scan, ow_role role);
int64_t ow_parameter_columns(const ow_scan *scan, ow_role role);

/* Places them one after the other. Returns the floats that they take. */
int64_t ow_lay_out_parameters(ow_floats *parameter, const ow_scan *scan, ow_arena *arena);

/* Whether each head is a block of its own, though it is summed in a larger bundle. */
static inline bool ow_scan_is_spread(const ow_scan_tiling *tiling) {
    return tiling->blocks > tiling->bundles;
}

/* A block's shares of the gradients, for the chunk of `work`. Only spread heads of Mamba-2 leave
 * `dscores`, since a bundle multiplies their sum. */
typedef struct ow_scan_partial {
    ow_floats dQ, dK, dscores;
} ow_scan_partial;

ow_scan_partial ow_scan_partial_of(const ow_scan_work *work, int64_t block);

/* Mamba-3's gradients of the angles and trapezoids run along a whole span. If several tasks share
 * it, a head's terms wait here until all are done. */
typedef struct ow_scan_waiting {
    float *dfactor, *dgamma, *dfactor_before;
    ow_floats dtheta;
} ow_scan_waiting;

static inline bool ow_scan_waits(const ow_scan *scan, const ow_scan_tiling *tiling) {
    return scan->is_mamba3 && tiling->slices > 1;
}

int64_t ow_scan_waiting_bytes(const ow_scan *scan);

/* From the start of the work's span on. */
ow_scan_waiting ow_scan_waiting_of(const ow_scan_work *work, int64_t head);

typedef struct ow_scan_pass {
    /* Takes the task's heads through sequences [first, end). */
    void (*sequences)(ow_scan_work *work, int64_t first, int64_t end);
    /* Backward: adds up the blocks' shares for the chunks that start in tokens [first, end) of row
     * b. */
    void (*gather)(ow_scan_work *work, int64_t b, int64_t first, int64_t end);
    /* Backward: finishes what waits for the work's first head. */
    void (*finish)(ow_scan_work *work, int64_t sequence);
} ow_scan_pass;

OW_SIMD_DECLARE(ow_scan_pass, ow_scan_forward);
OW_SIMD_DECLARE(ow_scan_pass, ow_scan_backward);

#endif
