#include "core/trace.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

static bool is_on;

static void read_environment(void) {
    static const char *const off[] = {"", "0", "false", "no", "off"};
    const char *value = getenv("OPWRIGHT_VERBOSE");
    is_on = value != NULL;
    for (int i = 0; is_on && i < OW_COUNT(off); i++)
        is_on = strcasecmp(value, off[i]) != 0;
}

bool ow_trace_is_on(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_environment);
    return is_on;
}

void ow_trace(const opw_plan *plan, const ow_call *call, double seconds) {
    char line[4096];
    ow_text text = ow_text_in(line, sizeof line);
    ow_text_add_call(&text, call);
    ow_text_add(&text, " threads=%d # ", plan->pool_size);
    ow_text_add_kernel(&text, plan);
    ow_text_add(&text, " | ");
    ow_text_add_tiling(&text, plan);
    fprintf(stderr, OW_TRACE_PREFIX " %s | %.4f ms\n", line, seconds * 1e3);
}
