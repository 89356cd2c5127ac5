/* A tenant's own numbers for the cards, in which its first card is 0 to CUDA and to NVML.

   CUDA_VISIBLE_DEVICES then holds those numbers, so the driver is shown the UUIDs that they stand for,
   for the moment in which it reads the variable. view/view.c does the same for NVML. */
#include "meter.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char VISIBLE[] = "CUDA_VISIBLE_DEVICES";

/* Turns the tenant's numbers in `given` into UUIDs. Without the variable, every card is visible.
   As in the driver, the list ends at a name that is no card's. */
static void translate(const char *given, char uuids[LIST_BYTES]) {
    size_t length = 0;
    uuids[0] = '\0';
    for (uint32_t place = 0; place < page->numbered_count; place++) {
        char *end = NULL;
        unsigned long number = given ? strtoul(given, &end, 10) : place;
        const char *name = number < page->numbered_count ? page->numbered[number] : "-1";
        int name_bytes = UUID_BYTES - 2;
        if (given && end == given) {
            name = given;
            name_bytes = (int)strcspn(given, ",") < name_bytes ? (int)strcspn(given, ",") : name_bytes;
        }
        length += (size_t)sprintf(uuids + length, "%s%.*s", place ? "," : "", name_bytes, name);
        if (given && !(given = strchr(given, ','))) break;
        if (given) given++;
    }
}

/* Starts CUDA with the variable set to `uuids`, and then puts the variable back. */
static int start_with(const char *uuids, unsigned flags) {
    char *own = getenv(VISIBLE) ? strdup(getenv(VISIBLE)) : NULL;
    setenv(VISIBLE, uuids, true);
    int error = driver.cuInit(flags);
    if (own)
        setenv(VISIBLE, own, true);
    else
        unsetenv(VISIBLE);
    free(own);
    return error;
}

int cuInit(unsigned flags) {
    static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER; /* so that no other thread overtakes */
    static _Atomic bool has_started;
    if (has_started) return driver.cuInit(flags);
    char uuids[LIST_BYTES];
    pthread_mutex_lock(&starting);
    const char *given = getenv(VISIBLE);
    if (!has_started) ask_for_page(given);
    lock();
    bool is_first = !has_started && find_page();
    bool is_numbered = is_first && page->numbered_count > 0;
    if (is_first && given && given[0] >= '0' && given[0] <= '9' && strcmp(given, page->visible) != 0)
        page->goes_by_numbers = true;
    /* A wrapper may have dropped the variable, and a test of ctest's began before it had its cards. */
    bool is_ordered = is_first && page->is_guarded && page->order[0] &&
                      (!given || (page->test_pid && strcmp(given, page->visible) == 0));
    if (is_numbered)
        translate(given, uuids);
    else if (is_ordered)
        snprintf(uuids, sizeof uuids, "%s", page->order);
    unlock();
    int error = is_numbered || is_ordered ? start_with(uuids, flags) : driver.cuInit(flags);
    has_started = true;
    pthread_mutex_unlock(&starting);
    return error;
}

/* ---- For the tenant, through client/meter/page.py */

EXPORT void leased_meter_number_next(const char *uuid) {
    if (page->numbered_count == MAX_CARDS) return;
    snprintf(page->numbered[page->numbered_count], UUID_BYTES, "%s", uuid);
    page->numbered_count++;
}

EXPORT void leased_meter_note_visible(const char *text, const char *order) {
    snprintf(page->visible, sizeof page->visible, "%s", text);
    snprintf(page->order, sizeof page->order, "%s", order);
}

EXPORT int leased_meter_goes_by_numbers(void) { return page->goes_by_numbers; }
