/* Tensors, errors, plans and threads: what every op shares. */
#ifndef OPWRIGHT_CORE_H
#define OPWRIGHT_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define OPW_VERSION_MAJOR 0
#define OPW_VERSION_MINOR 1
#define OPW_VERSION_PATCH 0

#if defined(__GNUC__)
#define OPW_API __attribute__((visibility("default")))
#else
#define OPW_API
#endif

/* OPW_FIELD gives a narrow field 8 bytes, so that a later one never lands in old tail padding. */
#ifdef __cplusplus
#define OPW_BEGIN_DECLS extern "C" {
#define OPW_END_DECLS }
#define OPW_FIELD alignas(8)
#else
#define OPW_BEGIN_DECLS
#define OPW_END_DECLS
#define OPW_FIELD _Alignas(8)
#endif

OPW_BEGIN_DECLS

/* The version of the library that is loaded, as "major.minor.patch". */
OPW_API const char *opw_version(void);

/* ---- Errors ---- */

typedef enum opw_status {
    OPW_OK = 0,
    OPW_ERROR_ARGUMENT = 1,      /* a bad shape, value, attribute, plan or workspace */
    OPW_ERROR_TYPE = 2,          /* a bad dtype, or a missing or unknown argument */
    OPW_ERROR_DEVICE = 3,        /* a device that the op, the plan or this build cannot use */
    OPW_ERROR_OUT_OF_MEMORY = 4, /* an allocation failed */
    OPW_ERROR_ENVIRONMENT = 5,   /* a bad OPWRIGHT_* variable */
    OPW_ERROR_CUDA = 6 /* a call to CUDA or cuBLAS failed; outputs may be partly written */
} opw_status;

/* Why this thread's last failing call failed. Valid until its next failing call. */
OPW_API const char *opw_last_error(void);

/* ---- Tensors ---- */

#define OPW_MAX_RANK 8

/* On a little-endian machine these are the four bytes of DLPack's {code, bits, lanes}. */
typedef uint32_t opw_dtype;
enum {
    OPW_DTYPE_AUTO = 0, /* for a dtype attribute: that of the output tensor, else the default */
    OPW_INT8 = 0x10800,
    OPW_INT32 = 0x12000,
    OPW_INT64 = 0x14000,
    OPW_UINT8 = 0x10801,
    OPW_FLOAT16 = 0x11002,
    OPW_FLOAT32 = 0x12002,
    OPW_FLOAT64 = 0x14002,
    OPW_BFLOAT16 = 0x11004
};

/* Bytes per element. */
static inline size_t opw_dtype_size(opw_dtype dtype) {
    return (dtype >> 8 & 0xff) / 8;
}

/* NumPy's name for one of the dtypes above, else NULL. */
OPW_API const char *opw_dtype_name(opw_dtype dtype);

enum { OPW_DEVICE_CPU = 1, OPW_DEVICE_CUDA = 2 };

typedef struct opw_device {
    int32_t device_type; /* DLPack's DLDeviceType */
    int32_t device_id;
} opw_device;

/* A view of the caller's memory, laid out as DLPack's DLTensor. The CPU asks for no alignment, and
 * CUDA for that of an element. */
typedef struct opw_tensor {
    void *data;
    opw_device device;
    int32_t ndim;
    opw_dtype dtype;
    const int64_t *shape;
    const int64_t *strides; /* in elements, of any sign; NULL means dense and row-major */
    uint64_t byte_offset;   /* from `data` to the first element */
} opw_tensor;

/* A dense row-major CPU tensor. It points to `shape` and does not copy it. */
static inline opw_tensor opw_dense_tensor(void *data, opw_dtype dtype, int32_t ndim,
                                          const int64_t *shape) {
    opw_tensor tensor = {data, {OPW_DEVICE_CPU, 0}, ndim, dtype, shape, NULL, 0};
    return tensor;
}

/* What shape inference says of one output. */
typedef struct opw_shape {
    opw_dtype dtype; /* 0 for the gradient of an absent input */
    int32_t ndim;
    int64_t dims[OPW_MAX_RANK];
} opw_shape;

/* ---- Plans ---- */

/* Checked arguments with their kernel and tiling. Immutable: threads may share one. */
typedef struct opw_plan opw_plan;

/* Bytes of scratch memory that a run needs. Any alignment will do. */
OPW_API size_t opw_plan_workspace_size(const opw_plan *plan);

/* The kernel's name, which ends in its ISA or in "cuda". Valid as long as the plan. */
OPW_API const char *opw_plan_kernel(const opw_plan *plan);

/* Writes the tiling as text for people, as snprintf would, and returns its full length. */
OPW_API size_t opw_plan_tiling(const opw_plan *plan, char *text, size_t size);

/* Accepts NULL. */
OPW_API void opw_plan_destroy(opw_plan *plan);

/* Recorded calls; see program.h. */
typedef struct opw_program opw_program;

/* Calls body(context, i) once for each i in [0, count), in any order and on any threads, and
 * returns when all have returned. */
typedef void opw_parallel_for(void *pool, int count, void (*body)(void *context, int index),
                              void *context);

/* The resources of one run. */
typedef struct opw_exec {
    size_t size;
    void *workspace; /* on the tensors' device, for one run at a time; any content will do */
    size_t workspace_size;
    int64_t threads;                /* 0: as planned. More are used if the workspace has room */
    opw_parallel_for *parallel_for; /* NULL: the library's threads */
    void *pool;                     /* handed to parallel_for */
    void *stream;                   /* a cudaStream_t; NULL on the CPU */
} opw_exec;

static inline opw_exec opw_exec_defaults(void) {
    opw_exec exec = {sizeof exec, NULL, 0, 0, NULL, NULL, NULL};
    return exec;
}

/* ---- The machine ---- */

/* The thread count of calls that give none. 0 unsets it, which restores the default. */
OPW_API opw_status opw_set_num_threads(int threads);

/* The thread count that a call from this thread would get if it gave none. */
OPW_API int opw_get_num_threads(void);

/* The best ISA tier in use. NULL, with an error, if OPWRIGHT_MAX_ISA names no tier. */
OPW_API const char *opw_isa(void);

/* The device's own name for itself. NULL, with an error, if this build cannot run ops on it. */
OPW_API const char *opw_device_name(opw_device device);

/* Waits for a CUDA stream. A run there returns before the values in its tensors are checked, so
 * this is what reports a refused one, unless a later run on the stream already has. */
OPW_API opw_status opw_synchronize(opw_device device, void *stream);

OPW_END_DECLS

#endif
