#include "bench/queue.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/status.h"
#include "problem/problem.h"
#include "problem/words.h"

opw_status queue_add_line(queue *list, const char *line) {
    problem parsed;
    OW_TRY(problem_parse(&parsed, line));
    line = problem_line_start(line);
    char *tidy = malloc(strlen(line) + 1);
    char **lines = tidy ? realloc(list->lines, (list->count + 1) * sizeof *lines) : NULL;
    if (!lines) {
        free(tidy);
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, "opwright", "no memory for the list of problems");
    }
    ow_text text = ow_text_in(tidy, strlen(line) + 1);
    for (char word[WORD_SIZE]; next_word(&line, word);)
        ow_text_add(&text, "%s%s", text.length ? " " : "", word);
    list->lines = lines;
    list->lines[list->count++] = tidy;
    return OPW_OK;
}

opw_status queue_add_op(queue *list, const ow_op *op) {
    for (const char *const *sizes = op->bench.cases; *sizes; sizes++) {
        char line[1024];
        snprintf(line, sizeof line, "%s %s", op->info.name, *sizes);
        OW_TRY(queue_add_line(list, line));
    }
    return OPW_OK;
}

static opw_status add_file_line(queue *list, char *line, size_t length) {
    static const char UTF8_MARK[] = "\xef\xbb\xbf";
    if (strlen(line) != length)
        return ow_fail(OPW_ERROR_ARGUMENT, "not text", "save the file as UTF-8, not UTF-16");
    if (strncmp(line, UTF8_MARK, strlen(UTF8_MARK)) == 0)
        line += strlen(UTF8_MARK);
    /* A lone carriage return ends a line too. */
    for (char *rest, *part = strtok_r(line, "\r", &rest); part; part = strtok_r(NULL, "\r", &rest))
        if (!problem_line_is_blank(part))
            OW_TRY(queue_add_line(list, part));
    return OPW_OK;
}

static opw_status add_lines(queue *list, FILE *file, const char *path) {
    const size_t before = list->count;
    char *line = NULL, cause[512];
    size_t size = 0;
    long number = 0;
    opw_status status = OPW_OK;
    for (ssize_t length; status == OPW_OK && (length = getline(&line, &size, file)) >= 0; number++)
        status = add_file_line(list, line, (size_t)length);
    const int error = errno;
    free(line);
    if (status != OPW_OK) {
        snprintf(cause, sizeof cause, "%s", opw_last_error());
        return ow_fail(status, path, "line %ld: %s", number, cause);
    }
    if (ferror(file))
        return ow_fail(OPW_ERROR_ARGUMENT, path, "%s", strerror(error));
    return list->count > before ? OPW_OK : ow_fail(OPW_ERROR_ARGUMENT, path, "it lists no problem");
}

opw_status queue_add_file(queue *list, const char *path) {
    if (strcmp(path, "-") == 0)
        return add_lines(list, stdin, "standard input");
    FILE *file = fopen(path, "r");
    if (!file)
        return ow_fail(OPW_ERROR_ARGUMENT, path, "%s", strerror(errno));
    const opw_status status = add_lines(list, file, path);
    fclose(file);
    return status;
}

void queue_destroy(queue *list) {
    for (size_t i = 0; i < list->count; i++)
        free(list->lines[i]);
    free(list->lines);
}
