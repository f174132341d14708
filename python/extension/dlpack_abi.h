/* The part of DLPack 1.x that the extension uses. Its DLTensor is our opw_tensor. */
#ifndef OW_PYTHON_DLPACK_ABI_H
#define OW_PYTHON_DLPACK_ABI_H

#include <opwright/core.h>

typedef struct dl_version {
    uint32_t major, minor;
} dl_version;

/* In a capsule named "dltensor_versioned". One named "dltensor" starts with the tensor. */
typedef struct dl_versioned {
    dl_version version;
    void *context;
    void (*deleter)(struct dl_versioned *self);
    uint64_t flags;
    opw_tensor tensor;
} dl_versioned;

enum { DL_READ_ONLY = 1 << 0, DL_IS_COPY = 1 << 1 };

/* In the capsule "dlpack_exchange_api" of a tensor class. */
typedef struct dl_exchange {
    dl_version version;
    const struct dl_exchange *older;
    void *unused[3];
    /* May be NULL. Returns 0, or -1 with a Python error. The tensor borrows from the object. */
    int (*borrow)(void *object, opw_tensor *tensor);
} dl_exchange;

#endif
