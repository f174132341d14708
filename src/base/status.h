/* The thread-local error message. */
#ifndef OW_BASE_STATUS_H
#define OW_BASE_STATUS_H

#include "base/text.h"

/* Starts a new message with "<subject>: ", for the caller to finish. */
ow_text ow_error_begin(const char *subject);

OW_PRINTF(2, 3) void ow_error_set(const char *subject, const char *format, ...);

/* Sets the message "<subject>: <format>" and yields `status`. */
#define ow_fail(status, subject, ...) (ow_error_set(subject, __VA_ARGS__), (opw_status)(status))

/* Passes a failure on to the caller. */
#define OW_TRY(expression)                                                                         \
    do {                                                                                           \
        const opw_status try_status = (expression);                                                \
        if (try_status != OPW_OK)                                                                  \
            return try_status;                                                                     \
    } while (0)

#endif
