/* A program: record.c appends its steps, finish.c places its tensors, and replay.c runs it. */
#ifndef OW_CORE_PROGRAM_PROGRAM_H
#define OW_CORE_PROGRAM_PROGRAM_H

#include <opwright/program.h>

#include "core/plan.h"
#include "machine/crew.h"

/* A tensor from opw_program_tensor. Calls take views of it. */
typedef struct ow_buffer {
    ow_view whole;             /* `data` is a stand-in, which only tells buffers apart */
    int first_step, last_step; /* that use it; -1 if none does */
    int first_operand;         /* in the first step, for a message */
    bool is_read_first;
    int64_t bytes_written; /* by all steps together, up to its size */
    int slot;              /* -1 for a temporary */
    int64_t offset;        /* of a temporary, in the workspace */
} ow_buffer;

static inline bool ow_buffer_is_written(const ow_buffer *buffer) {
    return buffer->bytes_written > 0;
}

/* Where an operand's first element lies: `offset` bytes into a buffer. Finishing replaces the
 * buffer by its slot, or by OW_IN_WORKSPACE. */
typedef struct ow_place {
    int64_t offset;
    int32_t in;
} ow_place;

enum { OW_IN_WORKSPACE = -1 };

typedef struct ow_step {
    uint64_t placed; /* a bit for each operand that is not fixed */
    enum { OW_CHECK_NEVER, OW_CHECK_AT_ENTRY, OW_CHECK_IN_TURN } check;
    ow_shares next_weights; /* of the next step that streams any */
    ow_place place[OW_MAX_TENSORS];
    opw_plan plan;
} ow_step;

/* The memory of a fixed operand. */
typedef struct ow_fixed {
    uintptr_t low, high;
    uintptr_t reach; /* once they are sorted by `low`: the largest `high` up to here */
    const ow_step *step;
    int operand;
    bool is_written;
} ow_fixed;

struct opw_program {
    int threads;
    bool is_finished;
    int step_count, buffer_count, fixed_count, written_count, slot_count;
    ow_step **steps;
    ow_buffer *buffers;
    ow_fixed *fixed;
    int *written; /* while recording: the indices of the fixed operands that are written */
    int *slots;   /* the buffer of each */
    uintptr_t next_stand_in;

    int most_threads;                    /* that a step can use */
    int64_t temporary_bytes, step_bytes; /* the two parts of the workspace */
};

opw_status ow_program_record(opw_program *program, const ow_args *args);

/* Refuses NULL, and a program that is in the other phase. */
opw_status ow_program_expect(const opw_program *program, bool is_finished, const char *subject);

/* Before finishing: a fixed operand that overlaps `view` while either is written, or NULL. */
const ow_fixed *ow_program_find_clash(const opw_program *program, const ow_view *view,
                                      bool is_written);

/* The buffer that `tensor` is a view of. Refuses a tensor of another program. */
opw_status ow_program_find(const opw_program *program, const opw_tensor *tensor,
                           const char *subject, const char *name, ow_buffer **buffer);

#endif
