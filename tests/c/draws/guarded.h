/* Memory between two pages that fault, and data that looks for trouble. */
#ifndef OW_TESTS_GUARDED_H
#define OW_TESTS_GUARDED_H

#include "problem/instance.h"

typedef enum placement { AT_THE_END, AT_THE_START, MISALIGNED, PLACEMENTS } placement;

typedef enum flavour {
    ORDINARY,       /* the declared ranges; integers over all of theirs */
    SPECIAL_VALUES, /* with some zeros, subnormals, infinities and NaN, and extreme int8 */
    ANY_MAGNITUDE   /* each tensor at a random power of two, to overflow and underflow */
} flavour;

/* One such recipe is in use at a time. */
recipe recipe_guarded(uint64_t seed, placement where, flavour values);

#endif
