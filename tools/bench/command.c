#include "bench/command.h"

#include <stdio.h>
#include <string.h>

#include "base/status.h"
#include "bench/options.h"
#include "bench/report.h"

enum { EXIT_MISMATCH = 1, EXIT_USAGE = 2 };

static void list_ops(void) {
    for (const ow_op *const *op = ow_registry; *op; op++) {
        char usage[256];
        ow_text text = ow_text_in(usage, sizeof usage);
        problem_usage(&text, *op);
        printf("%s\n", usage);
        for (const char *const *sizes = test_data_of(*op)->cases; *sizes; sizes++)
            printf("    %s\n", *sizes);
    }
}

static opw_status run_one(report *out, const char *line, const options *given) {
    problem parsed;
    measurement result;
    OW_TRY(problem_parse(&parsed, line));
    if (given->threads)
        parsed.args.threads = given->threads;
    report_progress(out, line);
    OW_TRY(measure(&result, &parsed, (uint64_t)given->seed));
    report_add(out, line, &result);
    return OPW_OK;
}

static opw_status run(report *out, options *given, int argc, char **argv) {
    OW_TRY(options_read(given, argc, argv));
    if (given->wants_help || given->wants_list) {
        given->wants_help ? (void)fputs(OPTIONS_USAGE, stdout) : list_ops();
        return OPW_OK;
    }
    if (!opw_isa())
        return OPW_ERROR_ENVIRONMENT;
    OW_TRY(opw_set_num_threads((int)given->threads));

    const queue *problems = &given->problems;
    out->format = given->wants_json    ? REPORT_JSON
                  : given->wants_table ? REPORT_TABLE
                                       : REPORT_DETAILS;
    out->total = problems->count;
    for (size_t i = 0; i < problems->count; i++)
        out->label_width = (int)ow_max(out->label_width, (int64_t)strlen(problems->lines[i]));
    report_begin(out);
    opw_status status = OPW_OK;
    for (size_t i = 0; status == OPW_OK && i < problems->count; i++)
        status = run_one(out, problems->lines[i], given);
    report_end(out, status == OPW_OK);
    return status;
}

static void print_error(const char *message) {
    static const char library[] = "opwright: ";
    const size_t named = strncmp(message, library, strlen(library)) ? 0 : strlen(library);
    fprintf(stderr, "opwright-bench: %s\n", message + named);
}

int bench_command(int argc, char **argv) {
    options given;
    report out = {0};
    opw_status status = run(&out, &given, argc, argv);
    if (status == OPW_OK && (fflush(stdout) || ferror(stdout)))
        status = ow_fail(OPW_ERROR_ARGUMENT, "standard output", "the report could not be written");
    if (status != OPW_OK)
        print_error(opw_last_error());
    queue_destroy(&given.problems);
    return out.mismatches ? EXIT_MISMATCH : status != OPW_OK ? EXIT_USAGE : 0;
}
