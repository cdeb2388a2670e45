#include "log.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#include "../api/common.h"

void say(const char *format, ...) {
    char line[512] = "aliquot: ";
    size_t length = strlen(line);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + length, sizeof line - length, format, arguments);
    va_end(arguments);
    length = strlen(line);
    line[length++] = '\n';
    /* One write, so that lines from several processes do not mix. */
    while (write(STDERR_FILENO, line, length) < 0 && errno == EINTR) {
    }
}
