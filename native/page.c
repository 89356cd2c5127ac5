/* The page: one mapped file in which all of a tenant's processes keep their counts.

   No lock is shared between processes, so a kill strands none. A process owns a slot for as long as
   it has a lock on that byte of the file. Like its GPU memory, that lock ends at exit or exec, and
   lives on in a forked child. */
#include "meter.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

Page *page;
bool is_forked;

/* Each tenant writes its own page's path into its copy of this library, for its children. */
static volatile char inherited_path[PATH_BYTES] = "@PAGE-PATH@";
static char page_path[PATH_BYTES];
static bool has_looked_for_page;
static enum Role role = SLOT_OF_CHILD;

static int slot = -1, slot_file = -1;
static void *slot_mapping; /* keeps the slot's lock even if the program closes every file */

static char uuids[MAX_CARDS][UUID_BYTES]; /* by device, since each process has its own order of cards */
static _Atomic bool is_identified[MAX_CARDS];
static Card *cards[MAX_CARDS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void lock(void) { pthread_mutex_lock(&mutex); }
void unlock(void) { pthread_mutex_unlock(&mutex); }

static void after_fork_in_child(void) {
    is_forked |= slot >= 0;
    role = SLOT_OF_CHILD;
    unlock();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock, unlock, after_fork_in_child);
}

/* ---- Slots */

static bool lock_byte(int file, int number, short type) {
    struct flock byte = {.l_type = type, .l_whence = SEEK_SET, .l_start = number, .l_len = 1};
    return fcntl(file, F_OFD_SETLK, &byte) == 0;
}

static void clear_slot(int number) {
    for (uint32_t at = 0; at < page->card_count; at++) {
        page->cards[at].data_bytes[number] = 0;
        page->cards[at].has_context[number] = false;
    }
    page->roles[number] = SLOT_IS_FREE;
}

static void claim_slot(void) {
    int file = open(page_path, O_RDWR | O_CLOEXEC);
    if (file < 0) return;
    for (int number = 0; number < MAX_SLOTS; number++) {
        if (!lock_byte(file, number, F_WRLCK)) continue;
        clear_slot(number);
        page->roles[number] = role;
        page->pids[number] = (uint32_t)getpid();
        uint32_t count = page->slot_count;
        while (count <= (uint32_t)number &&
               !atomic_compare_exchange_weak(&page->slot_count, &count, number + 1)) {
        }
        slot = number;
        slot_file = file;
        slot_mapping = mmap(NULL, 1, PROT_READ, MAP_SHARED, file, 0);
        if (role == SLOT_OF_CHILD && page->is_guarded) join_tenant();
        return;
    }
    close(file);
}

static void leave_slot(void) {
    if (slot < 0) return;
    clear_slot(slot);
    munmap(slot_mapping, 1);
    close(slot_file);
    slot = -1;
}

void clear_dead_slots(void) {
    int file = -1;
    for (int number = 0; number < (int)page->slot_count; number++) {
        if (number == slot || page->roles[number] == SLOT_IS_FREE) continue;
        if (file < 0) file = open(page_path, O_RDWR | O_CLOEXEC);
        if (lock_byte(file, number, F_WRLCK)) {
            clear_slot(number);
            lock_byte(file, number, F_UNLCK);
        }
    }
    if (file >= 0) close(file);
}

/* ---- Turns. Asking for more begins an epoch, which voids the answers that are on their way to the
   tenant's other threads and processes. So they ask one at a time, or none would ever get through.
   One whose growth must wait holds the others up only briefly, since it may be waiting for them. */

bool await_turn(int *turn, int device, uint64_t patience_ms) {
    enum { TURN_POLL_MS = 1 }; /* a file's lock has no time limit of its own */
    if (*turn < 0) *turn = open(page_path, O_RDWR | O_CLOEXEC);
    uint64_t until_ms = now_ms() + patience_ms;
    uint32_t epoch = page->epoch;
    while (*turn >= 0 && !lock_byte(*turn, MAX_SLOTS + device, F_WRLCK)) {
        if (now_ms() > until_ms) return false;
        unlock();
        poll(NULL, 0, TURN_POLL_MS);
        lock();
        if (page->epoch != epoch) until_ms = now_ms() + patience_ms; /* somebody has only just asked */
        epoch = page->epoch;
    }
    return true;
}

void end_turn(int turn, int device) {
    if (turn < 0) return;
    lock_byte(turn, MAX_SLOTS + device, F_UNLCK); /* a forked child may have the file open too */
    close(turn);
}

/* ---- The file */

static Page *map_page(const char *path, bool is_new) {
    struct stat found;
    Page *mapped = MAP_FAILED;
    int file = open(path, O_RDWR | O_CLOEXEC | (is_new ? O_CREAT | O_EXCL : 0), 0600);
    if (file < 0) return NULL;
    /* With its blocks taken now, a full disk cannot cause SIGBUS later. */
    bool is_whole = is_new ? posix_fallocate(file, 0, sizeof(Page)) == 0
                           : fstat(file, &found) == 0 && found.st_size == (off_t)sizeof(Page);
    /* The mapping keeps this lock, which tells a page in use from one that a kill has left. */
    if (is_whole && flock(file, LOCK_SH) == 0)
        mapped = mmap(NULL, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (mapped == MAP_FAILED) return NULL;
    if (is_new) {
        mapped->format = PAGE_FORMAT;
        mapped->tenant_pid = (uint32_t)getpid();
    }
    if (mapped->format == PAGE_FORMAT) return mapped;
    munmap(mapped, sizeof(Page));
    return NULL;
}

/* Makes this process the tenant of a page. The caller then publishes what it holds already. */
bool use_page(const char *path, bool is_new) {
    Page *mapped = strlen(path) < PATH_BYTES && !is_forked ? map_page(path, is_new) : NULL;
    if (!mapped) return false;
    leave_slot();
    if (page) munmap(page, sizeof(Page));
    memset(cards, 0, sizeof cards);
    strcpy(page_path, path);
    page = mapped;
    role = SLOT_OF_TENANT;
    has_looked_for_page = true;
    return true;
}

void copy_inherited_path(char path[PATH_BYTES]) {
    for (int at = 0; at < PATH_BYTES; at++) path[at] = inherited_path[at];
}

bool take_page(const char *path) {
    has_looked_for_page = true;
    snprintf(page_path, sizeof page_path, "%s", path);
    page = map_page(page_path, false);
    return page != NULL;
}

bool find_page(void) {
    if (has_looked_for_page) return page != NULL;
    char path[PATH_BYTES];
    copy_inherited_path(path);
    return take_page(path);
}

/* ---- Cards */

void identify(int device) {
    unsigned char raw[16];
    if (device < 0 || device >= MAX_CARDS || is_identified[device]) return;
    if (driver.cuDeviceGetUuid_v2(raw, device) != SUCCESS) return;
    lock();
    char *end = stpcpy(uuids[device], "GPU");
    for (int at = 0; at < 16; at++) {
        bool starts_group = at == 0 || at == 4 || at == 6 || at == 8 || at == 10;
        end += sprintf(end, starts_group ? "-%02x" : "%02x", raw[at]);
    }
    is_identified[device] = true;
    unlock();
}

Card *card_of(int device) {
    if (is_forked || device < 0 || device >= MAX_CARDS || !is_identified[device]) return NULL;
    if (cards[device]) return cards[device];
    if (find_page() && slot < 0) claim_slot();
    for (uint32_t at = 0; slot >= 0 && at < page->card_count; at++)
        if (is_named(&page->cards[at], uuids[device])) cards[device] = &page->cards[at];
    return cards[device];
}

void publish(int device, uint64_t data_bytes, bool has_context) {
    Card *card = card_of(device);
    if (!card) return;
    if (card->has_context[slot] != has_context) card->has_context[slot] = has_context;
    card->data_bytes[slot] = data_bytes;
}

Held held_on(const Card *card) {
    Held held = {0};
    for (uint32_t number = 0, count = page->slot_count; number < count; number++) {
        uint64_t bytes = card->data_bytes[number], contexts = card->has_context[number];
        held.data_bytes += bytes;
        held.contexts += contexts;
        if (page->roles[number] == SLOT_OF_CHILD) {
            held.child_data_bytes += bytes;
            held.child_contexts += contexts;
        }
    }
    return held;
}

uint64_t total_bytes(const Card *card, Held held) {
    return held.data_bytes + held.contexts * card->context_bytes;
}

/* ---- Limits: the epoch in the upper half, and MiB in the lower, so that both change as one. */

static Limit limit_of(uint32_t epoch, uint64_t bytes) {
    return (uint64_t)epoch << 32 | round_up(bytes, MIB) / MIB;
}

static uint32_t epoch_in(Limit limit) { return (uint32_t)(limit >> 32); }
static uint64_t bytes_in(Limit limit) { return (limit & UINT32_MAX) * MIB; }

uint64_t limit_bytes(const Card *card) { return bytes_in(card->limit); }
uint32_t new_epoch(void) { return ++page->epoch; }

void set_limit(Card *card, uint32_t epoch, uint64_t bytes) {
    Limit found = card->limit;
    while (epoch_in(found) == epoch &&
           !atomic_compare_exchange_weak(&card->limit, &found, limit_of(epoch, bytes))) {
    }
}

/* Lowers the limit to what is held, and returns that. It goes by way of zero: an allocation is added
   before it is checked, so each one either sees the zero or is seen here. */
Held lower_limit(Card *card, uint32_t epoch) {
    Limit before = card->limit;
    while (epoch_in(before) < epoch &&
           !atomic_compare_exchange_weak(&card->limit, &before, limit_of(epoch, 0))) {
    }
    Held held = held_on(card);
    uint64_t total = total_bytes(card, held);
    set_limit(card, epoch, total < bytes_in(before) ? total : bytes_in(before));
    return held;
}
