/* How far a reference has come, for another thread to watch. A cancelled one leaves junk. */
#ifndef OW_CORE_PROGRESS_H
#define OW_CORE_PROGRESS_H

#include "core/args.h"

struct ow_progress {
    _Atomic int64_t done, is_cancelled;
};

enum { OW_PROGRESS_WHOLE = 1 << 30 };

#endif
