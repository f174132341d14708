#include "problem/groups.h"

#include <stdlib.h>

#include <opwright/groups.h>

#include "base/half.h"
#include "base/status.h"
#include "gemm/lowbit/header.h"
#include "problem/words.h"

/* ---- Words ---- */

const char groups_grammar[] = "u4, u8 or e4m3; gSIZE or gk; the scales' float32, bfloat16, float16 "
                              "or e4m3_scale; zero; table or fp4; channel_scale; order";

static bool parse_part(groups_spec *groups, const char *part) {
    const struct {
        const char *name;
        bool *flag;
    } flags[] = {{"zero", &groups->has_zero},   {"table", &groups->has_table},
                 {"fp4", &groups->is_fp4},      {"channel_scale", &groups->has_channel_scale},
                 {"order", &groups->has_order}, {"gk", &groups->is_one_group}};
    for (int i = 0; i < OW_COUNT(flags); i++)
        if (strcmp(part, flags[i].name) == 0)
            return *flags[i].flag = true;
    for (int kind = 0; kind <= OW_LOWBIT_E4M3; kind++)
        if (strcmp(part, ow_lowbit_kind_name((ow_lowbit_kind)kind)) == 0)
            return groups->kind = kind, true;
    if (part[0] == 'g')
        return parse_integer(part + 1, &groups->group_size);
    const bool is_e4m3 = strcmp(part, "e4m3_scale") == 0;
    groups->scale_dtype = is_e4m3 ? OPW_UINT8 : ow_dtype_named(part);
    return is_e4m3 || ow_dtype_is_float(groups->scale_dtype);
}

bool groups_parse(groups_spec *groups, const char *word) {
    *groups = GROUPS_DEFAULT;
    for (char part[WORD_SIZE];; word++) {
        const size_t length = strcspn(word, "-");
        memcpy(part, word, length);
        part[length] = '\0';
        word += length;
        if (!parse_part(groups, part))
            return false;
        if (!*word)
            return true;
    }
}

/* ---- The arguments of pack_groups ---- */

enum { CODES, SCALE, ZERO, TABLE, CHANNEL_SCALE, ORDER, PARTS };

/* It points into itself. */
typedef struct packing {
    int64_t shape[PARTS][2];
    opw_tensor part[PARTS];
    opw_pack_groups_args args;
} packing;

static const opw_tensor *describe_part(packing *it, int part, opw_dtype dtype, int rank,
                                       int64_t rows, int64_t columns) {
    it->shape[part][0] = rows;
    it->shape[part][1] = columns;
    it->part[part] = opw_dense_tensor(NULL, dtype, rank, it->shape[part]);
    return &it->part[part];
}

static void describe_packing(packing *it, const groups_spec *groups, int64_t n) {
    const int64_t k = groups->k, size = groups->is_one_group ? k : groups->group_size;
    const int64_t count = ow_ceil_div(k, ow_max(size, 1));
    *it = (packing){.args = opw_pack_groups_defaults()};
    opw_pack_groups_args *args = &it->args;
    args->kind = ow_lowbit_kind_name((ow_lowbit_kind)groups->kind);
    args->group_size = size;
    args->in_features = k;
    args->scale_kind = groups->scale_dtype == OPW_UINT8 ? "e4m3" : "float";
    args->codes =
        describe_part(it, CODES, OPW_UINT8, 2, n, groups->kind == OW_LOWBIT_U4 ? (k + 1) / 2 : k);
    args->scale = describe_part(it, SCALE, groups->scale_dtype, 2, n, count);
    if (groups->has_zero)
        args->zero = describe_part(it, ZERO, OPW_UINT8, 2, n, count);
    if (groups->has_table || groups->is_fp4)
        args->table = describe_part(it, TABLE, OPW_INT8, 1, 16, 1);
    if (groups->has_channel_scale)
        args->channel_scale = describe_part(it, CHANNEL_SCALE, OPW_FLOAT32, 1, n, 1);
    if (groups->has_order)
        args->order = describe_part(it, ORDER, OPW_INT32, 1, k, 1);
}

/* The experts' I is no size of their tensors, so it is the one name that the op does not know. */
static int64_t depth_named(const ow_call *call, const char *name) {
    if (strcmp(name, "I") != 0)
        return size_named(call, name);
    const char *const *layouts = ow_param_find(call->op, "gate_layout")->info.choices;
    const bool has_gate = strcmp(layouts[size_named(call, "gate_layout")], "none") != 0;
    return size_named(call, "N") / (has_gate ? 2 : 1);
}

opw_status groups_fit(tensor_spec *spec, const ow_call *call, int index) {
    const ow_param *param = &call->op->params[index];
    spec->groups.k = depth_named(call, tensor_test_data_of(param)->groups_of);
    packing it;
    opw_shape shape;
    describe_packing(&it, &spec->groups, spec->shape[spec->rank - 2]);
    OW_TRY(opw_pack_groups_infer(&it.args, &shape, 1));
    spec->shape[spec->rank - 1] = shape.dims[1];
    tensor_spec_make_dense(spec, NULL);
    return OPW_OK;
}

/* ---- Values ---- */

static int64_t count_of(const packing *it, int part) {
    return it->shape[part][0] * it->shape[part][1];
}

/* The extreme int8 of a recipe become 0 and 255. */
static void draw_bytes(uint8_t *bytes, int64_t count, uint8_t mask, const ow_param *param,
                       const recipe *how, rng *source) {
    how->fill((char *)bytes, count, OPW_INT8, param, source);
    for (int64_t i = 0; i < count; i++)
        bytes[i] = (bytes[i] ^ 0x80) & mask;
}

/* Weights stay within about 0.2. E4M3 scales cannot be as small as large values would need. */
static void draw_scales(const packing *it, const groups_spec *groups, rng *source) {
    const double values = groups->kind == OW_LOWBIT_E4M3                      ? 448
                          : groups->kind == OW_LOWBIT_U8 || groups->has_table ? 128
                                                                              : 8;
    char *scale = it->part[SCALE].data;
    for (int64_t i = 0; i < count_of(it, SCALE); i++)
        if (groups->scale_dtype == OPW_UINT8)
            scale[i] = (char)(rng_int(source, 0, values > 8 ? 2 : 23) | rng_int(source, 0, 1) << 7);
        else
            ow_store_f32(scale + i * ow_dtype_size(groups->scale_dtype), groups->scale_dtype,
                         (float)(rng_real(source, -0.2, 0.2) / values));
    for (int64_t j = 0; j < count_of(it, CHANNEL_SCALE); j++)
        ((float *)it->part[CHANNEL_SCALE].data)[j] = (float)rng_real(source, -2, 2);
}

static void draw_parts(const packing *it, const groups_spec *groups, const ow_param *param,
                       const recipe *how, rng *source) {
    uint8_t *codes = it->part[CODES].data;
    int32_t *order = it->part[ORDER].data;
    draw_bytes(codes, count_of(it, CODES), 0xff, param, how, source);
    for (int64_t i = 0; groups->kind == OW_LOWBIT_E4M3 && i < count_of(it, CODES); i++)
        codes[i] -= (codes[i] & 0x7f) == 0x7f; /* NaN */
    draw_bytes(it->part[ZERO].data, count_of(it, ZERO), groups->kind == OW_LOWBIT_U4 ? 0xf : 0xff,
               param, how, source);
    how->fill(it->part[TABLE].data, count_of(it, TABLE), OPW_INT8, param, source);
    if (groups->is_fp4)
        memcpy(it->part[TABLE].data, ow_lowbit_fp4, sizeof ow_lowbit_fp4);
    draw_scales(it, groups, source);
    for (int64_t c = 0; c < count_of(it, ORDER); c++) {
        const int64_t other = rng_int(source, 0, c);
        order[c] = other < c ? order[other] : 0;
        order[other] = (int32_t)c;
    }
}

opw_status groups_fill(const buffer *packed, const ow_param *param, const recipe *how,
                       rng *source) {
    const tensor_spec *spec = &packed->spec;
    const int first_axis = spec->rank - 2;
    if (packed->bytes == 0)
        return OPW_OK;
    if (first_axis != 0 && first_axis != 1)
        return ow_fail(OPW_ERROR_ARGUMENT, "pack_groups", "`%s` holds no matrices",
                       param->info.name);
    packing it;
    opw_tensor matrix = packed->tensor;
    matrix.ndim = 2;
    matrix.shape += first_axis;
    matrix.strides += first_axis;
    describe_packing(&it, &spec->groups, matrix.shape[0]);
    it.args.packed = &matrix;
    opw_plan *plan = NULL; /* only to check the sizes before they are allocated */
    opw_status status = opw_pack_groups_plan(&it.args, &plan);
    opw_plan_destroy(plan);
    for (int part = 0; status == OPW_OK && part < PARTS; part++) {
        const int64_t bytes = count_of(&it, part) * ow_dtype_size(it.part[part].dtype);
        it.part[part].data = malloc((size_t)bytes + 1);
        if (!it.part[part].data)
            status = ow_fail(OPW_ERROR_OUT_OF_MEMORY, "pack_groups", "no memory for its arguments");
    }
    for (int64_t e = 0; status == OPW_OK && e < (first_axis ? spec->shape[0] : 1); e++) {
        draw_parts(&it, &spec->groups, param, how, source);
        matrix.byte_offset = packed->tensor.byte_offset + (uint64_t)(e * spec->strides[0]);
        status = opw_pack_groups(&it.args);
    }
    for (int part = 0; part < PARTS; part++)
        free(it.part[part].data);
    return status;
}

bool groups_multiply_integers(const problem *source) {
    const ow_op *op = source->args.op;
    const ow_param *activations = ow_param_find(op, "activations");
    for (int i = 0; i < op->info.input_count; i++)
        if (source->tensor[i].groups.kind == OW_LOWBIT_E4M3)
            return false;
    return activations &&
           strcmp(source->args.value[ow_param_index(op, activations)].string, "int8") == 0;
}
