/* opwright-bench: checks and times any op of the registry. */
#include <getopt.h>
#include <stdio.h>

#include "bench/queue.h"
#include "bench/report.h"
#include "core/parallel.h"
#include "core/status.h"
#include "problem/words.h"

enum { EXIT_MISMATCH = 1, EXIT_USAGE = 2 };

static const char USAGE[] =
    "Checks an op against its reference, then times it beside this machine's ceiling.\n"
    "\n"
    "  opwright-bench                    every op's benchmark shapes\n"
    "  opwright-bench OP                 those of one op\n"
    "  opwright-bench OP NUMBER... [DEVICE] [NAME=VALUE...]\n"
    "\n"
    "  opwright-bench quant_matmul 256 512 1024 0 1 0\n"
    "  opwright-bench quant_matmul 16 4096 4096 0 1 b=packed bias=float32 out_dtype=bfloat16\n"
    "\n"
    "--list shows each op's numbers. A layout is 0 (row-major) or 1 (column-major); device 0 is\n"
    "the CPU. NAME is a size, an attribute or a tensor. A tensor's VALUE is none, auto, packed,\n"
    "or any part of DTYPE[SHAPE]:[STRIDES].\n"
    "\n"
    "  --batch FILE   run the problems in FILE, one a line; - is standard input\n"
    "  --replay LINE  run a line that OPWRIGHT_VERBOSE=1 printed (--batch takes such lines too)\n"
    "  --threads N    use N threads, whatever a line says\n"
    "  --seed N       seed of the data (default 1)\n"
    "  --json         print JSON\n"
    "  --list         list the ops and their benchmark shapes\n"
    "  --help         print this\n"
    "\n"
    "Exit status: 0 if all results are right, 1 on a mismatch, 2 on bad arguments.\n";

typedef struct options {
    queue problems;
    char words[4096]; /* the arguments that are no options */
    bool wants_help, wants_list, wants_json, wants_table;
    int64_t threads, seed;
} options;

static void list_ops(void) {
    for (const ow_op *const *op = ow_registry; *op; op++) {
        char usage[256];
        ow_text text = ow_text_in(usage, sizeof usage);
        problem_usage(&text, *op);
        printf("%s\n", usage);
        for (const char *const *sizes = (*op)->bench.cases; *sizes; sizes++)
            printf("    %s\n", *sizes);
    }
}

static opw_status take_number(int64_t *number, const char *option, int64_t least, int64_t most) {
    if (!parse_integer(optarg, number) || *number < least || *number > most)
        return ow_fail(OPW_ERROR_ARGUMENT, option,
                       "expected a number from %lld to %lld, got \"%s\"", (long long)least,
                       (long long)most, optarg);
    return OPW_OK;
}

static opw_status take_option(options *given, int code, const char *argument, ow_text *words) {
    switch (code) {
    case 1: ow_text_add(words, "%s%s", words->length ? " " : "", optarg); return OPW_OK;
    case 'b': given->wants_table = true; return queue_add_file(&given->problems, optarg);
    case 'r': return queue_add_line(&given->problems, optarg);
    case 't': return take_number(&given->threads, "--threads", 1, OW_MAX_THREADS);
    case 's': return take_number(&given->seed, "--seed", 0, INT64_MAX);
    case 'j': given->wants_json = true; return OPW_OK;
    case 'l': given->wants_list = true; return OPW_OK;
    case 'h': given->wants_help = true; return OPW_OK;
    case ':': return ow_fail(OPW_ERROR_ARGUMENT, argument, "a value must follow");
    default:
        return ow_fail(OPW_ERROR_ARGUMENT, argument, "%s",
                       optopt >= '0' && optopt <= '9' ? "no size, layout or device is negative"
                                                      : "no such option; see --help");
    }
}

static opw_status read_options(options *given, int argc, char **argv) {
    static const struct option known[] = {
        {"batch", required_argument, NULL, 'b'},   {"replay", required_argument, NULL, 'r'},
        {"threads", required_argument, NULL, 't'}, {"seed", required_argument, NULL, 's'},
        {"json", no_argument, NULL, 'j'},          {"list", no_argument, NULL, 'l'},
        {"help", no_argument, NULL, 'h'},          {NULL, 0, NULL, 0},
    };
    ow_text words = ow_text_in(given->words, sizeof given->words);
    for (int at = optind, code; (code = getopt_long(argc, argv, "-:h", known, NULL)) != -1;
         at = optind)
        OW_TRY(take_option(given, code, argv[at], &words));
    for (; optind < argc; optind++)
        ow_text_add(&words, "%s%s", words.length ? " " : "", argv[optind]);
    if (words.length >= words.size)
        return ow_fail(OPW_ERROR_ARGUMENT, "arguments", "longer than %zu bytes", words.size - 1);
    return OPW_OK;
}

static opw_status choose_problems(options *given) {
    if (strpbrk(given->words, " ,;\t"))
        return queue_add_line(&given->problems, given->words);
    if (*given->words) {
        const ow_op *op = ow_op_find(given->words);
        given->wants_table = true;
        return op ? queue_add_op(&given->problems, op) : OPW_ERROR_ARGUMENT;
    }
    if (given->problems.count == 0)
        for (const ow_op *const *op = ow_registry; *op; op++)
            OW_TRY(queue_add_op(&given->problems, *op));
    return OPW_OK;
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
    OW_TRY(read_options(given, argc, argv));
    if (given->wants_help || given->wants_list) {
        given->wants_help ? (void)fputs(USAGE, stdout) : list_ops();
        return OPW_OK;
    }
    if (!opw_isa())
        return OPW_ERROR_ENVIRONMENT;
    OW_TRY(opw_set_num_threads((int)given->threads));
    OW_TRY(choose_problems(given));

    const queue *problems = &given->problems;
    const bool is_table = given->wants_table || problems->count > 1;
    out->format = given->wants_json ? REPORT_JSON : is_table ? REPORT_TABLE : REPORT_DETAILS;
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

int main(int argc, char **argv) {
    options given = {.seed = 1};
    report out = {0};
    opw_status status = run(&out, &given, argc, argv);
    if (status == OPW_OK && (fflush(stdout) || ferror(stdout)))
        status = ow_fail(OPW_ERROR_ARGUMENT, "standard output", "the report could not be written");
    if (status != OPW_OK)
        fprintf(stderr, "opwright-bench: %s\n", opw_last_error());
    queue_destroy(&given.problems);
    return out.mismatches ? EXIT_MISMATCH : status != OPW_OK ? EXIT_USAGE : 0;
}
