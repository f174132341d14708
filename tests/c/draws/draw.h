/* Drawing the cases of a differential test, on any device. */
#ifndef OW_TESTS_DRAW_H
#define OW_TESTS_DRAW_H

#include "draws/guarded.h"

/* ---- Words ---- */

bool one_in(int count, rng *source);

/* Appends " words" half of the time, and returns whether it did. */
bool maybe(ow_text *line, const char *words, rng *source);

/* In [0, most], favouring the sizes next to a vector's or a tile's edge. */
int draw_size(rng *source, int most);

/* Appends "{values}", one by one or all at once. */
void add_value(ow_text *line, int64_t value, int index, int count);
void add_values(ow_text *line, const int *values, int count);

/* Appends " name=DTYPE[count]{values}", as int32 or int64. */
void add_indices(ow_text *line, const char *name, const int *values, int count, rng *source);

/* Appends a `cu_seqlens` that cuts up so many tokens. Returns the number of sequences. */
int add_cu_seqlens(ow_text *line, int tokens, rng *source);

/* ---- Problems ---- */

/* Appends what follows the op's name in a problem line. */
typedef void draw_sizes(ow_text *line, rng *source);

/* Adds dtypes, optional tensors and strides to what `draw` gives. */
opw_status draw_problem(problem *drawn, const ow_op *op, draw_sizes *draw, int number, rng source);

/* ---- Cases: for (test_case it = first_case("prelu", 100); next_case(&it);) ---- */

typedef struct test_case {
    const ow_op *op;
    uint64_t seed;
    int number, end;
    rng source; /* for the problem */
    uint64_t data_seed;
    flavour values;
    char replay[128]; /* the variables that run this case alone */
} test_case;

test_case first_case(const char *op, int cases);
bool next_case(test_case *it);

#endif
