#include "problem/instance.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/element.h"
#include "base/half.h"
#include "base/overlap.h"
#include "base/status.h"
#include "machine/os.h"
#include "problem/groups.h"

/* ---- The default recipe ---- */

static char *allocate_pages(size_t bytes) {
    enum { HUGE_PAGE = 2 << 20 };
    const int64_t alignment = bytes >= HUGE_PAGE ? HUGE_PAGE : OW_CACHE_LINE;
    const int64_t rounded = ow_round_up((int64_t)bytes + 1, alignment);
    char *memory = aligned_alloc((size_t)alignment, (size_t)rounded);
    if (memory)
        ow_advise_huge_pages(memory, rounded);
    return memory;
}

static void release_pages(char *memory, size_t bytes) {
    (void)bytes;
    free(memory);
}

static void fill_bytes(char *memory, int64_t count, rng *source) {
    for (int64_t i = 0; i < count; i += 8) {
        const uint64_t bits = rng_bits(source);
        memcpy(memory + i, &bits, (size_t)ow_min(8, count - i));
    }
}

static double draw_real(double low, double high, double step, rng *source) {
    const double value = rng_real(source, low, high);
    return step ? step * round(value / step) : value;
}

static void fill_uniform(char *memory, int64_t count, opw_dtype dtype, const ow_param *param,
                         rng *source) {
    const int64_t size = ow_dtype_size(dtype);
    const tensor_test_data *declared = tensor_test_data_of(param);
    const bool has_range = declared->sample_low || declared->sample_high;
    if (ow_param_is(param, OPW_PARAM_OUTPUT) || (!has_range && !ow_dtype_is_float(dtype))) {
        fill_bytes(memory, count * size, source);
        return;
    }
    const double low = has_range ? declared->sample_low : -1;
    const double high = has_range ? declared->sample_high : 1, step = declared->sample_step;
    for (char *at = memory; at < memory + count * size; at += size) {
        if (dtype == OPW_FLOAT64)
            memcpy(at, &(double){draw_real(low, high, step, source)}, sizeof(double));
        else if (ow_dtype_is_float(dtype))
            ow_store_f32(at, dtype, (float)draw_real(low, high, step, source));
        else
            memcpy(at, &(int64_t){rng_int(source, (int64_t)low, (int64_t)high)}, (size_t)size);
    }
}

recipe recipe_default(uint64_t seed) {
    return (recipe){seed, allocate_pages, release_pages, fill_uniform};
}

/* ---- Buffers ---- */

/* The bytes that a tensor spans, and how many of them lie before its first element. */
static opw_status measure_span(const tensor_spec *spec, const char *op, const char *name,
                               int64_t *bytes, int64_t *before) {
    const opw_tensor tensor = tensor_spec_describe(spec, NULL);
    ow_view view;
    OW_TRY(ow_view_init(&view, &tensor, op, name));
    *bytes = view.numel ? ow_dtype_size(view.dtype) : 0;
    *before = 0;
    for (int axis = 0; view.numel && axis < view.rank; axis++) {
        const int64_t reach = view.stride[axis] * (view.shape[axis] - 1);
        *bytes += ow_abs(reach);
        *before += ow_max(-reach, 0);
    }
    return OPW_OK;
}

static opw_status buffer_create(buffer *self, const tensor_spec *spec, const recipe *how,
                                const char *op, const char *name) {
    int64_t bytes, before;
    OW_TRY(measure_span(spec, op, name, &bytes, &before));
    self->spec = *spec;
    self->bytes = (size_t)bytes;
    self->tensor = tensor_spec_describe(&self->spec, how->allocate(self->bytes));
    self->tensor.byte_offset = (uint64_t)before;
    if (!self->tensor.data)
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, op, "no memory for the %zu bytes of `%s`",
                       self->bytes, name);
    return OPW_OK;
}

static void buffer_destroy(buffer *self, const recipe *how) {
    if (self->tensor.data)
        how->release(self->tensor.data, self->bytes);
    self->tensor.data = NULL;
}

static opw_status pack_into(buffer *packed, const buffer *plain, const ow_param *param,
                            const recipe *how) {
    const ow_op *packer = ow_op_find(param->packed_by);
    const opw_arg args[] = {opw_tensor_arg(packer->params[0].info.name, &plain->tensor),
                            opw_tensor_arg(packer->params[1].info.name, &packed->tensor)};
    opw_shape shape;
    OW_TRY(opw_call_infer(packer->info.name, args, 1, &shape, 1));
    const tensor_spec spec = {true, true, shape.dtype, 1, {shape.dims[0]}, .strides = {1}};
    OW_TRY(buffer_create(packed, &spec, how, packer->info.name, param->info.name));
    return opw_call(packer->info.name, args, 2);
}

static opw_status write_values(const buffer *self, const ow_param *param, const char *op,
                               rng *source) {
    const tensor_spec *spec = &self->spec;
    ow_view view;
    OW_TRY(ow_view_init(&view, &self->tensor, op, param->info.name));
    if (spec->value_count && spec->value_count != view.numel)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "the %d values do not fill `%s`", spec->value_count,
                       param->info.name);
    const tensor_test_data *declared = tensor_test_data_of(param);
    const int64_t highest = spec->below - 1,
                  lowest = ow_min((int64_t)declared->sample_low, highest);
    for (int64_t i = 0; declared->sample_below && i < view.numel; i++)
        ow_set(&view, i, (double)rng_int(source, lowest, highest));
    for (int64_t i = 0; (spec->value_count || declared->counts_up) && i < view.numel; i++)
        ow_set(&view, i, (double)(spec->value_count ? spec->values[i] : i + 1));
    return OPW_OK;
}

static opw_status make_tensor(instance *self, int index, bool is_packed) {
    const ow_op *op = self->args.op;
    const ow_param *param = &op->params[index];
    const tensor_spec *spec = &self->source->tensor[index];
    const recipe *how = &self->made_with;
    buffer plain = {0};
    buffer *filled = is_packed ? &plain : &self->tensor[index];
    OW_TRY(buffer_create(filled, spec, how, op->info.name, param->info.name));
    rng source = {how->seed * OW_MAX_TENSORS + (uint64_t)index};
    source.state = rng_bits(&source);
    self->args.value[index].tensor = &self->tensor[index].tensor;
    if (tensor_test_data_of(param)->groups_of) {
        /* A recipe's constant codes try the range of integers. In a float sum, equal terms only
         * make all roundings lean the same way. */
        const recipe uniform = recipe_default(how->seed);
        return groups_fill(filled, param, groups_multiply_integers(self->source) ? how : &uniform,
                           &source);
    }
    how->fill(filled->tensor.data, (int64_t)filled->bytes / ow_dtype_size(spec->dtype), spec->dtype,
              param, &source);
    opw_status status = write_values(filled, param, op->info.name, &source);
    if (status == OPW_OK && is_packed)
        status = pack_into(&self->tensor[index], &plain, param, how);
    buffer_destroy(&plain, how);
    return status;
}

/* Under overcommit, allocating too much succeeds, and the process is killed later. */
opw_status instance_check(const problem *source) {
    const ow_op *op = source->args.op;
    const double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    double needed = 0;
    for (int i = 0; i < ow_tensor_count(op); i++) {
        int64_t bytes = 0, before;
        if (source->tensor[i].is_present)
            OW_TRY(measure_span(&source->tensor[i], op->info.name, op->params[i].info.name, &bytes,
                                &before));
        ow_view view = {0};
        const opw_tensor tensor = tensor_spec_describe(&source->tensor[i], NULL);
        if (bytes && ow_param_is(&op->params[i], OPW_PARAM_OUTPUT | OPW_PARAM_IN_PLACE))
            OW_TRY(ow_view_init(&view, &tensor, op->info.name, op->params[i].info.name));
        if (ow_view_overlaps_itself(&view))
            return ow_fail(OPW_ERROR_ARGUMENT, op->info.name, "the strides of `%s` overlap",
                           op->params[i].info.name);
        needed += 2 * (double)bytes; /* the reference gets a copy */
    }
    if (needed > 0.8 * installed)
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, op->info.name,
                       "running and checking this needs %.1f GB of memory; there are %.1f GB",
                       needed / 1e9, installed / 1e9);
    return OPW_OK;
}

opw_status instance_create(instance *self, const problem *source, const recipe *how,
                           bool for_reference) {
    const ow_op *op = source->args.op;
    *self = (instance){.source = source, .made_with = *how, .args = source->args};
    OW_TRY(instance_check(source));
    for (int i = 0; i < ow_tensor_count(op); i++) {
        const bool stays_plain = for_reference && !op->params[i].packed_only;
        if (source->tensor[i].is_present)
            OW_TRY(make_tensor(self, i, source->tensor[i].is_packed && !stays_plain));
    }
    return OPW_OK;
}

void instance_destroy(instance *self) {
    for (int i = 0; i < OW_MAX_TENSORS; i++)
        buffer_destroy(&self->tensor[i], &self->made_with);
}
