/* The command line of opwright-bench. Failures leave their message in opw_last_error(). */
#ifndef OW_TOOLS_OPTIONS_H
#define OW_TOOLS_OPTIONS_H

#include "bench/queue.h"

typedef struct options {
    queue problems;
    bool wants_help, wants_list, wants_json, wants_table;
    int64_t threads, seed;
} options;

extern const char OPTIONS_USAGE[];

/* Reads the arguments and the files that they name. Destroy `problems` even if this fails. */
opw_status options_read(options *given, int argc, char **argv);

#endif
