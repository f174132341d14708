#include "reference/groups.h"

#include <math.h>

#include "reference/int8.h"

/* ---- The layout ----
 *
 * The header, the channel scales and the order are followed by a panel for each 16 channels. For
 * each group, that has 16 scales, maybe 16 zeros, and the codes in lines of 64 bytes. */

enum { WIDTH = 16, LINE = 64 };

ow_reference_groups ow_reference_groups_of(const ow_view *packed, int64_t e) {
    static const opw_dtype scale_dtypes[] = {OPW_FLOAT32, OPW_BFLOAT16, OPW_FLOAT16, OPW_UINT8};
    char *data = packed->data + e * packed->stride[0];
    ow_reference_header header;
    memcpy(&header, data, sizeof header);
    ow_reference_groups matrix = {header, scale_dtypes[header.scale_type],
                                  .groups =
                                      header.k ? ow_ceil_div(header.k, header.group_size) : 0};
    matrix.channel_scales = data + sizeof header;
    matrix.order =
        matrix.channel_scales + header.has_channel_scale * ow_round_up(4 * header.n, LINE);
    matrix.panels = matrix.order + header.has_order * ow_round_up(4 * header.k, LINE);
    return matrix;
}

ow_reference_group ow_reference_group_of(const ow_reference_groups *matrix, int64_t j, int64_t g) {
    const ow_reference_header *header = &matrix->header;
    const int64_t scale_size = ow_dtype_size(matrix->scale_dtype), column = j % WIDTH;
    const int64_t prefix = WIDTH * (scale_size + header->has_zero), first = g * header->group_size;
    const int64_t bytes_per_k = header->kind == OW_REFERENCE_U4 ? WIDTH / 2 : WIDTH;
    const int64_t panel_bytes = matrix->groups * prefix + ow_round_up(header->k, 16) * bytes_per_k;
    char *start = matrix->panels + j / WIDTH * panel_bytes + g * prefix + first * bytes_per_k;
    return (ow_reference_group){
        .scale = start + column * scale_size,
        .zero = start + WIDTH * scale_size + column,
        .codes = (uint8_t *)start + prefix + column * (header->kind == OW_REFERENCE_E4M3 ? 1 : 4),
        .kind = header->kind,
        .first = first,
        .size = ow_min(header->group_size, header->k - first),
    };
}

static uint8_t *byte_of(const ow_reference_group *group, int64_t i, int *shift) {
    *shift = group->kind == OW_REFERENCE_U4 && i % 8 >= 4 ? 4 : 0;
    switch (group->kind) {
    case OW_REFERENCE_U4: return group->codes + i / 8 * LINE + i % 4;
    case OW_REFERENCE_U8: return group->codes + i / 4 * LINE + i % 4;
    default: return group->codes + i * WIDTH;
    }
}

int ow_reference_code(const ow_reference_group *group, int64_t i) {
    int shift;
    const int byte = *byte_of(group, i, &shift);
    return group->kind == OW_REFERENCE_U4 ? byte >> shift & 15 : byte;
}

void ow_reference_set_code(const ow_reference_group *group, int64_t i, int code) {
    int shift;
    uint8_t *byte = byte_of(group, i, &shift);
    *byte |= (uint8_t)(code << shift);
}

/* ---- Values ---- */

int ow_reference_zero(const ow_reference_groups *matrix, const ow_reference_group *group) {
    if (matrix->header.has_zero)
        return (uint8_t)*group->zero;
    if (matrix->header.has_table || group->kind == OW_REFERENCE_E4M3)
        return 0;
    return group->kind == OW_REFERENCE_U4 ? 8 : 128;
}

double ow_reference_channel_scale(const ow_reference_groups *matrix, int64_t j) {
    return matrix->header.has_channel_scale ? ow_read(matrix->channel_scales + 4 * j, OPW_FLOAT32)
                                            : 1;
}

/* A damaged order leads to the last input. */
int64_t ow_reference_input(const ow_reference_groups *matrix, int64_t c) {
    const int64_t input =
        matrix->header.has_order ? (int64_t)ow_read(matrix->order + 4 * c, OPW_INT32) : c;
    return input >= 0 && input < matrix->header.k ? input : matrix->header.k - 1;
}

/* A sign, 4 bits of exponent with a bias of 7, and 3 of mantissa. */
static double e4m3_value(int code) {
    const int exponent = code >> 3 & 15, mantissa = code & 7;
    const double size = exponent ? (8 + mantissa) * (1 << exponent) / 1024.0 : mantissa / 512.0;
    return code & 128 ? -size : size;
}

/* For each column of channel j's codes: value - zero, and the scale. */
static void read_channel(double *levels, double *scales, const ow_reference_groups *matrix,
                         int64_t j) {
    for (int64_t g = 0; g < matrix->groups; g++) {
        const ow_reference_group group = ow_reference_group_of(matrix, j, g);
        const int zero = ow_reference_zero(matrix, &group);
        const double scale = matrix->scale_dtype == OPW_UINT8
                                 ? e4m3_value((uint8_t)*group.scale)
                                 : ow_read(group.scale, matrix->scale_dtype);
        for (int64_t i = 0; i < group.size; i++) {
            const int code = ow_reference_code(&group, i);
            levels[group.first + i] = group.kind == OW_REFERENCE_E4M3 ? e4m3_value(code)
                                      : matrix->header.has_table      ? matrix->header.table[code]
                                                                      : code - zero;
            scales[group.first + i] = scale;
        }
    }
}

void ow_reference_dequantize(double *w, const ow_reference_groups *matrix, int64_t j, bool rounds,
                             double *scratch) {
    const double channel_scale = ow_reference_channel_scale(matrix, j);
    double *levels = scratch, *scales = scratch + matrix->header.k;
    read_channel(levels, scales, matrix, j);
    for (int64_t c = 0; c < matrix->header.k; c++)
        w[ow_reference_input(matrix, c)] =
            rounds ? ow_reference_f32(ow_reference_f32(levels[c] * scales[c]) * channel_scale)
                   : levels[c] * scales[c] * channel_scale;
}

/* ---- Products ---- */

ow_group_layer ow_group_layer_take(ow_dense *dense, const ow_view *packed, const ow_view *biases,
                                   int64_t most_rows, int64_t k) {
    ow_group_layer layer = {dense, packed, biases, packed->shape[packed->rank - 2], .k = k};
    layer.codes = ow_dense_take(dense, most_rows, k);
    layer.a_scales = ow_dense_take(dense, most_rows, ow_ceil_div(k, 16));
    return layer;
}

typedef struct product {
    const ow_group_layer *layer;
    ow_reference_groups matrix;
    int64_t e, rows;
    const double *in;
    double *out;
} product;

static double bias_of(const product *job, int64_t j) {
    return ow_get(job->layer->biases, job->e * job->layer->n + j);
}

static void multiply_floats(const void *context, int64_t j, double *scratch) {
    const product *job = context;
    const int64_t n = job->layer->n, k = job->layer->k;
    double *w = scratch + 2 * k;
    ow_reference_dequantize(w, &job->matrix, j, false, scratch);
    for (int64_t r = 0; r < job->rows; r++) {
        double sum = 0;
        for (int64_t c = 0; c < k; c++)
            sum += job->in[r * k + c] * w[c];
        job->out[r * n + j] = job->layer->biases ? sum + bias_of(job, j) : sum;
    }
}

static int64_t block_size_of(const ow_reference_header *header) {
    int64_t size = 128;
    while (header->group_size != header->k && header->group_size % size)
        size /= 2;
    return size;
}

static void quantize_row(const void *context, int64_t r, double *scratch) {
    const product *job = context;
    const int64_t k = job->layer->k, size = block_size_of(&job->matrix.header);
    double *codes = job->layer->codes + r * k;
    double *a_scale = job->layer->a_scales + r * ow_ceil_div(k, size);
    (void)scratch;
    for (int64_t c = 0; c < k; c++)
        codes[c] = job->in[r * k + ow_reference_input(&job->matrix, c)];
    for (int64_t c = 0; c < k; c += size)
        *a_scale++ = ow_reference_f32(ow_reference_quantize(codes + c, ow_min(size, k - c)) / 127);
}

static void multiply_integers(const void *context, int64_t j, double *scratch) {
    const product *job = context;
    const int64_t n = job->layer->n, k = job->layer->k, size = block_size_of(&job->matrix.header);
    const double channel_scale = ow_reference_channel_scale(&job->matrix, j);
    const double *a_scale = job->layer->a_scales;
    double *levels = scratch, *scales = scratch + k;
    read_channel(levels, scales, &job->matrix, j);
    for (int64_t r = 0; r < job->rows; r++) {
        const double *codes = job->layer->codes + r * k;
        float total = 0;
        for (int64_t first = 0; first < k; first += size) {
            double sum = 0;
            for (int64_t c = first; c < ow_min(first + size, k); c++)
                sum += codes[c] * levels[c];
            total = fmaf((float)sum * (float)scales[first], (float)*a_scale++, total);
        }
        const double scaled = ow_reference_f32(total * channel_scale);
        job->out[r * n + j] =
            job->layer->biases ? ow_reference_f32(scaled + bias_of(job, j)) : scaled;
    }
}

void ow_group_layer_apply(double *out, const ow_group_layer *layer, int64_t e, const double *in,
                          int64_t rows, bool has_float_activations) {
    if (!rows || !layer->n)
        return;
    const product job = {layer, ow_reference_groups_of(layer->packed, e), e, rows, in, out};
    if (has_float_activations || job.matrix.header.kind == OW_REFERENCE_E4M3) {
        ow_dense_for(layer->dense, layer->n, 0, multiply_floats, &job);
        return;
    }
    ow_dense_for(layer->dense, rows, 0, quantize_row, &job);
    ow_dense_for(layer->dense, layer->n, 0, multiply_integers, &job);
}

static void dequantize_channel(const void *context, int64_t j, double *scratch) {
    const product *job = context;
    ow_reference_dequantize(job->out + j * job->layer->k, &job->matrix, j, false, scratch);
}

void ow_group_layer_input_grad(double *in_grad, const ow_group_layer *layer, int64_t e,
                               const double *out_grad, int64_t rows, double *w) {
    ow_dense_read(layer->dense, in_grad, NULL, 0, rows * layer->k);
    if (!rows || !layer->n)
        return;
    const product job = {layer, ow_reference_groups_of(layer->packed, e), .out = w};
    ow_dense_for(layer->dense, layer->n, 0, dequantize_channel, &job);
    ow_dense_multiply(layer->dense, in_grad, ow_as_is(out_grad, layer->n), ow_as_is(w, layer->k),
                      rows, layer->k, layer->n);
}
