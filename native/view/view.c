/* The view: a stand-in for libnvidia-ml.so.1 that shows a tenant each card as if no other job were on it.

   Suites ask NVML, or nvidia-smi, whether a card is empty and whether a test has leaked. As with the
   meter, the real library is its dependency, and answers every call that is not defined here. */
#include "../meter.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef void *Handle;
typedef struct {
    uint64_t total, free, used; /* what the driver reserves counts as used */
} Memory;
typedef struct {
    unsigned version;
    uint64_t total, reserved, free, used;
} MemoryV2;
typedef struct {
    unsigned pid;
    uint64_t used_bytes;
    unsigned instances[2]; /* not in the first version */
} Process;

enum { TOO_SMALL = 7, NO_SUCH_CALL = 13, NO_MEMORY = 20, MOST_PROCESSES = 4096, NAME_BYTES = 96 };
enum { FIRST_PROCESS_BYTES = offsetof(Process, instances) };
#define UNKNOWN_BYTES UINT64_MAX

/* Each tenant writes these two into its copy of this library. */
static volatile char real_path[PATH_BYTES] = "@DRIVER-PATH@", inherited_path[PATH_BYTES] = "@PAGE-PATH@";

static void *real;
static _Atomic(Page *) shown;
static _Atomic bool has_ended;

static int no_such_call(void) { return NO_SUCH_CALL; }
static void *real_entry(const char *name) {
    void *entry = real ? dlsym(real, name) : NULL;
    return entry ? entry : (void *)no_such_call;
}
#define REAL(name, parameters) ((int(*) parameters)real_entry(name))

/* Turns the view off, since leased's own programs must see the cards as they are. */
EXPORT void leased_view_end(void) {
    has_ended = true;
    shown = NULL;
}

/* Shows the tenant of this page. An earlier page stays mapped, since another thread may be reading it. */
EXPORT void leased_view_use_page(const char *path) {
    if (has_ended) return;
    Page *mapped = MAP_FAILED;
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file >= 0 && lseek(file, 0, SEEK_END) == (off_t)sizeof(Page))
        mapped = mmap(NULL, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (file >= 0) close(file);
    shown = mapped != MAP_FAILED && mapped->format == PAGE_FORMAT ? mapped : NULL;
}

__attribute__((constructor)) static void begin(void) {
    real = dlopen((const char *)real_path, RTLD_LAZY | RTLD_NOLOAD);
    leased_view_use_page((const char *)inherited_path);
    /* A test of ctest's has its page only from the meter. */
    void *meter = shown ? NULL : dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    const char *(*kept_page)(void) = meter ? dlsym(meter, "leased_meter_kept_page") : NULL;
    dlerror();
    if (kept_page) leased_view_use_page(kept_page());
}

/* The card's figures on the page. NULL if it is to be shown as it is. */
static const Card *card_for(const Page *own, Handle handle) {
    char uuid[NAME_BYTES];
    if (!own || !own->is_guarded) return NULL;
    if (REAL("nvmlDeviceGetUUID", (Handle, char *, unsigned))(handle, uuid, sizeof uuid) != SUCCESS) return NULL;
    for (uint32_t at = 0; at < own->card_count; at++)
        if (is_named(&own->cards[at], uuid)) return &own->cards[at];
    return NULL;
}

/* ---- Numbers. numbers.c does the same for CUDA. */

static _Atomic bool has_asked_by_number;

static int handle_by_number(const char *name, unsigned number, Handle *handle) {
    const Page *own = shown;
    has_asked_by_number = true;
    if (own && number < own->numbered_count)
        return REAL("nvmlDeviceGetHandleByUUID", (const char *, Handle *))(own->numbered[number], handle);
    return REAL(name, (unsigned, Handle *))(number, handle);
}

EXPORT int nvmlDeviceGetHandleByIndex(unsigned number, Handle *handle) { return handle_by_number(__func__, number, handle); }
EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned number, Handle *handle) { return handle_by_number(__func__, number, handle); }

EXPORT int nvmlDeviceGetIndex(Handle handle, unsigned *number) {
    const Page *own = shown;
    char uuid[NAME_BYTES] = "";
    int error = REAL("nvmlDeviceGetIndex", (Handle, unsigned *))(handle, number);
    if (error || !own || !own->numbered_count) return error;
    REAL("nvmlDeviceGetUUID", (Handle, char *, unsigned))(handle, uuid, sizeof uuid);
    for (uint32_t at = 0; at < own->numbered_count; at++)
        if (strcmp(own->numbered[at], uuid) == 0) *number = at;
    return SUCCESS;
}

/* ---- Processes */

/* Reads the process and the parent of `id`. Some drivers list a thread's id, which /proc answers for too. */
static bool read_family(unsigned id, unsigned *process, unsigned *parent) {
    char text[512] = "";
    snprintf(text, sizeof text, "/proc/%u/status", id);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t length = file < 0 ? 0 : read(file, text, sizeof text - 1);
    if (file >= 0) close(file);
    text[length > 0 ? length : 0] = '\0';
    const char *group = strstr(text, "\nTgid:"), *above = strstr(text, "\nPPid:");
    return group && above && sscanf(group + 6, "%u", process) == 1 && sscanf(above + 6, "%u", parent) == 1;
}

/* Whether process `id` has a slot on the page, or descends from the tenant or from `job_pid`. */
static bool is_own(const Page *own, unsigned job_pid, unsigned id) {
    unsigned process;
    for (bool is_listed = true; id > 0 && read_family(id, &process, &id); is_listed = false) {
        if (process == own->tenant_pid || process == job_pid) return true;
        for (uint32_t slot = 0; is_listed && slot < own->slot_count; slot++)
            if (own->roles[slot] != SLOT_IS_FREE && own->pids[slot] == process) return true;
    }
    return false;
}

/* Makes the real call `name`, whose entries have `size` bytes each, and keeps the job's or the tenant's. */
static int list_own(const char *name, size_t size, bool of_job, Handle handle, unsigned *count, void *entries) {
    int (*list)(Handle, unsigned *, void *) = real_entry(name);
    Page *own = shown;
    if (!count || !card_for(own, handle)) return list(handle, count, entries);
    if (has_asked_by_number) own->goes_by_numbers = true; /* a figure for memory comes this way too */
    unsigned listed = MOST_PROCESSES, kept = 0;
    char *all = malloc(MOST_PROCESSES * size);
    int error = all ? list(handle, &listed, all) : NO_MEMORY;
    for (unsigned at = 0; !error && at < listed; at++) {
        if (!is_own(own, of_job ? own->job_pid : 0, *(unsigned *)(all + at * size))) continue;
        if (entries && kept < *count) memcpy((char *)entries + kept * size, all + at * size, size);
        kept++;
    }
    free(all);
    if (error) return error;
    bool fits = kept <= (entries ? *count : 0);
    *count = kept;
    return fits ? SUCCESS : TOO_SMALL;
}

#define LISTING(name, size) \
    EXPORT int name(Handle handle, unsigned *count, void *entries) { return list_own(#name, size, true, handle, count, entries); }
#define LISTINGS(name)                  \
    LISTING(name, FIRST_PROCESS_BYTES)  \
    LISTING(name##_v2, sizeof(Process)) \
    LISTING(name##_v3, sizeof(Process))
LISTINGS(nvmlDeviceGetComputeRunningProcesses)
LISTINGS(nvmlDeviceGetGraphicsRunningProcesses)

/* ---- Memory */

/* The memory that would be in use with no other job: outside memory, plus what the driver lists for the
   tenant. Where the driver does not name the tenant, the meter's count stands in. */
static uint64_t used_alone(const Page *own, const Card *card, Handle handle) {
    Process found[2 * MAX_SLOTS];
    unsigned computing = MAX_SLOTS, drawing = MAX_SLOTS;
    if (list_own("nvmlDeviceGetComputeRunningProcesses_v3", sizeof *found, false, handle, &computing, found))
        computing = 0;
    if (list_own("nvmlDeviceGetGraphicsRunningProcesses_v3", sizeof *found, false, handle, &drawing, found + computing))
        drawing = 0;
    uint64_t listed = 0, counted = 0;
    for (unsigned at = 0; at < computing + drawing; at++) {
        bool is_repeat = false; /* a process that does both has its whole size in each list */
        for (unsigned before = 0; before < at; before++) is_repeat |= found[before].pid == found[at].pid;
        if (!is_repeat && found[at].used_bytes != UNKNOWN_BYTES) listed += found[at].used_bytes;
    }
    for (uint32_t slot = 0; !listed && slot < own->slot_count; slot++) {
        unsigned process, parent;
        if (card->has_context[slot] && read_family(own->pids[slot], &process, &parent))
            counted += card->data_bytes[slot] + card->context_bytes;
    }
    return listed + counted + card->outside_bytes;
}

/* Moves from `used` to `free` whatever is other jobs'. */
static void hide_others(Handle handle, uint64_t *free_bytes, uint64_t *used_bytes) {
    const Page *own = shown;
    const Card *card = card_for(own, handle);
    if (!card || card->capacity_bytes >= NO_LIMIT) return;
    uint64_t sum = *free_bytes + *used_bytes;
    *free_bytes = less(card->capacity_bytes, used_alone(own, card, handle));
    *used_bytes = less(sum, *free_bytes);
}

EXPORT int nvmlDeviceGetMemoryInfo(Handle handle, Memory *memory) {
    int error = REAL("nvmlDeviceGetMemoryInfo", (Handle, Memory *))(handle, memory);
    if (!error) hide_others(handle, &memory->free, &memory->used);
    return error;
}

EXPORT int nvmlDeviceGetMemoryInfo_v2(Handle handle, MemoryV2 *memory) {
    int error = REAL("nvmlDeviceGetMemoryInfo_v2", (Handle, MemoryV2 *))(handle, memory);
    if (!error) hide_others(handle, &memory->free, &memory->used);
    return error;
}

static void start_nvml(void) { REAL("nvmlInit_v2", (void))(); }

/* Tells the meter what is free, so that CUDA gives the same figure. Returns false if NVML cannot tell. */
EXPORT bool leased_view_free_bytes(const char *uuid, uint64_t *free_bytes) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_nvml);
    Handle handle;
    Memory memory;
    if (REAL("nvmlDeviceGetHandleByUUID", (const char *, Handle *))(uuid, &handle) != SUCCESS) return false;
    if (!card_for(shown, handle) || nvmlDeviceGetMemoryInfo(handle, &memory) != SUCCESS) return false;
    *free_bytes = memory.free;
    return true;
}
