/* Usage: kernel GIB COMMAND...   Holds GPU memory while COMMAND runs. */
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define CALL(name, types, ...) if (((int (*) types)dlsym(cuda, name))(__VA_ARGS__)) return 1

int main(int count, char **arguments) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *context, *memory;
    int status;
    if (!cuda || count < 3) return 2;
    CALL("cuInit", (unsigned), 0);
    CALL("cuDevicePrimaryCtxRetain", (void **, int), &context, 0);
    CALL("cuCtxSetCurrent", (void *), context);
    CALL("cuMemAlloc_v2", (void **, size_t), &memory, (size_t)atoi(arguments[1]) << 30);
    if (!fork()) _exit(execvp(arguments[2], arguments + 2));
    wait(&status);
    return status != 0;
}
