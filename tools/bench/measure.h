/* Checking and timing one problem. */
#ifndef OW_TOOLS_MEASURE_H
#define OW_TOOLS_MEASURE_H

#include "problem/verify.h"

typedef struct measurement {
    char call[4096], kernel[64], tiling[256];
    int threads;
    size_t workspace;
    double operations, bytes;
    bool is_cold;         /* the large tensors came from memory in each call */
    bool is_memory_bound; /* by the ceiling */
    double seconds;       /* of one call */
    double share;         /* the ceiling's time over ours */
    verdict check;
} measurement;

opw_status measure(measurement *result, const problem *source, uint64_t seed);

#endif
