#include "base/status.h"

static _Thread_local char message[512];

const char *opw_last_error(void) {
    return message;
}

ow_text ow_error_begin(const char *subject) {
    ow_text text = ow_text_in(message, sizeof message);
    ow_text_add(&text, "%s: ", subject);
    return text;
}

void ow_error_set(const char *subject, const char *format, ...) {
    ow_text text = ow_error_begin(subject);
    va_list values;
    va_start(values, format);
    ow_text_add_list(&text, format, values);
    va_end(values);
}
