#include "problem/verify.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "base/element.h"
#include "base/status.h"
#include "core/launch.h"
#include "problem/groups.h"
#include "problem/tolerance.h"

/* ---- Comparing ---- */

/* Without a tolerance the bits must agree, but any NaN is as good as another. */
static bool agrees(double got, double want, opw_dtype dtype, bool is_exact, double bound) {
    if (isnan(want) || isnan(got))
        return isnan(want) && isnan(got);
    if (is_exact || isinf(want))
        return got == want && signbit(got) == signbit(want);
    /* Both sides were rounded to the dtype, which can put nearly equal values an ULP apart. */
    return fabs(got - want) <= bound + ulp_bound(dtype, want);
}

static void compare(verdict *result, const ow_param *param, const ow_view *got, const ow_view *want,
                    int64_t row) {
    const tensor_test_data *declared = tensor_test_data_of(param);
    const bool is_exact =
        !declared->tolerance || (declared->exact_on_integers && result->is_integer);
    double largest = declared->least_magnitude;
    for (int64_t i = 0; !is_exact && i < want->numel; i++)
        if (isfinite(ow_get(want, i)))
            largest = fmax(largest, fabs(ow_get(want, i)));
    const double bound =
        tolerance_bound(largest, want->dtype, declared->tolerance, declared->roundings);
    for (int64_t i = 0; i < want->numel; i++) {
        const int64_t offset = ow_view_offset(want, want->rank, i); /* the layouts are equal */
        if (memcmp(got->data + offset, want->data + offset, opw_dtype_size(want->dtype)) == 0)
            continue;
        const double actual = ow_get(got, i), expected = ow_get(want, i);
        /* An intermediate that is rounded to zero turns an infinite product into NaN. */
        if (declared->roundings && isinf(expected) && isnan(actual))
            continue;
        if (ow_dtype_is_float(want->dtype) &&
            agrees(actual, expected, want->dtype, is_exact, bound))
            continue;
        if (result->mismatches++)
            continue;
        ow_text text = ow_text_in(result->first, sizeof result->first);
        ow_text_add(&text, "`%s`, element %" PRId64, param->info.name, i);
        if (row >= 0)
            ow_text_add(&text, " of row %" PRId64, row);
        ow_text_add(&text, ": got %.9g, expected %.9g", actual, expected);
    }
}

static bool is_written(const ow_call *call, int index) {
    return ow_call_tensor(call, index) &&
           ow_param_is(&call->op->params[index], OPW_PARAM_OUTPUT | OPW_PARAM_IN_PLACE);
}

static opw_status run_and_compare(verdict *result, const ow_call *got, ow_call *want,
                                  const ow_args *args, int64_t row) {
    OW_TRY(ow_call_reference(want, args));
    for (int i = 0; i < ow_tensor_count(got->op); i++)
        if (is_written(got, i))
            compare(result, &got->op->params[i], &got->tensor[i], &want->tensor[i], row);
    return OPW_OK;
}

/* Finds stray writes: once the kernel's results are copied over the reference's, the memory of the
 * two instances must be equal in every byte. */
static void check_stray_writes(verdict *result, const instance *ran, const ow_call *got,
                               const instance *reference, const ow_call *want) {
    for (int i = 0; i < ow_tensor_count(got->op); i++) {
        const ow_view *view = ow_call_tensor(got, i);
        const size_t bytes = ran->tensor[i].bytes;
        if (!view || !ow_view_same_layout(view, &want->tensor[i]) ||
            (is_written(got, i) && bytes == (size_t)ow_view_bytes(view)))
            continue;
        for (int64_t at = 0; is_written(got, i) && at < view->numel; at++)
            memcpy(ow_view_element(&want->tensor[i], at), ow_view_element(view, at),
                   opw_dtype_size(view->dtype));
        if (memcmp(ran->tensor[i].tensor.data, reference->tensor[i].tensor.data, bytes) != 0 &&
            !result->mismatches++)
            snprintf(result->first, sizeof result->first,
                     "a stray write changed the memory of `%s`", got->op->params[i].info.name);
    }
}

/* ---- Rows ---- */

/* The axes [*first, *first + *count) of a tensor that count the op's rows. */
static void find_row_axes(const ow_call *call, int index, int *first, int *count) {
    const ow_op *op = call->op;
    const ow_pattern *pattern = pattern_of(&op->params[index]);
    const ow_view *view = ow_call_tensor(call, index);
    *first = *count = 0;
    if (!view || !pattern || !test_data_of(op)->rows ||
        (op->params[index].packed_by && ow_is_packed(view)))
        return;
    const int batch_rank = view->rank - pattern->rank;
    if (strcmp(test_data_of(op)->rows, "...") == 0)
        *count = batch_rank;
    for (int i = 0; i < pattern->rank; i++)
        if (pattern->axes[i].kind == OW_AXIS_SYMBOL &&
            strcmp(op->symbols[pattern->axes[i].value].name, test_data_of(op)->rows) == 0) {
            *first = batch_rank + i;
            *count = 1;
        }
}

/* The rows that can be checked one by one. 1 if a result, such as a sum, depends on all of them. */
static int64_t count_rows(const ow_call *call) {
    int64_t rows = 1;
    for (int i = 0, first, count; i < ow_tensor_count(call->op); i++) {
        if (!is_written(call, i))
            continue;
        find_row_axes(call, i, &first, &count);
        if (count == 0)
            return 1;
        rows = 1;
        for (int axis = first; axis < first + count; axis++)
            rows *= call->tensor[i].shape[axis];
    }
    return rows;
}

static void narrow_to_row(ow_call *call, int64_t row) {
    const ow_op *op = call->op;
    for (int i = 0; i < op->symbol_count; i++)
        if (strcmp(op->symbols[i].name, test_data_of(op)->rows) == 0)
            call->symbol[i] = 1;
    for (int i = 0, first, count; i < ow_tensor_count(op); i++) {
        ow_view *view = &call->tensor[i];
        int64_t rest = row;
        find_row_axes(call, i, &first, &count);
        for (int axis = first + count - 1; axis >= first; axis--) {
            view->data += rest % view->shape[axis] * view->stride[axis];
            rest /= view->shape[axis];
            view->numel /= view->shape[axis];
            view->shape[axis] = 1;
        }
    }
}

static opw_status verify_against(verdict *result, const instance *ran, const instance *reference,
                                 double budget) {
    enum { MIN_ROWS = 4, ELEMENT_COST = 100 };
    ow_call got, want;
    OW_TRY(ow_call_init(&got, &ran->args));
    OW_TRY(ow_call_init(&want, &reference->args));
    double cost = got.op->operations ? got.op->operations(&got) : 0;
    for (int i = 0; i < ow_tensor_count(got.op); i++)
        cost += is_written(&got, i) ? ELEMENT_COST * (double)got.tensor[i].numel : 0;
    result->rows = result->rows_checked = count_rows(&got);
    if (cost <= budget || result->rows <= MIN_ROWS) {
        OW_TRY(run_and_compare(result, &got, &want, &reference->args, -1));
        check_stray_writes(result, ran, &got, reference, &want);
        return OPW_OK;
    }

    /* One row from each of several bands. */
    const int64_t bands = ow_max(MIN_ROWS, (int64_t)(budget / cost * (double)result->rows));
    rng source = {ran->made_with.seed};
    result->rows_checked = bands;
    for (int64_t band = 0; band < bands; band++) {
        const int64_t first = ow_part_start(result->rows, bands, band);
        const int64_t last = ow_part_start(result->rows, bands, band + 1) - 1;
        const int64_t row = band == 0           ? first
                            : band == bands - 1 ? last
                                                : rng_int(&source, first, last);
        ow_call got_row = got, want_row = want;
        narrow_to_row(&got_row, row);
        narrow_to_row(&want_row, row);
        OW_TRY(run_and_compare(result, &got_row, &want_row, &reference->args, row));
    }
    return OPW_OK;
}

opw_status verify(verdict *result, const instance *ran, double budget) {
    *result = (verdict){.is_integer = groups_multiply_integers(ran->source)};
    instance reference;
    opw_status status = instance_create(&reference, ran->source, &ran->made_with, true);
    if (status == OPW_OK)
        status = verify_against(result, ran, &reference, budget);
    instance_destroy(&reference);
    return status;
}
