/* Weights, and the table row that says how to handle those of one format.
 *
 * A new format is one more ow_format, in a file of formats/. The task loop (gemm.h) and the ops
 * above it reach weights through that row alone, so linear layers and experts both get it. */
#ifndef OW_GEMM_FORMAT_H
#define OW_GEMM_FORMAT_H

#include "base/text.h"
#include "core/shapes.h"
#include "machine/cpu.h"
#include "machine/parallel.h"
#include "simd/blocks.h"

typedef struct ow_format ow_format;
typedef struct ow_gemm ow_gemm;
typedef struct ow_gemm_plan ow_gemm_plan;
typedef struct ow_gemm_task ow_gemm_task;
typedef struct ow_gemm_tiling ow_gemm_tiling;

/* A matrix [n, k] for each group, as a linear layer holds it. Strides are in bytes. */
typedef struct ow_weights {
    const ow_format *format;
    char *data;
    opw_dtype dtype;
    int64_t groups, n, k;
    int64_t group_stride;
    int64_t n_stride, k_stride; /* packed int8: 0. Low-bit: the bytes per channel, and 1 */
    const ow_view *scale;       /* [groups, n] or [n], if the format has a scale per channel */
} ow_weights;

struct ow_format {
    /* ---- Products ---- */

    /* Fills in the plan, as ow_gemm_plan says. It reads layouts, and no data. */
    void (*plan)(ow_gemm_plan *plan, const ow_gemm *gemm, const ow_cpu *cpu);
    void (*describe)(const ow_gemm_tiling *tiling, ow_text *text);

    /* Brings the task's rows into the worker's scratch, in the form that the micro-kernels read. */
    void (*load_rows)(const ow_gemm_task *task);

    /* Multiplies the loaded rows by the task's columns over all of k, and stores the results. */
    void (*multiply)(const ow_gemm_task *task);

    /* int8 formats only: weights[j : j + channels, k : k + depth] of the first group as f32,
     * transposed, for the gradient of the input. `buffer` is as for an ow_float_fetch. Low-bit
     * weights have a transposed format instead, which serves experts too. */
    ow_block (*dequantize)(const ow_gemm_plan *plan, const ow_weights *weights, int64_t k,
                           int64_t depth, int64_t j, int64_t channels, char *buffer);

    /* ---- Packed int8 only, whose matrix is a uint8 vector that starts with a header. Low-bit
     * matrices are made of several tensors, by lowbit/pack.h and lowbit/header.h. ---- */

    int64_t header_bytes;

    /* The length of that vector. */
    ow_dim (*bytes)(ow_shapes *shapes, ow_dim n, ow_dim k, const ow_cpu *cpu);

    /* Gives the matrix's shape. Fails unless the vector is whole and was made for this CPU. */
    opw_status (*read_header)(const ow_view *packed, int64_t *n, int64_t *k, const char *op,
                              const char *name);

    /* Between the first group of plain weights and such a vector. */
    void (*pack)(const ow_gemm_plan *plan, char *packed, const ow_weights *plain,
                 const ow_team *team);
    void (*unpack)(const ow_gemm_plan *plan, const char *packed, const ow_weights *plain,
                   const ow_team *team);
};

extern const ow_format ow_format_float;       /* f32, bf16 or f16, at any strides */
extern const ow_format ow_format_int8;        /* at any strides, with a scale per channel */
extern const ow_format ow_format_packed_int8; /* the same in the int8 engine's panels */
extern const ow_format ow_format_lowbit;      /* see lowbit/matrix.h */
extern const ow_format ow_format_lowbit_transposed;

/* A float or int8 tensor [groups, n, k] or [n, k]. */
static inline ow_weights ow_plain_weights(const ow_view *view) {
    const int n_axis = view->rank - 2, k_axis = view->rank - 1;
    return (ow_weights){
        .format = view->dtype == OPW_INT8 ? &ow_format_int8 : &ow_format_float,
        .data = view->data,
        .dtype = view->dtype,
        .groups = n_axis ? view->shape[0] : 1,
        .n = view->shape[n_axis],
        .k = view->shape[k_axis],
        .group_stride = n_axis ? view->stride[0] : 0,
        .n_stride = view->stride[n_axis],
        .k_stride = view->stride[k_axis],
    };
}

/* A uint8 tensor [groups, bytes] or [bytes], whose headers an op's `check` compares with n, k. */
static inline ow_weights ow_packed_weights(const ow_format *format, const ow_view *view, int64_t n,
                                           int64_t k) {
    const int64_t groups = view->rank == 2 ? view->shape[0] : 1;
    return (ow_weights){
        format, view->data, OPW_UINT8, groups, n, k, .group_stride = view->stride[0]};
}

/* A uint8 tensor [groups, n, .] or [n, .] of low-bit matrices, whose headers an op's `check`
 * compares with n and k. */
static inline ow_weights ow_lowbit_weights(const ow_view *view, int64_t k) {
    ow_weights weights = ow_plain_weights(view);
    weights.format = &ow_format_lowbit;
    weights.k = k;
    return weights;
}

/* Their transposes, for the gradient of the input. */
static inline ow_weights ow_lowbit_weights_transposed(const ow_view *view, int64_t k) {
    ow_weights weights = ow_plain_weights(view);
    weights.format = &ow_format_lowbit_transposed;
    weights.k = weights.n;
    weights.n = k;
    return weights;
}

/* For plain weights. */
static inline ow_weights ow_weights_transposed(ow_weights weights) {
    const ow_weights given = weights;
    weights.n = given.k;
    weights.k = given.n;
    weights.n_stride = given.k_stride;
    weights.k_stride = given.n_stride;
    return weights;
}

static inline char *ow_weights_of_group(const ow_weights *weights, int64_t group) {
    return weights->data + group * weights->group_stride;
}

#endif
