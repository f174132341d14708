/* The words of a problem line and the values in them. */
#ifndef OW_TOOLS_WORDS_H
#define OW_TOOLS_WORDS_H

#include "core/base.h"

enum { WORD_SIZE = 1024 };

/* Copies the next word and moves *line past it; false at the end or at a comment. Blanks, commas
 * and semicolons part words, except inside brackets. Quotes are dropped. */
bool next_word(const char **line, char word[WORD_SIZE]);

/* All of `text` as a decimal integer. */
bool parse_integer(const char *text, int64_t *value);

/* One to `most` integers as "{2,3}". Returns where they end, or NULL. */
const char *parse_values(const char *text, int most, int *count, int64_t *values);

/* Up to OPW_MAX_RANK integers as "[2,3]" or "2x3". Returns where they end, or NULL. */
const char *parse_dims(const char *text, int *rank, int64_t *dims);

#endif
