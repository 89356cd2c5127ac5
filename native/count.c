/* This process's count on each device, and the check of each allocation against the tenant's limit. */
#include "meter.h"

#include <errno.h>

static struct Count {
    uint64_t data_bytes;
    bool has_context;
} counts[MAX_CARDS];

static void store(int device, struct Count count) {
    counts[device] = count;
    publish(device, count.data_bytes, count.has_context);
}

void publish_all(void) {
    for (int device = 0; device < MAX_CARDS; device++) store(device, counts[device]);
}

static void note_low(Card *card, uint64_t data_bytes) {
    uint64_t found = card->lowest_bytes;
    while (data_bytes < found && !atomic_compare_exchange_weak(&card->lowest_bytes, &found, data_bytes)) {
    }
}

/* Raises the test's peaks. A child that has exited keeps its slot until somebody looks, and must not add
   to a new peak, so dead slots are cleared first, at most once a millisecond. */
static void note_peak(Card *card, uint64_t added_bytes) {
    static uint64_t looked_at_ms;
    Held held = held_on(card);
    bool is_new = less(held.data_bytes, card->lowest_bytes) > card->climb_bytes ||
                  held.child_contexts > card->most_child_contexts;
    if (is_new && page->slot_count > 1 && looked_at_ms != now_ms()) {
        looked_at_ms = now_ms();
        clear_dead_slots();
        held = held_on(card);
    }
    note_low(card, less(held.data_bytes, added_bytes));
    raise_to(&card->climb_bytes, less(held.data_bytes, card->lowest_bytes));
    raise_to(&card->most_child_contexts, held.child_contexts);
}

static void note_refusal(Card *card, uint64_t bytes, enum Refuser refuser) {
    raise_to(&card->refused_bytes, bytes);
    raise_to(&card->refused_climb_bytes, less(held_on(card).data_bytes + bytes, card->lowest_bytes));
    card->refused_by = refuser;
}

enum Fit { FITS, OVER_LIMIT, OVER_CAP, OVER_CARD };

static enum Fit fit(const Card *card, uint64_t more_data_bytes, uint64_t more_contexts) {
    if (!page->is_guarded) return FITS;
    Held held = held_on(card);
    held.data_bytes += more_data_bytes;
    held.contexts += more_contexts;
    if (held.data_bytes >= card->capacity_bytes) return OVER_CARD; /* a context takes some too */
    if (held.data_bytes > card->cap_bytes) return OVER_CAP;
    return total_bytes(card, held) > limit_bytes(card) ? OVER_LIMIT : FITS;
}

/* Adds to the count if that fits. It checks again afterwards, so that two processes cannot both have
   the last of a limit. */
static enum Fit try_to_add(int device, Card *card, uint64_t bytes) {
    struct Count before = counts[device];
    enum Fit found = fit(card, bytes, before.has_context ? 0 : 1);
    if (found != FITS) return found;
    store(device, (struct Count){before.data_bytes + bytes, true});
    found = fit(card, 0, 0);
    if (found != FITS) store(device, before);
    return found;
}

/* Asks the daemon, or notes who refuses. Returns whether to try again. What no card could hold is refused
   as it would be alone. */
static bool make_room(int device, Card *card, uint64_t bytes, enum Fit found, uint64_t began_at_ms) {
    if (found == OVER_CAP) note_refusal(card, bytes, BY_CAP);
    if (found == OVER_CARD && card->refused_by == BY_NOBODY) card->refused_by = BY_CARD;
    if (found != OVER_LIMIT) return false;
    if (ask(device, bytes + (counts[device].has_context ? 0 : card->context_bytes), began_at_ms))
        return true;
    if ((card = card_of(device))) note_refusal(card, bytes, BY_DAEMON);
    return false;
}

/* How long a thread waits for its turn to ask, at first and at most. The asker may be waiting for this very thread. */
enum { TURN_PATIENCE_MS = 250, MOST_TURN_PATIENCE_MS = 16000 };

bool take(int device, uint64_t bytes) {
    if (device < 0 || device >= MAX_CARDS) return true;
    int saved_errno = errno, turn = -1;
    bool is_allowed = true, has_queued = false, has_turn = false;
    uint64_t short_since_ms = 0, patience_ms = TURN_PATIENCE_MS;
    identify(device);
    lock();
    while (is_allowed) {
        Card *card = card_of(device);
        if (!card) { /* still counted here, for a page that this process may have later */
            store(device, (struct Count){counts[device].data_bytes + bytes, true});
            break;
        }
        enum Fit found = try_to_add(device, card, bytes);
        if (found == FITS) break;
        if (short_since_ms && found == OVER_LIMIT && !has_queued) {
            has_queued = true;
            has_turn = await_turn(&turn, device, patience_ms);
        } else if (short_since_ms) {
            is_allowed = make_room(device, card, bytes, found, short_since_ms);
            /* Threads that ask out of turn can void each other's answers, so they queue again, for longer. */
            has_queued = has_turn;
            if (patience_ms < MOST_TURN_PATIENCE_MS) patience_ms *= 2;
        } else { /* the count may be out of date */
            short_since_ms = now_ms();
            clear_dead_slots();
            unlock();
            recount_pools();
            lock();
        }
    }
    unlock();
    end_turn(turn, device);
    errno = saved_errno;
    return is_allowed;
}

/* Records the driver's answer to what `take` has allowed, and returns that answer. */
int after_take(int device, uint64_t bytes, int error) {
    if (error) give(device, bytes);
    lock();
    Card *card = card_of(device);
    if (card && error == OUT_OF_MEMORY) note_refusal(card, bytes, BY_DRIVER);
    if (card && !error) {
        card->takes++;
        note_peak(card, bytes);
        /* An allocator that empties its cache and tries again has lacked nothing. */
        if (card->refused_by != BY_NOBODY && bytes >= card->refused_bytes) {
            if (card->refused_by != BY_CARD) card->forgiven_by = card->refused_by;
            card->refused_by = BY_NOBODY;
            card->refused_bytes = 0;
            card->refused_climb_bytes = 0;
        }
    }
    unlock();
    return error;
}

void add_unasked(int device, uint64_t bytes) {
    if (device < 0 || device >= MAX_CARDS) return;
    lock();
    store(device, (struct Count){counts[device].data_bytes + bytes, counts[device].has_context});
    Card *card = card_of(device);
    if (card) note_peak(card, bytes);
    unlock();
}

void give(int device, uint64_t bytes) {
    if (device < 0 || device >= MAX_CARDS) return;
    lock();
    store(device, (struct Count){less(counts[device].data_bytes, bytes), counts[device].has_context});
    Card *card = card_of(device);
    if (card) note_low(card, held_on(card).data_bytes);
    unlock();
}

void give_context(int device) {
    if (device < 0 || device >= MAX_CARDS) return;
    lock();
    store(device, (struct Count){counts[device].data_bytes, false});
    unlock();
}

/* Records why a first context has failed, or that it has not. A process that has a context elsewhere may
   only be repeating the error of one of its own kernels, so its error is left out. */
void note_context(int device, int error) {
    lock();
    bool is_telling = error != OUT_OF_MEMORY;
    for (int other = 0; error && other < MAX_CARDS; other++) is_telling &= !counts[other].has_context;
    Card *card = card_of(device);
    if (card && is_telling) card->context_error = (uint64_t)error;
    unlock();
}
