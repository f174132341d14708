#include "gemm/float/small.h"

#include "gemm/split.h"
#include "simd/simd.h"

#define multiply_add vf_accumulate
#include "gemm/float/tiles/step.h"

enum { STEPS_IN_A_SHARE = OW_SMALL_MACS_PER_ISSUE / (MR * NR) };

/* Tiles of one height, below each other. */
typedef struct stack {
    const ow_small_product *product;
    ow_prefetch_queue *ahead;
    int64_t row, end, column, columns;
} stack;

/* What a tile is specialised for. */
typedef struct form {
    int rows, vectors;
    bool a_is_transposed;
} form;

OW_INLINE void run_tile(form f, const stack *s, int64_t row, int64_t first, int64_t end) {
    const ow_small_product *p = s->product;
    const int64_t stride = p->a.stride * OW_WORD, corner = row * p->sums.stride + s->column;
    tile_operands at = {
        .a_stride = f.a_is_transposed ? OW_WORD : stride,
        .a_step = f.a_is_transposed ? stride : OW_WORD,
        .b = (const char *)(ow_floats_row(p->b, first) + s->column),
        .b_step = p->b.stride * OW_WORD,
    };
    at.a = (const char *)p->a.data + row * at.a_stride + first * at.a_step;
    vf sum[MR][TILE_VECTORS];
    load_sums(sum, f.rows, f.vectors, p->start ? p->start + corner : NULL, p->sums.stride);
    if (p->factors) {
        OW_UNROLL
        for (int i = 0; i < f.rows * f.vectors; i++)
            sum[i / f.vectors][i % f.vectors] *= p->factors[row + i / f.vectors];
    }
    for (; first < end; first += STEPS_IN_A_SHARE) {
        ow_prefetch_queue_issue(s->ahead);
        tile_steps(sum, f.rows, f.vectors, &at, ow_min(end - first, STEPS_IN_A_SHARE));
    }
    store_sums(sum, f.rows, f.vectors, p->sums.data + corner, p->sums.stride);
}

OW_INLINE void run_stack(form f, const stack *s) {
    const ow_small_product *p = s->product;
    const uint32_t block = (uint32_t)p->block; /* a short division is quicker */
    for (uint32_t row = (uint32_t)s->row; row < s->end; row += (uint32_t)f.rows) {
        int64_t first = 0, end = p->depth;
        if (p->triangle == OW_UPPER_A)
            first = row - row % block;
        else if (p->triangle == OW_LOWER_A)
            end = ow_min(end, (row + (uint32_t)f.rows + block - 1) / block * block);
        run_tile(f, s, row, first, end);
    }
}

OW_INLINE void run_with_shape(const stack *s, int rows, int vectors) {
    if (s->product->a_is_transposed)
        run_stack((form){rows, vectors, true}, s);
    else
        run_stack((form){rows, vectors, false}, s);
}

OW_INLINE void run_with_rows(const stack *s, int rows) {
    if (s->columns > (TILE_VECTORS - 1) * VF_LANES)
        run_with_shape(s, rows, TILE_VECTORS);
    else if (s->columns <= VF_LANES || TILE_VECTORS == 2)
        run_with_shape(s, rows, 1);
    else if (s->columns <= 2 * VF_LANES)
        run_with_shape(s, rows, 2);
    else
        run_with_shape(s, rows, TILE_VECTORS - 1);
}

static __attribute__((noinline)) void run(const stack *s, int rows) {
    switch (rows) {
    case 1: run_with_rows(s, 1); break;
    case 2: run_with_rows(s, 2); break;
    case 3: run_with_rows(s, 3); break;
    case 4: run_with_rows(s, 4); break;
    case 5: run_with_rows(s, 5); break;
    default: run_with_rows(s, 6); break;
    }
}

/* Each tile goes only as far right as the diagonal. */
static void run_stairs(stack s) {
    const ow_small_product *p = s.product;
    s.end = s.column - s.column % p->block;
    const row_split split = split_rows(ow_max(p->rows - s.end, 1), MR);
    for (int t = 0; s.end < p->rows; t++) {
        s.row = s.end;
        s.end += height_of(split, t);
        s.columns = ow_min(p->columns, ow_round_up(s.end, p->block)) - s.column;
        run(&s, height_of(split, t));
    }
}

static void multiply(const ow_small_product *p, ow_prefetch_queue *ahead) {
    if (p->rows == 0)
        return;
    const row_split split = split_rows(p->rows, MR);
    const int64_t middle = split.taller * (split.height + 1);
    for (int64_t column = 0, left = p->columns; left > 0; column += NR, left -= NR) {
        if (p->triangle == OW_LOWER_SUMS) {
            run_stairs((stack){p, ahead, .column = column});
            continue;
        }
        if (split.taller)
            run(&(stack){p, ahead, 0, middle, column, left}, split.height + 1);
        run(&(stack){p, ahead, middle, p->rows, column, left}, split.height);
    }
}

const ow_small_multiplier OW_SIMD_NAME(ow_float_small) = {multiply};
