/* Fuzzes the arguments and batch files of opwright-bench. The input is the arguments, parted by
 * tabs, then after a form feed the content of every file that they name. */
#include "bench/options.h"
#include "fuzzing.h"
#include "problem/problem.h"

enum { MOST_ARGUMENTS = 32 };

static char *content; /* NULL between inputs, when libFuzzer opens files of its own */
static size_t content_size;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
FILE *__real_fopen(const char *path, const char *mode);
FILE *__wrap_fopen(const char *path, const char *mode);
FILE *__wrap_fopen(const char *path, const char *mode) {
    return content ? fmemopen(content, content_size, mode) : __real_fopen(path, mode);
}
/* NOLINTEND(bugprone-reserved-identifier) */

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = memcpy(calloc(size + 1, 1), data, size), *feed = memchr(text, '\f', size);
    content = feed ? feed + 1 : text + size;
    content_size = (size_t)(text + size - content);
    if (feed)
        *feed = '\0';
    char *argv[MOST_ARGUMENTS + 1] = {"opwright-bench"}, *rest = text;
    int argc = 1;
    while (argc < MOST_ARGUMENTS && rest)
        argv[argc++] = strsep(&rest, "\t");

    options given;
    if (options_read(&given, argc, argv) != OPW_OK)
        require(*opw_last_error(), "a refusal has a message");
    for (size_t i = 0; i < given.problems.count; i++) {
        problem parsed;
        require(problem_parse(&parsed, given.problems.lines[i]) == OPW_OK,
                "a line that was accepted runs");
    }
    queue_destroy(&given.problems);
    free(text);
    content = NULL;
    return 0;
}
