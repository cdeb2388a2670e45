#include "records.h"

#include <stdlib.h>

#include "process.h"

enum { FIRST_BUCKETS = 256 };

static struct record **bucket_of(uint64_t key) {
    /* Pointers share their low bits. The product's high bits depend on all of them. */
    struct process *self = process();
    return &self->buckets[(key * 0x9e3779b97f4a7c15ull) >> (64 - __builtin_ctzll(self->bucket_count))];
}

/* Failing to grow makes the table slower, and no more. */
static void grow(void) {
    struct process *self = process();
    struct record **old = self->buckets;
    size_t old_count = self->bucket_count, count = old ? 2 * old_count : FIRST_BUCKETS;
    struct record **buckets = calloc(count, sizeof *buckets);
    if (!buckets)
        return;
    self->buckets = buckets;
    self->bucket_count = count;
    for (size_t index = 0; index < old_count; index++)
        for (struct record *record; (record = old[index]);) {
            old[index] = record->next;
            struct record **end = bucket_of(record->key);
            while (*end) /* to the end, so the newest stays first */
                end = &(*end)->next;
            *end = record;
            record->next = NULL;
        }
    free(old);
}

bool prepare_table(void) {
    if (process()->record_count >= process()->bucket_count)
        grow();
    return process()->buckets;
}

void insert_record(struct record *record) {
    struct record **bucket = bucket_of(record->key);
    record->next = *bucket;
    *bucket = record;
    process()->record_count++;
}

struct record *find_record(enum kind kind, uint64_t key) {
    struct record *record = process()->buckets ? *bucket_of(key) : NULL;
    while (record && (record->key != key || record->kind != kind))
        record = record->next;
    return record;
}

static void unlink_onto(struct record **link, struct record *list) {
    struct record *record = *link;
    *link = record->next;
    record->next = list;
    process()->record_count--;
}

void remove_record(struct record *record) {
    struct record **link = bucket_of(record->key);
    while (*link != record)
        link = &(*link)->next;
    unlink_onto(link, NULL);
}

struct record *remove_matching(bool matches(const struct record *, const void *), const void *argument) {
    struct record *removed = NULL;
    for (size_t index = 0; index < process()->bucket_count; index++)
        for (struct record **link = &process()->buckets[index], *record; (record = *link);) {
            if (matches(record, argument)) {
                unlink_onto(link, removed);
                removed = record;
            } else {
                link = &record->next;
            }
        }
    return removed;
}
