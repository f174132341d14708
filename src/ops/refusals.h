/* Shorthands for an op's checks. */
#ifndef OW_OPS_REFUSALS_H
#define OW_OPS_REFUSALS_H

#include "base/status.h"
#include "core/shapes.h"

/* The rank and sizes of a shape, as two arguments. */
#define OW_SIZES(...) OW_COUNT(((int64_t[]){__VA_ARGS__})), ((const int64_t[]){__VA_ARGS__})
#define ow_refuse(call, ...) ow_fail(OPW_ERROR_ARGUMENT, (call)->op->info.name, __VA_ARGS__)

#endif
