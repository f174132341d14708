/* The native half of opwright.Program: a capsule with the program and its borrowed arrays. */
#include "native.h"

#include "core/program/program.h"

static const char CAPSULE_NAME[] = "opwright.Program";

/* A fixed operand. The buffer protocol and DLPack keep memory in place while it is borrowed, but
 * torch does not: `p.data = x`, `resize_` and `share_memory_` all move it. */
typedef struct pinned {
    PyObject *tensor; /* NULL unless it is torch's */
    uint64_t fingerprint;
    borrowed *memory;
    subject argument;
} pinned;

typedef struct holder {
    opw_program *program;
    bool follows_host; /* in its thread count */
    pinned *pins;
    size_t pin_count;

    /* While it is recorded. */
    struct holder *next_open;
    unsigned long recorder;     /* the thread of its last call */
    subject left_out, recorded; /* the first clash of a call that ran at once with one of its own */
} holder;

/* The programs that are not finished. The GIL guards the list. */
static holder *open_programs;

static void close_recording(const holder *held) {
    holder **link = &open_programs;
    while (*link && *link != held)
        link = &(*link)->next_open;
    if (*link)
        *link = held->next_open;
}

static holder *holder_of(PyObject *capsule) {
    return PyCapsule_GetPointer(capsule, CAPSULE_NAME);
}

static void unpin_from(holder *held, size_t first) {
    while (held->pin_count > first) {
        borrowed *memory = held->pins[--held->pin_count].memory;
        release(memory);
        PyMem_Free(memory);
    }
}

static void destroy(PyObject *capsule) {
    holder *held = holder_of(capsule);
    close_recording(held);
    opw_program_destroy(held->program);
    unpin_from(held, 0);
    PyMem_Free(held->pins);
    PyMem_Free(held);
}

/* That of a call on torch's tensors, if torch is imported. Returns -1 on failure. */
static int current_thread_count(void) {
    const int host_threads = torch.tensor_type ? torch_thread_count() : 0;
    return host_threads < 0 ? -1 : ow_thread_count(0, host_threads);
}

/* ---- Recording ---- */

PyObject *native_program_create(PyObject *module, PyObject *arguments) {
    (void)module;
    long long threads;
    if (!PyArg_ParseTuple(arguments, "L", &threads))
        return NULL;
    const bool follows_host = !threads;
    if (follows_host && (threads = current_thread_count()) < 0)
        return NULL;
    holder *held = PyMem_Calloc(1, sizeof *held);
    if (!held)
        return PyErr_NoMemory();
    held->follows_host = follows_host;
    PyObject *capsule = PyCapsule_New(held, CAPSULE_NAME, destroy);
    if (!capsule) {
        PyMem_Free(held);
        return NULL;
    }
    if (raise_on(opw_program_create(threads, &held->program))) {
        Py_DECREF(capsule);
        return NULL;
    }
    held->next_open = open_programs;
    open_programs = held;
    return capsule;
}

PyObject *native_program_tensor(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *capsule, *stand_in;
    const char *dtype;
    Py_buffer buffer;
    if (!PyArg_ParseTuple(arguments, "OsO", &capsule, &dtype, &stand_in))
        return NULL;
    const holder *held = holder_of(capsule);
    if (!held || PyObject_GetBuffer(stand_in, &buffer, PyBUF_ND) < 0)
        return NULL;
    int64_t shape[OPW_MAX_RANK];
    for (int axis = 0; axis < buffer.ndim && axis < OPW_MAX_RANK; axis++)
        shape[axis] = buffer.shape[axis];
    opw_tensor tensor;
    PyObject *origin = raise_on(opw_program_tensor(held->program, ow_dtype_named(dtype),
                                                   buffer.ndim, shape, &tensor))
                           ? NULL
                           : Py_BuildValue("OiIN", capsule, tensor.device.device_id, tensor.dtype,
                                           PyLong_FromVoidPtr(buffer.buf));
    PyBuffer_Release(&buffer);
    return origin;
}

/* A borrowed symbol, as the C API knows it. */
static opw_tensor tensor_of_symbol(const borrowed *symbol) {
    opw_tensor tensor = symbol->tensor;
    tensor.data = holder_of(symbol->capsule)->program;
    tensor.device = (opw_device){OPW_DEVICE_PROGRAM, symbol->symbol_id};
    return tensor;
}

/* Borrows an array again, for the life of the program. */
static const borrowed *pin(holder *held, PyObject *array, subject argument) {
    if (!(held->pin_count & (held->pin_count - 1))) { /* full at each power of two */
        pinned *pins = PyMem_Realloc(held->pins, (2 * held->pin_count + 1) * sizeof *pins);
        if (!pins)
            return (borrowed *)PyErr_NoMemory();
        held->pins = pins;
    }
    borrowed *memory = PyMem_Malloc(sizeof *memory);
    if (!memory)
        return (borrowed *)PyErr_NoMemory();
    const bool failed = borrow(memory, array, argument, true) < 0;
    held->pins[held->pin_count++] =
        (pinned){memory->is_torch ? memory->object : NULL,
                 failed ? 0 : fingerprint_of_layout(&memory->tensor), memory, argument};
    return failed ? NULL : memory;
}

int record_call(const ow_args *given, const borrowed *tensors, const borrowed *symbol) {
    const ow_op *op = given->op;
    holder *held = holder_of(symbol->capsule);
    const size_t pins_before = held->pin_count;
    ow_args args = *given;
    opw_tensor symbols[OW_MAX_TENSORS];
    bool failed = false;
    held->recorder = PyThread_get_thread_ident();
    for (int i = 0; !failed && i < ow_tensor_count(op); i++) {
        if (!args.value[i].tensor)
            continue;
        if (tensors[i].is_symbol) {
            symbols[i] = tensor_of_symbol(&tensors[i]);
            args.value[i].tensor = &symbols[i];
        } else {
            const borrowed *fixed = pin(held, tensors[i].object, subject_of(op, &op->params[i]));
            failed = !fixed;
            args.value[i].tensor = fixed ? &fixed->tensor : NULL;
        }
    }
    if (!failed && !raise_on(ow_program_record(held->program, &args)))
        return 0;
    unpin_from(held, pins_before);
    return -1;
}

/* ---- Calls that run at once during a recording ----
 *
 * No run repeats such a call. If it reads what a recorded call writes, or writes what one uses, a
 * run would differ from the single calls. It is `finish` that refuses this, so that a recording
 * which was given up disturbs no later call. */

static void look_for_clash(holder *held, const ow_call *call, uint64_t given) {
    OW_FOR_EACH_BIT (i, given) {
        const subject argument = subject_of(call->op, &call->op->params[i]);
        const ow_fixed *fixed =
            ow_call_uses_data(call, i)
                ? ow_program_find_clash(held->program, &call->tensor[i], argument.is_written)
                : NULL;
        if (fixed) {
            const ow_op *op = fixed->step->plan.call.op;
            held->left_out = argument;
            held->recorded = subject_of(op, &op->params[fixed->operand]);
            return;
        }
    }
}

void note_unrecorded_call(const ow_call *call, uint64_t given) {
    for (holder *held = open_programs; held; held = held->next_open)
        if (!held->left_out.op && held->recorder == PyThread_get_thread_ident())
            look_for_clash(held, call, given);
}

static int refuse_clash(const holder *held) {
    if (!held->left_out.op)
        return 0;
    PyErr_Format(PyExc_ValueError,
                 "finish: a call of %s got only arrays, so it ran at once and no run would repeat "
                 "it; but its `%s` overlaps `%s` of a recorded %s, and one of them is written. "
                 "Make that array an `input`",
                 held->left_out.op, held->left_out.name, held->recorded.name, held->recorded.op);
    return -1;
}

/* ---- Slots ---- */

/* The arrays or symbols of a tuple, borrowed. Release them even if taking them fails. */
typedef struct slot_list {
    Py_ssize_t count;
    borrowed *memory;
    opw_tensor *tensors;
} slot_list;

static bool writes_slot(const opw_program *program, Py_ssize_t slot) {
    return slot < program->slot_count &&
           ow_buffer_is_written(&program->buffers[program->slots[slot]]);
}

static int take_slots(slot_list *slots, PyObject *tuple, const opw_program *program) {
    const Py_ssize_t count = PyTuple_Size(tuple);
    *slots = (slot_list){0};
    slots->memory = PyMem_Malloc((size_t)count * (sizeof(borrowed) + sizeof(opw_tensor)));
    if (!slots->memory)
        return PyErr_NoMemory(), -1;
    slots->tensors = (opw_tensor *)(slots->memory + count);
    for (Py_ssize_t i = 0; i < count; i++) {
        borrowed *memory = &slots->memory[slots->count++];
        const subject argument = {"Program", "slots", writes_slot(program, i)};
        if (borrow(memory, PyTuple_GetItem(tuple, i), argument, false) < 0)
            return -1;
        slots->tensors[i] = memory->is_symbol ? tensor_of_symbol(memory) : memory->tensor;
    }
    return 0;
}

static void release_slots(slot_list *slots) {
    for (Py_ssize_t i = 0; i < slots->count; i++)
        release(&slots->memory[i]);
    PyMem_Free(slots->memory);
}

/* A result is a new array, so the program must write it before it reads it. */
static int check_results(const opw_program *program, const slot_list *slots, Py_ssize_t inputs) {
    for (Py_ssize_t i = inputs; i < slots->count; i++) {
        ow_buffer *buffer;
        if (raise_on(ow_program_find(program, &slots->tensors[i], "finish", "results", &buffer)))
            return -1;
        if (buffer->bytes_written == ow_view_bytes(&buffer->whole) && !buffer->is_read_first)
            continue;
        PyErr_Format(PyExc_ValueError, "finish: no op makes %sresult %zd",
                     ow_buffer_is_written(buffer) && !buffer->is_read_first ? "the rest of " : "",
                     i - inputs);
        return -1;
    }
    return 0;
}

PyObject *native_program_finish(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *capsule, *symbols;
    Py_ssize_t inputs;
    if (!PyArg_ParseTuple(arguments, "OO!n", &capsule, &PyTuple_Type, &symbols, &inputs))
        return NULL;
    const holder *held = holder_of(capsule);
    if (!held || refuse_clash(held))
        return NULL;
    slot_list slots;
    const bool failed =
        take_slots(&slots, symbols, held->program) ||
        check_results(held->program, &slots, inputs) ||
        raise_on(opw_program_finish(held->program, slots.tensors, (size_t)slots.count));
    release_slots(&slots);
    if (failed)
        return NULL;
    close_recording(held);
    return PyLong_FromSize_t(opw_program_workspace_size(held->program));
}

/* ---- Running ---- */

static int check_unmoved(const pinned *fixed) {
    if (fingerprint_of_tensor(fixed->tensor) == fixed->fingerprint)
        return 0;
    PyErr_Format(host.stale_error,
                 "Program: the memory or layout of %s's `%s` has changed since it was recorded",
                 fixed->argument.op, fixed->argument.name);
    return -1;
}

static int refuse_gradient(PyObject *tensor) {
    const int wants_grad = requires_grad(tensor);
    if (wants_grad > 0)
        PyErr_SetString(PyExc_RuntimeError,
                        "Program: a tensor requires a gradient, which a program "
                        "cannot give; run it under torch.no_grad()");
    return wants_grad ? -1 : 0;
}

/* torch must neither have moved a fixed tensor, nor need to see the calls. */
static int check_torch(const holder *held, const slot_list *slots) {
    enum { LEAD = 8 };
    const int grad_is_enabled = ask(&torch.is_grad_enabled);
    bool has_tensors = false;
    if (grad_is_enabled < 0)
        return -1;
    for (const pinned *fixed = held->pins; fixed < held->pins + held->pin_count; fixed++) {
        if (held->pins + held->pin_count - fixed > LEAD)
            ow_prefetch((uintptr_t)fixed[LEAD].tensor);
        if (fixed->tensor &&
            (check_unmoved(fixed) || (grad_is_enabled && refuse_gradient(fixed->tensor))))
            return -1;
        has_tensors |= fixed->tensor != NULL;
    }
    for (const borrowed *slot = slots->memory; slot < slots->memory + slots->count; slot++) {
        if (slot->is_torch && grad_is_enabled && refuse_gradient(slot->object))
            return -1;
        has_tensors |= slot->is_torch;
    }
    const int is_watched = has_tensors ? a_mode_is_active(false) : 0;
    if (is_watched > 0)
        PyErr_SetString(PyExc_RuntimeError,
                        "Program: it cannot run under a tracer, a dispatch mode "
                        "or a transform, which would not see its calls");
    return is_watched ? -1 : 0;
}

/* In one call, since a decoder writes two tensors a layer. */
static int note_writes(const holder *held, const slot_list *slots) {
    PyObject *written = PyList_New(0);
    bool failed = !written;
    for (const pinned *fixed = held->pins; !failed && fixed < held->pins + held->pin_count; fixed++)
        failed =
            fixed->tensor && fixed->argument.is_written && PyList_Append(written, fixed->tensor);
    for (Py_ssize_t i = 0; !failed && i < slots->count; i++)
        failed = slots->memory[i].is_torch && writes_slot(held->program, i) &&
                 PyList_Append(written, slots->memory[i].object);
    failed = failed || (PyList_Size(written) && note_write(written));
    Py_XDECREF(written);
    return failed ? -1 : 0;
}

static int run(const holder *held, const slot_list *slots, const Py_buffer *workspace) {
    opw_exec exec = opw_exec_defaults();
    exec.workspace = workspace->buf;
    exec.workspace_size = (size_t)workspace->len;
    exec.threads = held->follows_host ? current_thread_count() : 0;
    if (exec.threads < 0 || (torch.tensor_type && check_torch(held, slots)))
        return -1;
    PyThreadState *thread = PyEval_SaveThread();
    const opw_status status =
        opw_program_run(held->program, slots->tensors, (size_t)slots->count, &exec);
    PyEval_RestoreThread(thread);
    return raise_on(status) ? -1 : note_writes(held, slots);
}

PyObject *native_program_run(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *capsule, *arrays;
    Py_buffer workspace;
    if (!PyArg_ParseTuple(arguments, "OO!w*", &capsule, &PyTuple_Type, &arrays, &workspace))
        return NULL;
    const holder *held = holder_of(capsule);
    slot_list slots = {0};
    const bool failed =
        !held || take_slots(&slots, arrays, held->program) || run(held, &slots, &workspace);
    release_slots(&slots);
    PyBuffer_Release(&workspace);
    return failed ? NULL : Py_NewRef(Py_None);
}
