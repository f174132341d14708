/* Recording. The program's tensors get stand-in addresses that no memory has, so that a call on
 * them passes through the same checks of shapes and overlaps as any other. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/status.h"
#include "core/program/program.h"

#define FIRST_STAND_IN ((uintptr_t)1 << 62)

enum { MAX_ITEMS = 1 << 30 }; /* of each kind, so that an int counts them */

/* ---- The program ---- */

opw_status opw_program_create(int64_t threads, opw_program **program) {
    if (!program)
        return ow_fail(OPW_ERROR_ARGUMENT, "program_create", "`program` is NULL");
    *program = NULL;
    if (threads < 0)
        return ow_fail(OPW_ERROR_ARGUMENT, "program_create",
                       "`threads` must be at least 0, got %" PRId64, threads);
    if (!(*program = calloc(1, sizeof **program)))
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, "program_create", "no memory for a program");
    (*program)->threads = ow_thread_count(threads, 0);
    (*program)->next_stand_in = FIRST_STAND_IN;
    return OPW_OK;
}

void opw_program_destroy(opw_program *program) {
    if (!program)
        return;
    for (int i = 0; i < program->step_count; i++)
        free(program->steps[i]);
    free((void *)program->steps);
    free(program->buffers);
    free(program->fixed);
    free(program->written);
    free(program->slots);
    free(program);
}

const opw_plan *opw_program_plan(const opw_program *program, size_t index) {
    return program && index < (size_t)program->step_count ? &program->steps[index]->plan : NULL;
}

opw_status ow_program_expect(const opw_program *program, bool is_finished, const char *subject) {
    if (!program)
        return ow_fail(OPW_ERROR_ARGUMENT, subject, "`program` is NULL");
    if (program->is_finished != is_finished)
        return ow_fail(OPW_ERROR_ARGUMENT, subject, "the program is %s",
                       is_finished ? "not finished yet" : "already finished");
    return OPW_OK;
}

static size_t capacity_for(int count) {
    return count > 1 ? (size_t)2 << (31 - __builtin_clz((unsigned)count - 1)) : (size_t)count;
}

/* Makes room for `more` items after `count`. `address` is that of the pointer to the array, whose
 * capacity is a power of two. */
static bool reserve(void *address, int count, int more, size_t size) {
    if (count + more > MAX_ITEMS)
        return false;
    if (capacity_for(count + more) == capacity_for(count))
        return true;
    void *array;
    memcpy((void *)&array, address, sizeof array);
    if (!(array = realloc(array, capacity_for(count + more) * size)))
        return false;
    memcpy(address, (void *)&array, sizeof array);
    return true;
}

#define RESERVE(array, count, more) reserve((void *)&(array), count, more, sizeof *(array))

/* ---- Its tensors ---- */

opw_status opw_program_tensor(opw_program *program, opw_dtype dtype, int32_t ndim,
                              const int64_t *shape, opw_tensor *tensor) {
    const char *subject = "program_tensor";
    OW_TRY(ow_program_expect(program, false, subject));
    if (!tensor)
        return ow_fail(OPW_ERROR_ARGUMENT, subject, "`tensor` is NULL");
    if (!opw_dtype_name(dtype))
        return ow_fail(OPW_ERROR_TYPE, subject, "`dtype` is none of OPW_INT8 to OPW_BFLOAT16");
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    opw_tensor made = opw_dense_tensor((void *)program->next_stand_in, dtype, ndim, shape);
    ow_buffer buffer = {.first_step = -1, .last_step = -1, .slot = -1};
    OW_TRY(ow_view_init(&buffer.whole, &made, subject, "tensor"));
    const int64_t bytes = ow_round_up(ow_view_bytes(&buffer.whole), OW_CACHE_LINE);
    if (program->next_stand_in - FIRST_STAND_IN + (uintptr_t)bytes > OW_MAX_BYTES)
        return ow_fail(OPW_ERROR_ARGUMENT, subject, "the program's tensors exceed 2^56 bytes");
    if (!RESERVE(program->buffers, program->buffer_count, 1))
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, subject, "no memory for another tensor");

    made.data = program;
    made.device = (opw_device){OPW_DEVICE_PROGRAM, program->buffer_count};
    *tensor = made;
    program->buffers[program->buffer_count++] = buffer;
    program->next_stand_in += (uintptr_t)bytes;
    return OPW_OK;
}

opw_status ow_program_find(const opw_program *program, const opw_tensor *tensor,
                           const char *subject, const char *name, ow_buffer **buffer) {
    const int32_t id = tensor->device.device_id;
    if (tensor->device.device_type != OPW_DEVICE_PROGRAM || tensor->data != program || id < 0 ||
        id >= program->buffer_count)
        return ow_fail(OPW_ERROR_ARGUMENT, subject,
                       "`%s` is not a tensor of this program, or a view made with `byte_offset`",
                       name);
    *buffer = &program->buffers[id];
    return OPW_OK;
}

/* ---- Checking a call ---- */

/* Points `args` to copies of the program's tensors that lie on the CPU, at their stand-ins. */
static opw_status stand_in(const opw_program *program, ow_step *step, ow_args *args,
                           opw_tensor *copies) {
    const ow_op *op = args->op;
    for (int i = 0; i < ow_tensor_count(op); i++) {
        const opw_tensor *given = args->value[i].tensor;
        const char *name = op->params[i].info.name;
        if (given && given->device.device_type == OPW_DEVICE_CUDA)
            return ow_fail(OPW_ERROR_DEVICE, op->info.name,
                           "`%s` is on CUDA, but programs run on the CPU", name);
        if (!given || given->device.device_type != OPW_DEVICE_PROGRAM)
            continue;
        ow_buffer *buffer;
        OW_TRY(ow_program_find(program, given, op->info.name, name, &buffer));
        if (op->params[i].packed_only)
            return ow_fail(OPW_ERROR_ARGUMENT, op->info.name,
                           "`%s` must be a fixed tensor, since its data holds its shape", name);
        copies[i] = *given;
        copies[i].data = buffer->whole.data;
        copies[i].device = (opw_device){OPW_DEVICE_CPU, 0};
        args->value[i].tensor = &copies[i];
        step->placed |= UINT64_C(1) << i;
        step->place[i] = (ow_place){(int64_t)given->byte_offset, given->device.device_id};
    }
    return OPW_OK;
}

static opw_status check_bounds(const opw_program *program, const ow_step *step) {
    const ow_op *op = step->plan.call.op;
    OW_FOR_EACH_BIT (i, step->placed) {
        const ow_place place = step->place[i];
        const ow_extent extent = step->plan.footprint.of[i];
        const int64_t bytes = ow_view_bytes(&program->buffers[place.in].whole);
        if (place.offset + extent.low < 0 || place.offset + extent.high >= bytes)
            return ow_fail(OPW_ERROR_ARGUMENT, op->info.name,
                           "`%s` covers the bytes %" PRId64 " to %" PRId64
                           " of a tensor that has %" PRId64,
                           op->params[i].info.name, place.offset + extent.low,
                           place.offset + extent.high, bytes);
    }
    return OPW_OK;
}

static opw_status plan_step(const opw_program *program, ow_step *step, const ow_args *given) {
    ow_args args = *given;
    opw_tensor copies[OW_MAX_TENSORS];
    opw_plan *plan = &step->plan;
    step->placed = 0;
    OW_TRY(stand_in(program, step, &args, copies));
    OW_TRY(ow_call_init(&plan->call, &args));
    args.threads = args.threads ? ow_min(args.threads, program->threads) : program->threads;
    args.has_crew = true;
    OW_TRY(ow_plan_choose(plan, &args));
    ow_plan_name_kernel(plan);
    step->placed &= plan->footprint.used; /* the others keep stand-ins that nothing follows */
    OW_TRY(check_bounds(program, step));
    return ow_footprint_check(&plan->footprint, &plan->call);
}

/* ---- Appending it ---- */

const ow_fixed *ow_program_find_clash(const opw_program *program, const ow_view *view,
                                      bool is_written) {
    for (int i = 0; i < (is_written ? program->fixed_count : program->written_count); i++) {
        const ow_fixed *fixed = &program->fixed[is_written ? i : program->written[i]];
        if (ow_views_overlap(&fixed->step->plan.call.tensor[fixed->operand], view))
            return fixed;
    }
    return NULL;
}

static bool is_made_earlier(const opw_program *program, const ow_step *step, int operand) {
    if (step->placed >> operand & 1)
        return ow_buffer_is_written(&program->buffers[step->place[operand].in]);
    return ow_program_find_clash(program, &step->plan.call.tensor[operand], false) != NULL;
}

/* A value check can be made at entry unless it reads what an earlier step writes. */
static void schedule_check(const opw_program *program, ow_step *step) {
    const ow_call *call = &step->plan.call;
    const ow_op *op = call->op;
    step->check = op->check ? OW_CHECK_AT_ENTRY : OW_CHECK_NEVER;
    OW_FOR_EACH_BIT (i, op->check ? step->plan.footprint.used : 0)
        if (i < op->info.input_count &&
            (op->checks_floats || !ow_dtype_is_float(call->tensor[i].dtype)) &&
            is_made_earlier(program, step, i))
            step->check = OW_CHECK_IN_TURN;
}

static void use_buffer(opw_program *program, const ow_step *step, int operand, bool is_written) {
    ow_buffer *buffer = &program->buffers[step->place[operand].in];
    if (buffer->first_step < 0) { /* inputs come before outputs */
        buffer->first_step = program->step_count;
        buffer->first_operand = operand;
        buffer->is_read_first = operand < step->plan.call.op->info.input_count;
    }
    buffer->last_step = program->step_count;
    if (is_written)
        buffer->bytes_written =
            ow_min(buffer->bytes_written + ow_view_bytes(&step->plan.call.tensor[operand]),
                   ow_view_bytes(&buffer->whole));
}

static void use_fixed(opw_program *program, const ow_step *step, int operand, bool is_written) {
    const uintptr_t first = (uintptr_t)step->plan.call.tensor[operand].data;
    const ow_extent extent = step->plan.footprint.of[operand];
    if (is_written)
        program->written[program->written_count++] = program->fixed_count;
    program->fixed[program->fixed_count++] = (ow_fixed){
        .low = first + (uintptr_t)extent.low,
        .high = first + (uintptr_t)extent.high,
        .step = step,
        .operand = operand,
        .is_written = is_written,
    };
}

static opw_status append(opw_program *program, ow_step *step) {
    const opw_plan *plan = &step->plan;
    const uint64_t fixed = plan->footprint.used & ~step->placed, written = plan->footprint.written;
    if (!RESERVE(program->steps, program->step_count, 1) || // NOLINT(bugprone-sizeof-expression)
        !RESERVE(program->fixed, program->fixed_count, __builtin_popcountll(fixed)) ||
        !RESERVE(program->written, program->written_count, __builtin_popcountll(fixed & written)))
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, plan->call.op->info.name,
                       "no memory to record the call");
    schedule_check(program, step);
    OW_FOR_EACH_BIT (i, plan->footprint.used)
        (fixed >> i & 1 ? use_fixed : use_buffer)(program, step, i, written >> i & 1);
    program->steps[program->step_count++] = step;
    program->most_threads = (int)ow_max(program->most_threads, plan->threads);
    program->step_bytes = ow_max(program->step_bytes, ow_plan_bytes(plan));
    return OPW_OK;
}

opw_status ow_program_record(opw_program *program, const ow_args *args) {
    const char *name = args->op->info.name;
    OW_TRY(ow_program_expect(program, false, name));
    ow_step *step = malloc(sizeof *step);
    if (!step)
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, name, "no memory to record the call");
    opw_status status = plan_step(program, step, args);
    if (status == OPW_OK)
        status = append(program, step);
    if (status != OPW_OK)
        free(step);
    return status;
}
