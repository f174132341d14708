/* Programs: calls of ordinary ops, recorded once and replayed with their bits, on the CPU.
 *
 *     opw_program_create   opw_program_tensor, opw_<op>_record ...   opw_program_finish
 *     opw_program_run ...  opw_program_destroy
 *
 * A recorded call takes two kinds of tensors. One with an address, such as a weight, is *fixed*:
 * each run uses that memory. One from opw_program_tensor has no address yet. It becomes a *slot*,
 * which each run is given, or else a *temporary* in the run's workspace. */
#ifndef OPWRIGHT_PROGRAM_H
#define OPWRIGHT_PROGRAM_H

#include "by_name.h"

OPW_BEGIN_DECLS

/* The device of a program's tensors. It is DLPack's kDLExtDev, which other calls refuse. */
enum { OPW_DEVICE_PROGRAM = 12 };

/* `threads` is the count for which all calls are planned; 0 is opw_get_num_threads(). */
OPW_API opw_status opw_program_create(int64_t threads, opw_program **program);

/* A new dense tensor of the program. It points to `shape` and does not copy it. For a view, copy it
 * and change `ndim`, `shape`, `strides` or `byte_offset`. */
OPW_API opw_status opw_program_tensor(opw_program *program, opw_dtype dtype, int32_t ndim,
                                      const int64_t *shape, opw_tensor *tensor);

/* opw_<op>_record by name. Both check and plan a call as opw_<op>_plan does, and append it. They
 * keep no pointer but the data of fixed tensors. A refused call leaves the program as it was. */
OPW_API opw_status opw_call_record(opw_program *program, const char *op, const opw_arg *args,
                                   size_t count);

/* Ends the recording. `slots` are those of the program's tensors that each run will be given. The
 * others share the workspace, each from the call that first writes it to its last use. */
OPW_API opw_status opw_program_finish(opw_program *program, const opw_tensor *slots, size_t count);

/* Of a finished program. Any alignment will do. */
OPW_API size_t opw_program_workspace_size(const opw_program *program);

/* Runs all calls, and allocates nothing. `slots` are dense CPU tensors in the order, dtypes and
 * shapes of those given to opw_program_finish. Threads may share a program, but not a workspace.
 * `exec.threads` can only lower the count.
 *
 * Values are checked before the first call runs, so a refused run has written nothing. The
 * exception is a call that takes indices from an earlier one: it is checked in its turn. */
OPW_API opw_status opw_program_run(const opw_program *program, const opw_tensor *slots,
                                   size_t count, const opw_exec *exec);

/* The plan of a recorded call, for opw_plan_kernel and opw_plan_tiling; NULL past the last. It
 * belongs to the program. */
OPW_API const opw_plan *opw_program_plan(const opw_program *program, size_t index);

/* Accepts NULL. */
OPW_API void opw_program_destroy(opw_program *program);

OPW_END_DECLS

#endif
