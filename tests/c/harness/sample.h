/* A small call of any op, with data between guard pages, as a list for the by-name API. */
#ifndef OW_TESTS_SAMPLE_H
#define OW_TESTS_SAMPLE_H

#include "problem/instance.h"

#define FOR_EACH_OP(op)                                                                            \
    for (const ow_op *const *op##_at = ow_registry, *op; (op = *op##_at); op##_at++)

/* It points into itself, so it must not move. Argument i is parameter i; the last is `threads`. */
typedef struct sample {
    const ow_op *op;
    const char *name;
    problem parsed;
    instance made;
    opw_arg list[OW_MAX_ARGS];
    size_t count;
} sample;

/* The op's small problem with `words` after it, on one thread. False if they do not fit. */
bool sample_try(sample *it, const ow_op *op, const char *words);
void sample_open(sample *it, const ow_op *op);
void sample_close(sample *it);

static inline void sample_set_threads(sample *it, int threads) {
    it->list[it->count - 1].value.integer = threads;
}

/* NULL if absent. */
static inline buffer *sample_tensor(sample *it, int index) {
    return it->list[index].value.tensor ? &it->made.tensor[index] : NULL;
}

static inline bool sample_writes(const sample *it, int index) {
    return ow_param_is(&it->op->params[index], OPW_PARAM_OUTPUT | OPW_PARAM_IN_PLACE);
}

static inline opw_status sample_call(const sample *it) {
    return opw_call(it->name, it->list, it->count);
}

/* Of all bytes of all tensors. */
uint64_t sample_digest(const sample *it);

/* The digest after one call of a fresh sample. */
uint64_t digest_of_a_call(const ow_op *op, int threads);

/* A plan for the sample, and an exec with its workspace. */
typedef struct planned {
    opw_plan *plan;
    opw_exec exec;
} planned;

planned sample_plan(const sample *it);
void planned_destroy(planned *it);

static inline opw_status sample_run(const sample *it, const planned *with) {
    return opw_call_run(with->plan, it->list, it->count, &with->exec);
}

/* A caller's parallel_for with a fresh thread for each index. `pool` is NULL, or counts them. */
opw_parallel_for on_own_threads;

#endif
