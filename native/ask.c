/* Growth: a GrowCall of proto/ goes to the daemon as one line, and the allocation waits for its answer.

   The limit is never lifted for want of a daemon. The wait outlasts a restart, and otherwise ends in
   a refusal. */
#include "meter.h"

#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

/* LOOK_MS is how late a wait notices Ctrl-C, freed memory, or a daemon that has come back. */
enum { LOOK_MS = 50, LINE_BYTES = 512, PROTOCOL = 1 /* as in leased/terms.py */ };
/* Libraries try again and again after a refusal, and must not wait in full each time. */
enum { GIVEN_UP_MS = 1000 };
enum Answer { UNANSWERED, GROWN, REFUSED, TOO_BIG, TIMED_OUT, OUTDATED };

/* One request to grow. It has copies of what it needs from the page, which it reads only with the lock. */
typedef struct {
    struct sockaddr_un daemon;
    char opening[LINE_BYTES];
    int device;
    uint64_t held_bytes, absence_ms, silence_ms, began_at_ms, heard_at_ms, counted_until_ms;
    int interruptions_before;
    uint64_t limit_bytes;
    uint32_t epoch;
} Growth;

uint64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

/* ---- Ctrl-C. Python's handler only sets a flag, and may run on any thread. So for as long as any
   thread waits, a handler of ours stands in front of the program's. */

static const int ENDING_SIGNALS[] = {SIGINT, SIGTERM};
static struct sigaction programs_handlers[2];
static _Atomic int interruptions;
static int waiting_threads;
static struct itimerval paused_alarm; /* an alarm with no handler, which would end the process */

static void on_signal(int number, siginfo_t *details, void *context) {
    const struct sigaction *theirs = &programs_handlers[number == ENDING_SIGNALS[0] ? 0 : 1];
    interruptions++;
    if (theirs->sa_flags & SA_SIGINFO)
        theirs->sa_sigaction(number, details, context);
    else
        theirs->sa_handler(number);
}

void watch_signals(void) {
    if (waiting_threads++ > 0) return;
    struct sigaction on_alarm;
    sigaction(SIGALRM, NULL, &on_alarm);
    paused_alarm = (struct itimerval){0};
    if (on_alarm.sa_handler == SIG_DFL) setitimer(ITIMER_REAL, &(struct itimerval){0}, &paused_alarm);
    for (int at = 0; at < 2; at++) {
        struct sigaction found;
        sigaction(ENDING_SIGNALS[at], NULL, &found);
        if (found.sa_handler == SIG_DFL || found.sa_handler == SIG_IGN || found.sa_sigaction == on_signal)
            continue;
        programs_handlers[at] = found;
        found.sa_sigaction = on_signal;
        found.sa_flags |= SA_SIGINFO;
        sigaction(ENDING_SIGNALS[at], &found, NULL);
    }
}

void unwatch_signals(void) {
    if (--waiting_threads > 0) return;
    if (timerisset(&paused_alarm.it_value)) setitimer(ITIMER_REAL, &paused_alarm, NULL);
    for (int at = 0; at < 2; at++) {
        struct sigaction found;
        sigaction(ENDING_SIGNALS[at], NULL, &found);
        if (found.sa_sigaction == on_signal) sigaction(ENDING_SIGNALS[at], &programs_handlers[at], NULL);
    }
}

/* ---- The wait */

/* Adds to the time waited, for which the tenant stops the test's timers. Overlapping waits count once. */
static void count_waiting(Growth *growth) {
    uint64_t now = now_ms();
    lock();
    uint64_t by_others = atomic_exchange(&page->waited_until_ms, now);
    page->waited_ms += less(now, by_others > growth->counted_until_ms ? by_others : growth->counted_until_ms);
    unlock();
    growth->counted_until_ms = now;
}

/* Counts the wait so far. Returns false after a signal, or `patience_ms` with nothing from the daemon. */
static bool goes_on(Growth *growth, uint64_t patience_ms) {
    count_waiting(growth);
    return interruptions == growth->interruptions_before && now_ms() - growth->heard_at_ms < patience_ms;
}

/* Whether another of the tenant's threads or processes has freed memory, so that less will do. */
static bool holds_less(const Growth *growth) {
    lock();
    clear_dead_slots();
    Card *card = card_of(growth->device);
    bool has_fallen = !card || !page->is_guarded || total_bytes(card, held_on(card)) < growth->held_bytes;
    unlock();
    return has_fallen;
}

/* Connects, and sends the call. Returns the connection, or -1. */
static int send_line(const struct sockaddr_un *daemon, const char *call) {
    int line = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (line < 0) return -1;
    if (connect(line, (const struct sockaddr *)daemon, sizeof *daemon) == 0 &&
        send(line, call, strlen(call), MSG_NOSIGNAL) == (ssize_t)strlen(call))
        return line;
    close(line);
    return -1;
}

static struct sockaddr_un daemon_address(void) {
    struct sockaddr_un daemon = {.sun_family = AF_UNIX};
    memcpy(daemon.sun_path, page->socket, sizeof daemon.sun_path - 1);
    return daemon;
}

void join_tenant(void) {
    char call[LINE_BYTES];
    struct sockaddr_un daemon = daemon_address();
    snprintf(call, sizeof call, "{\"hello\":{\"key\":\"%.47s\",\"joins_as\":\"child\",\"protocol\":%d}}\n", page->key,
             PROTOCOL);
    int line = send_line(&daemon, call);
    if (line >= 0) close(line);
}

static int send_call(const Growth *growth) {
    char call[2 * LINE_BYTES];
    snprintf(call, sizeof call, "%s,\"waited_ms\":%" PRIu64 "}}\n", growth->opening, now_ms() - growth->began_at_ms);
    return send_line(&growth->daemon, call);
}

static enum Answer read_reply(Growth *growth, const char *reply) {
    if (sscanf(reply, "{\"grown\": {\"limit_bytes\": %" SCNu64 ", \"epoch\": %" SCNu32, &growth->limit_bytes,
               &growth->epoch) == 2)
        return GROWN;
    if (strstr(reply, "{\"refusal\": {\"cause\": \"too_big\"") == reply) return TOO_BIG;
    if (strstr(reply, "{\"refusal\": {\"cause\": \"timeout\"") == reply) return TIMED_OUT;
    return strstr(reply, "{\"waiting\"") == reply ? UNANSWERED : REFUSED;
}

/* Reads replies until one answers the growth. Only each one's beginning is kept, which is all that matters. */
static enum Answer await_answer(Growth *growth, int line) {
    char reply[LINE_BYTES], received[LINE_BYTES];
    size_t length = 0;
    do {
        if (poll(&(struct pollfd){.fd = line, .events = POLLIN}, 1, LOOK_MS) <= 0) {
            if (holds_less(growth)) return OUTDATED;
            continue;
        }
        ssize_t count = read(line, received, sizeof received);
        if (count <= 0) return UNANSWERED;
        growth->heard_at_ms = now_ms();
        for (ssize_t at = 0; at < count; at++) {
            if (length < sizeof reply - 1) reply[length++] = received[at];
            if (received[at] != '\n') continue;
            reply[length] = '\0';
            length = 0;
            enum Answer answer = read_reply(growth, reply);
            if (answer != UNANSWERED) return answer;
        }
    } while (goes_on(growth, growth->silence_ms));
    return UNANSWERED;
}

static enum Answer converse(Growth *growth) {
    while (true) {
        int line = send_call(growth);
        enum Answer answer = line < 0 ? UNANSWERED : await_answer(growth, line);
        if (line >= 0) close(line);
        if (answer != UNANSWERED || !goes_on(growth, growth->absence_ms)) return answer;
        poll(NULL, 0, LOOK_MS);
    }
}

/* Gives up the unused part of the limit, which another growth may need while this one waits, and writes
   the call. After one refusal, a test waits only a second for an absent daemon: see `has_given_up`. */
static Growth begin_growth(int device, Card *card, uint64_t more_bytes, uint64_t began_at_ms) {
    Growth growth = {.daemon = daemon_address(), .device = device, .began_at_ms = began_at_ms};
    growth.interruptions_before = interruptions;
    growth.heard_at_ms = growth.counted_until_ms = now_ms();
    growth.absence_ms = page->has_given_up ? GIVEN_UP_MS : page->absence_ms;
    growth.silence_ms = page->has_given_up ? GIVEN_UP_MS : page->silence_ms;
    uint32_t epoch = new_epoch();
    Held held = lower_limit(card, epoch);
    growth.held_bytes = total_bytes(card, held);
    uint64_t child_context_bytes = held.child_contexts * card->context_bytes;
    snprintf(growth.opening, sizeof growth.opening,
             "{\"grow\":{\"key\":\"%.47s\",\"epoch\":%" PRIu32 ",\"wanted_bytes\":%" PRIu64
             ",\"held\":{\"card\":\"%.47s\",\"context\":%s,\"counted_bytes\":%" PRIu64 ",\"child_bytes\":%" PRIu64
             "},\"timeout_ms\":%" PRIu64 ",\"impatient_ms\":%" PRIu64 ",\"repeats\":%s",
             page->key, epoch, growth.held_bytes + more_bytes, card->uuid,
             held.contexts > held.child_contexts ? "true" : "false", held.data_bytes + child_context_bytes,
             held.child_data_bytes + child_context_bytes, page->has_given_up ? 0 : page->timeout_ms,
             page->impatient_ms, page->repeats ? "true" : "false");
    return growth;
}

/* Asks for `more_bytes`. Returns false if refused. Otherwise the allocation tries again, and may ask again. */
bool ask(int device, uint64_t more_bytes, uint64_t began_at_ms) {
    Card *card = card_of(device);
    Growth growth = begin_growth(device, card, more_bytes, began_at_ms);
    page->asks++;
    watch_signals();
    unlock();
    enum Answer answer = converse(&growth);
    count_waiting(&growth);
    lock();
    unwatch_signals();
    if (answer == OUTDATED || card != card_of(device) || !page->is_guarded) return true;
    /* It has waited for all of its time, and no later allocation makes up for that. */
    if (answer == TIMED_OUT && !page->has_given_up) card->refused_bytes = NO_LIMIT;
    if (answer == GROWN)
        set_limit(card, growth.epoch, growth.limit_bytes);
    else
        page->has_given_up = true;
    if (answer != GROWN && answer != TOO_BIG && page->test_pid) end_refused_test();
    return answer == GROWN;
}
