#include "machine/pool.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "machine/os.h"
#include "machine/pthreads.h"

/* ---- What the process was given ---- */

typedef struct allowance {
    int asked; /* by OMP_NUM_THREADS, or 0 */
    int quota; /* in CPUs, or INT_MAX */
} allowance;

/* It is read at its first use, and again in a child. A quota of 0 means that it is not read yet. */
static _Atomic allowance known;

static bool is_forked_child;

/* The variable is a list, with a count for each level of nesting. */
static int asked_threads(void) {
    const char *text = getenv("OMP_NUM_THREADS");
    return text ? (int)ow_max(ow_min(strtol(text, NULL, 10), INT_MAX), 0) : 0;
}

static allowance get_allowance(void) {
    allowance it = known;
    if (!it.quota)
        known = it = (allowance){asked_threads(), ow_cpu_quota("")};
    return it;
}

/* The mask can change at any time, but asking for it takes as long as a small op. */
static _Thread_local struct {
    int cpus;
    double expiry;
} mask;

static int cpus_in_mask(void) {
    const double now = ow_now(), lifetime = 0.01;
    if (now >= mask.expiry) {
        mask.cpus = ow_allowed_cpus();
        mask.expiry = now + lifetime;
    }
    return mask.cpus;
}

void ow_pool_forget_mask(void) {
    mask.expiry = 0;
}

static void note_fork(void) {
    ow_pool_forget_mask();
    is_forked_child = true;
    known = (allowance){0, 0};
}

static int asked_at_load;

__attribute__((constructor)) static void watch_forks(void) {
    asked_at_load = asked_threads();
    is_forked_child = ow_was_forked(); /* before the library was loaded */
    pthread_atfork(NULL, NULL, note_fork);
}

/* ---- OpenMP ---- */

#ifdef _OPENMP

/* Then the calling thread's mask has one place, while its team has them all. */
static bool openmp_binds_threads(void) {
    return !is_forked_child && omp_get_proc_bind() != omp_proc_bind_false;
}

/* OpenMP has read the variable once, so it misses what a child has put there. */
static int openmp_threads(int asked) {
    if (omp_in_parallel())
        return 1;
    return is_forked_child && asked && asked != asked_at_load ? asked : omp_get_max_threads();
}

/* GNU OpenMP hangs in the child of a process that has used it, whoever used it. It also ends the
 * threads that a smaller team leaves out: if we kept to a quota that its other users ignore, it
 * would end and start most of them all the time. */
static bool openmp_can_serve(int pool_size) {
    if (is_forked_child)
        return false;
    const int usual = omp_get_max_threads();
    return pool_size >= usual || usual <= get_allowance().quota || openmp_binds_threads();
}

/* All of the pool joins, so that no thread is ended. */
static bool openmp_for(int pool_size, int count, void (*body)(void *, int), void *context) {
    if (!openmp_can_serve(pool_size))
        return false;
#pragma omp parallel num_threads(pool_size)
    for (int i = omp_get_thread_num(); i < count; i += omp_get_num_threads())
        body(context, i);
    return true;
}

#else

static bool openmp_binds_threads(void) {
    return false;
}

static int openmp_threads(int asked) {
    return asked ? asked : INT_MAX;
}

static bool openmp_for(int pool_size, int count, void (*body)(void *, int), void *context) {
    (void)pool_size, (void)count, (void)body, (void)context;
    return false;
}

#endif

/* ---- The pool ---- */

void ow_pool_for(int pool_size, int count, void (*body)(void *, int), void *context) {
    if (!openmp_for(pool_size, count, body, context))
        ow_pthreads_for(pool_size, count, body, context);
}

int ow_pool_fit(int threads) {
    const allowance given = get_allowance();
    if (given.asked)
        return threads;
    threads = (int)ow_min(threads, given.quota);
    return threads == 1 || openmp_binds_threads() ? threads : (int)ow_min(threads, cpus_in_mask());
}

int ow_pool_default_size(void) {
    return ow_pool_fit(openmp_threads(get_allowance().asked));
}
