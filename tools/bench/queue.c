#include "bench/queue.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/status.h"
#include "problem/instance.h"
#include "problem/words.h"

opw_status queue_add_line(queue *list, const char *line) {
    problem parsed;
    OW_TRY(problem_parse(&parsed, line));
    OW_TRY(instance_check(&parsed));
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
    for (const char *const *sizes = test_data_of(op)->cases; *sizes; sizes++) {
        char line[1024];
        snprintf(line, sizeof line, "%s %s", op->info.name, *sizes);
        OW_TRY(queue_add_line(list, line));
    }
    return OPW_OK;
}

/* If any line comes from OPWRIGHT_VERBOSE, the file is a log and its other lines are not ours. */
static opw_status add_lines(queue *list, char *text, const char *path) {
    static const char UTF8_MARK[] = "\xef\xbb\xbf";
    if (strncmp(text, UTF8_MARK, strlen(UTF8_MARK)) == 0)
        text += strlen(UTF8_MARK);
    const bool is_log = strstr(text, OW_TRACE_PREFIX " ") && strstr(text, " ms");
    const size_t before = list->count;
    for (long number = 1; *text; number++) {
        char *line = text, *end = text + strcspn(text, "\r\n"), cause[512];
        text = end + (*end != '\0') + (end[0] == '\r' && end[1] == '\n');
        *end = '\0';
        const bool is_foreign = is_log && problem_line_start(line) == line;
        char name[WORD_SIZE];
        if (!next_word(&(const char *){line}, name) || (is_foreign && !ow_op_find(name)))
            continue;
        const opw_status status = queue_add_line(list, line);
        snprintf(cause, sizeof cause, "%s", opw_last_error());
        if (status != OPW_OK)
            return ow_fail(status, path, "line %ld: %s", number, cause);
    }
    return list->count > before ? OPW_OK : ow_fail(OPW_ERROR_ARGUMENT, path, "it lists no problem");
}

static opw_status add_stream(queue *list, FILE *file, const char *path) {
    char *text = NULL;
    size_t size = 0;
    const ssize_t length = getdelim(&text, &size, '\0', file); /* all of it, if it is text */
    opw_status status;
    if (length <= 0)
        status =
            ow_fail(OPW_ERROR_ARGUMENT, path, "%s", ferror(file) ? strerror(errno) : "it is empty");
    else if (text[length - 1] == '\0')
        status = ow_fail(OPW_ERROR_ARGUMENT, path, "it is not text; save it as UTF-8, not UTF-16");
    else
        status = add_lines(list, text, path);
    free(text);
    return status;
}

opw_status queue_add_file(queue *list, const char *path) {
    if (strcmp(path, "-") == 0)
        return add_stream(list, stdin, "standard input");
    FILE *file = fopen(path, "r");
    if (!file)
        return ow_fail(OPW_ERROR_ARGUMENT, path, "%s", strerror(errno));
    const opw_status status = add_stream(list, file, path);
    fclose(file);
    return status;
}

void queue_destroy(queue *list) {
    for (size_t i = 0; i < list->count; i++)
        free(list->lines[i]);
    free(list->lines);
}
