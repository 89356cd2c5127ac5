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

/* Replaces an entry that the driver has given the runtime with the meter's. This goes by address, so the
   driver alone decides which version a name means. */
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

/* ---- In the tenant's own process, the driver may be reached without the meter's name: by its path,
   or because it was loaded first, as by `import torch`. So its symbol table is pointed at the meter,
   and so are the libraries that have bound its entries already. No code changes, and no file. */

static int protection_at(struct dl_phdr_info *object, size_t size, void *address) {
    (void)size;
    int protection = 0, mask = ~0;
    uintptr_t page_mask = ~((uintptr_t)getpagesize() - 1);
    for (int at = 0; at < object->dlpi_phnum; at++) {
        const ElfW(Phdr) *part = &object->dlpi_phdr[at];
        uintptr_t start = object->dlpi_addr + part->p_vaddr, end = start + part->p_memsz, place = (uintptr_t)address;
        if (part->p_type == PT_LOAD && start <= place && place < end)
            protection = PROT_READ | (part->p_flags & PF_W ? PROT_WRITE : 0) | (part->p_flags & PF_X ? PROT_EXEC : 0);
        if (part->p_type == PT_GNU_RELRO && (start & page_mask) <= place && place < (end & page_mask))
            mask = ~PROT_WRITE;
    }
    return protection & mask;
}

static bool overwrite(ElfW(Addr) *word, ElfW(Addr) value) {
    uintptr_t size = (uintptr_t)getpagesize();
    void *start = (void *)((uintptr_t)word / size * size);
    int protection = dl_iterate_phdr(protection_at, word);
    if (!protection || mprotect(start, size, protection | PROT_WRITE) != 0) return false;
    *word = value;
    mprotect(start, size, protection);
    return true;
}

static bool repoint(const struct Call *call) {
    Dl_info place;
    ElfW(Sym) *symbol = NULL;
    if (!dladdr1(*call->theirs, &place, (void **)&symbol, RTLD_DL_SYMENT) || !symbol) return false;
    if (strcmp(place.dli_sname, call->name) != 0) return false;
    return overwrite(&symbol->st_value, symbol->st_value + (uintptr_t)call->ours - (uintptr_t)*call->theirs);
}

/* Returns a tag's value in a library's dynamic section. The loader may or may not have added its base. */
static uintptr_t dynamic_value(const struct link_map *library, ElfW(Sxword) tag, bool is_address) {
    for (const ElfW(Dyn) *entry = library->l_ld; entry && entry->d_tag != DT_NULL; entry++) {
        uintptr_t value = entry->d_un.d_val;
        if (entry->d_tag == tag) return is_address && value < library->l_addr ? value + library->l_addr : value;
    }
    return 0;
}

/* Points a library's bound entries at the meter. Each relocation of an undefined symbol says where one is. */
static void rebind(const struct link_map *library, ElfW(Sxword) table_tag, ElfW(Sxword) size_tag) {
    const ElfW(Rela) *table = (const void *)dynamic_value(library, table_tag, true);
    const ElfW(Sym) *symbols = (const void *)dynamic_value(library, DT_SYMTAB, true);
    const char *names = (const void *)dynamic_value(library, DT_STRTAB, true);
    size_t count = table && symbols && names ? dynamic_value(library, size_tag, false) / sizeof *table : 0;
    for (size_t at = 0; at < count; at++) {
        const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(table[at].r_info)];
        if (symbol->st_shndx != SHN_UNDEF || strncmp(names + symbol->st_name, "cu", 2) != 0) continue;
        ElfW(Addr) *word = (void *)(library->l_addr + table[at].r_offset);
        void *entry = (void *)*word;
        swap_entry(SUCCESS, &entry);
        if ((ElfW(Addr))entry != *word) overwrite(word, (ElfW(Addr))entry);
    }
}

EXPORT bool leased_meter_repoint_driver(void) {
    bool has_all = true;
    for (int at = 0; at < CALL_COUNT; at++)
        if (calls[at].ours && *calls[at].theirs != (void *)not_supported) has_all &= repoint(&calls[at]);
    struct link_map *library = NULL;
    dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &library);
    for (; library; library = library->l_next) {
        rebind(library, DT_JMPREL, DT_PLTRELSZ);
        rebind(library, DT_RELA, DT_RELASZ);
    }
    return has_all;
}
