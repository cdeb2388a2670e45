/* Prints where each way of finding a driver's function leads: lookups CUDA NVML SYMBOL...
 *
 * A line is a question, a tab, and the library and symbol of the answer, or why there is none. */
#include <dlfcn.h>
#include <string.h>

#include "../api/common.h"
#include "../api/cuda_api.h"

static void print_answer(void *address, int result, int status) {
    Dl_info found;
    if (address && dladdr(address, &found))
        printf("\t%s %s\n", strrchr(found.dli_fname, '/') + 1, found.dli_sname);
    else
        printf("\tnone error=%d status=%d\n", result, status);
}

int main(int count, char **arguments) {
    static const int versions[] = {2000,  3020,  4000,  7000,  10000, 11000, 11030, 11040,
                                   12000, 12020, 12050, 13000, 13020, 13050, 99000};
    void *cuda = dlopen(arguments[1], RTLD_NOW), *nvml = dlopen(arguments[2], RTLD_NOW);
    if (!cuda || !nvml)
        return fprintf(stderr, "%s\n", dlerror()), 1;
    __typeof__(&cuGetProcAddress) first;
    __typeof__(&cuGetProcAddress_v2) second = dlsym(cuda, "cuGetProcAddress_v2");
    /* Both are fetched through the resolver, as the runtime library does. */
    second("cuGetProcAddress", (void **)&first, 11030, 0, NULL);
    second("cuGetProcAddress", (void **)&second, 12000, 0, NULL);

    for (char **name = arguments + 3; name < arguments + count; name++) {
        void *address = dlsym(**name == 'n' ? nvml : cuda, *name);
        printf("dlsym %s", *name);
        print_answer(address, dlerror() != NULL, 0);
        for (unsigned index = 0; index < COUNT(versions); index++)
            for (int flags = 0; flags < 3; flags++) {
                int status = -1, result;
                address = NULL;
                result = first(*name, &address, versions[index], flags);
                printf("v1 %s %d %d", *name, versions[index], flags);
                print_answer(address, result, status);
                address = NULL;
                result = second(*name, &address, versions[index], flags, &status);
                printf("v2 %s %d %d", *name, versions[index], flags);
                print_answer(address, result, status);
            }
    }
}
