/* The part of NVIDIA's driver interface that the meter uses, so that building needs no CUDA header. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef uint64_t Address;  /* CUdeviceptr */
typedef uint64_t Physical; /* CUmemGenericAllocationHandle */
typedef void *Context, *Pool, *Stream;

/* How both CUmemAllocationProp and CUmemPoolProps begin. */
typedef struct {
    int type, handle_types, location_type, location_id;
} Properties;

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801 };
enum { LOCATION_IS_DEVICE = 1 };
enum { POOL_RESERVED = 5, POOL_USED = 7 };
enum { CAPTURE_MODE_RELAXED = 2 };

/* The calls that the meter stands in for. client/meter/probe.py checks every version of each. */
#define COUNTED_CALLS(CALL)                                                          \
    CALL(cuGetProcAddress, (const char *, void **, int, uint64_t))                   \
    CALL(cuGetProcAddress_v2, (const char *, void **, int, uint64_t, int *))         \
    CALL(cuInit, (unsigned))                                                         \
    CALL(cuDevicePrimaryCtxRetain, (Context *, int))                                 \
    CALL(cuDevicePrimaryCtxRelease, (int))                                           \
    CALL(cuDevicePrimaryCtxRelease_v2, (int))                                        \
    CALL(cuDevicePrimaryCtxReset, (int))                                             \
    CALL(cuDevicePrimaryCtxReset_v2, (int))                                          \
    CALL(cuCtxDestroy_v2, (Context))                                                 \
    CALL(cuMemGetInfo_v2, (size_t *, size_t *))                                      \
    CALL(cuMemAlloc_v2, (Address *, size_t))                                         \
    CALL(cuMemAllocPitch_v2, (Address *, size_t *, size_t, size_t, unsigned))        \
    CALL(cuMemFree_v2, (Address))                                                    \
    CALL(cuMemFreeAsync, (Address, Stream))                                          \
    CALL(cuMemFreeAsync_ptsz, (Address, Stream))                                     \
    CALL(cuMemAllocAsync, (Address *, size_t, Stream))                               \
    CALL(cuMemAllocAsync_ptsz, (Address *, size_t, Stream))                          \
    CALL(cuMemAllocFromPoolAsync, (Address *, size_t, Pool, Stream))                 \
    CALL(cuMemAllocFromPoolAsync_ptsz, (Address *, size_t, Pool, Stream))            \
    CALL(cuMemPoolCreate, (Pool *, const Properties *))                              \
    CALL(cuMemPoolTrimTo, (Pool, size_t))                                            \
    CALL(cuMemPoolDestroy, (Pool))                                                   \
    CALL(cuMemCreate, (Physical *, size_t, const Properties *, uint64_t))            \
    CALL(cuMemRelease, (Physical))                                                   \
    CALL(cuMemRetainAllocationHandle, (Physical *, void *))                          \
    CALL(cuMemMap, (Address, size_t, size_t, Physical, uint64_t))                    \
    CALL(cuMemUnmap, (Address, size_t))

/* The calls that the meter only makes. */
#define QUESTIONS(CALL)                                        \
    CALL(cuCtxGetCurrent, (Context *))                         \
    CALL(cuCtxGetDevice, (int *))                              \
    CALL(cuDeviceGetUuid_v2, (unsigned char *, int))           \
    CALL(cuDevicePrimaryCtxGetState, (int, unsigned *, int *)) \
    CALL(cuDeviceGetMemPool, (Pool *, int))                    \
    CALL(cuMemPoolGetAttribute, (Pool, int, void *))           \
    CALL(cuStreamIsCapturing, (Stream, int *))                 \
    CALL(cuStreamIsCapturing_ptsz, (Stream, int *))            \
    CALL(cuThreadExchangeStreamCaptureMode, (int *))

#define EXPORT __attribute__((visibility("default")))
#define AS_EXPORT(name, parameters) EXPORT int name parameters;
#define AS_FIELD(name, parameters) int(*name) parameters;

COUNTED_CALLS(AS_EXPORT)

/* The real driver's entries. One that it lacks answers NOT_SUPPORTED. */
extern struct Driver {
    COUNTED_CALLS(AS_FIELD)
    QUESTIONS(AS_FIELD)
} driver;
