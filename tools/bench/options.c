#include "bench/options.h"

#include <getopt.h>

#include "base/status.h"
#include "machine/parallel.h"
#include "problem/words.h"

const char OPTIONS_USAGE[] =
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
    "  --seed N       seed of the data (default 0)\n"
    "  --json         print JSON\n"
    "  --list         list the ops and their benchmark shapes\n"
    "  --help         print this\n"
    "\n"
    "Exit status: 0 if all results are right, 1 on a mismatch, 2 on bad arguments.\n";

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

static opw_status take_arguments(options *given, int argc, char **argv, ow_text *words) {
    static const struct option known[] = {
        {"batch", required_argument, NULL, 'b'},   {"replay", required_argument, NULL, 'r'},
        {"threads", required_argument, NULL, 't'}, {"seed", required_argument, NULL, 's'},
        {"json", no_argument, NULL, 'j'},          {"list", no_argument, NULL, 'l'},
        {"help", no_argument, NULL, 'h'},          {NULL, 0, NULL, 0},
    };
    optind = 0; /* start afresh */
    for (int at = 1, code; (code = getopt_long(argc, argv, "-:h", known, NULL)) != -1; at = optind)
        OW_TRY(take_option(given, code, argv[at], words));
    for (; optind < argc; optind++)
        ow_text_add(words, "%s%s", words->length ? " " : "", argv[optind]);
    if (words->length >= words->size)
        return ow_fail(OPW_ERROR_ARGUMENT, "arguments", "longer than %zu bytes", words->size - 1);
    return OPW_OK;
}

static opw_status choose_problems(options *given, const char *words) {
    if (strpbrk(words, " ,;\t"))
        return queue_add_line(&given->problems, words);
    if (*words) {
        const ow_op *op = ow_op_find(words);
        given->wants_table = true;
        return op ? queue_add_op(&given->problems, op) : OPW_ERROR_ARGUMENT;
    }
    if (given->problems.count == 0)
        for (const ow_op *const *op = ow_registry; *op; op++)
            OW_TRY(queue_add_op(&given->problems, *op));
    return OPW_OK;
}

opw_status options_read(options *given, int argc, char **argv) {
    char buffer[4096];
    ow_text words = ow_text_in(buffer, sizeof buffer); /* the arguments that are no options */
    *given = (options){0};
    OW_TRY(take_arguments(given, argc, argv, &words));
    if (given->wants_help || given->wants_list)
        return OPW_OK;
    OW_TRY(choose_problems(given, buffer));
    given->wants_table |= given->problems.count > 1;
    return OPW_OK;
}
