/* What this process holds, by address or handle, since a call that frees gives no size. */
#include "meter.h"

#include <stdlib.h>

enum { BUCKET_BITS = 12, BUCKETS = 1 << BUCKET_BITS };

static Entry *buckets[BUCKETS];
static Entry *pools; /* apart, since they are listed at each recount */

static Entry **link_to(enum Kind kind, uint64_t key) {
    uint64_t hash = key * UINT64_C(0x9e3779b97f4a7c15) >> (64 - BUCKET_BITS);
    Entry **link = kind == POOL ? &pools : &buckets[hash];
    while (*link && ((*link)->key != key || (*link)->kind != kind)) link = &(*link)->next;
    return link;
}

static Entry unlink_entry(Entry **link) {
    Entry entry = **link;
    free(*link);
    *link = entry.next;
    return entry;
}

Entry *add_entry(Entry entry) {
    Entry **link = link_to(entry.kind, entry.key), *added = malloc(sizeof *added);
    if (added) {
        entry.next = *link;
        *added = entry;
        *link = added;
    }
    return added;
}

Entry *find_entry(enum Kind kind, uint64_t key) { return *link_to(kind, key); }

bool remove_entry(enum Kind kind, uint64_t key, Entry *removed) {
    Entry **link = link_to(kind, key);
    if (!*link) return false;
    *removed = unlink_entry(link);
    return true;
}

void remove_plain_entries(Context context, uint64_t bytes_by_device[MAX_CARDS]) {
    for (int bucket = 0; bucket < BUCKETS; bucket++) {
        Entry **link = &buckets[bucket];
        while (*link) {
            if ((*link)->kind == PLAIN && (*link)->context == context) {
                Entry entry = unlink_entry(link);
                bytes_by_device[entry.device] += entry.bytes;
            } else {
                link = &(*link)->next;
            }
        }
    }
}

size_t list_pools(Pool *found, size_t most) {
    size_t count = 0;
    for (Entry *entry = pools; entry && count < most; entry = entry->next)
        found[count++] = (Pool)(uintptr_t)entry->key;
    return count;
}
