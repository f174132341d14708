#include "problem/words.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

static const char SEPARATORS[] = " \t\r\n,;\"'";

bool next_word(const char **line, char word[WORD_SIZE]) {
    const char *at = *line + strspn(*line, SEPARATORS);
    size_t length = 0;
    for (bool in_brackets = false; *at && *at != '#'; at++) {
        if (strchr(SEPARATORS, *at) && !(in_brackets && *at == ',')) {
            if (in_brackets || *at == '"' || *at == '\'')
                continue;
            break;
        }
        in_brackets = *at == '[' || *at == '{' || (in_brackets && *at != ']' && *at != '}');
        if (length + 1 < WORD_SIZE)
            word[length++] = *at;
    }
    if (length + 1 == WORD_SIZE)
        word[length - 1] = '?'; /* no value ends so: a word that was cut cannot parse */
    word[length] = '\0';
    *line = at;
    return length > 0;
}

static const char *parse_leading_integer(const char *text, int64_t *value) {
    if (!isdigit((unsigned char)text[*text == '-' || *text == '+']))
        return NULL;
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    return errno ? NULL : end;
}

bool parse_integer(const char *text, int64_t *value) {
    const char *end = parse_leading_integer(text, value);
    return end && !*end;
}

const char *parse_values(const char *text, int most, int *count, int64_t *values) {
    for (*count = 0; text && *count < most && *text == (*count ? ',' : '{');)
        text = parse_leading_integer(text + 1, &values[(*count)++]);
    return text && *count && *text == '}' ? text + 1 : NULL;
}

const char *parse_dims(const char *text, int *rank, int64_t *dims) {
    const bool has_brackets = *text == '[';
    *rank = 0;
    if (has_brackets && *++text == ']')
        return text + 1;
    while (*rank < OPW_MAX_RANK && (text = parse_leading_integer(text, &dims[(*rank)++]))) {
        if (*text != (has_brackets ? ',' : 'x'))
            return !has_brackets ? text : *text == ']' ? text + 1 : NULL;
        text++;
    }
    return NULL;
}
