/* What a tenant does with its page. client/meter/page.py calls these, so only C knows the layout.
   Cards go by their place on the page. */
#include "meter.h"

#include <stdio.h>

/* One card's figures, as the tenant reads them. Mirrored in client/meter/page.py. */
typedef struct {
    Held held;
    uint64_t context_bytes, climb_bytes, most_child_contexts, takes, refused_by, forgiven_by, refused_climb_bytes;
    uint64_t context_error;
} Reading;

EXPORT bool leased_meter_use_page(const char *path, bool is_new) {
    lock();
    bool is_open = use_page(path, is_new);
    if (is_open && !is_new) publish_all();
    unlock();
    return is_open;
}

/* Adds a card to a new page. A capacity of 0 is unknown. */
EXPORT void leased_meter_add_card(const char *uuid, const char *own_uuid, uint64_t capacity_bytes, uint64_t context_bytes) {
    lock();
    if (page->card_count < MAX_CARDS) {
        Card *card = &page->cards[page->card_count];
        snprintf(card->uuid, sizeof card->uuid, "%s", uuid);
        snprintf(card->own_uuid, sizeof card->own_uuid, "%s", own_uuid);
        card->capacity_bytes = capacity_bytes ? capacity_bytes : NO_LIMIT;
        card->cap_bytes = NO_LIMIT;
        card->context_bytes = context_bytes;
        page->card_count++;
        publish_all();
    }
    unlock();
}

EXPORT void leased_meter_guard(const char *socket, const char *key, uint64_t absence_ms, uint64_t silence_ms) {
    snprintf(page->socket, sizeof page->socket, "%s", socket);
    snprintf(page->key, sizeof page->key, "%s", key);
    page->absence_ms = absence_ms;
    page->silence_ms = silence_ms;
    page->is_guarded = true;
}

EXPORT void leased_meter_note_job(uint32_t pid) { page->job_pid = pid; }
EXPORT void leased_meter_unguard(void) { page->is_guarded = false; }

EXPORT void leased_meter_set_terms(uint64_t timeout_ms, uint64_t impatient_ms, bool repeats) {
    page->timeout_ms = timeout_ms;
    page->impatient_ms = impatient_ms;
    page->repeats = repeats;
}

EXPORT void leased_meter_allow(int place, uint32_t epoch, uint64_t limit, uint64_t context, uint64_t outside) {
    Card *card = &page->cards[place];
    card->context_bytes = context;
    card->outside_bytes = outside;
    set_limit(card, epoch, limit);
}

EXPORT void leased_meter_cap(int place, uint64_t data_bytes) { page->cards[place].cap_bytes = data_bytes; }

/* Resets the peaks and refusals, for a new test. */
EXPORT void leased_meter_begin(void) {
    lock();
    clear_dead_slots();
    page->has_given_up = false;
    page->asks = 0;
    for (uint32_t place = 0; place < page->card_count; place++) {
        Card *card = &page->cards[place];
        Held held = held_on(card);
        card->cap_bytes = NO_LIMIT;
        card->lowest_bytes = held.data_bytes;
        card->most_child_contexts = held.child_contexts;
        card->climb_bytes = card->takes = card->refused_bytes = card->refused_climb_bytes = 0;
        card->refused_by = card->forgiven_by = BY_NOBODY;
        card->context_error = 0;
    }
    unlock();
}

/* Fills one reading for each card. With `lowers`, each limit falls to what is read, and the caps go.
   Returns the epoch that this begins. */
EXPORT uint32_t leased_meter_read(Reading *readings, bool lowers) {
    recount_pools();
    lock();
    clear_dead_slots();
    uint32_t epoch = lowers ? new_epoch() : 0;
    for (uint32_t place = 0; place < page->card_count; place++) {
        Card *card = &page->cards[place];
        if (lowers) card->cap_bytes = NO_LIMIT;
        readings[place] = (Reading){
            .held = lowers ? lower_limit(card, epoch) : held_on(card),
            .context_bytes = card->context_bytes,
            .climb_bytes = card->climb_bytes,
            .most_child_contexts = card->most_child_contexts,
            .takes = card->takes,
            .refused_by = card->refused_by,
            .forgiven_by = card->forgiven_by,
            .refused_climb_bytes = card->refused_climb_bytes,
            .context_error = card->context_error,
        };
    }
    unlock();
    return epoch;
}

EXPORT uint64_t leased_meter_asks(void) { return page->asks; }

/* A process inside a lease may ask this before it has used a card, and so opened the page. */
EXPORT uint64_t leased_meter_waited_ms(void) {
    lock();
    uint64_t waited_ms = find_page() ? page->waited_ms : 0;
    unlock();
    return waited_ms;
}
