/* The threads that run a call if its caller brings none: OpenMP's where they can serve, so that a
 * process with PyTorch has one pool, and otherwise our own. */
#ifndef OW_MACHINE_POOL_H
#define OW_MACHINE_POOL_H

#include "base/base.h"

/* Calls body(context, i) once for each i in [0, count), on up to `pool_size` threads, of which the
 * caller's is one and starts with i = 0. The calls must not wait for one that has not begun: they
 * may run in turn. */
void ow_pool_for(int pool_size, int count, void (*body)(void *, int), void *context);

/* The threads of a call for which nobody has set a count. */
int ow_pool_default_size(void);

/* Lowers a count that a library chose by itself to the calling thread's affinity mask and the
 * process's CPU quota. With OMP_NUM_THREADS the choice was the user's, and it stays. */
int ow_pool_fit(int threads);

/* Makes the calling thread look at its mask again now, and not within 10 ms. */
void ow_pool_forget_mask(void);

#endif
