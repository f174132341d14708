/* Each comment gives the measurement behind a choice. CONTRIBUTING.md says how to make a row. */
#include "machine/tuning.h"

const ow_tuning ow_tunings[OW_UARCH_COUNT] = {
    [OW_UARCH_GENERIC] = {"generic", NULL, .reads_many_streams = true,
                          .prefetches_each_line = true},

    /* GEMV is a third faster with many streams. */
    [OW_UARCH_ZEN3] = {"zen3", "two virtual cores of an EPYC", .reads_many_streams = true,
                       .mkl_is_slow = true},

    /* GEMV loses up to a third with a prefetch for each line. */
    [OW_UARCH_ZEN4] = {"zen4", "two virtual cores of an EPYC", .prefers_long_kc = true,
                       .mkl_is_slow = true},

    [OW_UARCH_ZEN5] = {"zen5", "two virtual cores of an EPYC", .prefetches_each_line = true,
                       .mkl_is_slow = true},

    /* Ice Lake's row, but for the older cores' fewer line fill buffers and smaller L1. */
    [OW_UARCH_SKYLAKE] = {"skylake", NULL, .reads_many_streams = true, .prefetches_into_l1 = true,
                          .halves_kc_for_large_a = true, .prefers_long_kc = true},

    /* GEMV is a quarter faster with many streams, and PReLU up to a quarter with its prefetch. */
    [OW_UARCH_ICELAKE] = {"icelake", "two virtual cores of a Xeon", .reads_many_streams = true,
                          .prefetches_each_line = true, .prefetches_into_l1 = true,
                          .halves_kc_for_large_a = true},
};
