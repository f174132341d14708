/* Low-bit weights: packing, group_linear and group_embedding. The experts are in test_moe.c. */
#include "base/element.h"
#include "draws/ops.h"
#include "gemm/lowbit/matrix.h"
#include "harness/differential.h"
#include "harness/sample.h"
#include "harness/testing.h"
#include "problem/verify.h"

/* ---- Against the reference ---- */

/* Few rows or many; then more columns than a task has, and a deeper k than a block. */
static void draw_layer(ow_text *line, rng *source) {
    static const int most[][3] = {{4, 150, 600}, {14, 100, 300}, {80, 70, 200},
                                  {300, 20, 70}, {9, 700, 70},   {20, 40, 2500}};
    const int *limit = most[rng_int(source, 0, OW_COUNT(most) - 1)];
    ow_text_add(line, "%s", one_in(8, source) ? "2x" : "");
    for (int i = 0; i < 3; i++)
        ow_text_add(line, "%d ", draw_size(source, limit[i]));
    add_layout(line, "packed", source);
}

static void draw_float_layer(ow_text *line, rng *source) {
    draw_layer(line, source);
    ow_text_add(line, " activations=float");
}

static void draw_lookup(ow_text *line, rng *source) {
    ow_text_add(line, "%d", draw_size(source, 70));
    ow_text_add(line, " %d", 1 + draw_size(source, 50));
    ow_text_add(line, " %d", draw_size(source, 600));
    ow_text_add(line, "%s", one_in(3, source) ? " scale=1.7" : "");
    add_layout(line, "packed", source);
}

static int draw_group_size(rng *source, int k) {
    return k && one_in(4, source) ? k : 16 * (int)rng_int(source, 1, 20);
}

/* Random bytes would hold FP8's NaN, so test_groups.py packs those. */
static void draw_packing(ow_text *line, rng *source) {
    const int k = draw_size(source, one_in(2, source) ? 64 : 1200),
              size = draw_group_size(source, k);
    const bool is_u4 = one_in(2, source), has_table = is_u4 && one_in(3, source);
    ow_text_add(line, "%d %d %d kind=%s group_size=%d in_features=%d", draw_size(source, 70),
                is_u4 ? (k + 1) / 2 : k, (k + size - 1) / size, is_u4 ? "u4" : "u8", size, k);
    ow_text_add(line, " scale=%s %s=none", one_in(2, source) ? "float32" : "bfloat16",
                has_table ? "zero" : "table");
    ow_text_add(line, " order=%s", k && k <= 64 ? "" : "none");
    for (int c = 0; k <= 64 && c < k; c++)
        add_value(line, c * 67 % k, c, k);
}

static void draw_unpacking(ow_text *line, rng *source) {
    static const char *const kinds[] = {"u4", "u4", "u8", "e4m3"};
    static const char *const others[] = {"-table-order", "-zero", "-zero-channel_scale", ""};
    static const char *const scales[] = {"float32", "bfloat16", "float16", "uint8"};
    const int k = draw_size(source, 1200), size = draw_group_size(source, k);
    const int64_t kind = rng_int(source, 0, 3), scale = rng_int(source, 0, 3);
    ow_text_add(line, "%d %d kind=%s group_size=%d scale_dtype=%s", draw_size(source, 70), k,
                kinds[kind], size, scales[scale]);
    ow_text_add(line, " packed=%s-g%d-%s%s", kinds[kind], size,
                scale == 3 ? "e4m3_scale" : scales[scale], one_in(4, source) ? "" : others[kind]);
}

TEST(packing_matches_the_reference) {
    check_against_reference("pack_groups", draw_packing, 40);
    check_against_reference("unpack_group_tensors", draw_unpacking, 40);
}

TEST(the_layer_matches_the_reference) {
    check_against_reference("group_linear", draw_layer, 300);
    check_against_reference("group_linear", draw_float_layer, 90);
    check_against_reference("group_linear_grad", draw_layer, 90);
}

TEST(the_embedding_matches_the_reference) {
    check_against_reference("group_embedding", draw_lookup, 60);
}

/* ---- The largest sums ---- */

/* A bit each for the sign of x, and for the end of their range at which codes, zeros and the
 * table lie. */
static int corner, bytes_filled;

static void fill_corner(char *memory, int64_t count, opw_dtype dtype, const ow_param *param,
                        rng *source) {
    (void)param, (void)source;
    if (dtype == OPW_INT8)
        memset(memory, corner >> (1 + bytes_filled++ % 3) & 1 ? 127 : -128, (size_t)count);
    for (int64_t i = 0; dtype != OPW_INT8 && i < count; i++)
        ow_write(memory + i * ow_dtype_size(dtype), dtype, corner & 1 ? 1 : -1);
}

static void check_corner(const char *layout, int rows, const char *tier) {
    char line[128];
    snprintf(line, sizeof line, "group_linear %d 17 272 packed=%s", rows, layout);
    problem parsed;
    instance made;
    opw_arg list[OW_MAX_ARGS];
    verdict result;
    recipe how = recipe_default(1);
    how.fill = fill_corner;
    assert_ok(problem_parse(&parsed, line));
    assert_ok(instance_create(&made, &parsed, &how, false));
    assert_ok(opw_call("group_linear", list, args_as_list(list, &made.args)));
    assert_ok(verify(&result, &made, INFINITY));
    assert_true(result.is_integer);
    if (result.mismatches)
        fail_msg("%s, corner %d on %s: %s", line, corner, tier, result.first);
    instance_destroy(&made);
}

/* Every activation becomes +-127, so a kernel that sums too long in 16 bits overflows. */
TEST(extreme_codes_and_activations_sum_exactly) {
    static const char *const layouts[] = {"u4-g128",     "u4-g128-zero", "u4-g32-zero",
                                          "u4-g128-fp4", "u4-gk-table",  "u4-g16-table",
                                          "u8-g128",     "u8-gk-zero",   "u8-g32-zero"};
    for (const ow_tier *tier = NULL; next_tier(&tier);)
        for (int i = 0; i < OW_COUNT(layouts); i++)
            for (corner = 0; corner < 16; corner++) {
                check_corner(layouts[i], 1, tier->name);
                check_corner(layouts[i], 19, tier->name);
            }
}

/* ---- Known values ---- */

TEST(a_gptq_word_has_its_values_and_comes_back) {
    uint8_t codes[] = {0x50, 0x87, 0xa9, 0xfd}, zero = 3, bytes[512], codes_again[4];
    float scale = 0.5f, scale_again, w[8], x[8] = {127, 0, 0, 0, 0, 0, 0, -1}, y;
    opw_pack_groups_args pack = opw_pack_groups_defaults();
    pack.codes = TENSOR(codes, OPW_UINT8, 1, 4);
    pack.scale = TENSOR(&scale, OPW_FLOAT32, 1, 1);
    pack.zero = TENSOR(&zero, OPW_UINT8, 1, 1);
    pack.kind = "u4";
    pack.group_size = 8;
    opw_shape shape;
    assert_ok(opw_pack_groups_infer(&pack, &shape, 1));
    assert_int_equal(shape.dims[1], 64 + 16 * 5 + 2 * 64);
    pack.packed = TENSOR(bytes, OPW_UINT8, 1, shape.dims[1]);
    assert_ok(opw_pack_groups(&pack));

    opw_group_embedding_args lookup = opw_group_embedding_defaults();
    lookup.ids = TENSOR(&(int32_t){0}, OPW_INT32, 1);
    lookup.packed = pack.packed;
    lookup.embedding_dim = 8;
    lookup.out = TENSOR(w, OPW_FLOAT32, 1, 8);
    assert_ok(opw_group_embedding(&lookup));
    assert_memory_equal(w, ((float[]){-1.5f, 1, 2, 2.5f, 3, 3.5f, 5, 6}), sizeof w);

    opw_group_linear_args linear = opw_group_linear_defaults();
    linear.x = TENSOR(x, OPW_FLOAT32, 8);
    linear.packed = pack.packed;
    linear.out = TENSOR(&y, OPW_FLOAT32, 1);
    assert_ok(opw_group_linear(&linear));
    assert_true(y == 127 * -1.5f - 6);

    opw_groups_layout layout;
    assert_ok(opw_groups_layout_of(pack.packed, &layout));
    assert_true(layout.out_features == 1 && layout.has_zero && !layout.has_order);
    opw_unpack_group_tensors_args unpack = opw_unpack_group_tensors_defaults();
    unpack.packed = pack.packed;
    unpack.kind = layout.kind;
    unpack.group_size = layout.group_size;
    unpack.in_features = layout.in_features;
    unpack.codes = TENSOR(codes_again, OPW_UINT8, 1, 4);
    unpack.scale = TENSOR(&scale_again, layout.scale_dtype, 1, 1);
    assert_ok(opw_unpack_group_tensors(&unpack));
    assert_memory_equal(codes_again, codes, sizeof codes);
    assert_true(scale_again == scale);
    unpack.group_size = 16;
    assert_refused(opw_unpack_group_tensors(&unpack), OPW_ERROR_ARGUMENT, "group_size=8");
    assert_refused(opw_groups_layout_of(TENSOR(NULL, OPW_UINT8, 1, 272), &layout),
                   OPW_ERROR_ARGUMENT, "NULL");
}

/* ---- Damage ---- */

/* The tensors lie before guard pages. Returns how many calls were refused. */
static int flip_bits(sample *it, char *bytes, int64_t count) {
    int refusals = 0;
    for (int64_t bit = 0; bit < 8 * count; bit++) {
        bytes[bit / 8] = (char)(bytes[bit / 8] ^ 1 << bit % 8);
        const opw_status status = sample_call(it);
        assert_true(status == OPW_OK || status == OPW_ERROR_ARGUMENT);
        refusals += status != OPW_OK;
        bytes[bit / 8] = (char)(bytes[bit / 8] ^ 1 << bit % 8);
    }
    return refusals;
}

TEST(a_damaged_header_or_order_leads_outside_no_tensor) {
    FOR_EACH_OP (op)
        for (int i = 0; i < op->info.input_count; i++) {
            if (!tensor_test_data_of(&op->params[i])->groups_of)
                continue;
            char words[64];
            sample it;
            snprintf(words, sizeof words, "%s=u4-zero-order", op->params[i].info.name);
            assert_true(sample_try(&it, op, words));
            const buffer *all = sample_tensor(&it, i);
            char *last = all->tensor.data;
            last += all->spec.rank == 3 ? (all->spec.shape[0] - 1) * all->spec.strides[0] : 0;
            const int64_t always_checked = offsetof(ow_lowbit_header, k);
            assert_int_equal(flip_bits(&it, last, always_checked), 8 * always_checked);
            assert_true(flip_bits(&it, last + always_checked,
                                  (int64_t)sizeof(ow_lowbit_header) - always_checked) > 8 * 18);
            assert_int_equal(flip_bits(&it, last + ow_lowbit_matrix_at(last).order_at, 4), 0);
            sample_close(&it);
        }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(packing_matches_the_reference),
        cmocka_unit_test(the_layer_matches_the_reference),
        cmocka_unit_test(the_embedding_matches_the_reference),
        cmocka_unit_test(extreme_codes_and_activations_sum_exactly),
        cmocka_unit_test(a_gptq_word_has_its_values_and_comes_back),
        cmocka_unit_test(a_damaged_header_or_order_leads_outside_no_tensor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
