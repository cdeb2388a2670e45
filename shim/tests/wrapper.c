/* A library that wraps a function of another through RTLD_NEXT. Two copies in a row must each find the next. */
#include <dlfcn.h>
#include <stdio.h>

__attribute__((visibility("default"))) void greet(void) {
    void (*next)(void) = dlsym(RTLD_NEXT, "greet");
    printf("%d", PLACE);
    if (next && next != greet)
        next();
}
