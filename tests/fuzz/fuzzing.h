/* What the fuzzers share: their input as a stream of choices, and a way to fail. */
#ifndef OW_TESTS_FUZZING_H
#define OW_TESTS_FUZZING_H

#include <stdio.h>
#include <stdlib.h>

#include "base/base.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

typedef struct choices {
    const uint8_t *next, *end;
} choices;

/* From 0 to count - 1, where count is at most 256. Past the end of the input, 0. */
static inline int choose(choices *from, int count) {
    return from->next < from->end && count > 0 ? *from->next++ % count : 0;
}

#define CHOOSE_FROM(from, array) (array)[choose(from, OW_COUNT(array))]

/* Mostly small; else next to a power of two, of either sign. */
static inline int64_t choose_integer(choices *from) {
    const int kind = choose(from, 8);
    if (kind < 5)
        return choose(from, kind < 3 ? 10 : 256);
    const uint64_t power = UINT64_C(1) << choose(from, 64);
    const uint64_t near = power + (uint64_t)choose(from, 3) - 1;
    return (int64_t)(kind == 7 ? -near : near);
}

static inline void require(bool holds, const char *promise) {
    if (holds)
        return;
    fprintf(stderr, "Broken: %s. The last error was: %s\n", promise, opw_last_error());
    abort();
}

#endif
