/* How a program's calls reach the meter.

   This library is named libcuda.so.1, and defines only the counted calls. The real driver is its
   dependency, so the loader finds every other name there, and a kernel launch never passes through. */
#include "meter.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct Driver driver;

/* Each tenant writes the real driver's path into its copy of this library. */
static volatile char driver_path[PATH_BYTES] = "@DRIVER-PATH@";

static const struct Call {
    const char *name;
    void **theirs;
    void *ours;
} calls[] = {
#define AS_COUNTED(name, parameters) {#name, (void **)&driver.name, (void *)name},
#define AS_QUESTION(name, parameters) {#name, (void **)&driver.name, NULL},
    COUNTED_CALLS(AS_COUNTED) QUESTIONS(AS_QUESTION)};
enum { CALL_COUNT = sizeof calls / sizeof *calls };

static int not_supported(void) { return NOT_SUPPORTED; }

__attribute__((constructor)) static void find_driver(void) {
    void *library = dlopen((const char *)driver_path, RTLD_LAZY | RTLD_NOLOAD);
    for (int at = 0; at < CALL_COUNT; at++) {
        void *entry = library ? dlsym(library, calls[at].name) : NULL;
        *calls[at].theirs = entry ? entry : (void *)not_supported;
    }
    dlerror(); /* a name that is missing is no error of the program's */
}

/* The runtime asks the driver for each entry. The answers are swapped by address, so the driver alone
   decides which version a name means. */
static int swap_entry(int error, void **entry) {
    for (int at = 0; at < CALL_COUNT && !error && entry; at++) {
        if (calls[at].ours && *entry == *calls[at].theirs) {
            *entry = calls[at].ours;
            break;
        }
    }
    return error;
}

int cuGetProcAddress(const char *name, void **entry, int version, uint64_t flags) {
    return swap_entry(driver.cuGetProcAddress(name, entry, version, flags), entry);
}

int cuGetProcAddress_v2(const char *name, void **entry, int version, uint64_t flags, int *status) {
    return swap_entry(driver.cuGetProcAddress_v2(name, entry, version, flags, status), entry);
}

/* ---- If the driver was loaded first, as by `import torch`, it owns the name libcuda.so.1. Its
   symbol table in this process is then pointed at the meter. No code changes, and no file. */

static int protection_at(struct dl_phdr_info *object, size_t size, void *address) {
    (void)size;
    for (int at = 0; at < object->dlpi_phnum; at++) {
        const ElfW(Phdr) *part = &object->dlpi_phdr[at];
        if (part->p_type == PT_LOAD && (uintptr_t)address - object->dlpi_addr - part->p_vaddr < part->p_memsz)
            return PROT_READ | (part->p_flags & PF_W ? PROT_WRITE : 0) | (part->p_flags & PF_X ? PROT_EXEC : 0);
    }
    return 0;
}

static bool repoint(const struct Call *call) {
    Dl_info place;
    ElfW(Sym) *symbol = NULL;
    if (!dladdr1(*call->theirs, &place, (void **)&symbol, RTLD_DL_SYMENT) || !symbol) return false;
    if (strcmp(place.dli_sname, call->name) != 0) return false;
    uintptr_t size = (uintptr_t)getpagesize();
    void *start = (void *)((uintptr_t)&symbol->st_value / size * size);
    int protection = dl_iterate_phdr(protection_at, &symbol->st_value);
    if (!protection || mprotect(start, size, protection | PROT_WRITE) != 0) return false;
    symbol->st_value += (uintptr_t)call->ours - (uintptr_t)*call->theirs;
    mprotect(start, size, protection);
    return true;
}

EXPORT bool leased_meter_repoint_driver(void) {
    bool has_all = true;
    for (int at = 0; at < CALL_COUNT; at++)
        if (calls[at].ours && *calls[at].theirs != (void *)not_supported) has_all &= repoint(&calls[at]);
    return has_all;
}
