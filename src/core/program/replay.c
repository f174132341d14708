/* Running a finished program: all checks, and then all steps in one parallel region. */
#include "base/status.h"
#include "core/launch.h"
#include "core/program/program.h"
#include "machine/crew.h"

static const char *const SUBJECT = "program_run";

typedef struct replay {
    const opw_program *program;
    const opw_tensor *slots;
    char *workspace; /* on a cache line */
    int threads;
    const ow_step *refused; /* the step whose check failed in its turn */
} replay;

/* ---- The memory of a run ---- */

/* `bytes` from `start`: a slot, or the workspace. */
typedef struct region {
    char *start;
    int64_t bytes;
    bool is_written;
} region;

static region region_of(const replay *run, int slot) {
    const opw_program *program = run->program;
    if (slot == OW_IN_WORKSPACE)
        return (region){run->workspace, program->temporary_bytes + program->step_bytes, true};
    const ow_buffer *buffer = &program->buffers[program->slots[slot]];
    return (region){ow_first_element(&run->slots[slot]),
                    buffer->first_step < 0 ? 0 : ow_view_bytes(&buffer->whole),
                    ow_buffer_is_written(buffer)};
}

static ow_text begin_refusal(int slot) {
    ow_text text = ow_error_begin(SUBJECT);
    if (slot == OW_IN_WORKSPACE)
        ow_text_add(&text, "`exec.workspace`");
    else
        ow_text_add(&text, "slot %d", slot);
    return text;
}

static opw_status check_layout(const replay *run, int slot) {
    const opw_tensor *given = &run->slots[slot];
    const ow_view *whole = &run->program->buffers[run->program->slots[slot]].whole;
    ow_view view;
    OW_TRY(ow_view_init(&view, given, SUBJECT, "slots"));
    const bool is_on_cpu = given->device.device_type == OPW_DEVICE_CPU;
    const bool fits = ow_view_same_layout(&view, whole);
    if (is_on_cpu && fits && (given->data || !view.numel))
        return OPW_OK;
    ow_text text = begin_refusal(slot);
    if (!is_on_cpu) {
        ow_text_add(&text, " must be on the CPU, got ");
        ow_text_add_device(&text, given->device);
        return OPW_ERROR_DEVICE;
    }
    if (fits) {
        ow_text_add(&text, " has NULL data");
        return OPW_ERROR_ARGUMENT;
    }
    ow_text_add(&text, " must be a dense ");
    ow_text_add_view(&text, whole);
    ow_text_add(&text, ", got ");
    ow_text_add_view(&text, &view);
    return view.dtype == whole->dtype ? OPW_ERROR_ARGUMENT : OPW_ERROR_TYPE;
}

/* A fixed operand that shares memory with the region while either is written, or NULL. */
static const ow_fixed *fixed_clashing_with(const opw_program *program, region it) {
    const uintptr_t low = (uintptr_t)it.start, high = low + (uintptr_t)it.bytes - 1;
    int below = 0; /* how many start at or below `high` */
    for (int above = program->fixed_count; below < above;) {
        const int middle = (below + above) / 2;
        if (program->fixed[middle].low <= high)
            below = middle + 1;
        else
            above = middle;
    }
    const ow_view bytes = {it.start, OPW_UINT8, 1, it.bytes, {it.bytes}, {1}};
    while (below-- > 0 && program->fixed[below].reach >= low) {
        const ow_fixed *fixed = &program->fixed[below];
        if ((it.is_written || fixed->is_written) &&
            ow_views_overlap(&bytes, &fixed->step->plan.call.tensor[fixed->operand]))
            return fixed;
    }
    return NULL;
}

/* Recording took all buffers for disjoint, from each other and from the fixed tensors. */
static opw_status check_disjoint(const replay *run, int slot) {
    const region it = region_of(run, slot);
    if (!it.bytes)
        return OPW_OK;
    for (int other = slot + 1; other < run->program->slot_count; other++) {
        const region that = region_of(run, other);
        if ((it.is_written || that.is_written) && that.bytes &&
            ow_extents_meet(it.start, (ow_extent){0, it.bytes - 1}, that.start,
                            (ow_extent){0, that.bytes - 1})) {
            ow_text text = begin_refusal(slot);
            ow_text_add(&text, " overlaps slot %d, and one of them is written", other);
            return OPW_ERROR_ARGUMENT;
        }
    }
    const ow_fixed *fixed = fixed_clashing_with(run->program, it);
    if (!fixed)
        return OPW_OK;
    const ow_op *op = fixed->step->plan.call.op;
    ow_text text = begin_refusal(slot);
    ow_text_add(&text, " overlaps the fixed `%s` of %s, and one of them is written",
                op->params[fixed->operand].info.name, op->info.name);
    return OPW_ERROR_ARGUMENT;
}

static opw_status check_memory(const replay *run) {
    for (int slot = 0; slot < run->program->slot_count; slot++)
        OW_TRY(check_layout(run, slot));
    for (int slot = OW_IN_WORKSPACE; slot < run->program->slot_count; slot++)
        OW_TRY(check_disjoint(run, slot));
    return OPW_OK;
}

/* ---- Steps ---- */

/* A model's weights push the steps out of all caches between two runs. So the part of a step that
 * tells its operands is fetched two steps ahead, and their views one step ahead. */
static void prefetch_after(const opw_program *program, int index) {
    if (index + 2 >= program->step_count)
        return;
    const ow_step *far = program->steps[index + 2];
    const ow_call *near = &program->steps[index + 1]->plan.call;
    ow_prefetch_span((uintptr_t)far, 2 * OW_CACHE_LINE);
    ow_prefetch_span((uintptr_t)&far->plan.call, offsetof(ow_call, tensor));
    OW_FOR_EACH_BIT (i, near->present)
        ow_prefetch_span((uintptr_t)&near->tensor[i], sizeof(ow_view) + OW_CACHE_LINE - 1);
}

static void prefetch_choices(const opw_plan *plan) {
    enum { USUAL_STATE_BYTES = 384 };
    ow_prefetch((uintptr_t)&plan->footprint);
    ow_prefetch_span((uintptr_t)&plan->cpu,
                     offsetof(opw_plan, state) - offsetof(opw_plan, cpu) + USUAL_STATE_BYTES);
}

static void bind(ow_call *call, const replay *run, const ow_step *step) {
    const ow_call *planned = &step->plan.call;
    ow_call_copy_attrs(call, planned);
    OW_FOR_EACH_BIT (i, planned->present)
        call->tensor[i] = planned->tensor[i];
    OW_FOR_EACH_BIT (i, step->placed) {
        const ow_place place = step->place[i];
        char *base =
            place.in == OW_IN_WORKSPACE ? run->workspace : ow_first_element(&run->slots[place.in]);
        call->tensor[i].data = base + place.offset;
    }
}

static opw_status check_values(const replay *run, const ow_step *step) {
    ow_call call;
    bind(&call, run, step);
    return call.op->check(&call);
}

static opw_status check_at_entry(const replay *run) {
    const opw_program *program = run->program;
    /* The headers of packed weights lie on a page each. Fetched together, their misses overlap. */
    for (int i = 0; i < program->fixed_count; i++)
        ow_prefetch(program->fixed[i].low);
    for (int i = 0; i < program->step_count; i++) {
        prefetch_after(program, i);
        if (program->steps[i]->check == OW_CHECK_AT_ENTRY)
            OW_TRY(check_values(run, program->steps[i]));
    }
    return OPW_OK;
}

static void lead(void *context, ow_crew *crew) {
    replay *run = context;
    const opw_program *program = run->program;
    const opw_exec exec = {
        .workspace = program->step_bytes ? run->workspace + program->temporary_bytes : NULL,
        .parallel_for = ow_crew_for,
        .pool = crew,
    };
    for (int i = 0; i < program->step_count; i++) {
        const ow_step *step = program->steps[i];
        ow_call call;
        bind(&call, run, step);
        prefetch_after(program, i);
        if (i + 1 < program->step_count)
            prefetch_choices(&program->steps[i + 1]->plan);
        ow_crew_expect(crew, step->next_weights);
        if (step->check == OW_CHECK_IN_TURN && call.op->check(&call) != OPW_OK) {
            run->refused = step;
            return;
        }
        ow_plan_launch_on_cpu(&step->plan, &call, &exec, run->threads);
    }
}

opw_status opw_program_run(const opw_program *program, const opw_tensor *slots, size_t count,
                           const opw_exec *given) {
    opw_exec exec;
    OW_TRY(ow_program_expect(program, true, SUBJECT));
    OW_TRY(ow_take_exec(&exec, given, OPW_DEVICE_CPU, SUBJECT));
    if (count != (size_t)program->slot_count)
        return ow_fail(OPW_ERROR_ARGUMENT, SUBJECT, "the program has %d slots, got %zu",
                       program->slot_count, count);
    if (count && !slots)
        return ow_fail(OPW_ERROR_ARGUMENT, SUBJECT, "`slots` is NULL");
    const size_t needed = opw_program_workspace_size(program);
    if (exec.workspace_size < needed)
        return ow_fail(OPW_ERROR_ARGUMENT, SUBJECT, "`exec.workspace` must have %zu bytes, got %zu",
                       needed, exec.workspace_size);

    replay run = {
        .program = program,
        .slots = slots,
        .workspace = needed ? (char *)exec.workspace + -(uintptr_t)exec.workspace % OW_CACHE_LINE
                            : ow_no_data,
        .threads = exec.threads ? (int)ow_min(exec.threads, program->threads) : program->threads,
    };
    OW_TRY(check_memory(&run));
    OW_TRY(check_at_entry(&run));

    const ow_team team = {
        .threads = (int)ow_min(run.threads, program->most_threads),
        .pool_size = run.threads,
        .parallel_for = exec.parallel_for,
        .pool = exec.pool,
    };
    ow_crew_run(&team, lead, &run);
    /* Another thread may have led, and the message belongs to this one. */
    return run.refused ? check_values(&run, run.refused) : OPW_OK;
}
