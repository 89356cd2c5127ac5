#pragma once
#include "meter.h"

#define CARD_UUID "GPU-abababab-abab-abab-abab-abababababab"
#define CARD_BYTES (UINT64_C(8192) * MIB)

extern _Atomic int next_error; /* for the next call that takes or frees anything */
extern uint64_t pool_reserved_bytes, pool_used_bytes; /* of whichever pool is asked about */
extern int capture_status;

void use_fake_driver(void);
