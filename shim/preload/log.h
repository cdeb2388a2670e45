#pragma once

#include <stdatomic.h>

/* One line on standard error, which is the container's log. */
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define SAY_ONCE(...)                                                                                                  \
    do {                                                                                                               \
        static atomic_flag said = ATOMIC_FLAG_INIT;                                                                    \
        if (!atomic_flag_test_and_set(&said))                                                                          \
            say(__VA_ARGS__);                                                                                          \
    } while (0)
