#include "problem/words.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

#include "base/status.h"

static const char SEPARATORS[] = " \t\r\n,;\"'", LAYOUT[] = "layout ";

bool next_word(const char **line, char word[WORD_SIZE]) {
    const char *at = *line + strspn(*line, SEPARATORS);
    size_t length = 0;
    for (int depth = 0; *at && *at != '#'; at++) {
        if (strchr(SEPARATORS, *at) && !(depth && *at == ',')) {
            if (depth || *at == '"' || *at == '\'')
                continue;
            break;
        }
        depth += strchr("[{(", *at) ? 1 : depth && strchr("]})", *at) ? -1 : 0;
        if (length + 1 < WORD_SIZE)
            word[length++] = *at;
    }
    if (length + 1 == WORD_SIZE)
        word[length - 1] = '?'; /* so that a truncated word is no valid value */
    word[length] = '\0';
    *line = at;
    return length > 0;
}

/* ---- Settings ---- */

const char *layout_tensor(const char *name) {
    return strncmp(name, LAYOUT, strlen(LAYOUT)) == 0 ? name + strlen(LAYOUT) : NULL;
}

static const char *setting_name(const char *name) {
    return strcmp(name, "...") == 0 ? "dims" : name;
}

void add_usage(ow_text *text, const char *op, const char *const *numbers) {
    ow_text_add(text, "%s", op);
    for (; *numbers; numbers++) {
        const char *tensor = layout_tensor(*numbers);
        if (tensor)
            ow_text_add(text, " layout%c%s", toupper(*tensor), tensor + 1);
        else
            ow_text_add(text, " %s", setting_name(*numbers));
    }
}

static opw_status end_with_usage(ow_text *text, const setting_reader *reader) {
    ow_text_add(text, "; expected: ");
    add_usage(text, reader->op, reader->numbers);
    ow_text_add(text, " [device]");
    return OPW_ERROR_ARGUMENT;
}

opw_status fail_on_count(const setting_reader *reader, const char *amount) {
    ow_text text = ow_error_begin(reader->op);
    ow_text_add(&text, "too %s numbers", amount);
    return end_with_usage(&text, reader);
}

static bool is_integer_up_to(const char *text, int64_t max) {
    int64_t value;
    return parse_integer(text, &value) && value >= 0 && value <= max;
}

opw_status next_setting(setting_reader *reader) {
    char *word = reader->word;
    for (reader->name = NULL; !reader->name && next_word(&reader->rest, word);) {
        char *equals = strchr(word, '=');
        reader->value = equals ? equals + 1 : word;
        if (equals) {
            *equals = '\0';
            reader->name = setting_name(word);
            reader->follows_a_number = isdigit((unsigned char)*reader->value);
        } else if (reader->follows_a_number) {
            return ow_fail(OPW_ERROR_ARGUMENT, reader->op,
                           "NAME=NUMBER takes one number, but \"%.64s\" follows it; numbers "
                           "without a name come first, and lists are for `opwright sweep`",
                           word);
        } else if (reader->numbers[reader->numbers_read]) {
            reader->name = setting_name(reader->numbers[reader->numbers_read++]);
        } else if (reader->has_device) {
            return fail_on_count(reader, "many");
        } else if (!(reader->has_device = is_integer_up_to(word, 0))) {
            ow_text text = ow_error_begin(reader->op);
            ow_text_add(&text, "the device must be 0, the CPU, got \"%.64s\"", word);
            return end_with_usage(&text, reader);
        }
    }
    const char *tensor = reader->name ? layout_tensor(reader->name) : NULL;
    if (tensor && !is_integer_up_to(reader->value, 1))
        return ow_fail(OPW_ERROR_ARGUMENT, reader->op,
                       "layout%c%s must be 0 (row-major) or 1 (column-major), got \"%.64s\"",
                       toupper(*tensor), tensor + 1, reader->value);
    return OPW_OK;
}

/* ---- Values ---- */

tensor_parts split_tensor(const char *value) {
    const char *shape = value + strcspn(value, "[:{");
    const char *end = *shape == '[' ? strchr(shape, ']') : NULL;
    return (tensor_parts){shape, end ? end + 1 : shape};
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

const char *parse_values(const char *text, int max_count, int *count, int64_t *values) {
    for (*count = 0; text && *count < max_count && *text == (*count ? ',' : '{');)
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
