/* Threads. An op cuts its work into tasks by shape, and workers draw tasks until none is left. */
#ifndef OW_MACHINE_PARALLEL_H
#define OW_MACHINE_PARALLEL_H

#include "machine/cpu.h"

enum { OW_MAX_THREADS = 256 };

/* The threads and memory of one run. Both kinds of memory start on a cache line. */
typedef struct ow_team {
    int threads;                    /* that the work can use */
    int pool_size;                  /* that the call may use */
    opw_parallel_for *parallel_for; /* NULL: ow_pool_for */
    void *pool;
    char *shared;  /* the bytes that plan->shared counted */
    char *scratch; /* those of plan->scratch, for each thread */
    int64_t scratch_stride;
} ow_team;

typedef struct ow_worker {
    char *scratch;
    /* Private to ow_next_task. */
    struct ow_region *region; /* NULL for a worker that is alone */
    int lane, lanes_left;
    int64_t next, end; /* the tasks of one that is alone */
} ow_worker;

typedef void ow_work(const void *job, ow_worker *worker);

/* Runs `work` on up to team->threads workers, in the calling thread's floating-point mode.
 * Each loops on ow_next_task. Workers must not wait for each other: they may run in turn. */
void ow_parallel(const ow_team *team, int64_t tasks, ow_work *work, const void *job);

/* A task that no other worker gets, or -1. A worker first gets its own share of consecutive tasks,
 * so task + 1 is the one to prefetch for; then it helps with what the others have left. */
int64_t ow_next_task(ow_worker *worker);

/* The threads of a call that asks for `requested`, where 0 is no wish. `host` is the count of the
 * framework that owns the tensors, or 0. */
int ow_thread_count(int64_t requested, int host);

/* The least work that repays waking a thread. Tests lower it, while no op runs. */
extern double ow_cycles_per_thread;

/* How many of `threads` repay their waking on work that takes one of them about `cycles`. */
static inline int ow_threads_worth(int threads, double cycles) {
    const double worth = cycles / ow_cycles_per_thread;
    return worth >= threads ? threads : worth >= 1 ? (int)worth : 1;
}

/* The same for work that reads weights or a cache from memory, and so moves little between cores.
 * A crew need not be woken, and repays much less of that. */
static inline int ow_readers_worth(const ow_cpu *cpu, int threads, double cycles) {
    const double gain = cpu->has_crew ? 4 : 1;
    return ow_threads_worth(threads, gain * cycles);
}

#endif
