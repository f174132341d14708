#include "ops/activation/prelu/space.h"

ow_slope_axes ow_slope_axes_of(const ow_view *x, ow_activation_data_format data_format,
                               ow_activation_mode mode) {
    if (mode == OW_ACTIVATION_MODE_ALL)
        return (ow_slope_axes){0, 0};
    if (mode == OW_ACTIVATION_MODE_ELEMENT)
        return (ow_slope_axes){1, x->rank};
    const bool is_channels_last = data_format == OW_ACTIVATION_DATA_FORMAT_NLC ||
                                  data_format == OW_ACTIVATION_DATA_FORMAT_NHWC ||
                                  data_format == OW_ACTIVATION_DATA_FORMAT_NDHWC;
    const int axis = is_channels_last ? x->rank - 1 : 1;
    return (ow_slope_axes){axis, axis + 1};
}

static void reverse(ow_prelu_space *space, ow_prelu_axis *axis) {
    for (int i = 0; i < OW_PRELU_OPERANDS; i++) {
        space->start[i] += axis->stride[i] * (axis->size - 1);
        axis->stride[i] = -axis->stride[i];
    }
}

/* The axis with the shortest strides in the three large operands goes innermost. All strides over a
 * cache line cost about the same. The result's stride breaks ties. */
static bool is_outside(const ow_prelu_axis *a, const ow_prelu_axis *b) {
    int64_t excess = 0;
    for (int i = OW_PRELU_X; i <= OW_PRELU_RESULT; i++)
        excess += ow_min(ow_abs(a->stride[i]), OW_CACHE_LINE) -
                  ow_min(ow_abs(b->stride[i]), OW_CACHE_LINE);
    if (excess)
        return excess > 0;
    const int operand = a->stride[OW_PRELU_RESULT] ? OW_PRELU_RESULT : OW_PRELU_X;
    return ow_abs(a->stride[operand]) > ow_abs(b->stride[operand]);
}

static void insert(ow_prelu_space *space, ow_prelu_axis axis) {
    if (axis.stride[OW_PRELU_X] < 0)
        reverse(space, &axis);
    int at = space->rank++;
    for (; at > 0 && is_outside(&axis, &space->axis[at - 1]); at--)
        space->axis[at] = space->axis[at - 1];
    space->axis[at] = axis;
}

static bool continues(const ow_prelu_axis *outer, const ow_prelu_axis *inner) {
    for (int i = 0; i < OW_PRELU_OPERANDS; i++)
        if (outer->stride[i] != inner->stride[i] * inner->size)
            return false;
    return true;
}

static void merge_axes(ow_prelu_space *space) {
    int rank = 0;
    for (int i = 0; i < space->rank; i++) {
        ow_prelu_axis axis = space->axis[i];
        if (rank > 0 && continues(&space->axis[rank - 1], &axis))
            axis.size *= space->axis[--rank].size;
        space->axis[rank++] = axis;
    }
    for (; rank < 2; rank++) {
        if (rank == 1)
            space->axis[1] = space->axis[0];
        space->axis[0] = (ow_prelu_axis){.size = 1};
    }
    space->rank = rank;
}

/* Outer axes are cut first. */
void ow_prelu_space_cut(ow_prelu_space *space, int64_t elements, int64_t slopes, bool sums) {
    enum {
        BOX_ELEMENTS = 1 << 15, /* enough to hide the cost of drawing a task */
        MOST_BOXES = 4096,      /* 16 for each of the most threads */
        MOST_PARTS = 256,       /* 1 for each */
        LEAST_TERMS = 64,       /* of a partial sum, so that adding the parts costs little */
        LEAST_COLUMNS = 1024,   /* of a box, so that rows stay long enough to be prefetched */
    };
    int64_t wanted = ow_min(ow_ceil_div(elements, BOX_ELEMENTS), MOST_BOXES);
    const int64_t most_parts = ow_min(ow_max(elements / slopes / LEAST_TERMS, 1), MOST_PARTS);
    space->boxes = space->parts = 1;
    for (int i = 0; i < space->rank && wanted > 1; i++) {
        ow_prelu_axis *axis = &space->axis[i];
        const bool makes_parts = sums && axis->stride[OW_PRELU_SUM] == 0;
        const int64_t most =
            i + 1 < space->rank ? axis->size : ow_max(axis->size / LEAST_COLUMNS, 1);
        axis->cuts = ow_min(ow_min(wanted, most), makes_parts ? most_parts / space->parts : wanted);
        space->boxes *= axis->cuts;
        space->parts *= makes_parts ? axis->cuts : 1;
        wanted = ow_ceil_div(wanted, axis->cuts);
    }
}

void ow_prelu_space_init(ow_prelu_space *space, const ow_view *x, const ow_view *value,
                         const ow_view *result, const ow_view *alpha, ow_slope_axes slopes) {
    const bool has_axes_of_x = slopes.end - slopes.first > 1;
    int64_t slope_stride;
    space->gathers_slopes =
        !ow_view_merge_axes(alpha, alpha->rank, &slope_stride) && !has_axes_of_x;
    if (space->gathers_slopes)
        slope_stride = ow_dtype_size(alpha->dtype);
    space->rank = 0;
    memset(space->start, 0, sizeof space->start);

    int64_t slopes_left = alpha->numel;
    for (int i = 0; i < x->rank; i++) {
        ow_prelu_axis axis = {
            .size = x->shape[i],
            .stride = {x->stride[i], value->stride[i], result ? result->stride[i] : 0},
        };
        if (i >= slopes.first && i < slopes.end) {
            slopes_left /= axis.size;
            axis.stride[OW_PRELU_SLOPE] = has_axes_of_x ? alpha->stride[i] : slope_stride;
            axis.stride[OW_PRELU_SUM] = slopes_left * (int64_t)sizeof(double);
        }
        if (axis.size > 1)
            insert(space, axis);
    }
    merge_axes(space);
}
