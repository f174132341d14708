/* Printing measurements. */
#ifndef OW_TOOLS_REPORT_H
#define OW_TOOLS_REPORT_H

#include "bench/measure.h"

typedef struct report {
    enum { REPORT_DETAILS, REPORT_TABLE, REPORT_JSON } format;
    size_t total, done;
    int label_width;
    int64_t mismatches;
} report;

void report_begin(report *out);

/* Shows on a terminal what is being measured. */
void report_progress(const report *out, const char *label);

void report_add(report *out, const char *label, const measurement *result);

/* `is_complete` is false if an error stopped the run. */
void report_end(const report *out, bool is_complete);

#endif
