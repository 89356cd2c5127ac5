/* The meter's own tests. The arguments are a case's name, a page's path and a socket's. */
#include "fake_driver.h"

#include <assert.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

bool leased_meter_use_page(const char *path, bool is_new);
void leased_meter_add_card(const char *uuid, const char *own_uuid, uint64_t capacity_bytes, uint64_t context_bytes);
void leased_meter_guard(const char *socket, const char *key, uint64_t silence_ms);
void leased_meter_begin(void);

enum { CONTEXT_MIB = 100, RACERS = 4 };
static const Properties ON_THE_CARD = {.location_type = LOCATION_IS_DEVICE}, ON_THE_HOST = {.location_type = 2};
static const char *page_file, *socket_path;
static Card *card;

static uint64_t mib(uint64_t count) { return count * MIB; }
static void allow(uint64_t data_mib) { set_limit(card, page->epoch, mib(data_mib + CONTEXT_MIB)); }

static Held held(void) {
    lock();
    clear_dead_slots();
    Held found = held_on(card);
    unlock();
    return found;
}

static Address must_have(uint64_t bytes) {
    Address address;
    assert(cuMemAlloc_v2(&address, bytes) == SUCCESS);
    return address;
}

static bool is_refused(uint64_t bytes) { return cuMemAlloc_v2(&(Address){0}, bytes) == OUT_OF_MEMORY; }

/* ---- What counts */

static void plain_and_pitched_memory_is_rounded_as_the_driver_does(void) {
    allow(100);
    Address small = must_have(1), large = must_have(mib(3)), pitched;
    assert(held().data_bytes == 512 + mib(4));
    assert(cuMemAllocPitch_v2(&pitched, &(size_t){0}, 1000, 4096, 4) == SUCCESS);
    assert(held().data_bytes == 512 + mib(8));
    assert(!cuMemFree_v2(small) && !cuMemFreeAsync(large, NULL) && !cuMemFree_v2(pitched));
    assert(!cuMemFree_v2(pitched)); /* a second time */
    assert(held().data_bytes == 0 && card->climb_bytes == 512 + mib(8));
}

static void what_no_card_could_hold_is_refused_without_asking(void) {
    allow(100);
    assert(is_refused(SIZE_MAX) && is_refused(CARD_BYTES + 1) && is_refused(CARD_BYTES));
    assert(cuMemAllocPitch_v2(&(Address){0}, &(size_t){0}, SIZE_MAX / 2, SIZE_MAX / 2, 4) == OUT_OF_MEMORY);
    assert(card->refused_by == BY_CARD && page->asks == 0 && held().data_bytes == 0);
}

static void a_call_that_the_driver_fails_changes_no_count(void) {
    allow(100);
    Address address = must_have(mib(10));
    next_error = OUT_OF_MEMORY;
    assert(is_refused(mib(20)) && card->refused_by == BY_DRIVER);
    next_error = NOT_SUPPORTED;
    assert(cuMemFree_v2(address) == NOT_SUPPORTED && held().data_bytes == mib(10));
    assert(cuMemFree_v2(address) == SUCCESS && held().data_bytes == 0);
}

static void a_refusal_is_forgotten_only_once_as_much_is_granted(void) {
    allow(100);
    card->cap_bytes = mib(50);
    Address cache = must_have(mib(40));
    assert(is_refused(mib(20)));
    cuMemFree_v2(must_have(mib(10)));
    assert(card->refused_by == BY_CAP);
    cuMemFree_v2(cache);
    must_have(mib(20));
    assert(card->refused_by == BY_NOBODY);
}

static void a_context_is_charged_first_and_takes_its_memory_with_it(void) {
    Context context;
    assert(cuDevicePrimaryCtxRetain(&context, 0) == OUT_OF_MEMORY && held().contexts == 0);
    allow(100);
    assert(!cuDevicePrimaryCtxRetain(&context, 0) && !cuDevicePrimaryCtxRetain(&context, 0));
    for (int count = 0; count < 10000; count++) must_have(512);
    cuDevicePrimaryCtxRelease_v2(0);
    assert(held().contexts == 1 && held().data_bytes == 10000 * 512);
    cuDevicePrimaryCtxRelease_v2(0);
    assert(held().contexts == 0 && held().data_bytes == 0);
}

static void virtual_memory_counts_until_it_is_released_and_unmapped(void) {
    Physical first, second, on_host;
    allow(100);
    assert(!cuMemCreate(&first, mib(20), &ON_THE_CARD, 0) && !cuMemCreate(&second, mib(30), &ON_THE_CARD, 0));
    assert(!cuMemCreate(&on_host, mib(500), &ON_THE_HOST, 0));
    assert(cuMemCreate(&(Physical){0}, mib(60), &ON_THE_CARD, 0) == OUT_OF_MEMORY);
    assert(!cuMemMap(mib(100), mib(20), 0, first, 0) && !cuMemMap(mib(120), mib(30), 0, second, 0));
    assert(!cuMemRelease(first) && !cuMemRelease(on_host) && held().data_bytes == mib(50));
    assert(!cuMemUnmap(mib(100), mib(50)) && held().data_bytes == mib(30));
    assert(!cuMemRelease(second) && held().data_bytes == 0);
}

static void a_pool_counts_as_what_it_reserves(void) {
    Pool pool;
    Address address;
    allow(100);
    assert(!cuMemPoolCreate(&pool, &ON_THE_CARD) && !cuMemAllocFromPoolAsync(&address, mib(40), pool, NULL));
    assert(cuMemAllocFromPoolAsync(&(Address){0}, mib(80), pool, NULL) == OUT_OF_MEMORY);
    pool_used_bytes = 0;
    assert(!cuMemFreeAsync(address, NULL) && held().data_bytes == mib(64));
    assert(!cuMemAllocFromPoolAsync(&address, mib(60), pool, NULL) && held().data_bytes == mib(64));
    pool_used_bytes = mib(1);
    assert(!cuMemPoolTrimTo(pool, 0) && held().data_bytes == mib(32));
    assert(!cuMemPoolDestroy(pool) && held().data_bytes == 0);
}

static void a_pool_that_has_shrunk_by_itself_makes_room(void) {
    allow(100);
    assert(!cuMemAllocAsync(&(Address){0}, mib(90), NULL));
    pool_used_bytes = pool_reserved_bytes = 0; /* as at a synchronization */
    must_have(mib(90));
    capture_status = 1;
    assert(!cuMemAllocAsync(&(Address){0}, mib(500), NULL));
    assert(held().data_bytes == mib(90) && page->asks == 0);
}

static void free_memory_is_what_the_tenant_could_have_alone(void) {
    size_t free_bytes, total_bytes;
    allow(100);
    card->outside_bytes = mib(1000);
    must_have(mib(10));
    assert(!cuMemGetInfo_v2(&free_bytes, &total_bytes) && total_bytes == CARD_BYTES);
    assert(free_bytes == CARD_BYTES - mib(1010 + CONTEXT_MIB));
}

/* ---- Races. Each racer notes when it has the memory, apart from the meter. */

static struct {
    _Atomic bool has_it[RACERS];
    _Atomic uint64_t granted, refused;
} *race;

static void run_race(int number, int rounds) {
    for (int round = 0; round < rounds; round++) {
        Address address;
        if (cuMemAlloc_v2(&address, mib(40))) {
            race->refused++;
            continue;
        }
        race->has_it[number] = true;
        race->granted++;
        sched_yield();
        for (int other = 0; other < RACERS; other++) assert(other == number || !race->has_it[other]);
        race->has_it[number] = false;
        cuMemFree_v2(address);
    }
}

/* Only one fits at a time. */
static void begin_race(void) {
    race = mmap(NULL, sizeof *race, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    allow(1000);
    card->cap_bytes = mib(60);
}

static void *racing_thread(void *number) {
    while (race->refused < 1000 || race->granted < 1000) run_race((int)(intptr_t)number, 100);
    return NULL;
}

static void threads_never_pass_the_limit_together(void) {
    pthread_t threads[RACERS];
    begin_race();
    for (intptr_t at = 0; at < RACERS; at++) pthread_create(&threads[at], NULL, racing_thread, (void *)at);
    for (int at = 0; at < RACERS; at++) pthread_join(threads[at], NULL);
    assert(held().data_bytes == 0);
}

static pid_t racing_child(int number) {
    pid_t parent = getpid(), child = fork();
    if (child) return child;
    while (getppid() == parent) run_race(number, 100);
    _exit(0);
}

static void kill_racer(pid_t child, int number) {
    int status;
    kill(child, SIGSTOP);
    assert(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    race->has_it[number] = false;
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
}

/* ---- Growth, against a daemon that gives these replies, one for each connection. */

static char last_call[1024];

static void *daemon_thread(void *replies) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strcpy(address.sun_path, socket_path);
    int door = socket(AF_UNIX, SOCK_STREAM, 0);
    assert(!bind(door, (struct sockaddr *)&address, sizeof address) && !listen(door, 1));
    for (const char **reply = replies; *reply; reply++) {
        int line = accept(door, NULL, NULL);
        last_call[read(line, last_call, sizeof last_call - 1)] = '\0';
        for (const char *at = *reply; *at; at++) send(line, at, 1, MSG_NOSIGNAL);
        close(line);
    }
    close(door);
    return NULL;
}

static bool grows(uint64_t bytes, const char **replies) {
    pthread_t daemon;
    page->absence_ms = page->silence_ms = 60000;
    pthread_create(&daemon, NULL, daemon_thread, replies);
    bool has_grown = !is_refused(bytes);
    pthread_join(daemon, NULL);
    return has_grown;
}

static void a_growth_outlasts_long_notices_and_a_restart(void) {
    char notice[4000] = "{\"waiting\": {\"message\": \"";
    memset(notice + strlen(notice), 'x', 3000);
    strcat(notice, "\"}}\n{\"grown\": {\"limit_by");
    allow(100);
    must_have(mib(10));
    assert(grows(mib(200), (const char *[]){notice, "{\"grown\": {\"limit_bytes\": 400000000, \"epoch\": 1}}\n", NULL}));
    assert(strstr(last_call, "\"wanted_bytes\":325058560,") && strstr(last_call, "\"counted_bytes\":10485760,"));
    assert(page->asks == 1 && held().data_bytes == mib(210));
}

static void a_limit_of_an_earlier_epoch_is_not_taken(void) {
    const char *stale = "{\"grown\": {\"limit_bytes\": 400000000, \"epoch\": 0}}\n";
    assert(!grows(mib(200), (const char *[]){stale, "\xff\xfe nonsense\n", NULL}));
    assert(card->refused_by == BY_DAEMON && page->has_given_up && limit_bytes(card) == 0);
}

static void a_growth_that_has_waited_out_its_time_is_never_forgiven(void) {
    assert(!grows(mib(200), (const char *[]){"{\"refusal\": {\"cause\": \"timeout\"}}\n", NULL}));
    page->is_guarded = false;
    must_have(mib(200));
    assert(card->refused_by == BY_DAEMON);
}

static void without_a_daemon_the_limit_stands_until_the_tenant_ends(void) {
    allow(100);
    assert(is_refused(mib(200)) && held().data_bytes == 0);
    page->is_guarded = false;
    must_have(mib(200));
}

/* ---- Waits, on a clock that only `poll` moves. The linker sends both calls here. */

int __real_poll(struct pollfd *files, nfds_t count, int ms);
int __real_clock_gettime(clockid_t clock, struct timespec *now);

enum { BEGINNING_MS = 1000000 };
static uint64_t fake_ms; /* 0 for the real clock */
static int polls;
static void (*while_awaiting_answer)(void);

int __wrap_poll(struct pollfd *files, nfds_t count, int ms) {
    if (!fake_ms) return __real_poll(files, count, ms);
    assert(ms > 0 && ++polls < 100000);
    fake_ms += ms;
    if (count && while_awaiting_answer) while_awaiting_answer();
    return 0;
}

int __wrap_clock_gettime(clockid_t clock, struct timespec *now) {
    if (!fake_ms) return __real_clock_gettime(clock, now);
    *now = (struct timespec){.tv_sec = fake_ms / 1000, .tv_nsec = fake_ms % 1000 * 1000000};
    return 0;
}

static uint64_t ms_until_refused(void) {
    fake_ms = BEGINNING_MS;
    polls = 0;
    assert(is_refused(mib(200)));
    return fake_ms - BEGINNING_MS;
}

static int silent_daemon(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strcpy(address.sun_path, socket_path);
    int door = socket(AF_UNIX, SOCK_STREAM, 0);
    assert(!bind(door, (struct sockaddr *)&address, sizeof address) && !listen(door, 100));
    return door;
}

static void after_one_refusal_a_daemon_is_awaited_for_a_second_in_steps_of_50_ms(void) {
    page->absence_ms = page->silence_ms = 30000;
    assert(ms_until_refused() == 30000 && polls == 600);
    assert(ms_until_refused() == 1000);
    int door = silent_daemon();
    assert(ms_until_refused() == 1000 && polls == 20);
    close(door);
}

enum { ASKS = 9 };
static Address crumbs[ASKS];
static uint64_t asked_at_ms[ASKS];
static int asks;

/* Frees a little, so that the growth is asked for anew. The last time, it needs no answer. */
static void outdate_growth(void) {
    asked_at_ms[asks] = fake_ms;
    cuMemFree_v2(crumbs[asks++]);
    if (asks == ASKS) page->is_guarded = false;
}

static void a_thread_asks_out_of_turn_after_250_ms_and_then_ever_later_up_to_16_s(void) {
    int door = silent_daemon(), asker = open(page_file, O_RDWR);
    struct flock turn = {.l_type = F_WRLCK, .l_start = MAX_SLOTS, .l_len = 1};
    assert(!fcntl(asker, F_OFD_SETLK, &turn));
    allow(100);
    for (int at = 0; at < ASKS; at++) crumbs[at] = must_have(512);
    while_awaiting_answer = outdate_growth;
    uint64_t before_ms = fake_ms = BEGINNING_MS;
    must_have(mib(200));
    const uint64_t waits_ms[ASKS] = {250, 500, 1000, 2000, 4000, 8000, 16000, 16000, 16000};
    for (int at = 0; at < ASKS; before_ms = asked_at_ms[at++])
        assert(asked_at_ms[at] - before_ms == waits_ms[at] + 1 + 50); /* a step of each wait */
    close(asker);
    close(door);
}

/* ---- Processes. The parent allocates nothing, or a child that it forks could not use CUDA. */

static void killed_processes_never_pass_the_limit_and_leave_nothing(void) {
    pid_t children[RACERS];
    begin_race();
    for (int at = 0; at < RACERS; at++) children[at] = racing_child(at);
    for (int kills = 0; kills < 40; kills++) {
        for (uint64_t before = race->granted; race->granted < before + 20;) sched_yield();
        kill_racer(children[kills % RACERS], kills % RACERS);
        children[kills % RACERS] = racing_child(kills % RACERS);
    }
    for (int at = 0; at < RACERS; at++) kill_racer(children[at], at);
    assert(held().data_bytes == 0 && held().contexts == 0 && page->slot_count <= 2 * RACERS);
}

static void a_child_that_closes_every_file_stays_counted(void) {
    int status;
    allow(1000);
    pid_t child = fork();
    if (!child) {
        must_have(mib(10));
        for (int file = 3; file < 1024; file++) close(file);
        raise(SIGSTOP);
    }
    waitpid(child, &status, WUNTRACED);
    Held found = held();
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    assert(found.child_data_bytes == mib(10) && found.child_contexts == 1 && held().data_bytes == 0);
}

#define CASE(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} CASES[] = {
    CASE(plain_and_pitched_memory_is_rounded_as_the_driver_does),
    CASE(what_no_card_could_hold_is_refused_without_asking),
    CASE(a_call_that_the_driver_fails_changes_no_count),
    CASE(a_refusal_is_forgotten_only_once_as_much_is_granted),
    CASE(a_context_is_charged_first_and_takes_its_memory_with_it),
    CASE(virtual_memory_counts_until_it_is_released_and_unmapped),
    CASE(a_pool_counts_as_what_it_reserves),
    CASE(a_pool_that_has_shrunk_by_itself_makes_room),
    CASE(free_memory_is_what_the_tenant_could_have_alone),
    CASE(threads_never_pass_the_limit_together),
    CASE(a_growth_outlasts_long_notices_and_a_restart),
    CASE(a_limit_of_an_earlier_epoch_is_not_taken),
    CASE(a_growth_that_has_waited_out_its_time_is_never_forgiven),
    CASE(without_a_daemon_the_limit_stands_until_the_tenant_ends),
    CASE(after_one_refusal_a_daemon_is_awaited_for_a_second_in_steps_of_50_ms),
    CASE(a_thread_asks_out_of_turn_after_250_ms_and_then_ever_later_up_to_16_s),
    CASE(killed_processes_never_pass_the_limit_and_leave_nothing),
    CASE(a_child_that_closes_every_file_stays_counted),
};

int main(int count, char **arguments) {
    assert(count == 4);
    for (size_t at = 0; at < sizeof CASES / sizeof *CASES; at++) {
        if (strcmp(arguments[1], CASES[at].name) != 0) continue;
        use_fake_driver();
        assert(leased_meter_use_page(page_file = arguments[2], true));
        leased_meter_add_card(CARD_UUID, CARD_UUID, CARD_BYTES, mib(CONTEXT_MIB));
        leased_meter_guard(socket_path = arguments[3], "key", 0);
        leased_meter_begin();
        card = &page->cards[0];
        CASES[at].run();
        puts("passed");
    }
    return 0;
}
