/* Judging a result by the op's reference. */
#ifndef OW_TOOLS_VERIFY_H
#define OW_TOOLS_VERIFY_H

#include "problem/instance.h"

typedef struct verdict {
    bool is_integer; /* outputs with `exact_on_integers` had to be exact */
    int64_t mismatches;
    int64_t rows_checked, rows; /* equal if everything was checked */
    char first[256];            /* the first mismatch, in words */
} verdict;

/* `ran` has been through its op exactly once. If the reference would take more than `budget`
 * operations and the op declares `rows`, a sample of those is checked: the first, the last and some
 * at random. Otherwise inputs and the gaps between output elements must be unchanged too. */
opw_status verify(verdict *result, const instance *ran, double budget);

#endif
