/* What the library asks of the operating system, beyond threads. */
#ifndef OW_MACHINE_OS_H
#define OW_MACHINE_OS_H

#include "base/base.h"

/* Seconds on a clock that never goes back. */
double ow_now(void);

/* Asks that the untouched pages of a large range be huge ones, which spares page faults and TLB
 * misses. Only a hint, which does not reach outside the range. */
void ow_advise_huge_pages(void *data, int64_t bytes);

/* Of the first core, or 0 where that is unknown. */
int64_t ow_data_cache_bytes(int level);

/* Whether this process came from a fork and has run no exec since. False where that is unknown. */
bool ow_was_forked(void);

/* The CPUs in the calling thread's affinity mask. */
int ow_allowed_cpus(void);

/* The CPUs, rounded up, whose time the cgroups of this process may use; INT_MAX without a quota.
 * `root` goes before every path, and is "" except in tests. */
int ow_cpu_quota(const char *root);

#endif
