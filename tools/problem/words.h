/* The grammar of problem lines, for opwright-bench, the tests and `opwright case`. It knows no op.
 */
#ifndef OW_TOOLS_WORDS_H
#define OW_TOOLS_WORDS_H

#include "base/text.h"

enum { WORD_SIZE = 1024 };

/* Copies the next word and moves *line past it; false at the end or at a comment. Blanks, commas
 * and semicolons separate words, except inside [], {} and (). Quotes are dropped. */
bool next_word(const char **line, char word[WORD_SIZE]);

/* Reads the words after an op's name as settings: NAME=VALUE, or a bare value that takes the next
 * name of `numbers`. One more bare value is the device. Set the first three fields, zero the rest.
 */
typedef struct setting_reader {
    const char *op;             /* its name, for messages */
    const char *const *numbers; /* as in op_test_data; ends with NULL */
    const char *rest;           /* the text that is still to be read */
    const char *name, *value;   /* the current setting; `name` is NULL at the end */
    int numbers_read;
    bool follows_a_number; /* as in S=64,128, whose 128 must not go to another size */
    bool has_device;
    char word[WORD_SIZE];
} setting_reader;

/* Layouts and the device are checked here, and the device is skipped. "..." becomes "dims". */
opw_status next_setting(setting_reader *reader);

/* "b" for the name "layout b", whose value is 0 or 1. NULL for other names. */
const char *layout_tensor(const char *name);

/* "quant_matmul m n k layoutA layoutB" */
void add_usage(ow_text *text, const char *op, const char *const *numbers);

/* Fails with "too `amount` numbers" and the usage. */
opw_status fail_on_count(const setting_reader *reader, const char *amount);

/* A tensor's value reads DTYPE[SHAPE]:[STRIDES]{VALUES}, and each part may be absent. The dtype
 * ends at `shape`, and the shape at `rest`. */
typedef struct tensor_parts {
    const char *shape, *rest;
} tensor_parts;

tensor_parts split_tensor(const char *value);

/* All of `text` as a decimal integer. */
bool parse_integer(const char *text, int64_t *value);

/* One to `max_count` integers as "{2,3}". Returns where they end, or NULL. */
const char *parse_values(const char *text, int max_count, int *count, int64_t *values);

/* Up to OPW_MAX_RANK integers as "[2,3]" or "2x3". Returns where they end, or NULL. */
const char *parse_dims(const char *text, int *rank, int64_t *dims);

#endif
