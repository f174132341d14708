/* A problem with memory and seeded data. */
#ifndef OW_TOOLS_INSTANCE_H
#define OW_TOOLS_INSTANCE_H

#include "problem/problem.h"
#include "problem/random.h"

/* Where memory and values come from. */
typedef struct recipe {
    uint64_t seed;
    char *(*allocate)(size_t bytes); /* NULL when there is none */
    void (*release)(char *memory, size_t bytes);
    /* Fills `count` elements: all that a tensor spans, the gaps between its elements too. */
    void (*fill)(char *memory, int64_t count, opw_dtype dtype, const ow_param *param, rng *source);
} recipe;

/* Huge pages, and uniform values over each parameter's `sample` range. */
recipe recipe_default(uint64_t seed);

typedef struct buffer {
    tensor_spec spec;
    opw_tensor tensor; /* its `data` is the start of `bytes` bytes */
    size_t bytes;
} buffer;

/* It points into itself, so it must not move. */
typedef struct instance {
    const problem *source;
    recipe made_with;
    ow_args args;
    buffer tensor[OW_MAX_TENSORS];
} instance;

/* Checks, without allocating, that it fits in memory and that no output overlaps itself. */
opw_status instance_check(const problem *source);

/* Equal problems and recipes give equal bytes, outputs included. With `for_reference`, an input
 * that need not be packed stays plain. Destroy the instance even if this fails. */
opw_status instance_create(instance *self, const problem *source, const recipe *how,
                           bool for_reference);
void instance_destroy(instance *self);

#endif
