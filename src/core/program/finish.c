/* Finishing: which tensors are slots, and where the temporaries lie. */
#include <stdlib.h>

#include "base/status.h"
#include "core/program/program.h"

static const char *const SUBJECT = "program_finish";

/* ---- Slots ---- */

static opw_status take_slot(opw_program *program, const opw_tensor *tensor, int slot) {
    ow_buffer *buffer;
    ow_view view;
    OW_TRY(ow_program_find(program, tensor, SUBJECT, "slots", &buffer));
    OW_TRY(ow_view_init(&view, tensor, SUBJECT, "slots"));
    if (tensor->byte_offset || !ow_view_is_dense(&view) || view.dtype != buffer->whole.dtype ||
        view.numel != buffer->whole.numel)
        return ow_fail(
            OPW_ERROR_ARGUMENT, SUBJECT,
            "slot %d must be a whole tensor in its own order, not a slice or a transpose", slot);
    if (buffer->slot >= 0)
        return ow_fail(OPW_ERROR_ARGUMENT, SUBJECT, "slots %d and %d are the same tensor",
                       buffer->slot, slot);
    view.data = buffer->whole.data;
    buffer->whole = view;
    buffer->slot = slot;
    program->slots[slot] = (int)(buffer - program->buffers);
    return OPW_OK;
}

static opw_status take_slots(opw_program *program, const opw_tensor *slots, int count) {
    for (int i = 0; i < program->buffer_count; i++)
        program->buffers[i].slot = -1;
    for (int slot = 0; slot < count; slot++)
        OW_TRY(take_slot(program, &slots[slot], slot));
    for (int i = 0; i < program->buffer_count; i++) {
        const ow_buffer *buffer = &program->buffers[i];
        if (buffer->slot >= 0 || !buffer->is_read_first)
            continue;
        const ow_op *op = program->steps[buffer->first_step]->plan.call.op;
        return ow_fail(OPW_ERROR_ARGUMENT, SUBJECT,
                       "call %d, %s, reads `%s`, which is no slot and which no earlier call writes",
                       buffer->first_step, op->info.name,
                       op->params[buffer->first_operand].info.name);
    }
    program->slot_count = count;
    return OPW_OK;
}

/* ---- Temporaries ---- */

static int64_t end_of(const ow_buffer *buffer) {
    return buffer->offset + ow_round_up(ow_view_bytes(&buffer->whole), OW_CACHE_LINE);
}

/* The temporaries that are in use, by ascending offset. */
typedef struct live_set {
    ow_buffer **item;
    int count;
} live_set;

static void drop_dead(live_set *live, int step) {
    int kept = 0;
    for (int i = 0; i < live->count; i++)
        if (live->item[i]->last_step >= step)
            live->item[kept++] = live->item[i];
    live->count = kept;
}

/* Takes the lowest gap that fits, so that each layer of a model reuses memory that is in cache. */
static void place_first_fit(live_set *live, ow_buffer *buffer) {
    int at = 0;
    for (buffer->offset = 0; at < live->count && end_of(buffer) > live->item[at]->offset; at++)
        buffer->offset = end_of(live->item[at]);
    for (int i = live->count++; i > at; i--)
        live->item[i] = live->item[i - 1];
    live->item[at] = buffer;
}

static void place_operands(opw_program *program, live_set *live, int index) {
    ow_step *step = program->steps[index];
    drop_dead(live, index);
    OW_FOR_EACH_BIT (i, step->placed) {
        ow_place *place = &step->place[i];
        ow_buffer *buffer = &program->buffers[place->in];
        if (buffer->slot >= 0) {
            place->in = buffer->slot;
            continue;
        }
        if (buffer->first_step == index && buffer->first_operand == i) {
            place_first_fit(live, buffer);
            program->temporary_bytes = ow_max(program->temporary_bytes, end_of(buffer));
        }
        *place = (ow_place){buffer->offset + place->offset, OW_IN_WORKSPACE};
    }
}

/* ---- Fixed tensors, sorted so that a run finds those near a slot by bisection ---- */

static int compare_fixed(const void *a, const void *b) {
    const uintptr_t low_a = ((const ow_fixed *)a)->low, low_b = ((const ow_fixed *)b)->low;
    return (low_a > low_b) - (low_a < low_b);
}

static void sort_fixed(ow_fixed *fixed, int count) {
    if (count)
        qsort(fixed, (size_t)count, sizeof *fixed, compare_fixed);
    for (int i = 0; i < count; i++)
        fixed[i].reach =
            i && fixed[i - 1].reach > fixed[i].high ? fixed[i - 1].reach : fixed[i].high;
}

/* ---- What waiting threads prefetch ---- */

static void link_weights(const opw_program *program) {
    ow_shares next = {0};
    for (int i = program->step_count - 1; i >= 0; i--) {
        ow_step *step = program->steps[i];
        const opw_plan *plan = &step->plan;
        step->next_weights = next;
        if (plan->streamed && !(step->placed >> (plan->streamed - plan->call.tensor) & 1))
            next = (ow_shares){(uintptr_t)plan->streamed->data,
                               ow_view_bytes(plan->streamed) / plan->threads, plan->threads};
    }
}

opw_status opw_program_finish(opw_program *program, const opw_tensor *slots, size_t count) {
    OW_TRY(ow_program_expect(program, false, SUBJECT));
    if (count && !slots)
        return ow_fail(OPW_ERROR_ARGUMENT, SUBJECT, "`slots` is NULL");
    const size_t buffers = (size_t)program->buffer_count;
    if (count > buffers)
        return ow_fail(OPW_ERROR_ARGUMENT, SUBJECT, "%zu slots are more than its %zu tensors",
                       count, buffers);
    free(program->slots);
    program->slots = malloc((count + 1) * sizeof(int));
    live_set live = {(ow_buffer **)malloc((buffers + 1) * sizeof(ow_buffer *)), 0};
    const opw_status status =
        program->slots && live.item
            ? take_slots(program, slots, (int)count)
            : ow_fail(OPW_ERROR_OUT_OF_MEMORY, SUBJECT, "no memory to place the tensors");
    if (status == OPW_OK) {
        for (int i = 0; i < program->step_count; i++)
            place_operands(program, &live, i);
        sort_fixed(program->fixed, program->fixed_count);
        link_weights(program);
        program->is_finished = true;
    }
    free((void *)live.item);
    return status;
}

size_t opw_program_workspace_size(const opw_program *program) {
    const int64_t bytes =
        program && program->is_finished ? program->temporary_bytes + program->step_bytes : 0;
    return bytes ? (size_t)bytes + OW_CACHE_LINE - 1 : 0;
}
