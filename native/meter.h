/* The meter: a stand-in for libcuda.so.1 that counts device memory before it is allocated, and asks
   the daemon for more when a lease is used up. It decides nothing itself.

   way_in.c   puts it between a program and the driver
   memory.c   contexts, plain and virtual memory; pools.c has the stream-ordered kind
   entries.c  what this process holds, by address
   count.c    adds an allocation to the tenant's count, if the limit allows
   ask.c      asks the daemon for a higher limit
   ctest.c    gets a test of ctest's its lease, when it starts CUDA
   numbers.c  the tenant's own numbers for the cards
   page.c     the file that all of a tenant's processes share
   control.c  what the tenant itself calls, through client/meter/page.py
   view/      a library of its own, which stands in for NVML */
#pragma once
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

#include "driver.h"

enum { MAX_CARDS = 64, MAX_SLOTS = 256, PAGE_FORMAT = 1, MIB = 1 << 20, PATH_BYTES = 1024, UUID_BYTES = 48 };
enum { NO_DEVICE = -1, LIST_BYTES = MAX_CARDS * UUID_BYTES };
#define NO_LIMIT (UINT64_C(1) << 50)

/* A limit on a card's memory, with the epoch in which it was set. Lowering one begins a new epoch, and the daemon is
   told of it. A higher limit applies only in the epoch that it was granted for. So however messages
   cross, the daemon never counts on less than the page allows. */
typedef uint64_t Limit;

/* One card's figures for the whole tenant. Each process writes only its own slot of the arrays. */
typedef struct {
    char uuid[UUID_BYTES];
    char own_uuid[UUID_BYTES]; /* of the tenant's compute instance, on a MIG slice that has several */
    uint64_t capacity_bytes;
    _Atomic Limit limit;            /* on the data and the contexts together */
    _Atomic uint64_t cap_bytes;     /* on the data alone: above it, the daemon is not even asked */
    _Atomic uint64_t context_bytes; /* the daemon's estimate for each context */
    _Atomic uint64_t outside_bytes; /* what the tenant could not have even alone */
    /* Since the test began: */
    _Atomic uint64_t lowest_bytes;
    _Atomic uint64_t climb_bytes; /* the most that the data has been above an earlier low */
    _Atomic uint64_t most_child_contexts;
    _Atomic uint64_t takes; /* how many allocations have succeeded */
    _Atomic uint64_t refused_bytes; /* an allocation that was refused, and nothing as large since */
    _Atomic uint64_t refused_climb_bytes; /* the climb that it would have made */
    _Atomic uint64_t refused_by;
    _Atomic uint64_t context_error; /* with which a process's first context has failed */
    _Atomic uint64_t forgiven_by; /* who had refused an allocation, before one as large was granted */
    _Atomic uint64_t data_bytes[MAX_SLOTS];
    _Atomic bool has_context[MAX_SLOTS];
} Card;

enum Refuser { BY_NOBODY, BY_CAP, BY_DAEMON, BY_DRIVER, BY_CARD };
enum Role { SLOT_IS_FREE, SLOT_OF_CHILD, SLOT_OF_TENANT };

/* The file that a tenant's processes share. */
typedef struct {
    uint64_t format;
    char socket[112], key[48];
    _Atomic bool is_guarded; /* otherwise everything is counted, and nothing refused */
    _Atomic uint32_t epoch, card_count, slot_count;
    /* The terms on which a growth waits: */
    _Atomic uint64_t absence_ms, silence_ms; /* for a daemon that is not there, or says nothing */
    _Atomic uint64_t timeout_ms, impatient_ms;
    _Atomic bool repeats;
    /* Since the test began: */
    _Atomic bool has_given_up; /* libraries try again and again, and must not wait each time */
    _Atomic uint64_t asks;
    /* For the tenant's whole life: */
    _Atomic uint64_t waited_ms, waited_until_ms;
    _Atomic uint8_t roles[MAX_SLOTS];
    _Atomic uint32_t pids[MAX_SLOTS], tenant_pid, job_pid; /* the last is xdist's controller */
    /* The cards by the tenant's own numbers. With none, it goes by the host's. */
    _Atomic uint32_t numbered_count;
    char numbered[MAX_CARDS][UUID_BYTES];
    char visible[LIST_BYTES];     /* CUDA_VISIBLE_DEVICES, as the tenant has set it */
    char order[LIST_BYTES];       /* the UUIDs for a process that lacks that variable */
    _Atomic bool goes_by_numbers; /* a program has chosen a card by its number, for CUDA or NVML */
    /* Where the tenant is a test of ctest's: its process, and how its CUDA programs have exited. */
    _Atomic uint32_t test_pid;
    _Atomic bool has_good_exit, has_bad_exit;
    Card cards[MAX_CARDS];
} Page;

/* What a tenant holds on one card. The child figures leave out its own process and its ranks. */
typedef struct {
    uint64_t data_bytes, child_data_bytes, contexts, child_contexts;
} Held;

/* page.c. One lock covers the page and the entries. It is never held over a wait or a driver call. */
extern Page *page;
extern bool is_forked; /* this is a fork of a process that uses CUDA, so CUDA does not work here */
void lock(void);
void unlock(void);
bool use_page(const char *path, bool is_new);
bool find_page(void); /* maps the tenant's page in a child, if there is one */
void copy_inherited_path(char path[PATH_BYTES]);
bool take_page(const char *path); /* maps this page in a child, in place of the inherited one */
Card *card_of(int device); /* NULL if it is not metered */
void publish(int device, uint64_t data_bytes, bool has_context);
void clear_dead_slots(void);
Held held_on(const Card *card);
uint64_t total_bytes(const Card *card, Held held);
uint64_t limit_bytes(const Card *card);
uint32_t new_epoch(void);
Held lower_limit(Card *card, uint32_t epoch);
void set_limit(Card *card, uint32_t epoch, uint64_t bytes);
void identify(int device); /* learns its UUID. Call it without the lock */
bool await_turn(int *turn, int device, uint64_t patience_ms); /* gives up the lock while it waits */
void end_turn(int turn, int device);

/* count.c. These take the lock. */
bool take(int device, uint64_t bytes); /* false if refused. It adds a context, if there is none yet */
int after_take(int device, uint64_t bytes, int error);
void add_unasked(int device, uint64_t bytes);
void give(int device, uint64_t bytes);
void give_context(int device);
void note_context(int device, int error); /* after give_context, if it has failed */
void publish_all(void);

/* ask.c. `ask` is called with the lock, which it gives up while it waits. */
bool ask(int device, uint64_t more_bytes, uint64_t began_at_ms);
uint64_t now_ms(void);
void join_tenant(void); /* tells the daemon that this process is the tenant's, without waiting */
void watch_signals(void); /* with the lock, for as long as a thread waits */
void unwatch_signals(void);

/* ctest.c */
void ask_for_page(const char *visible); /* without the lock */
void end_refused_test(void);

/* entries.c. The caller has the lock. */
enum Kind { PLAIN, PHYSICAL, MAPPING, POOL };
typedef struct Entry {
    struct Entry *next;
    enum Kind kind;
    uint64_t key, bytes;
    int device;
    Context context;   /* of plain memory, which ends with it */
    Physical physical; /* of a mapping */
    int users;         /* of physical memory: its handles and mappings */
} Entry;
Entry *add_entry(Entry entry); /* NULL if there is no memory for it */
Entry *find_entry(enum Kind kind, uint64_t key);
bool remove_entry(enum Kind kind, uint64_t key, Entry *removed);
void remove_plain_entries(Context context, uint64_t bytes_by_device[MAX_CARDS]);
size_t list_pools(Pool *pools, size_t most);

/* memory.c and pools.c. These take the lock. */
int current_device(void);
void recount_pools(void);

/* Whether the card has this UUID. The prefix is skipped, since CUDA does not say whether
   it is GPU- or MIG-. */
static inline bool is_named(const Card *card, const char *uuid) {
    return strcmp(card->uuid + 4, uuid + 4) == 0 || strcmp(card->own_uuid + 4, uuid + 4) == 0;
}

static inline uint64_t round_up(uint64_t bytes, uint64_t step) {
    return bytes > NO_LIMIT ? NO_LIMIT : (bytes + step - 1) / step * step;
}

static inline uint64_t less(uint64_t bytes, uint64_t part) { return bytes > part ? bytes - part : 0; }

static inline void raise_to(_Atomic uint64_t *figure, uint64_t least) {
    uint64_t found = *figure;
    while (found < least && !atomic_compare_exchange_weak(figure, &found, least)) {
    }
}
