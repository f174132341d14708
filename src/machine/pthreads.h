/* Our own pool, for where OpenMP's cannot serve. Its threads start when a call first wants them,
 * and stay until the library is unloaded. */
#ifndef OW_MACHINE_PTHREADS_H
#define OW_MACHINE_PTHREADS_H

#include "base/base.h"

/* As ow_pool_for. Concurrent callers get different threads. What no thread can be had for, the
 * caller does itself. */
void ow_pthreads_for(int pool_size, int count, void (*body)(void *, int), void *context);

#endif
