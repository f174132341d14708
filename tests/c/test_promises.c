/* The promises of docs/c-api.md, for every op of the registry. Promise 3 is the differential test
 * of test_registry.c, promise 6 is in test_sizes.c and promise 7 in test_concurrency.c. */
#include <sys/mman.h>
#include <unistd.h>

#include "base/element.h"
#include "harness/sample.h"
#include "harness/testing.h"

/* ---- 1: exact results ---- */

static bool is_exact(const ow_op *op) {
    for (int i = 0; i < ow_tensor_count(op); i++) {
        const ow_param *param = &op->params[i];
        if (tensor_test_data_of(param)->tolerance || param->packed_only ||
            param->info.dtypes[0] == OPW_UINT8)
            return false;
    }
    return true;
}

TEST(exact_ops_give_the_same_bits_on_every_tier) {
    FOR_EACH_OP (op) {
        ow_cpu_pretend(NULL);
        const uint64_t best = digest_of_a_call(op, 1);
        for (const ow_tier *tier = NULL; is_exact(op) && next_tier(&tier);)
            if (digest_of_a_call(op, 1) != best)
                fail_msg("%s differs on %s", op->info.name, tier->name);
    }
}

/* The axis of a tensor that counts the op's independent rows, or -1. */
static int row_axis(const ow_op *op, int index) {
    const ow_pattern *pattern = pattern_of(&op->params[index]);
    if (!pattern || strcmp(test_data_of(op)->rows, "...") == 0)
        return pattern && pattern->has_batch ? 0 : -1;
    for (int axis = 0; axis < pattern->rank; axis++)
        if (pattern->axes[axis].kind == OW_AXIS_SYMBOL &&
            strcmp(op->symbols[pattern->axes[axis].value].name, test_data_of(op)->rows) == 0)
            return axis;
    return -1;
}

/* Returns false past the last row. */
static bool narrow_to_row(sample *it, int64_t row) {
    for (int i = 0; i < ow_tensor_count(it->op); i++) {
        buffer *tensor = sample_tensor(it, i);
        const int axis = row_axis(it->op, i);
        if (!tensor || axis < 0)
            continue;
        if (row == it->parsed.tensor[i].shape[axis])
            return false;
        tensor->spec.shape[axis] = 1;
        tensor->tensor.byte_offset =
            (uint64_t)(row * tensor->spec.strides[axis] * ow_dtype_size(tensor->spec.dtype));
    }
    return true;
}

TEST(a_row_of_an_int8_product_has_the_same_bits_alone) {
    FOR_EACH_OP (op)
        for (const ow_tier *tier = NULL; test_data_of(op)->unit == UNIT_INT8 && next_tier(&tier);) {
            sample it;
            sample_open(&it, op);
            for (int64_t row = 0; narrow_to_row(&it, row); row++)
                assert_ok(sample_call(&it));
            assert_int_equal(sample_digest(&it), digest_of_a_call(op, 1));
            sample_close(&it);
        }
}

/* ---- 2: any thread count ---- */

static uint64_t digest_of_the_reference(const ow_op *op, int threads) {
    sample it;
    sample_open(&it, op);
    sample_set_threads(&it, threads);
    assert_ok(opw_call_reference(it.name, it.list, it.count));
    const uint64_t digest = sample_digest(&it);
    sample_close(&it);
    return digest;
}

TEST(the_thread_count_changes_no_bit) {
    static const int counts[] = {2, 3, 16};
    FOR_EACH_OP (op) {
        const uint64_t alone = digest_of_a_call(op, 1), reference = digest_of_the_reference(op, 1);
        for (int i = 0; i < OW_COUNT(counts); i++)
            if (digest_of_a_call(op, counts[i]) != alone ||
                digest_of_the_reference(op, counts[i]) != reference)
                fail_msg("%s differs on %d threads", op->info.name, counts[i]);
    }
}

TEST(the_thread_count_changes_no_bit_with_any_row_of_the_tuning_table) {
    ow_cpu cpu;
    ow_cpu_pretend(NULL);
    assert_ok(ow_cpu_get(&cpu, "test"));
    for (cpu.uarch = 0; cpu.uarch < OW_UARCH_COUNT; cpu.uarch++) {
        ow_cpu_pretend(&cpu);
        FOR_EACH_OP (op)
            if (digest_of_a_call(op, 3) != digest_of_a_call(op, 1))
                fail_msg("%s differs on 3 threads with row %d", op->info.name, cpu.uarch);
    }
    ow_cpu_pretend(NULL);
}

/* ---- 4: refusals ---- */

/* Whether the call was refused. Then it has changed nothing, and the reference refuses it too. */
static bool is_refused(const sample *it) {
    const uint64_t before = sample_digest(it);
    const opw_status status = sample_call(it);
    if (status == OPW_OK)
        return false;
    assert_non_null(strstr(opw_last_error(), it->name));
    assert_int_equal(opw_call_reference(it->name, it->list, it->count), status);
    if (sample_digest(it) != before)
        fail_msg("this refusal wrote something: %s", opw_last_error());
    return true;
}

TEST(a_call_that_is_refused_for_a_tensor_writes_nothing) {
    FOR_EACH_OP (op) {
        sample it;
        sample_open(&it, op);
        for (int i = 0; i < ow_tensor_count(op); i++) {
            if (!sample_tensor(&it, i))
                continue;
            const opw_tensor good = it.made.tensor[i].tensor;
            opw_tensor bad[] = {good, good, good, good};
            bad[0].device.device_type = 2;
            bad[1].dtype = 0x10101;
            bad[2].ndim = OPW_MAX_RANK + 1;
            bad[3].data = NULL;
            const bool has_data = !ow_param_is(&op->params[i], OPW_PARAM_SHAPE_ONLY);
            for (int which = 0; which < 3 + has_data; which++) {
                it.list[i].value.tensor = &bad[which];
                assert_true(is_refused(&it));
            }
            it.list[i].value.tensor = &it.made.tensor[i].tensor;
            for (int axis = 0; axis < good.ndim; axis++) {
                it.made.tensor[i].spec.shape[axis]--;
                assert_true(is_refused(&it) || i < op->info.input_count);
                it.made.tensor[i].spec.shape[axis]++;
            }
        }
        sample_close(&it);
    }
}

/* Returns how many of the values were refused. The others must at least stay within the tensors. */
static int try_bad_indices(sample *it, int index) {
    static const double bad[] = {INT32_MIN, -2, 1000003, INT32_MAX};
    ow_view view;
    int refusals = 0;
    assert_ok(ow_view_init(&view, &sample_tensor(it, index)->tensor, "test", "indices"));
    for (int i = 0; i < 2 * OW_COUNT(bad); i++) {
        const int64_t at = i % 2 * (view.numel - 1);
        const double good = ow_get(&view, at);
        ow_set(&view, at, bad[i / 2]);
        refusals += is_refused(it);
        ow_set(&view, at, good);
    }
    return refusals;
}

TEST(a_call_that_is_refused_for_its_values_writes_nothing) {
    static const char *const ways[] = {"", "%s=auto", "%s={0,1}", "%s={0,37}"};
    FOR_EACH_OP (op) {
        int refusals = 0, tried = 0;
        for (int i = 0; i < op->info.input_count; i++)
            for (int way = 0; way < OW_COUNT(ways); way++) {
                char words[128];
                sample it;
                snprintf(words, sizeof words, ways[way], op->params[i].info.name);
                if (!ow_dtype_in(OPW_INT32, op->params[i].info.dtypes) ||
                    !sample_try(&it, op, words))
                    continue;
                if (sample_tensor(&it, i)) {
                    refusals += try_bad_indices(&it, i);
                    tried++;
                }
                sample_close(&it);
            }
        if (op->check && tried && !refusals)
            fail_msg("%s refused no index", op->info.name);
    }
}

/* ---- 5: inputs and overlaps ---- */

TEST(inputs_may_be_read_only) {
    const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    FOR_EACH_OP (op)
        for (const ow_tier *tier = NULL; next_tier(&tier);) {
            sample it;
            sample_open(&it, op);
            for (int i = 0; i < op->info.input_count; i++) {
                char *data = it.made.tensor[i].tensor.data;
                const size_t before = (uintptr_t)data % page;
                const bool is_read = !ow_param_is(&op->params[i], OPW_PARAM_SHAPE_ONLY);
                if (data && !sample_writes(&it, i))
                    assert_int_equal(mprotect(data - before, before + it.made.tensor[i].bytes,
                                              is_read ? PROT_READ : PROT_NONE),
                                     0);
            }
            assert_ok(sample_call(&it));
            assert_ok(opw_call_reference(it.name, it.list, it.count));
            sample_close(&it);
        }
}

TEST(an_output_may_be_the_input_that_it_declares) {
    FOR_EACH_OP (op)
        for (int i = op->info.input_count; i < ow_tensor_count(op); i++) {
            if (!op->params[i].may_alias)
                continue;
            sample apart, same;
            sample_open(&apart, op);
            sample_open(&same, op);
            const buffer *input = sample_tensor(&same, ow_param_index(op, op->params[i].may_alias));
            same.list[i].value.tensor = &input->tensor;
            sample_set_threads(&same, 3);
            assert_ok(sample_call(&apart));
            assert_ok(sample_call(&same));
            assert_memory_equal(input->tensor.data, apart.made.tensor[i].tensor.data, input->bytes);
            sample_close(&apart);
            sample_close(&same);
        }
}

static void check_overlaps_of(sample *it, int index) {
    buffer *written = sample_tensor(it, index);
    for (int other = 0; other < ow_tensor_count(it->op); other++) {
        const buffer *neighbour = sample_tensor(it, other);
        if (!neighbour || other == index ||
            ow_param_is(&it->op->params[other], OPW_PARAM_SHAPE_ONLY))
            continue;
        opw_tensor moved = written->tensor;
        moved.data = (char *)neighbour->tensor.data + neighbour->bytes - 1;
        it->list[index].value.tensor = &moved;
        assert_true(is_refused(it));
    }
    it->list[index].value.tensor = &written->tensor;
    for (int axis = 0; axis < written->spec.rank; axis++) {
        const int64_t stride = written->spec.strides[axis];
        written->spec.strides[axis] = 0;
        assert_true(written->spec.shape[axis] == 1 || is_refused(it));
        written->spec.strides[axis] = stride;
    }
}

TEST(an_output_that_overlaps_anything_is_refused) {
    FOR_EACH_OP (op) {
        sample it;
        sample_open(&it, op);
        for (int i = 0; i < ow_tensor_count(op); i++)
            if (sample_tensor(&it, i) && sample_writes(&it, i))
                check_overlaps_of(&it, i);
        sample_close(&it);
    }
}

TEST(tensors_may_touch_in_one_buffer) {
    FOR_EACH_OP (op) {
        sample it;
        sample_open(&it, op);
        opw_tensor slices[OW_MAX_TENSORS];
        size_t bytes = 1;
        for (int i = 0; i < ow_tensor_count(op); i++)
            bytes += it.made.tensor[i].bytes;
        char *all = test_malloc(bytes), *next = all + 1;
        for (int i = 0; i < ow_tensor_count(op); next += it.made.tensor[i++].bytes)
            if (sample_tensor(&it, i)) {
                slices[i] = it.made.tensor[i].tensor;
                slices[i].data = memcpy(next, slices[i].data, it.made.tensor[i].bytes);
                it.list[i].value.tensor = &slices[i];
            }
        assert_ok(sample_call(&it));
        for (int i = 0; i < ow_tensor_count(op); i++)
            if (sample_tensor(&it, i))
                memcpy(it.made.tensor[i].tensor.data, slices[i].data, it.made.tensor[i].bytes);
        assert_int_equal(sample_digest(&it), digest_of_a_call(op, 1));
        test_free(all);
        sample_close(&it);
    }
}

/* ---- Plans ---- */

/* A planned run skips the checks of arguments that it takes for the planned ones. */
TEST(a_plan_refuses_other_strides_devices_and_attributes) {
    FOR_EACH_OP (op) {
        sample it;
        sample_open(&it, op);
        planned with = sample_plan(&it);
        const uint64_t before = sample_digest(&it);
        for (int i = 0; i < ow_tensor_count(op); i++) {
            buffer *given = sample_tensor(&it, i);
            for (int axis = 0; given && axis < given->spec.rank; axis++) {
                given->spec.strides[axis] *= -1;
                if (given->spec.shape[axis] > 1 && given->bytes)
                    assert_int_not_equal(sample_run(&it, &with), OPW_OK);
                given->spec.strides[axis] *= -1;
            }
            if (!given)
                continue;
            given->tensor.device.device_type = OPW_DEVICE_CUDA;
            assert_int_equal(sample_run(&it, &with), OPW_ERROR_DEVICE);
            given->tensor.device.device_type = OPW_DEVICE_CPU;
        }
        for (int i = ow_tensor_count(op); i < ow_param_count(op); i++) {
            opw_value *value = &it.list[i].value;
            const opw_value was = *value;
            if (it.list[i].kind == OPW_KIND_STRING)
                value->string = "another";
            else
                value->integer ^= 1;
            assert_int_not_equal(sample_run(&it, &with), OPW_OK);
            *value = was;
        }
        assert_int_equal(sample_digest(&it), before);
        assert_ok(sample_run(&it, &with));
        planned_destroy(&with);
        sample_close(&it);
    }
}

TEST(a_plan_refuses_other_shapes_and_too_little_workspace) {
    FOR_EACH_OP (op) {
        sample it;
        sample_open(&it, op);
        planned with = sample_plan(&it);
        const uint64_t before = sample_digest(&it);
        for (int i = 0; i < ow_tensor_count(op); i++)
            for (int axis = 0; sample_tensor(&it, i) && axis < it.made.tensor[i].spec.rank;
                 axis++) {
                it.made.tensor[i].spec.shape[axis]--;
                assert_int_not_equal(sample_run(&it, &with), OPW_OK);
                it.made.tensor[i].spec.shape[axis]++;
            }
        if (with.exec.workspace_size--)
            assert_refused(sample_run(&it, &with), OPW_ERROR_ARGUMENT, "workspace");
        with.exec.workspace_size++;
        assert_int_equal(sample_digest(&it), before);

        sample wider;
        char words[64];
        snprintf(words, sizeof words, "%s=float16", op->data_type->info.name);
        if (sample_try(&wider, op, words)) {
            if (sample_digest(&wider) != before)
                assert_refused(sample_run(&wider, &with), OPW_ERROR_ARGUMENT, "planned");
            sample_close(&wider);
        }
        assert_ok(sample_run(&it, &with));
        assert_int_equal(sample_digest(&it), digest_of_a_call(op, 1));
        planned_destroy(&with);
        sample_close(&it);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(exact_ops_give_the_same_bits_on_every_tier),
        cmocka_unit_test(a_row_of_an_int8_product_has_the_same_bits_alone),
        cmocka_unit_test(the_thread_count_changes_no_bit),
        cmocka_unit_test(the_thread_count_changes_no_bit_with_any_row_of_the_tuning_table),
        cmocka_unit_test(a_call_that_is_refused_for_a_tensor_writes_nothing),
        cmocka_unit_test(a_call_that_is_refused_for_its_values_writes_nothing),
        cmocka_unit_test(inputs_may_be_read_only),
        cmocka_unit_test(an_output_may_be_the_input_that_it_declares),
        cmocka_unit_test(an_output_that_overlaps_anything_is_refused),
        cmocka_unit_test(tensors_may_touch_in_one_buffer),
        cmocka_unit_test(a_plan_refuses_other_strides_devices_and_attributes),
        cmocka_unit_test(a_plan_refuses_other_shapes_and_too_little_workspace),
    };
    ow_cycles_per_thread = 1;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
