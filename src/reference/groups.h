/* Low-bit weights in scale groups, for the references of all ops that have them. The packed layout
 * is stated here apart from the kernels' code. */
#ifndef OW_REFERENCE_GROUPS_H
#define OW_REFERENCE_GROUPS_H

#include "base/element.h"
#include "reference/dense.h"

enum { OW_REFERENCE_U4, OW_REFERENCE_U8, OW_REFERENCE_E4M3 };

typedef struct ow_reference_header {
    char magic[8];
    int64_t n, k, group_size;
    int8_t table[16];
    uint8_t kind, scale_type, has_zero, has_table, has_channel_scale, has_order;
    char unused[10];
} ow_reference_header;

typedef struct ow_reference_groups {
    ow_reference_header header;
    opw_dtype scale_dtype; /* uint8 for E4M3 */
    int64_t groups;
    char *channel_scales, *order, *panels;
} ow_reference_groups;

/* Matrix e of a checked tensor [E, n, .] with n > 0, or the one of [n, .]. */
ow_reference_groups ow_reference_groups_of(const ow_view *packed, int64_t e);

/* Where the scale group g of channel j lies. */
typedef struct ow_reference_group {
    char *scale, *zero;
    uint8_t *codes;
    int kind;
    int64_t first, size; /* its columns of the codes */
} ow_reference_group;

ow_reference_group ow_reference_group_of(const ow_reference_groups *matrix, int64_t j, int64_t g);

/* Code i of a group. The bits that are set must have been zero. */
int ow_reference_code(const ow_reference_group *group, int64_t i);
void ow_reference_set_code(const ow_reference_group *group, int64_t i, int code);

/* These have defaults, where a matrix lacks them. */
int ow_reference_zero(const ow_reference_groups *matrix, const ow_reference_group *group);
double ow_reference_channel_scale(const ow_reference_groups *matrix, int64_t j);
int64_t ow_reference_input(const ow_reference_groups *matrix, int64_t c);

/* w[j, 0 : k], exact or with each product rounded to f32. `scratch` has 2k doubles. */
void ow_reference_dequantize(double *w, const ow_reference_groups *matrix, int64_t j, bool rounds,
                             double *scratch);

/* ---- Products, on arrays of doubles that serve many calls ---- */

typedef struct ow_group_layer {
    const ow_dense *dense;
    const ow_view *packed, *biases; /* [E, n, .] and [E, n], or without E; `biases` may be NULL */
    int64_t n, k;
    double *codes, *a_scales;
} ow_group_layer;

/* The scratch that ow_dense_open must give a layer. */
static inline int64_t ow_group_layer_scratch(int64_t k) {
    return ow_max(OW_DENSE_PRODUCTS, 3 * k);
}

ow_group_layer ow_group_layer_take(ow_dense *dense, const ow_view *packed, const ow_view *biases,
                                   int64_t most_rows, int64_t k);

/* out = in . w[e]^T + bias[e], as `group_linear` has it before the last rounding. */
void ow_group_layer_apply(double *out, const ow_group_layer *layer, int64_t e, const double *in,
                          int64_t rows, bool has_float_activations);

/* in_grad = out_grad . w[e], with n x k doubles for `w`. */
void ow_group_layer_input_grad(double *in_grad, const ow_group_layer *layer, int64_t e,
                               const double *out_grad, int64_t rows, double *w);

#endif
