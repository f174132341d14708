#include <sys/mman.h>

#include "base/half.h"
#include "harness/differential.h"
#include "harness/testing.h"
#include "machine/os.h"

/* ---- Against the reference ---- */

static void draw_weights(ow_text *line, rng *source) {
    ow_text_add(line, "k=%d", draw_size(source, 700));
    ow_text_add(line, " n=%d", draw_size(source, 400));
}

TEST(quant_matmul_matches_the_reference) {
    check_against_reference("quant_matmul", draw_matmul, 500);
}

TEST(quant_linear_matches_the_reference) {
    check_against_reference("quant_linear", draw_linear, 200);
    check_against_reference("quant_linear_grad", draw_linear, 150);
}

TEST(scale_blocks_match_the_reference) {
    check_against_reference("quant_matmul", draw_matmul_in_blocks, 250);
    check_against_reference("quant_linear", draw_linear_in_blocks, 120);
}

TEST(quantize_per_token_matches_the_reference) {
    check_against_reference("quantize_per_token", draw_tokens, 100);
}

TEST(pack_and_unpack_match_the_reference) {
    check_against_reference("pack", draw_weights, 60);
    check_against_reference("unpack", draw_weights, 60);
}

/* ---- Known values ---- */

static opw_tensor pack_of(const opw_tensor *b, int64_t *size) {
    assert_ok(opw_packed_size(b->shape[0], b->shape[1], size));
    const opw_tensor packed = opw_dense_tensor(test_malloc((size_t)*size), OPW_UINT8, 1, size);
    opw_pack_args args = opw_pack_defaults();
    args.b = b;
    args.packed = &packed;
    assert_ok(opw_pack(&args));
    return packed;
}

static opw_status multiply(const opw_tensor *a, const opw_tensor *b, float a_scale, float b_scale,
                           const opw_tensor *out) {
    opw_quant_matmul_args args = opw_quant_matmul_defaults();
    args.a = a;
    args.b = b;
    args.a_scale = with_strides(TENSOR(&a_scale, OPW_FLOAT32, out->shape[0]), DIMS(0));
    args.b_scale = with_strides(TENSOR(&b_scale, OPW_FLOAT32, out->shape[1]), DIMS(0));
    args.out = out;
    return opw_quant_matmul(&args);
}

/* Constant matrices, on every tier and in every form of B. */
static void check_constant(int64_t m, int64_t k, int a_value, int b_value, float a_scale,
                           float b_scale, opw_dtype dtype, float want) {
    enum { N = 5 };
    char *a = memset(test_malloc((size_t)(m * k)), a_value, (size_t)(m * k));
    char *b = memset(test_malloc((size_t)(k * N)), b_value, (size_t)(k * N));
    char *out = test_malloc((size_t)(m * N) * sizeof(float));
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        int64_t size;
        const opw_tensor packed = pack_of(TENSOR(b, OPW_INT8, k, N), &size);
        const opw_tensor *forms[] = {&packed, TENSOR(b, OPW_INT8, k, N),
                                     with_strides(TENSOR(b, OPW_INT8, k, N), DIMS(1, k))};
        for (int form = 0; form < OW_COUNT(forms); form++) {
            memset(out, 0xff, (size_t)(m * N) * sizeof(float));
            assert_ok(multiply(TENSOR(a, OPW_INT8, m, k), forms[form], a_scale, b_scale,
                               TENSOR(out, dtype, m, N)));
            for (int64_t i = 0; i < m * N; i++)
                assert_true(ow_load_f32(out + i * ow_dtype_size(dtype), dtype) == want);
        }
        test_free(packed.data);
    }
    test_free(a);
    test_free(b);
    test_free(out);
}

TEST(sums_neither_saturate_nor_pass_through_f16) {
    for (int64_t m = 1; m <= 40; m += 39) {
        check_constant(m, 64, 127, 127, 1, 1, OPW_FLOAT32, 1032256);
        check_constant(m, 64, -128, -128, 1, 1, OPW_FLOAT32, 1048576);
        check_constant(m, 64, 127, 127, 0x1p-10f, 1, OPW_FLOAT16, 1008);
        check_constant(m, 64, 127, 127, 1, 1, OPW_FLOAT16, INFINITY);
    }
}

TEST(sums_are_exact_at_the_largest_k) {
    for (int64_t m = 1; m <= 13; m += 12) {
        check_constant(m, 131071, -128, -128, 1, 1, OPW_FLOAT32, 131071.0f * 16384);
        check_constant(m, 131071, -128, 127, 1, 1, OPW_FLOAT32, (float)(131071 * -128 * 127));
        check_constant(m, 131071, 127, 127, 1, 1, OPW_FLOAT32, (float)(131071 * 127 * 127));
    }
}

/* Small codes, among which `per_mille` lie at or beside a bound of a pair's int16 sum. */
static void draw_codes(int8_t *a, int64_t count, int per_mille, rng *source) {
    static const int8_t edges[] = {-128, -127, -65, -64, -1, 0, 1, 2, 64, 65, 127};
    for (int64_t i = 0; i < count; i++)
        a[i] = (int8_t)(rng_int(source, 0, 999) < per_mille
                            ? edges[rng_int(source, 0, OW_COUNT(edges) - 1)]
                            : rng_int(source, -3, 3));
}

/* The differential tests draw codes evenly, and AVX2 weaves few such tiles. With weights at both
 * ends of their range, any pair that saturated would show. All sums here are exact in float32. */
TEST(rare_large_codes_give_exact_sums) {
    enum { M = 13, N = 27, K = 1100, BLOCKS = K / 64 + 1, ROUNDS = 48 };
    static int8_t a[M * K], b[K * N];
    float want[M * N], out[M * N], one = 1, block_scales[M * BLOCKS];
    rng source = {1};
    for (int round = 0; round < ROUNDS; round++) {
        const int64_t m = rng_int(&source, 2, M), n = rng_int(&source, 1, N);
        const int64_t k = rng_int(&source, 1, K), block_size = round % 3 * 64;
        draw_codes(a, m * k, (int)rng_int(&source, 0, 300), &source);
        for (int64_t i = 0; i < k * n; i++)
            b[i] = (int8_t)(rng_int(&source, 0, 1) ? 127 : -128);
        for (int i = 0; i < M * BLOCKS; i++)
            block_scales[i] = block_size ? (float)rng_int(&source, 1, 2) : 1;
        for (int64_t i = 0; i < m * n; i++) {
            const float *scales = block_scales + i / n * BLOCKS;
            int32_t sum = 0;
            for (int64_t j = 0; j < k; j++)
                sum += a[i / n * k + j] * b[j * n + i % n] *
                       (int)scales[block_size ? j / block_size : 0];
            want[i] = (float)sum;
        }

        opw_quant_matmul_args args = opw_quant_matmul_defaults();
        const opw_tensor *plain = TENSOR(b, OPW_INT8, k, n);
        const opw_tensor *block_scale = with_strides(
            TENSOR(block_scales, OPW_FLOAT32, m, ow_ceil_div(k, ow_max(block_size, 1))),
            DIMS(BLOCKS, 1));
        args.a = TENSOR(a, OPW_INT8, m, k);
        args.a_scale = with_strides(TENSOR(&one, OPW_FLOAT32, m), DIMS(0));
        args.b_scale = with_strides(TENSOR(&one, OPW_FLOAT32, n), DIMS(0));
        args.out = TENSOR(out, OPW_FLOAT32, m, n);
        if (block_size) {
            args.a_block_scale = block_scale;
            args.block_size = block_size;
        }
        for (const ow_tier *tier = NULL; next_tier(&tier);) {
            int64_t size;
            const opw_tensor packed = pack_of(plain, &size);
            args.b = round % 4 ? &packed : plain;
            assert_ok(opw_quant_matmul(&args));
            assert_memory_equal(out, want, (size_t)(m * n) * sizeof(float));
            test_free(packed.data);
        }
    }
}

/* Either other order would give 2^20 or infinity. */
TEST(the_channel_scale_comes_first) {
    check_constant(1, 1, 2, 1, 0x1p-108f, 0x1p127f, OPW_FLOAT32, INFINITY);
    check_constant(1, 1, 2, 1, 0x1p127f, 0x1p-108f, OPW_FLOAT32, 0x1p20f);
}

TEST(the_stride_of_an_axis_of_one_is_not_trusted) {
    int8_t ones[512];
    float out;
    memset(ones, 1, sizeof ones);
    assert_ok(multiply(with_strides(TENSOR(ones, OPW_INT8, 1, 512), DIMS(0, 1)),
                       with_strides(TENSOR(ones, OPW_INT8, 512, 1), DIMS(1, INT64_MAX)), 1, 1,
                       TENSOR(&out, OPW_FLOAT32, 1, 1)));
    assert_true(out == 512);
}

TEST(offsets_pass_two_to_the_32) {
    const int64_t far = (INT64_C(1) << 32) + 4096;
    char *memory = mmap(NULL, (size_t)far + 4096, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(memory != MAP_FAILED);
    memcpy(memory, (char[]){1, 2}, 2);
    memcpy(memory + far, (char[]){3, 4}, 2);
    const opw_tensor *square = with_strides(TENSOR(memory, OPW_INT8, 2, 2), DIMS(far, 1));
    assert_ok(multiply(square, square, 1, 1,
                       with_strides(TENSOR(memory + 64, OPW_FLOAT32, 2, 2), DIMS(far / 4, 1))));
    assert_memory_equal(memory + 64, ((float[]){7, 10}), 8);
    assert_memory_equal(memory + far + 64, ((float[]){15, 22}), 8);
    munmap(memory, (size_t)far + 4096);
}

TEST(tensors_pass_two_to_the_31_elements) {
    enum { ROWS = (1 << 19) + 1, K = 4096 };
    static float x[K] = {[K - 1] = -254}, scale[ROWS];
    if (getenv("OPWRIGHT_TEST_EMULATED"))
        skip(); /* it would take minutes, and all tiers share the code that counts rows */
    int8_t *q = malloc((size_t)ROWS * K);
    assert_non_null(q);
    ow_advise_huge_pages(q, (int64_t)ROWS * K);
    opw_quantize_per_token_args args = opw_quantize_per_token_defaults();
    args.x = with_strides(TENSOR(x, OPW_FLOAT32, ROWS, K), DIMS(0, 1));
    args.q = TENSOR(q, OPW_INT8, ROWS, K);
    args.scale = TENSOR(scale, OPW_FLOAT32, ROWS);
    assert_ok(opw_quantize_per_token(&args));
    assert_true(q[(size_t)ROWS * K - 1] == -127 && scale[ROWS - 1] == 2);
    free(q);
}

/* CPUs differ in the NaN that 0 * infinity gives, and in which payload survives. */
TEST(every_nan_has_the_same_bits) {
    int8_t zero = 0, q;
    float odd = ow_f32_from_bits(0xffc12345), out[3];
    const opw_tensor *one = TENSOR(&zero, OPW_INT8, 1, 1);
    opw_quantize_per_token_args args = opw_quantize_per_token_defaults();
    args.x = TENSOR(&odd, OPW_FLOAT32, 1, 1);
    args.q = TENSOR(&q, OPW_INT8, 1, 1);
    args.scale = TENSOR(&out[2], OPW_FLOAT32, 1);
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        assert_ok(multiply(one, one, 1, INFINITY, TENSOR(&out[0], OPW_FLOAT32, 1, 1)));
        assert_ok(multiply(one, one, odd, 1, TENSOR(&out[1], OPW_FLOAT32, 1, 1)));
        assert_ok(opw_quantize_per_token(&args));
        for (int i = 0; i < OW_COUNT(out); i++)
            assert_int_equal(ow_f32_bits(out[i]), OW_F32_NAN);
    }
}

TEST(quantizing_rounds_to_even_and_keeps_rows_apart) {
    float x[2][3][4] = {{{127, 0.5f, 1.5f, -2.5f}, {0, -0.0f, 0, 0}, {1, NAN, 2, 3}},
                        {{1, -INFINITY, 2, 3}, {0x1p-140f, -0x1p-142f, 0, 0}, {-254, 2, 3, 5}}};
    const int8_t want[6][4] = {{127, 0, 2, -2}, {0}, {0}, {0}, {127, -32, 0, 0}, {-127, 1, 2, 2}};
    const float want_scale[] = {1, 0, NAN, INFINITY, 0x1p-140f / 127, 2};
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        int8_t q[6][4];
        float scale[6];
        opw_quantize_per_token_args args = opw_quantize_per_token_defaults();
        args.x = TENSOR(x, OPW_FLOAT32, 2, 3, 4);
        args.q = TENSOR(q, OPW_INT8, 2, 3, 4);
        args.scale = TENSOR(scale, OPW_FLOAT32, 2, 3);
        assert_ok(opw_quantize_per_token(&args));
        assert_memory_equal(q, want, sizeof q);
        assert_memory_equal(scale, want_scale, sizeof scale);
    }
}

TEST(there_is_a_scale_per_row_of_the_last_axis) {
    opw_quantize_per_token_args args = opw_quantize_per_token_defaults();
    args.x = TENSOR(NULL, OPW_FLOAT32, 2, 5, 8);
    opw_shape shapes[2];
    assert_ok(opw_quantize_per_token_infer(&args, shapes, 2));
    assert_int_equal(shapes[1].ndim, 2);
    assert_memory_equal(shapes[1].dims, DIMS(2, 5), 2 * sizeof(int64_t));
}

TEST(a_row_of_zeros_gives_the_bias_and_nan_spoils_its_own_row) {
    float x[3][2] = {{0, 0}, {NAN, 1}, {127, 1}}, scale[] = {1, 2}, bias[] = {0.1f, -7}, out[3][2];
    int8_t b[2][2] = {{1, 2}, {3, 4}};
    opw_quant_linear_args args = opw_quant_linear_defaults();
    args.x = TENSOR(x, OPW_FLOAT32, 3, 2);
    args.b = TENSOR(b, OPW_INT8, 2, 2);
    args.b_scale = TENSOR(scale, OPW_FLOAT32, 2);
    args.bias = TENSOR(bias, OPW_FLOAT32, 2);
    args.out = TENSOR(out, OPW_FLOAT32, 3, 2);
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        assert_ok(opw_quant_linear(&args));
        assert_memory_equal(out, ((float[]){0.1f, -7, NAN, NAN, 130.1f, 509}), sizeof out);
    }
}

/* 2^-24 + 2^-24 + 1 would be 1 in the other order, and -(3 + 2^-21) + 3 * (1 + 2^-23) would be 0
 * if the product were rounded. */
TEST(blocks_are_fused_into_the_total_in_order) {
    enum { K = 192 };
    static int8_t a[2][K], b[K];
    float one = 1, out[2];
    float scales[2][3] = {{0x1p-24f, 0x1p-24f, 1}, {-0x1.8p1f - 0x1p-21f, 0x1.000002p0f, 0}};
    b[0] = b[64] = b[128] = a[0][0] = a[0][64] = a[0][128] = a[1][0] = 1;
    a[1][64] = 3;
    opw_quant_matmul_args args = opw_quant_matmul_defaults();
    args.a = TENSOR(a, OPW_INT8, 2, K);
    args.b = TENSOR(b, OPW_INT8, K, 1);
    args.a_scale = with_strides(TENSOR(&one, OPW_FLOAT32, 2), DIMS(0));
    args.b_scale = TENSOR(&one, OPW_FLOAT32, 1);
    args.a_block_scale = TENSOR(scales, OPW_FLOAT32, 2, 3);
    args.block_size = 64;
    args.out = TENSOR(out, OPW_FLOAT32, 2, 1);
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        assert_ok(opw_quant_matmul(&args));
        assert_memory_equal(out, ((float[]){0x1.000002p0f, -0x1p-23f}), sizeof out);
    }
}

/* ---- Packed weights ---- */

TEST(bad_packed_weights_are_refused) {
    static int8_t a[8], b[8][3];
    float out[3] = {5, 5, 5};
    const opw_tensor *row = TENSOR(a, OPW_INT8, 1, 8), *result = TENSOR(out, OPW_FLOAT32, 1, 3);
    int64_t size;
    const opw_tensor packed = pack_of(TENSOR(b, OPW_INT8, 8, 3), &size);
    assert_refused(multiply(TENSOR(a, OPW_INT8, 1, 7), &packed, 1, 1, result), OPW_ERROR_ARGUMENT,
                   "[7,3] to fit the activations and `b_scale`, got [8,3]");
    assert_refused(multiply(row, TENSOR(packed.data, OPW_UINT8, size - 1), 1, 1, result),
                   OPW_ERROR_ARGUMENT, "cut off");
    assert_refused(multiply(row, TENSOR(packed.data, OPW_UINT8, 10), 1, 1, result),
                   OPW_ERROR_ARGUMENT, "not one that");
    assert_refused(multiply(row, TENSOR(NULL, OPW_UINT8, 0), 1, 1, result), OPW_ERROR_ARGUMENT,
                   "not one that");
    assert_refused(
        multiply(row, with_strides(TENSOR(packed.data, OPW_UINT8, size), DIMS(0)), 1, 1, result),
        OPW_ERROR_ARGUMENT, "stride 1");
    assert_memory_equal(out, ((float[]){5, 5, 5}), sizeof out);
    assert_refused(opw_packed_size(131072, 1, &size), OPW_ERROR_ARGUMENT, "at most 131071");
    assert_refused(opw_packed_size(4, -1, &size), OPW_ERROR_ARGUMENT, "packed_size: k and n");
    test_free(packed.data);
}

TEST(weights_packed_for_another_tier_are_refused) {
    static int8_t a[8], b[8][3];
    float out[3];
    int64_t size;
    const ow_tier *tier = NULL;
    assert_true(next_tier(&tier));
    const opw_tensor portable = pack_of(TENSOR(b, OPW_INT8, 8, 3), &size);
    opw_unpack_args unpack = opw_unpack_defaults();
    unpack.packed = &portable;
    unpack.b = TENSOR(b, OPW_INT8, 8, 3);
    assert_ok(opw_unpack(&unpack));
    int others = 0;
    for (; next_tier(&tier); others++) {
        assert_refused(
            multiply(TENSOR(a, OPW_INT8, 1, 8), &portable, 1, 1, TENSOR(out, OPW_FLOAT32, 1, 3)),
            OPW_ERROR_ARGUMENT, "`b` was packed for the tier portable");
        assert_refused(opw_unpack(&unpack), OPW_ERROR_ARGUMENT, "packed for the tier portable");
    }
    test_free(portable.data);
    if (others == 0)
        skip();
}

/* ---- Plans ---- */

TEST(the_workspace_is_bounded_for_each_thread) {
    static const char *const lines[] = {"quant_matmul 1048576 1048576 1024 0 0 threads=2",
                                        "quant_matmul 2048 14336 14336 0 1 threads=64",
                                        "quant_linear 512 65536 131071 0 threads=64",
                                        "quant_linear 512 65536 131071 0 threads=64 block_size=64"};
    for (const ow_tier *tier = NULL; next_tier(&tier);)
        for (int i = 0; i < OW_COUNT(lines); i++) {
            const opw_plan plan = plan_of(lines[i]);
            assert_in_range(opw_plan_workspace_size(&plan), 1, (size_t)plan.threads * (5 << 20));
        }
}

/* Experts also have buffers that all threads share. */
TEST(the_scratch_of_experts_is_bounded) {
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        const opw_plan plan = plan_of("quant_moe_experts T=1024 k=1 E=2 N=512 H=14336 "
                                      "gate_up_proj=int8[2,512,14336] down_proj=int8[2,14336,256]");
        assert_in_range(plan.scratch.used, 1, 5 << 20);
    }
}

TEST(shape_and_layout_choose_the_kernel) {
    const ow_tier *tier = NULL;
    next_tier(&tier);
    while (next_tier(&tier)) {
        ow_cpu cpu = {tier->isa, 32 << 10, 1 << 20, .uarch = OW_UARCH_ICELAKE};
        ow_cpu_pretend(&cpu);
        assert_string_equal(plan_of("quant_matmul 1 512 512 0 1").kernel,
                            "int8_few_rows_column_major");
        cpu.uarch = OW_UARCH_ZEN5;
        ow_cpu_pretend(&cpu);
        assert_string_equal(plan_of("quant_matmul 1 512 512 0 1").kernel,
                            ow_cpu_has(&cpu, OW_ISA_AVX512)
                                ? "int8_few_rows_column_major_one_stream"
                                : "int8_few_rows_column_major");
    }
    assert_string_equal(plan_of("quant_matmul 64 512 512 0 1").kernel, "int8_blocked_column_major");
    assert_string_equal(plan_of("quant_matmul 64 512 512 1 0").kernel, "int8_blocked_row_major");
    assert_int_equal(plan_of("quant_matmul 1 4096 4096 0 0 threads=16").threads, 16);
    assert_int_equal(plan_of("quant_matmul 4096 16 4096 0 1 threads=16").threads, 16);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quant_matmul_matches_the_reference),
        cmocka_unit_test(quant_linear_matches_the_reference),
        cmocka_unit_test(scale_blocks_match_the_reference),
        cmocka_unit_test(quantize_per_token_matches_the_reference),
        cmocka_unit_test(pack_and_unpack_match_the_reference),
        cmocka_unit_test(sums_neither_saturate_nor_pass_through_f16),
        cmocka_unit_test(sums_are_exact_at_the_largest_k),
        cmocka_unit_test(rare_large_codes_give_exact_sums),
        cmocka_unit_test(the_channel_scale_comes_first),
        cmocka_unit_test(the_stride_of_an_axis_of_one_is_not_trusted),
        cmocka_unit_test(offsets_pass_two_to_the_32),
        cmocka_unit_test(tensors_pass_two_to_the_31_elements),
        cmocka_unit_test(every_nan_has_the_same_bits),
        cmocka_unit_test(quantizing_rounds_to_even_and_keeps_rows_apart),
        cmocka_unit_test(there_is_a_scale_per_row_of_the_last_axis),
        cmocka_unit_test(a_row_of_zeros_gives_the_bias_and_nan_spoils_its_own_row),
        cmocka_unit_test(blocks_are_fused_into_the_total_in_order),
        cmocka_unit_test(bad_packed_weights_are_refused),
        cmocka_unit_test(weights_packed_for_another_tier_are_refused),
        cmocka_unit_test(the_workspace_is_bounded_for_each_thread),
        cmocka_unit_test(the_scratch_of_experts_is_bounded),
        cmocka_unit_test(shape_and_layout_choose_the_kernel),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
