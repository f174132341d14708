/* What a declaration says about testing and timing its op. The tools and the tests link this table;
 * the library does not. */
#ifndef OW_TOOLS_TEST_DATA_H
#define OW_TOOLS_TEST_DATA_H

#include "core/op.h"

typedef struct tensor_test_data {
    /* An output may be off by this share of its largest magnitude (0: exact), and by that many
     * roundings of it to the output's dtype. */
    double tolerance;
    int roundings;
    double least_magnitude;         /* on test data, for a sum whose terms may cancel */
    bool counts_up;                 /* test data is 1, 2, 3, ... */
    double sample_low, sample_high; /* the range of test data; both 0 for the dtype's own */
    double sample_step;             /* unless 0, floats are its multiples */
    const char *sample_below;       /* a size or attribute that replaces sample_high + 1 */
    const char *groups_of;          /* it holds low-bit matrices, and this size is their k */
    const char *rows_used;          /* a call touches a row for each id, or row, of this input */
    bool exact_on_integers;         /* the tolerance is for low-bit products on floats alone */
} tensor_test_data;

/* The instruction whose peak bounds an op. */
typedef enum arithmetic_unit {
    UNIT_NONE,
    UNIT_INT8,
    UNIT_FLOAT32,
    UNIT_FLOAT /* what the float engine uses for the op's data_type */
} arithmetic_unit;

/* Lists of strings end with NULL. */
typedef struct op_test_data {
    const char *name;             /* for the reader of the table */
    const char *const *numbers;   /* what the numbers of a short problem line mean */
    const char *const *cases;     /* the benchmark's problem lines */
    const char *rows;             /* the symbol or "..." along which results are independent */
    const char *small;            /* a problem line for tests, or NULL */
    const char *case_sizes;       /* the defaults of `opwright case`, or NULL */
    const char *const *scenarios; /* each a name and the words that it stands for; or NULL */
    const char *const *variants;  /* more words that `opwright sweep` tries; or NULL */
    const char *timed;            /* the words of the cases that it times, or NULL */
    const char *data;             /* how both draw the inputs, as JSON; or NULL */
    bool finite;                  /* NaN and infinity may spread further than in the reference */
    arithmetic_unit unit;
    const tensor_test_data *tensors; /* the inputs, then the outputs */
} op_test_data;

/* Generated, in the order of ow_registry. */
extern const op_test_data all_test_data[];

const op_test_data *test_data_of(const ow_op *op);

/* All zero for an attribute. */
const tensor_test_data *tensor_test_data_of(const ow_param *param);

#endif
