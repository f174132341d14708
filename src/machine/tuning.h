/* What is known of each microarchitecture beyond its features and the sizes of its caches.
 *
 * Only planners read a row. They turn it into block sizes, a function pointer and a kernel name, so
 * no run loop or micro-kernel knows on which CPU it runs. */
#ifndef OW_MACHINE_TUNING_H
#define OW_MACHINE_TUNING_H

#include "machine/cpu.h"

typedef struct ow_tuning {
    const char *name;
    const char *measured_on; /* NULL for a row of guesses */

    /* A core reads memory faster as several sequential streams that lie far apart than as one. */
    bool reads_many_streams;
    /* A software prefetch for each cache line of a stream pays. A core that tracks few misses is
     * faster with one for every fourth line, which keeps its hardware prefetcher ahead. */
    bool prefetches_each_line;
    /* An elementwise pass over memory gains from prefetching straight into L1. */
    bool prefetches_into_l1;
    /* The float engine halves kc where the packed block of A would fill over half of L2. */
    bool halves_kc_for_large_a;
    /* On 64-wide panels, the int8 engine leaves a kc that fits L1 for one that fits L2 after fewer
     * rows. It suits cores whose 32 KiB of L1 hold a kc of only 256. */
    bool prefers_long_kc;
    /* MKL, which is PyTorch's float32 BLAS, is slower than the float engine even for many rows. */
    bool mkl_is_slow;
} ow_tuning;

extern const ow_tuning ow_tunings[OW_UARCH_COUNT];

static inline const ow_tuning *ow_tuning_of(const ow_cpu *cpu) {
    return &ow_tunings[cpu->uarch];
}

/* Whether the last cache is unlikely to hold so many bytes for these threads. Its size is guessed
 * from L2, since a virtual machine reports one that it shares with others. */
static inline bool ow_outgrows_caches(const ow_cpu *cpu, int64_t bytes, int threads) {
    enum { L2S_PER_THREAD = 4, LEAST_L2S = 32 };
    return bytes > cpu->l2_bytes * ow_max(L2S_PER_THREAD * (int64_t)threads, LEAST_L2S);
}

#endif
