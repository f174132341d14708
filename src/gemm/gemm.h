/* Matrix products with weights of any format:
 *
 *     out[r] = weights[g] . in[r] + bias[g]        for offsets[g] <= r < offsets[g + 1]
 *
 * A dense product is a grouped one with the single group [0, m).
 *
 *     for each group g
 *         for each block of at most mc of its rows       format->load_rows, once per worker
 *             for each nc columns of the weights         format->multiply: one task
 *
 * Tasks are numbered in that order, so a worker keeps its loaded rows for many of them, and the
 * weights of its next task follow those of the present one. Workers share nothing and never wait.
 * The loops over k and over tiles are the engines' (int8/, lowbit/, float/). */
#ifndef OW_GEMM_GEMM_H
#define OW_GEMM_GEMM_H

#include "core/plan.h"
#include "gemm/float/float.h"
#include "gemm/format.h"
#include "gemm/int8/int8.h"
#include "gemm/lowbit/lowbit.h"
#include "gemm/quantize.h"
#include "gemm/rows.h"

/* ---- The operands ---- */

struct ow_gemm {
    ow_weights weights;
    const ow_view *bias; /* [groups, n] or [n], or NULL */
    ow_rows in, out;     /* a plan reads only the layout of `in` */
    int64_t m;           /* the rows of all groups together, at most */

    /* For the formats that multiply integers. Float rows are quantized as they are loaded. */
    int64_t scale_block;           /* the elements of a row that share a scale, or 0 for all */
    const ow_view *in_scale;       /* [m], if `in` is int8 already */
    const ow_view *in_block_scale; /* [m, scale blocks], if it has those too */
    bool has_float_activations;    /* low-bit weights are widened, and the rows stay floats */
};

/* The rows [first, end). None of them lies in a group before `group`. */
typedef struct ow_row_range {
    const int64_t *offsets;
    int64_t group, first, end;
} ow_row_range;

typedef struct ow_row_block {
    int64_t group, first, rows;
} ow_row_block;

/* Takes the first block off a range that is not empty. A group is cut into the fewest blocks of at
 * most mc rows, and their heights differ by at most one. */
static inline ow_row_block ow_take_row_block(ow_row_range *range, int64_t mc) {
    while (range->offsets[range->group + 1] <= range->first)
        range->group++;
    const int64_t left = ow_min(range->offsets[range->group + 1], range->end) - range->first;
    const int64_t rows = left <= mc ? left : ow_ceil_div(left, ow_ceil_div(left, mc));
    range->first += rows;
    return (ow_row_block){range->group, range->first - rows, rows};
}

/* ---- The plan ---- */

/* One kernel of an engine, with its blocking. */
struct ow_gemm_tiling {
    const char *kernel;
    int64_t mc, nc; /* the most rows and columns of a task */
    int64_t min_nc; /* narrower tasks read the weights too slowly to be worth a better balance */
    union {
        ow_i8_tiling int8;
        ow_float_tiling floats;
        ow_lowbit_tiling lowbit;
    };
};

struct ow_gemm_plan {
    /* Given to the format's `plan`. */
    const ow_format *format;
    const ow_converter *convert;
    bool is_dense; /* there is one group, of exactly m rows */
    int pool_size;

    /* Given too, but the format may choose otherwise. */
    int threads; /* for a dense product */
    int64_t mc;

    /* Set by it. */
    ow_isa isa;
    const ow_quantizer *quantizer; /* if it quantizes */
    int64_t nr;                    /* a task starts at a multiple of this many columns */
    int64_t engine_bytes;          /* of a worker's scratch */
    int64_t a_stride;              /* unless 0, the scratch also has mc rows of so many bytes */

    /* A block takes the first tiling that has enough rows. The height of a group is data, so there
     * is usually a GEMV tiling for low blocks, whose weights stream by, and a blocked one. */
    ow_gemm_tiling tiling[2];

    /* Unless 0, the format has fixed the tasks of a dense product: so many blocks, each cut at its
     * tiling's nc. Otherwise a run narrows the tasks to balance the groups that it finds. */
    int64_t row_blocks;
};

struct ow_gemm_task {
    const ow_gemm *gemm;
    const ow_gemm_plan *plan;
    const ow_gemm_tiling *tiling;
    ow_row_block block;
    int64_t column, columns;
    char *engine_scratch, *a; /* see engine_bytes and a_stride */
};

/* The default mc, for a product with m rows. */
int64_t ow_gemm_mc(int64_t m, const ow_cpu *cpu);

/* The cycles of one thread, roughly. */
double ow_gemm_cycles(const ow_gemm *gemm);

/* Plans one of an op's products. Sets the op's ISA, and raises its scratch to what that needs. */
void ow_gemm_plan_grouped(ow_gemm_plan *plan, const ow_gemm *gemm, opw_plan *op_plan);

/* A plan without rows, for a format's `pack`, `unpack` and `dequantize`. */
void ow_gemm_plan_weights(ow_gemm_plan *plan, const ow_weights *weights, const ow_cpu *cpu);

/* ---- Running ---- */

void ow_gemm_run(const ow_gemm_plan *plan, const ow_gemm *gemm, ow_row_range range,
                 const ow_team *team);

/* All groups. The rows of [0, m) that lie outside them become zeros. */
void ow_gemm_run_groups(const ow_gemm_plan *plan, const ow_gemm *gemm, const int64_t *offsets,
                        const ow_team *team);

/* For tests: the columns of the tasks of one block of that range. */
int64_t ow_gemm_task_columns(const ow_gemm_plan *plan, const ow_gemm *gemm, ow_row_range range,
                             ow_row_block block, int threads);

/* ---- The whole `plan` and `run` of an op that is one dense product ---- */

void ow_gemm_plan_dense(opw_plan *op_plan, const ow_gemm *gemm);
void ow_gemm_run_dense(const opw_plan *op_plan, const ow_gemm *gemm, const ow_team *team);

#endif
