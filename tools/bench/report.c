#include "bench/report.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "machine/cpu.h"
#include "machine/tuning.h"

static void print_json_string(const char *key, const char *text) {
    printf("\"%s\": \"", key);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at < ' ' || *at > '~' || *at == '"' || *at == '\\')
            printf("\\u%04x", *at);
        else
            putchar(*at);
    }
    printf("\", ");
}

void report_begin(report *out) {
    enum { WIDEST_LABEL = 64 };
    out->label_width = (int)ow_min(out->label_width, WIDEST_LABEL);
    if (out->format == REPORT_JSON) {
        printf("{");
        print_json_string("version", opw_version());
        print_json_string("cpu", ow_cpu_model());
        print_json_string("isa", opw_isa());
        printf("\"results\": [");
        return;
    }
    ow_cpu cpu;
    ow_cpu_get(&cpu, "opwright-bench");
    printf("Opwright %s on %s, tuned as %s%s, tier %s, threads %d\n", opw_version(), ow_cpu_model(),
           ow_tuning_of(&cpu)->name, ow_tuning_of(&cpu)->measured_on ? "" : " (a guess)", opw_isa(),
           opw_get_num_threads());
    if (out->format == REPORT_TABLE)
        printf("\n%7s %-*s %-38s %9s %7s %6s %12s  %s\n", "", out->label_width, "problem", "kernel",
               "ms", "GOP/s", "GB/s", "of ceiling", "check");
}

static void clear_progress(void) {
    if (isatty(STDERR_FILENO))
        fputs("\r\033[K", stderr);
}

void report_progress(const report *out, const char *label) {
    fflush(stdout);
    if (isatty(STDERR_FILENO))
        fprintf(stderr, "%3zu/%-3zu %.60s ...", out->done + 1, out->total, label);
}

static const char *bound_of(const measurement *result) {
    return result->is_memory_bound ? "memory" : "compute";
}

static void print_details(const measurement *result) {
    printf("problem    %s\n", result->call);
    printf("tiling     %s\n", result->tiling);
    printf("kernel     %s\n", result->kernel);
    printf("workspace  %zu bytes\n", result->workspace);
    printf("time       %.4f ms%s\n", result->seconds * 1e3,
           result->is_cold ? ", large tensors from memory" : "");
    printf("speed      %.1f GOP/s, %.1f GB/s\n", result->operations / result->seconds / 1e9,
           result->bytes / result->seconds / 1e9);
    printf("ceiling    %.0f%% of the %s ceiling\n", result->share * 100, bound_of(result));
    if (result->check.rows_checked < result->check.rows)
        printf("checked    %" PRId64 " of %" PRId64 " rows\n", result->check.rows_checked,
               result->check.rows);
    else
        printf("checked    every element\n");
}

static void print_row(const report *out, const char *label, const measurement *result) {
    const bool is_long = strlen(label) > (size_t)out->label_width;
    printf("%3zu/%-3zu %-*.*s%s %-38s %9.4f %7.1f %6.1f %3.0f%% %-7s  %s\n", out->done, out->total,
           out->label_width - 3 * is_long, out->label_width - 3 * is_long, label,
           is_long ? "..." : "", result->kernel, result->seconds * 1e3,
           result->operations / result->seconds / 1e9, result->bytes / result->seconds / 1e9,
           result->share * 100, bound_of(result), result->check.mismatches ? "FAILED" : "ok");
}

static void print_json(const report *out, const char *label, const measurement *result) {
    printf("%s\n  {", out->done > 1 ? "," : "");
    print_json_string("problem", label);
    print_json_string("call", result->call);
    print_json_string("kernel", result->kernel);
    print_json_string("tiling", result->tiling);
    print_json_string("bound", bound_of(result));
    printf("\"threads\": %d, \"workspace_bytes\": %zu, \"cold\": %s, \"seconds\": %.6g, "
           "\"gops\": %.6g, \"gbps\": %.6g, \"share_of_ceiling\": %.4g, \"rows\": %" PRId64
           ", \"rows_checked\": %" PRId64 ", \"mismatches\": %" PRId64 "}",
           result->threads, result->workspace, result->is_cold ? "true" : "false", result->seconds,
           result->operations / result->seconds / 1e9, result->bytes / result->seconds / 1e9,
           result->share, result->check.rows, result->check.rows_checked, result->check.mismatches);
}

void report_add(report *out, const char *label, const measurement *result) {
    clear_progress();
    out->done++;
    out->mismatches += result->check.mismatches;
    switch (out->format) {
    case REPORT_DETAILS: print_details(result); break;
    case REPORT_TABLE: print_row(out, label, result); break;
    case REPORT_JSON: print_json(out, label, result); break;
    }
    fflush(stdout);
    if (result->check.mismatches)
        fprintf(stderr, "first mismatch: %s\n", result->check.first);
}

void report_end(const report *out, bool is_complete) {
    clear_progress();
    if (out->format == REPORT_JSON)
        printf("\n], \"success\": %s}\n", is_complete && !out->mismatches ? "true" : "false");
    else if (out->mismatches)
        printf("Compare failed. Error count: %" PRId64 "\n", out->mismatches);
    else if (is_complete)
        printf("Compare success.\n");
    fflush(stdout);
}
