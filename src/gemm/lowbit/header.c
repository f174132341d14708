#include "gemm/lowbit/header.h"

#include <inttypes.h>

#include "base/status.h"

/* The last byte counts the changes to the layout. Dumps hold packed matrices, so a new layout needs
 * a migration for those. */
static const char MAGIC[8] = {'o', 'p', 'w', 'g', 'r', 'p', 's', 1};

/* By ow_lowbit_scale_type. */
static const opw_dtype SCALE_DTYPES[] = {OPW_FLOAT32, OPW_BFLOAT16, OPW_FLOAT16, OPW_UINT8};

ow_lowbit_header ow_lowbit_header_for(ow_lowbit_kind kind, int64_t n, int64_t k, int64_t group_size,
                                      opw_dtype scale_dtype) {
    ow_lowbit_header header = {.n = n, .k = k, .group_size = group_size, .kind = (uint8_t)kind};
    memcpy(header.magic, MAGIC, sizeof MAGIC);
    for (int type = 0; type < OW_COUNT(SCALE_DTYPES); type++)
        if (SCALE_DTYPES[type] == scale_dtype)
            header.scale_type = (uint8_t)type;
    return header;
}

opw_dtype ow_lowbit_scale_dtype(const ow_lowbit_header *header) {
    return SCALE_DTYPES[header->scale_type];
}

const char *ow_lowbit_kind_name(ow_lowbit_kind kind) {
    static const char *const names[] = {"u4", "u8", "e4m3"};
    return names[kind];
}

/* ---- The tensor's shape ---- */

/* sum + count * size */
static ow_dim add_parts(ow_shapes *shapes, ow_dim sum, ow_dim count, ow_dim size) {
    return ow_dim_apply(shapes, sum, OW_ADD, ow_dim_apply(shapes, count, OW_MULTIPLY, size));
}

/* The `bytes` of ow_lowbit_matrix_of, in steps that a binding can redo on symbols. */
ow_dim ow_lowbit_width(ow_shapes *shapes, const ow_lowbit_header *header, ow_dim n, ow_dim k,
                       ow_dim groups) {
    if (n.size == 0)
        return ow_dim_constant(0);
    const ow_lowbit_matrix matrix = ow_lowbit_matrix_of(header);
    const ow_dim blocks = ow_dim_ceil_div(shapes, k, OW_LOWBIT_MIN_BLOCK);
    const int64_t order_per_block = header->has_order ? OW_LOWBIT_MIN_BLOCK * sizeof(int32_t) : 0;
    ow_dim panel = ow_dim_constant(header->has_channel_scale ? OW_LOWBIT_LINE : 0);
    panel = add_parts(shapes, panel, groups, ow_dim_constant(matrix.prefix_bytes));
    panel =
        add_parts(shapes, panel, blocks, ow_dim_constant(OW_LOWBIT_MIN_BLOCK * matrix.bytes_per_k));
    ow_dim raised = ow_dim_apply(shapes, n, OW_ADD, ow_dim_constant(sizeof *header - 1));
    raised = add_parts(shapes, raised, blocks, ow_dim_constant(order_per_block));
    raised = add_parts(shapes, raised, ow_dim_ceil_div(shapes, n, OW_LOWBIT_COLUMNS), panel);
    return ow_dim_apply(shapes, raised, OW_FLOOR_DIVIDE, n);
}

opw_status ow_lowbit_check_dense(const ow_view *packed, const char *op, const char *name) {
    const int64_t *shape = &packed->shape[packed->rank - 2];
    const int64_t *stride = &packed->stride[packed->rank - 2];
    if (!packed->numel || (stride[0] == shape[1] && stride[1] == 1))
        return OPW_OK;
    ow_text text = ow_error_begin(op);
    ow_text_add(&text, "a packed matrix must be contiguous, but `%s` is ", name);
    ow_text_add_view(&text, packed);
    return OPW_ERROR_ARGUMENT;
}

/* ---- Checking a header ---- */

static bool is_size(int64_t size) {
    return size >= 0 && size <= OW_LOWBIT_MAX_SIZE;
}

static bool has_valid_fields(const ow_lowbit_header *header) {
    return is_size(header->n) && is_size(header->k) && is_size(header->group_size) &&
           ow_lowbit_is_group_size(header->group_size, header->k) &&
           header->kind <= OW_LOWBIT_E4M3 && header->scale_type < OW_COUNT(SCALE_DTYPES) &&
           (header->has_zero | header->has_table | header->has_channel_scale | header->has_order) <=
               1 &&
           (!header->has_table || header->kind == OW_LOWBIT_U4) &&
           (!header->has_zero || (header->kind != OW_LOWBIT_E4M3 && !header->has_table));
}

/* Every call of an op checks all of its experts, so a message is only put together on failure. */
typedef struct suspect {
    const char *op, *name;
    int64_t expert; /* or -1 */
} suspect;

static ow_text begin_error(suspect matrix) {
    ow_text text = ow_error_begin(matrix.op);
    if (matrix.expert >= 0)
        ow_text_add(&text, "expert %" PRId64 " of ", matrix.expert);
    ow_text_add(&text, "`%s` ", matrix.name);
    return text;
}

static opw_status fail_on_magic(suspect matrix, const char *data, int64_t bytes) {
    static const char int8_magic[] = "opwint8";
    const bool has_header = bytes >= (int64_t)sizeof(ow_lowbit_header);
    ow_text text = begin_error(matrix);
    if (has_header && memcmp(data, int8_magic, sizeof int8_magic - 1) == 0)
        ow_text_add(&text, "holds the int8 weights of `pack`, not a result of `pack_groups`");
    else if (has_header && memcmp(data, MAGIC, sizeof MAGIC - 1) == 0)
        ow_text_add(&text, "was packed by another release; pack the weights again");
    else
        ow_text_add(&text, "is not a result of `pack_groups`, or only a slice of one");
    return OPW_ERROR_ARGUMENT;
}

static opw_status read_header(ow_lowbit_header *header, suspect matrix, const char *data,
                              const int64_t shape[2]) {
    const int64_t n = shape[0], width = shape[1];
    if (n * width < (int64_t)sizeof *header || memcmp(data, MAGIC, sizeof MAGIC) != 0)
        return fail_on_magic(matrix, data, n * width);
    memcpy(header, data, sizeof *header);
    /* Sizes below 2^31 keep the count of bytes below 2^63. */
    const bool is_valid = has_valid_fields(header) && header->n > 0;
    const int64_t whole = is_valid ? ow_ceil_div(ow_lowbit_matrix_of(header).bytes, header->n) : 0;
    if (is_valid && header->n == n && whole == width)
        return OPW_OK;

    ow_text text = begin_error(matrix);
    if (is_valid)
        ow_text_add(&text,
                    "has shape [%" PRId64 ",%" PRId64 "], but was packed as [%" PRId64 ",%" PRId64
                    "]; slice, join or reshape what `unpack_groups` gives, not the packed bytes",
                    n, width, header->n, whole);
    else
        ow_text_add(&text, "has a damaged header");
    return OPW_ERROR_ARGUMENT;
}

opw_status ow_lowbit_read_header(ow_lowbit_header *header, const ow_view *packed, const char *op,
                                 const char *name) {
    if (packed->shape[0] == 0) {
        *header = ow_lowbit_header_for(OW_LOWBIT_U8, 0, 0, OW_LOWBIT_MIN_BLOCK, OPW_FLOAT32);
        return OPW_OK;
    }
    OW_TRY(ow_lowbit_check_dense(packed, op, name));
    return read_header(header, (suspect){op, name, -1}, packed->data, packed->shape);
}

static opw_status fail_on_depth(suspect matrix, const ow_lowbit_header *header, int64_t k,
                                const char *source) {
    ow_text text = begin_error(matrix);
    ow_text_add(&text, "has %" PRId64 " input features, but %s gives %" PRId64, header->k, source,
                k);
    if (header->kind == OW_LOWBIT_U4 && k % 2 && header->k == k + 1)
        ow_text_add(&text, "; a byte holds two codes, so give `pack_groups` an odd `in_features`");
    return OPW_ERROR_ARGUMENT;
}

opw_status ow_lowbit_check(const ow_view *packed, int64_t k, const char *source, const char *op,
                           const char *name) {
    const bool has_experts = packed->rank == 3;
    const int64_t *shape = &packed->shape[has_experts];
    const int64_t count = shape[0] == 0 ? 0 : has_experts ? packed->shape[0] : 1;
    ow_lowbit_header header;
    OW_TRY(ow_lowbit_check_dense(packed, op, name));
    for (int64_t e = 0; e < count; e++) {
        const suspect matrix = {op, name, has_experts ? e : -1};
        const char *data = packed->data + e * packed->stride[0];
        if (e > 0 && memcmp(data, &header, sizeof header) == 0)
            continue;
        OW_TRY(read_header(&header, matrix, data, shape));
        if (header.k != k)
            return fail_on_depth(matrix, &header, k, source);
    }
    return OPW_OK;
}

/* ---- Problem lines ---- */

const int8_t ow_lowbit_fp4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

void ow_lowbit_add_layout(ow_text *text, const ow_call *call, const ow_view *packed) {
    if (!packed->numel || !ow_view_has_data(packed))
        return;
    const ow_lowbit_header header = ow_lowbit_matrix_at(packed->data).header;
    const opw_dtype scale_dtype = ow_lowbit_scale_dtype(&header);
    const bool is_fp4 = memcmp(header.table, ow_lowbit_fp4, sizeof header.table) == 0;
    ow_text_add(text, " %s=%s-g%" PRId64 "-%s", ow_call_name_of(call, packed),
                ow_lowbit_kind_name(header.kind), header.group_size,
                scale_dtype == OPW_UINT8 ? "e4m3_scale" : opw_dtype_name(scale_dtype));
    if (header.has_table)
        ow_text_add(text, is_fp4 ? "-fp4" : "-table");
    ow_text_add(text, "%s%s%s", header.has_zero ? "-zero" : "",
                header.has_channel_scale ? "-channel_scale" : "", header.has_order ? "-order" : "");
}
