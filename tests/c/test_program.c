/* Programs: every op's bits, the placing of temporaries, and what is refused. */
#include "harness/sample.h"
#include "harness/testing.h"

static opw_program *new_program(int threads) {
    opw_program *program;
    assert_ok(opw_program_create(threads, &program));
    return program;
}

static opw_tensor tensor_like(opw_program *program, const opw_tensor *model) {
    opw_tensor tensor;
    assert_ok(opw_program_tensor(program, model->dtype, model->ndim, model->shape, &tensor));
    return tensor;
}

static opw_status run(const opw_program *program, const opw_tensor *slots, size_t count,
                      opw_parallel_for *parallel_for) {
    opw_exec exec = opw_exec_defaults();
    exec.parallel_for = parallel_for;
    exec.workspace_size = opw_program_workspace_size(program);
    char *memory = malloc(exec.workspace_size + 1);
    exec.workspace = memory + 1;
    const opw_status status = opw_program_run(program, slots, count, &exec);
    free(memory);
    return status;
}

/* The worst pool for a crew: nobody is there to follow, and the last index comes first. */
static void in_turn(void *pool, int count, void (*body)(void *, int), void *context) {
    (void)pool;
    while (count-- > 0)
        body(context, count);
}

/* ---- Every op ---- */

/* Each tensor is a view of a slot of bytes, or with `all_fixed` is the sample's own. */
static uint64_t digest_of_a_replay(const ow_op *op, bool all_fixed, opw_parallel_for *pool) {
    sample it;
    sample_open(&it, op);
    sample_set_threads(&it, 0);
    opw_program *program = new_program(3);
    opw_tensor slots[OW_MAX_TENSORS], given[OW_MAX_TENSORS], views[OW_MAX_TENSORS];
    int64_t bytes[OW_MAX_TENSORS];
    size_t count = 0;
    for (int i = 0; i < ow_tensor_count(op); i++) {
        const buffer *tensor = sample_tensor(&it, i);
        if (!tensor || all_fixed || op->params[i].packed_only)
            continue;
        bytes[i] = (int64_t)tensor->bytes;
        given[count] = opw_dense_tensor(tensor->tensor.data, OPW_UINT8, 1, &bytes[i]);
        slots[count] = tensor_like(program, &given[count]);
        views[i] = tensor->tensor;
        views[i].data = slots[count].data;
        views[i].device = slots[count++].device;
        it.list[i].value.tensor = &views[i];
    }
    assert_ok(opw_call_record(program, it.name, it.list, it.count));
    assert_ok(opw_program_finish(program, slots, count));
    assert_ok(run(program, given, count, pool));
    opw_program_destroy(program);
    const uint64_t digest = sample_digest(&it);
    sample_close(&it);
    return digest;
}

TEST(a_replay_of_each_op_has_the_bits_of_its_call) {
    FOR_EACH_OP (op) {
        const uint64_t expected = digest_of_a_call(op, 1);
        if (digest_of_a_replay(op, true, in_turn) != expected ||
            digest_of_a_replay(op, false, NULL) != expected ||
            digest_of_a_replay(op, false, on_own_threads) != expected)
            fail_msg("%s differs in a program", op->info.name);
    }
}

/* ---- A chain of calls ---- */

enum { ROWS = 24, WIDTH = 40, LAYERS = 50 };

static float weights[WIDTH * WIDTH], first[ROWS * WIDTH], last[ROWS * WIDTH];

static opw_linear_args layer(const opw_tensor *input, const opw_tensor *weight,
                             const opw_tensor *out) {
    opw_linear_args args = opw_linear_defaults();
    args.input = input;
    args.weight = weight;
    args.out = out;
    return args;
}

static opw_status record_layer(opw_program *program, const opw_tensor *in, const opw_tensor *out) {
    const opw_linear_args args = layer(in, TENSOR(weights, OPW_FLOAT32, WIDTH, WIDTH), out);
    return opw_linear_record(program, &args);
}

#define ROWS_AT(data) TENSOR(data, OPW_FLOAT32, ROWS, WIDTH)

static opw_program *chain_of(int layers) {
    opw_program *program = new_program(4);
    const opw_tensor *like = ROWS_AT(NULL);
    opw_tensor ends[2] = {tensor_like(program, like)};
    ends[1] = ends[0];
    for (int i = 0; i < layers; i++) {
        const opw_tensor next = tensor_like(program, like);
        assert_ok(record_layer(program, &ends[1], &next));
        ends[1] = next;
    }
    assert_ok(opw_program_finish(program, ends, 2));
    return program;
}

TEST(a_long_chain_has_the_bits_of_its_calls_in_the_workspace_of_a_short_one) {
    static float even[ROWS * WIDTH], odd[ROWS * WIDTH];
    for (int i = 0; i < WIDTH * WIDTH; i++)
        weights[i] = sinf((float)(i * i)) / 4;
    for (int i = 0; i < ROWS * WIDTH; i++)
        even[i] = first[i] = cosf((float)i);
    for (int i = 0; i < LAYERS; i++) {
        const opw_linear_args args =
            layer(ROWS_AT(i % 2 ? odd : even), TENSOR(weights, OPW_FLOAT32, WIDTH, WIDTH),
                  ROWS_AT(i % 2 ? even : odd));
        assert_ok(opw_linear(&args));
    }
    opw_program *program = chain_of(LAYERS), *shorter = chain_of(3);
    assert_int_equal(opw_program_workspace_size(program), opw_program_workspace_size(shorter));
    assert_non_null(strstr(opw_plan_kernel(opw_program_plan(program, LAYERS - 1)), "float"));
    assert_null(opw_program_plan(program, LAYERS));
    for (int turn = 0; turn < 10; turn++) {
        memset(last, 0, sizeof last);
        assert_ok(run(program, (opw_tensor[]){*ROWS_AT(first), *ROWS_AT(last)}, 2,
                      turn % 2 ? on_own_threads : NULL));
        assert_memory_equal(last, even, sizeof last);
    }
    opw_program_destroy(program);
    opw_program_destroy(shorter);
}

/* ---- Refusals ---- */

TEST(recording_refuses_what_a_run_could_not_do) {
    opw_program *program = new_program(1), *other = new_program(1);
    const opw_tensor *like = ROWS_AT(NULL);
    const opw_tensor x = tensor_like(program, like), y = tensor_like(program, like);
    const opw_tensor foreign = tensor_like(other, like);
    opw_tensor shifted = y, reversed = y;
    shifted.byte_offset = 4;
    reversed.strides = DIMS(-WIDTH, 1);
    assert_refused(record_layer(program, &x, &shifted), OPW_ERROR_ARGUMENT, "bytes 4 to");
    assert_refused(record_layer(program, &reversed, &x), OPW_ERROR_ARGUMENT, "bytes -");
    assert_refused(record_layer(program, &x, &x), OPW_ERROR_ARGUMENT, "overlaps `input`");
    assert_refused(record_layer(program, &foreign, &y), OPW_ERROR_ARGUMENT, "of this program");
    assert_refused(record_layer(program, like, &y), OPW_ERROR_ARGUMENT, "`input` is NULL");
    assert_refused(record_layer(NULL, &x, &y), OPW_ERROR_ARGUMENT, "`program` is NULL");
    const opw_linear_args at_once = layer(&x, TENSOR(weights, OPW_FLOAT32, WIDTH, WIDTH), &y);
    assert_refused(opw_linear(&at_once), OPW_ERROR_DEVICE, "a program's tensor");
    assert_null(opw_program_plan(program, 0));

    assert_ok(record_layer(program, &x, &y));
    assert_refused(run(program, NULL, 0, NULL), OPW_ERROR_ARGUMENT, "not finished");
    assert_refused(opw_program_finish(program, &y, 1), OPW_ERROR_ARGUMENT, "no earlier call");
    assert_refused(opw_program_finish(program, (opw_tensor[]){x, x}, 2), OPW_ERROR_ARGUMENT,
                   "the same tensor");
    assert_refused(opw_program_finish(program, (opw_tensor[]){x, shifted}, 2), OPW_ERROR_ARGUMENT,
                   "a whole tensor");
    assert_ok(opw_program_finish(program, (opw_tensor[]){x, y}, 2));
    assert_refused(record_layer(program, &x, &y), OPW_ERROR_ARGUMENT, "already finished");
    opw_program_destroy(program);
    opw_program_destroy(other);
}

TEST(a_run_refuses_bad_memory) {
    opw_program *program = chain_of(2);
    const struct {
        opw_tensor slots[2];
        const char *words;
    } cases[] = {
        {{*ROWS_AT(first), *ROWS_AT(first)}, "slot 0 overlaps slot 1"},
        {{*ROWS_AT(first), *ROWS_AT(weights + 1)}, "slot 1 overlaps the fixed `weight` of linear"},
        {{*ROWS_AT(NULL), *ROWS_AT(last)}, "slot 0 has NULL data"},
        {{*TENSOR(first, OPW_FLOAT32, WIDTH, ROWS), *ROWS_AT(last)},
         "must be a dense float32[24,40]"},
    };
    for (int i = 0; i < OW_COUNT(cases); i++)
        assert_refused(run(program, cases[i].slots, 2, NULL), OPW_ERROR_ARGUMENT, cases[i].words);

    const opw_tensor slots[] = {*ROWS_AT(first), *ROWS_AT(last)};
    assert_refused(run(program, slots, 1, NULL), OPW_ERROR_ARGUMENT, "has 2 slots, got 1");
    assert_refused(opw_program_run(program, slots, 2, NULL), OPW_ERROR_ARGUMENT, "must have");
    opw_exec exec = opw_exec_defaults();
    exec.workspace_size = opw_program_workspace_size(program);
    exec.workspace = first;
    assert_refused(opw_program_run(program, slots, 2, &exec), OPW_ERROR_ARGUMENT,
                   "`exec.workspace` overlaps slot");
    opw_program_destroy(program);
}

/* The router has more experts than the table has rows, and another thread leads. */
TEST(an_id_that_an_earlier_call_writes_is_checked_in_its_turn) {
    float logits[] = {0, 0, 1}, table[] = {5, 6}, weight, row = -1;
    int64_t id = 0;
    opw_program *program = new_program(2);
    const opw_arg choose[] = {opw_tensor_arg("logits", TENSOR(logits, OPW_FLOAT32, 1, 3)),
                              opw_tensor_arg("top_k_index", TENSOR(&id, OPW_INT64, 1, 1)),
                              opw_tensor_arg("top_k_weights", TENSOR(&weight, OPW_FLOAT32, 1, 1)),
                              opw_int_arg("top_k", 1)};
    const opw_arg look_up[] = {opw_tensor_arg("input", TENSOR(&id, OPW_INT64, 1)),
                               opw_tensor_arg("weight", TENSOR(table, OPW_FLOAT32, 2, 1)),
                               opw_tensor_arg("out", TENSOR(&row, OPW_FLOAT32, 1, 1))};
    assert_ok(record_layer(program, ROWS_AT(first), ROWS_AT(last)));
    assert_ok(opw_call_record(program, "moe_gate", choose, 4));
    assert_ok(opw_call_record(program, "embedding", look_up, 3));
    assert_ok(opw_program_finish(program, NULL, 0));
    assert_refused(run(program, NULL, 0, on_own_threads), OPW_ERROR_ARGUMENT, "`input` has 2");
    assert_true(row == -1);
    logits[1] = 2;
    assert_ok(run(program, NULL, 0, NULL)); /* though `id` is bad at entry */
    assert_true(row == 6);
    opw_program_destroy(program);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_replay_of_each_op_has_the_bits_of_its_call),
        cmocka_unit_test(a_long_chain_has_the_bits_of_its_calls_in_the_workspace_of_a_short_one),
        cmocka_unit_test(recording_refuses_what_a_run_could_not_do),
        cmocka_unit_test(a_run_refuses_bad_memory),
        cmocka_unit_test(an_id_that_an_earlier_call_writes_is_checked_in_its_turn),
    };
    ow_cycles_per_thread = 1;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
