/* The driver's calls for contexts, plain memory and virtual memory. Each is counted before it is made.

   Managed memory is not counted, since the driver can evict it, nor is what another process exports.
   Arrays, modules, stacks and graphs' own allocations show only in the daemon's samples. */
#include "meter.h"

#include <dlfcn.h>
#include <string.h>

static _Atomic(Context) primary_contexts[MAX_CARDS];

int current_device(void) {
    int device;
    return driver.cuCtxGetDevice(&device) == SUCCESS && device < MAX_CARDS ? device : NO_DEVICE;
}

static void remember(Entry entry) {
    if (entry.device < 0 || entry.device >= MAX_CARDS) return;
    lock();
    Entry *added = add_entry(entry);
    unlock();
    if (!added && entry.kind != MAPPING) give(entry.device, entry.bytes);
}

static bool forget(enum Kind kind, uint64_t key, Entry *entry) {
    lock();
    bool was_known = remove_entry(kind, key, entry);
    unlock();
    return was_known;
}

/* ---- Contexts. A process is charged one for each device that it uses. */

static bool has_primary_context(int device) {
    unsigned flags;
    int is_active = 0;
    return driver.cuDevicePrimaryCtxGetState(device, &flags, &is_active) == SUCCESS && is_active;
}

int cuDevicePrimaryCtxRetain(Context *context, int device) {
    if (device < 0 || device >= MAX_CARDS || has_primary_context(device))
        return driver.cuDevicePrimaryCtxRetain(context, device);
    if (!take(device, 0)) return OUT_OF_MEMORY;
    int error = after_take(device, 0, driver.cuDevicePrimaryCtxRetain(context, device));
    if (error)
        give_context(device);
    else
        primary_contexts[device] = *context;
    note_context(device, error);
    return error;
}

static void free_memory_of(Context context) {
    uint64_t freed[MAX_CARDS] = {0};
    lock();
    remove_plain_entries(context, freed);
    unlock();
    for (int device = 0; device < MAX_CARDS; device++)
        if (freed[device]) give(device, freed[device]);
}

static int after_release(int device, int error) {
    if (!error && device >= 0 && device < MAX_CARDS && !has_primary_context(device)) {
        free_memory_of(primary_contexts[device]);
        give_context(device);
    }
    return error;
}

int cuDevicePrimaryCtxRelease(int device) {
    return after_release(device, driver.cuDevicePrimaryCtxRelease(device));
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    return after_release(device, driver.cuDevicePrimaryCtxRelease_v2(device));
}

int cuDevicePrimaryCtxReset(int device) {
    return after_release(device, driver.cuDevicePrimaryCtxReset(device));
}

int cuDevicePrimaryCtxReset_v2(int device) {
    return after_release(device, driver.cuDevicePrimaryCtxReset_v2(device));
}

int cuCtxDestroy_v2(Context context) {
    int error = driver.cuCtxDestroy_v2(context);
    if (!error) free_memory_of(context);
    return error;
}

/* Asks the view what is free. It knows best, since NVML also lists what the meter does not count. */
static bool ask_view(const char *uuid, uint64_t *free_bytes) {
    void *view = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
    bool (*answer)(const char *, uint64_t *) = view ? dlsym(view, "leased_view_free_bytes") : NULL;
    dlerror();
    return answer && answer(uuid, free_bytes);
}

/* Gives the true total, and as free what the tenant would have with no other job there.
   If it gave the tenant's limit instead, tests would skip themselves and engines refuse to start.
   A caller that gives one place for both figures wants only the error. */
int cuMemGetInfo_v2(size_t *free_bytes, size_t *capacity_bytes) {
    int error = driver.cuMemGetInfo_v2(free_bytes, capacity_bytes);
    if (error || !free_bytes || free_bytes == capacity_bytes) return error;
    int device = current_device();
    char uuid[UUID_BYTES] = "";
    uint64_t alone = 0;
    identify(device);
    recount_pools();
    lock();
    Card *card = card_of(device);
    if (card && page->is_guarded && card->capacity_bytes < NO_LIMIT) {
        clear_dead_slots();
        alone = less(card->capacity_bytes, total_bytes(card, held_on(card)) + card->outside_bytes);
        strcpy(uuid, card->uuid);
    }
    unlock();
    if (uuid[0] && ask_view(uuid, &alone)) *free_bytes = alone;
    if (alone > *free_bytes) *free_bytes = alone;
    return error;
}

/* ---- Plain memory. The driver gives anything over 1 MiB whole pages of 2 MiB. */

static Entry plain_entry(uint64_t bytes) {
    Entry entry = {.kind = PLAIN, .device = current_device()};
    entry.bytes = round_up(bytes, bytes > MIB ? 2 * MIB : 512);
    driver.cuCtxGetCurrent(&entry.context);
    return entry;
}

static int after_allocation(Entry entry, const uint64_t *key, int error) {
    if (after_take(entry.device, entry.bytes, error) == SUCCESS) {
        entry.key = *key;
        remember(entry);
    }
    return error;
}

int cuMemAlloc_v2(Address *address, size_t bytes) {
    Entry entry = plain_entry(bytes);
    if (!take(entry.device, entry.bytes)) return OUT_OF_MEMORY;
    return after_allocation(entry, address, driver.cuMemAlloc_v2(address, bytes));
}

int cuMemAllocPitch_v2(Address *address, size_t *pitch, size_t width, size_t height, unsigned element) {
    uint64_t bytes;
    if (__builtin_mul_overflow(round_up(width, 512), height, &bytes)) bytes = NO_LIMIT;
    Entry entry = plain_entry(bytes);
    if (!take(entry.device, entry.bytes)) return OUT_OF_MEMORY;
    return after_allocation(entry, address, driver.cuMemAllocPitch_v2(address, pitch, width, height, element));
}

/* Frees memory. The entry goes first, since another thread may get the address right after the call. */
static int free_plain(int (*free_async)(Address, Stream), Address address, Stream stream) {
    Entry entry;
    bool was_known = forget(PLAIN, address, &entry);
    int error = free_async ? free_async(address, stream) : driver.cuMemFree_v2(address);
    if (was_known && error) remember(entry);
    if (was_known && !error) give(entry.device, entry.bytes);
    return error;
}

int cuMemFree_v2(Address address) { return free_plain(NULL, address, NULL); }

int cuMemFreeAsync(Address address, Stream stream) {
    return free_plain(driver.cuMemFreeAsync, address, stream);
}

int cuMemFreeAsync_ptsz(Address address, Stream stream) {
    return free_plain(driver.cuMemFreeAsync_ptsz, address, stream);
}

/* ---- Virtual memory. It is free once its handle is released and its last mapping is gone. */

int cuMemCreate(Physical *physical, size_t bytes, const Properties *where, uint64_t flags) {
    Entry entry = {.kind = PHYSICAL, .device = NO_DEVICE, .bytes = round_up(bytes, 1), .users = 1};
    if (where && where->location_type == LOCATION_IS_DEVICE) entry.device = where->location_id;
    if (!take(entry.device, entry.bytes)) return OUT_OF_MEMORY;
    return after_allocation(entry, physical, driver.cuMemCreate(physical, bytes, where, flags));
}

/* Counts a handle or mapping of `physical`. Returns its device, or NO_DEVICE for memory that is not counted. */
static int add_user(Physical physical) {
    lock();
    Entry *entry = find_entry(PHYSICAL, physical);
    int device = entry ? entry->device : NO_DEVICE;
    if (entry) entry->users++;
    unlock();
    return device;
}

/* Drops a handle or mapping, and adds what that frees to `freed`, to give back after the driver's call. */
static void drop_user(Physical physical, uint64_t freed[MAX_CARDS]) {
    lock();
    Entry *entry = find_entry(PHYSICAL, physical), last;
    if (entry && --entry->users == 0 && remove_entry(PHYSICAL, physical, &last))
        freed[last.device] += last.bytes;
    unlock();
}

static int give_all(const uint64_t freed[MAX_CARDS], int error) {
    for (int device = 0; device < MAX_CARDS && !error; device++)
        if (freed[device]) give(device, freed[device]);
    return error;
}

int cuMemRelease(Physical physical) {
    uint64_t freed[MAX_CARDS] = {0};
    drop_user(physical, freed);
    return give_all(freed, driver.cuMemRelease(physical));
}

int cuMemRetainAllocationHandle(Physical *physical, void *address) {
    int error = driver.cuMemRetainAllocationHandle(physical, address);
    if (!error) add_user(*physical);
    return error;
}

int cuMemMap(Address address, size_t bytes, size_t offset, Physical physical, uint64_t flags) {
    int error = driver.cuMemMap(address, bytes, offset, physical, flags);
    if (!error) {
        bool is_counted = add_user(physical) != NO_DEVICE;
        remember((Entry){.kind = MAPPING, .key = address, .bytes = bytes, .physical = is_counted ? physical : 0});
    }
    return error;
}

/* One call may cover several mappings. */
int cuMemUnmap(Address address, size_t bytes) {
    uint64_t freed[MAX_CARDS] = {0};
    Entry mapping;
    for (Address at = address; at < address + bytes && forget(MAPPING, at, &mapping); at += mapping.bytes)
        drop_user(mapping.physical, freed);
    return give_all(freed, driver.cuMemUnmap(address, bytes));
}
