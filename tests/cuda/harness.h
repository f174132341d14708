/* The differential harness on CUDA. One program serves a GPU and the host shim, and needs no test
 * framework, since a machine with a GPU may have nothing to install one from.
 *
 * Each problem runs four times, on a workspace and outputs that hold junk:
 *     twice with its tensors at the start of their memory, which must give the same bits;
 *     at the end of their memory, planned for an sm_80 with two multiprocessors;
 *     one element from the start, where no wide access is aligned.
 * The shim runs its threads in another order each time. Results must match the reference, and no
 * other byte may change. The variables of differential.h choose the seed and the cases. */
#ifndef OW_TESTS_CUDA_HARNESS_H
#define OW_TESTS_CUDA_HARNESS_H

#include <cuda_runtime_api.h>

#include "draws/ops.h"

typedef enum standard {
    AS_DECLARED, /* the op's tolerances */
    CPU_BITS     /* and every byte as the CPU's kernels leave it, those of NaN too */
} standard;

/* Only for ops that declare `cuda`. Inputs that are drawn as packed stay plain. */
void check_drawn(const char *op, draw_sizes *draw, int cases, standard held_to);

/* One problem line, as docs/bench.md describes them. */
void check_line(const char *line, standard held_to);

/* The same, with an output in the memory of the input that it may alias. */
void check_line_in_place(const char *line);

/* The line has bad values. The CPU and the GPU must both refuse it, the GPU with `words` in its
 * message, and nothing may change. */
void check_refused(const char *line, const char *words);

/* Reports the call that was running, and ends the program. */
OW_PRINTF(1, 2) _Noreturn void fail_test(const char *format, ...);

#define EXPECT(condition)                                                                          \
    ((condition) ? (void)0 : fail_test("%s:%d: expected %s", __FILE__, __LINE__, #condition))
#define EXPECT_OK(call) expect_status(call, OPW_OK, "", __FILE__, __LINE__)
#define EXPECT_REFUSED(call, status, words) expect_status(call, status, words, __FILE__, __LINE__)
void expect_status(opw_status got, opw_status want, const char *words, const char *file, int line);

#endif
