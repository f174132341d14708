#include "machine/pool.h"

#include <pthread.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "machine/os.h"

#ifdef _OPENMP

/* GNU OpenMP hangs in the child of a process that has used it, whoever used it. */
static bool is_forked_child;

static void note_fork(void) {
    is_forked_child = true;
}

__attribute__((constructor)) static void watch_forks(void) {
    is_forked_child = ow_was_forked(); /* before the library was loaded */
    pthread_atfork(NULL, NULL, note_fork);
}

static bool openmp_is_usable(void) {
    return !is_forked_child;
}

static int openmp_threads(void) {
    return omp_in_parallel() ? 1 : omp_get_max_threads();
}

/* GNU OpenMP ends the threads that a smaller team leaves out, so all of the pool joins. */
static void openmp_for(int pool_size, int count, void (*body)(void *, int), void *context) {
#pragma omp parallel num_threads(pool_size)
    for (int i = omp_get_thread_num(); i < count; i += omp_get_num_threads())
        body(context, i);
}

#else

static bool openmp_is_usable(void) {
    return false;
}

static int openmp_threads(void) {
    return 1;
}

static void openmp_for(int pool_size, int count, void (*body)(void *, int), void *context) {
    (void)pool_size;
    for (int i = 0; i < count; i++)
        body(context, i);
}

#endif

void ow_pool_for(int pool_size, int count, void (*body)(void *, int), void *context) {
    if (openmp_is_usable())
        openmp_for(pool_size, count, body, context);
    else
        for (int i = 0; i < count; i++)
            body(context, i);
}

int ow_pool_default_size(void) {
    return openmp_threads();
}

bool ow_pool_has_threads(void) {
    return openmp_is_usable();
}
