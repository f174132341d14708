/* One parallel region for many ops. The first thread to arrive leads: it runs the ops in order, and
 * offers their workers to the others. It works too, and waits only for workers that were taken, so
 * a thread that is late, or descheduled between two ops, holds nobody up. */
#ifndef OW_MACHINE_CREW_H
#define OW_MACHINE_CREW_H

#include "machine/parallel.h"

typedef struct ow_crew ow_crew;

/* Calls `lead` once, on one of the team's threads. */
void ow_crew_run(const ow_team *team, void (*lead)(void *context, ow_crew *crew), void *context);

/* The leader's parallel_for, whose pool is the crew. */
opw_parallel_for ow_crew_for;

/* Memory of which worker i < `workers` will read `share` bytes, from start + i * share on. */
typedef struct ow_shares {
    uintptr_t start;
    int64_t share;
    int workers;
} ow_shares;

/* From now on, a thread that has finished its worker prefetches its share while it waits. */
void ow_crew_expect(ow_crew *crew, ow_shares next);

#endif
