/* A driver with one card that never refuses unless it is told to. It is linked into the meter's tests,
   so that all of it runs under a sanitizer. */
#include "fake_driver.h"

#include <string.h>

_Atomic int next_error;
uint64_t pool_reserved_bytes, pool_used_bytes;
int capture_status;

static _Atomic uint64_t next_key = 1;
static _Atomic int context_users;
static int the_context, default_pool, made_pool;

static int answer(void) { return atomic_exchange(&next_error, SUCCESS); }
static int new_key(uint64_t *key) {
    *key = next_key++ << 40;
    return answer();
}

static int retain(Context *context, int device) {
    int error = answer();
    if (!error) context_users++;
    *context = &the_context;
    return error;
}

static int release(int device) {
    context_users--;
    return SUCCESS;
}

static int context_state(int device, unsigned *flags, int *is_active) {
    *is_active = context_users > 0;
    return SUCCESS;
}

static int get_context(Context *context) {
    *context = &the_context;
    return SUCCESS;
}

static int get_device(int *device) {
    *device = 0;
    return SUCCESS;
}

static int get_uuid(unsigned char *uuid, int device) {
    memset(uuid, 0xab, 16);
    return SUCCESS;
}

static int get_info(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = MIB;
    *total_bytes = CARD_BYTES;
    return SUCCESS;
}

static int allocate(Address *address, size_t bytes) { return new_key(address); }
static int allocate_pitched(Address *address, size_t *pitch, size_t width, size_t height, unsigned element) {
    return new_key(address);
}
static int free_plain(Address address) { return answer(); }
static int free_async(Address address, Stream stream) { return answer(); }

static int create(Physical *physical, size_t bytes, const Properties *where, uint64_t flags) {
    return new_key(physical);
}
static int map(Address address, size_t bytes, size_t offset, Physical physical, uint64_t flags) { return answer(); }
static int unmap(Address address, size_t bytes) { return answer(); }

static int get_pool(Pool *pool, int device) {
    *pool = &default_pool;
    return SUCCESS;
}

static int make_pool(Pool *pool, const Properties *where) {
    *pool = &made_pool;
    return SUCCESS;
}

static int pool_figure(Pool pool, int attribute, void *figure) {
    *(uint64_t *)figure = attribute == POOL_RESERVED ? pool_reserved_bytes : pool_used_bytes;
    return SUCCESS;
}

static int allocate_async(Address *address, size_t bytes, Stream stream) {
    if (!capture_status) pool_used_bytes += bytes;
    if (pool_used_bytes > pool_reserved_bytes) pool_reserved_bytes = round_up(pool_used_bytes, 32 * MIB);
    return new_key(address);
}

static int allocate_from_pool(Address *address, size_t bytes, Pool pool, Stream stream) {
    return allocate_async(address, bytes, stream);
}

static int trim_pool(Pool pool, size_t keep_bytes) {
    pool_reserved_bytes = round_up(pool_used_bytes, 32 * MIB);
    return SUCCESS;
}

static int destroy_pool(Pool pool) { return answer(); }
static int exchange_mode(int *mode) { return SUCCESS; }
static int is_capturing(Stream stream, int *status) {
    *status = capture_status;
    return SUCCESS;
}

void use_fake_driver(void) {
    driver = (struct Driver){
        .cuDevicePrimaryCtxRetain = retain,
        .cuDevicePrimaryCtxRelease_v2 = release,
        .cuDevicePrimaryCtxGetState = context_state,
        .cuCtxGetCurrent = get_context,
        .cuCtxGetDevice = get_device,
        .cuDeviceGetUuid_v2 = get_uuid,
        .cuMemGetInfo_v2 = get_info,
        .cuMemAlloc_v2 = allocate,
        .cuMemAllocPitch_v2 = allocate_pitched,
        .cuMemFree_v2 = free_plain,
        .cuMemFreeAsync = free_async,
        .cuMemCreate = create,
        .cuMemRelease = free_plain,
        .cuMemMap = map,
        .cuMemUnmap = unmap,
        .cuDeviceGetMemPool = get_pool,
        .cuMemPoolCreate = make_pool,
        .cuMemPoolGetAttribute = pool_figure,
        .cuMemAllocAsync = allocate_async,
        .cuMemAllocFromPoolAsync = allocate_from_pool,
        .cuMemPoolTrimTo = trim_pool,
        .cuMemPoolDestroy = destroy_pool,
        .cuThreadExchangeStreamCaptureMode = exchange_mode,
        .cuStreamIsCapturing = is_capturing,
    };
}
