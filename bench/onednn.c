/* oneDNN's W8A8 matmul in its best form, for bench/onednn.py: prepacked weights, both scales
 * fused, bf16 or f32 out, a scratchpad of the caller's. Shapes are 3-D and the token scale is a
 * multiply post-op, since every other spelling falls back to oneDNN's reference code. */
#include <stdint.h>
#include <stdlib.h>

#include <oneapi/dnnl/dnnl.h>

#define TRY(call)                                                                                  \
    do {                                                                                           \
        if ((call) != dnnl_success)                                                                \
            return -1;                                                                             \
    } while (0)

enum { A, B, OUT, B_SCALE, A_SCALE, SCRATCH, ZERO_POINT, ARGUMENTS };

/* Made once per shape and kept until the process ends. */
typedef struct matmul {
    dnnl_engine_t engine;
    dnnl_stream_t stream;
    dnnl_primitive_desc_t description;
    dnnl_primitive_t primitive;
    dnnl_memory_desc_t layout[ARGUMENTS];
    dnnl_exec_arg_t argument[ARGUMENTS];
    int count;
    int32_t zero_point;
} matmul;

size_t matmul_size(void);
const char *onednn_version(int *major, int *minor, int *patch);
int matmul_create(matmul *self, int64_t m, int64_t n, int64_t k, int is_unsigned, int is_f32);
const char *matmul_kernel(const matmul *self);
size_t matmul_packed_size(const matmul *self);
int matmul_bind(matmul *self, void *a, void *a_scale, void *b_scale, void *out);
int matmul_pack(matmul *self, void *column_major, void *packed);
int matmul_run(matmul *self, void *packed);

size_t matmul_size(void) {
    return sizeof(matmul);
}

const char *onednn_version(int *major, int *minor, int *patch) {
    const dnnl_version_t *version = dnnl_version();
    *major = version->major;
    *minor = version->minor;
    *patch = version->patch;
    return version->cpu_runtime == DNNL_RUNTIME_OMP ? "OpenMP" : "not OpenMP";
}

static dnnl_status_t describe(dnnl_memory_desc_t *layout, int64_t rows, int64_t columns,
                              dnnl_data_type_t type, dnnl_format_tag_t order) {
    return dnnl_memory_desc_create_with_tag(layout, 3, (dnnl_dims_t){1, rows, columns}, type,
                                            order);
}

/* With `is_unsigned`, A comes as a + 128 with that zero point. */
int matmul_create(matmul *self, int64_t m, int64_t n, int64_t k, int is_unsigned, int is_f32) {
    dnnl_memory_desc_t *layout = self->layout;
    TRY(dnnl_engine_create(&self->engine, dnnl_cpu, 0));
    TRY(dnnl_stream_create(&self->stream, self->engine, dnnl_stream_default_flags));
    TRY(describe(&layout[A], m, k, is_unsigned ? dnnl_u8 : dnnl_s8, dnnl_abc));
    TRY(describe(&layout[B], k, n, dnnl_s8, dnnl_format_tag_any));
    TRY(describe(&layout[OUT], m, n, is_f32 ? dnnl_f32 : dnnl_bf16, dnnl_abc));
    TRY(describe(&layout[A_SCALE], m, 1, dnnl_f32, dnnl_abc));
    TRY(dnnl_memory_desc_create_with_tag(&layout[B_SCALE], 1, (dnnl_dims_t){n}, dnnl_f32, dnnl_a));
    TRY(dnnl_memory_desc_create_with_tag(&layout[ZERO_POINT], 1, (dnnl_dims_t){1}, dnnl_s32,
                                         dnnl_a));

    dnnl_primitive_attr_t attributes;
    dnnl_post_ops_t epilogue;
    TRY(dnnl_primitive_attr_create(&attributes));
    TRY(dnnl_primitive_attr_set_scratchpad_mode(attributes, dnnl_scratchpad_mode_user));
    TRY(dnnl_primitive_attr_set_scales_mask(attributes, DNNL_ARG_WEIGHTS, 1 << 2));
    if (is_unsigned)
        TRY(dnnl_primitive_attr_set_zero_points_mask(attributes, DNNL_ARG_SRC, 0));
    TRY(dnnl_post_ops_create(&epilogue));
    TRY(dnnl_post_ops_append_binary(epilogue, dnnl_binary_mul, layout[A_SCALE]));
    TRY(dnnl_primitive_attr_set_post_ops(attributes, epilogue));
    TRY(dnnl_matmul_primitive_desc_create(&self->description, self->engine, layout[A], layout[B],
                                          NULL, layout[OUT], attributes));
    TRY(dnnl_primitive_create(&self->primitive, self->description));
    TRY(dnnl_memory_desc_clone(
        &layout[B], dnnl_primitive_desc_query_md(self->description, dnnl_query_weights_md, 0)));
    TRY(dnnl_memory_desc_clone(
        &layout[SCRATCH],
        dnnl_primitive_desc_query_md(self->description, dnnl_query_scratchpad_md, 0)));
    self->count = is_unsigned ? ARGUMENTS : ZERO_POINT;
    self->zero_point = 128;
    return 0;
}

const char *matmul_kernel(const matmul *self) {
    const char *name = "";
    dnnl_primitive_desc_query(self->description, dnnl_query_impl_info_str, 0, (void *)&name);
    return name;
}

size_t matmul_packed_size(const matmul *self) {
    return dnnl_memory_desc_get_size(self->layout[B]);
}

int matmul_bind(matmul *self, void *a, void *a_scale, void *b_scale, void *out) {
    const struct {
        int role;
        void *data;
    } given[ARGUMENTS] = {
        [A] = {DNNL_ARG_SRC, a},
        [B] = {DNNL_ARG_WEIGHTS, DNNL_MEMORY_NONE},
        [OUT] = {DNNL_ARG_DST, out},
        [B_SCALE] = {DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS, b_scale},
        [A_SCALE] = {DNNL_ARG_ATTR_MULTIPLE_POST_OP(0) | DNNL_ARG_SRC_1, a_scale},
        [SCRATCH] = {DNNL_ARG_SCRATCHPAD, DNNL_MEMORY_ALLOCATE}, // NOLINT: oneDNN's own constant
        [ZERO_POINT] = {DNNL_ARG_ATTR_ZERO_POINTS | DNNL_ARG_SRC, &self->zero_point},
    };
    for (int i = 0; i < self->count; i++) {
        self->argument[i].arg = given[i].role;
        TRY(dnnl_memory_create(&self->argument[i].memory, self->layout[i], self->engine,
                               given[i].data));
    }
    return 0;
}

int matmul_pack(matmul *self, void *column_major, void *packed) {
    const dnnl_dims_t *dims;
    dnnl_memory_desc_t plain;
    dnnl_primitive_desc_t description;
    dnnl_primitive_t reorder;
    dnnl_exec_arg_t arguments[] = {{DNNL_ARG_FROM, NULL}, {DNNL_ARG_TO, self->argument[B].memory}};
    TRY(dnnl_memory_desc_query(self->layout[B], dnnl_query_dims, (void *)&dims));
    TRY(describe(&plain, (*dims)[1], (*dims)[2], dnnl_s8, dnnl_acb));
    TRY(dnnl_memory_create(&arguments[0].memory, plain, self->engine, column_major));
    TRY(dnnl_memory_set_data_handle(arguments[1].memory, packed));
    TRY(dnnl_reorder_primitive_desc_create(&description, plain, self->engine, self->layout[B],
                                           self->engine, NULL));
    TRY(dnnl_primitive_create(&reorder, description));
    TRY(dnnl_primitive_execute(reorder, self->stream, 2, arguments));
    TRY(dnnl_stream_wait(self->stream));
    return 0;
}

int matmul_run(matmul *self, void *packed) {
    TRY(dnnl_memory_set_data_handle(self->argument[B].memory, packed));
    TRY(dnnl_primitive_execute(self->primitive, self->stream, self->count, self->argument));
    TRY(dnnl_stream_wait(self->stream));
    return 0;
}
