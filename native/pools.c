/* Stream-ordered allocation. A pool counts as what the driver says that it reserves, since a free
   alone gives nothing back. */
#include "meter.h"

/* The driver grows a pool in steps of POOL_STEP_BYTES. */
enum { POOL_STEP_BYTES = 32 * MIB, MOST_POOLS = 256 };

static uint64_t figure_of(Pool pool, int attribute) {
    uint64_t bytes = 0;
    int mode = CAPTURE_MODE_RELAXED; /* or the question could spoil another thread's capture */
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    int error = driver.cuMemPoolGetAttribute(pool, attribute, &bytes);
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    return error ? 0 : bytes;
}

/* Remembers a pool. Returns its device, which is `device` unless the pool is known already. */
static int know_pool(Pool pool, int device) {
    lock();
    Entry *entry = find_entry(POOL, (uintptr_t)pool);
    if (!entry) entry = add_entry((Entry){.kind = POOL, .key = (uintptr_t)pool, .device = device});
    device = entry ? entry->device : NO_DEVICE;
    unlock();
    return device;
}

/* Counts the pool as what it now reserves. `taken_bytes` were counted in advance, for it to grow by. */
static void recount(Pool pool, uint64_t taken_bytes) {
    uint64_t reserved = figure_of(pool, POOL_RESERVED);
    lock();
    Entry *entry = find_entry(POOL, (uintptr_t)pool);
    Entry before = entry ? *entry : (Entry){.device = NO_DEVICE};
    if (entry) entry->bytes = reserved;
    unlock();
    uint64_t counted = before.bytes + taken_bytes;
    if (reserved > counted) add_unasked(before.device, reserved - counted);
    if (reserved < counted) give(before.device, counted - reserved);
}

void recount_pools(void) {
    Pool pools[MOST_POOLS];
    lock();
    size_t count = is_forked ? 0 : list_pools(pools, MOST_POOLS);
    unlock();
    for (size_t at = 0; at < count; at++) recount(pools[at], 0);
}

typedef struct {
    int (*is_capturing)(Stream, int *);
    int (*from_default_pool)(Address *, size_t, Stream);
    int (*from_pool)(Address *, size_t, Pool, Stream);
} StreamCalls;

/* Finds the pool and its device. NO_DEVICE in a capture, whose memory is allocated only at the launch. */
static int device_of_allocation(StreamCalls calls, Pool *pool, Stream stream) {
    int device = current_device(), capture = 0;
    if (device == NO_DEVICE || calls.is_capturing(stream, &capture) != SUCCESS || capture) return NO_DEVICE;
    if (!*pool && driver.cuDeviceGetMemPool(pool, device) != SUCCESS) return NO_DEVICE;
    return know_pool(*pool, device);
}

static int allocate(StreamCalls calls, Address *address, size_t bytes, Pool given, Stream stream) {
    Pool pool = given;
    int device = device_of_allocation(calls, &pool, stream);
    uint64_t more = 0;
    if (device != NO_DEVICE) {
        recount(pool, 0);
        uint64_t spare = less(figure_of(pool, POOL_RESERVED), figure_of(pool, POOL_USED));
        more = round_up(less(bytes, spare), POOL_STEP_BYTES);
        if (!take(device, more)) return OUT_OF_MEMORY;
    }
    int error = calls.from_pool ? calls.from_pool(address, bytes, given, stream)
                                : calls.from_default_pool(address, bytes, stream);
    if (device != NO_DEVICE && after_take(device, more, error) == SUCCESS) recount(pool, more);
    return error;
}

int cuMemAllocAsync(Address *address, size_t bytes, Stream stream) {
    StreamCalls calls = {driver.cuStreamIsCapturing, driver.cuMemAllocAsync, NULL};
    return allocate(calls, address, bytes, NULL, stream);
}

int cuMemAllocAsync_ptsz(Address *address, size_t bytes, Stream stream) {
    StreamCalls calls = {driver.cuStreamIsCapturing_ptsz, driver.cuMemAllocAsync_ptsz, NULL};
    return allocate(calls, address, bytes, NULL, stream);
}

int cuMemAllocFromPoolAsync(Address *address, size_t bytes, Pool pool, Stream stream) {
    StreamCalls calls = {driver.cuStreamIsCapturing, NULL, driver.cuMemAllocFromPoolAsync};
    return allocate(calls, address, bytes, pool, stream);
}

int cuMemAllocFromPoolAsync_ptsz(Address *address, size_t bytes, Pool pool, Stream stream) {
    StreamCalls calls = {driver.cuStreamIsCapturing_ptsz, NULL, driver.cuMemAllocFromPoolAsync_ptsz};
    return allocate(calls, address, bytes, pool, stream);
}

int cuMemPoolCreate(Pool *pool, const Properties *where) {
    int error = driver.cuMemPoolCreate(pool, where);
    if (!error) know_pool(*pool, where->location_type == LOCATION_IS_DEVICE ? where->location_id : NO_DEVICE);
    return error;
}

int cuMemPoolTrimTo(Pool pool, size_t keep_bytes) {
    int error = driver.cuMemPoolTrimTo(pool, keep_bytes);
    if (!error) recount(pool, 0);
    return error;
}

int cuMemPoolDestroy(Pool pool) {
    Entry entry;
    lock();
    bool was_known = remove_entry(POOL, (uintptr_t)pool, &entry);
    unlock();
    int error = driver.cuMemPoolDestroy(pool);
    if (was_known && !error) give(entry.device, entry.bytes);
    if (was_known && error) { /* a device's default pool cannot be destroyed */
        lock();
        add_entry(entry);
        unlock();
    }
    return error;
}
