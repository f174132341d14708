/* The problem lines to run. Each is parsed as it is added, so a mistake shows before any work.
 * Failures leave their message in opw_last_error(). */
#ifndef OW_TOOLS_QUEUE_H
#define OW_TOOLS_QUEUE_H

#include "core/op.h"

typedef struct queue {
    char **lines; /* words parted by single spaces, without comments */
    size_t count;
} queue;

opw_status queue_add_line(queue *list, const char *line);

/* The benchmark shapes that an op declares. */
opw_status queue_add_op(queue *list, const ow_op *op);

/* A problem a line; "-" is standard input. */
opw_status queue_add_file(queue *list, const char *path);

void queue_destroy(queue *list);

#endif
