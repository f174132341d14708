/* What this machine can do right now. Each call measures afresh, for a few milliseconds. */
#ifndef OW_TOOLS_CEILING_H
#define OW_TOOLS_CEILING_H

#include "core/op.h"
#include "problem/test_data.h"

/* More than any last-level cache that a few cores share. */
enum { COLD_BYTES = 256 << 20 };

/* Operations a second of the instruction that the tier in use has for `unit` and `dtype`. */
double ceiling_arithmetic(arithmetic_unit unit, opw_dtype dtype, int threads);

/* Bytes a second from memory; a loop counts what it reads and what it writes.
 * 0 if there is no memory to measure on.
 *
 * Some memory may be nearer than other, so reading is measured on the
 * op's own if that has COLD_BYTES; else `memory` is NULL. */
double ceiling_read(char *memory, int threads);
double ceiling_update(int threads); /* in place */
/* For a result of so many bytes. Only one that cannot stay in the caches may go past them. */
double ceiling_copy(int64_t bytes, int threads);

#endif
