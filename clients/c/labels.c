/* The table of labels. Lookups take no lock, and an entry never changes once it is published. */
#include <string.h>

#include "hash.h"
#include "internal.h"

enum { MAX_LABELS = LABEL_BUCKETS / 2 };

profd_text clip_text(profd_text text, size_t limit) {
    if (text.size <= limit) return text;
    while (limit && (text.data[limit] & 0xc0) == 0x80) limit--; /* not inside a character */
    return (profd_text){text.data, limit};
}

static uint16_t pack_text(char **out, profd_text text, size_t limit, bool *clipped) {
    if (!text.size) return 0;
    *clipped |= text.size > limit;
    text = clip_text(text, limit);
    *out = mempcpy(*out, text.data, text.size);
    return (uint16_t)text.size;
}

/* Returns the size, which is padded with zeros to whole words. */
size_t pack_label(struct session *session, const profd_label *label, profd_text op,
                  union packed_label *packed) {
    char *out = (char *)packed + sizeof(struct label);
    bool clipped = false;
    packed->label.color = label->color;
    packed->label.domain_size = pack_text(&out, label->domain, PROFD_MAX_GROUP, &clipped);
    packed->label.category_size = pack_text(&out, label->category, PROFD_MAX_GROUP, &clipped);
    packed->label.op_size = pack_text(&out, op, PROFD_MAX_NAME, &clipped);
    packed->label.name_size = pack_text(&out, label->name, PROFD_MAX_NAME, &clipped);
    memset(out, 0, 8);
    if (clipped) count_loss(session, PROFD_CLIPPED);
    return (size_t)(out - (char *)packed + 7) & ~(size_t)7;
}

profd_text label_name(const void *packed) {
    struct label label;
    memcpy(&label, packed, sizeof label);
    size_t before = sizeof label + label.domain_size + label.category_size + label.op_size;
    return (profd_text){(const char *)packed + before, label.name_size};
}

/* Compares word by word, so it stops at a different size before it reaches another entry. */
static bool is_same(const char *entry, const union packed_label *packed, size_t size) {
    for (size_t i = 0; i < size / 8; i++)
        if (memcmp(entry + 8 * i, &packed->words[i], 8)) return false;
    return true;
}

/* Returns the label's offset + 1. If it is absent, returns 0 with `bucket` at its place. */
static uint32_t find(struct session *session, const union packed_label *packed, size_t size,
                     uint32_t *bucket) {
    for (;; *bucket = (*bucket + 1) % LABEL_BUCKETS) {
        uint32_t entry = LOAD(session->label_buckets[*bucket], acquire);
        if (!entry || is_same(session->shared->labels + entry - 1, packed, size)) return entry;
    }
}

static uint32_t insert(struct session *session, const union packed_label *packed, size_t size,
                       uint32_t bucket) {
    struct shared *shared = session->shared;
    pthread_mutex_lock(&session->lock);
    uint32_t entry = find(session, packed, size, &bucket);
    uint64_t offset = shared->header.labels_used;
    if (!entry && session->label_count < MAX_LABELS && offset + size <= LABEL_BYTES) {
        memcpy(shared->labels + offset, packed, size);
        STORE(shared->header.labels_used, offset + size, release);
        session->label_count++;
        entry = (uint32_t)offset + 1;
        STORE(session->label_buckets[bucket], entry, release);
    }
    pthread_mutex_unlock(&session->lock);
    return entry;
}

uint32_t intern_label(struct session *session, const union packed_label *packed, size_t size) {
    uint64_t hash = 0;
    for (size_t i = 0; i < size / 8; i++) hash = hash_more(hash, packed->words[i]);
    uint32_t bucket = (uint32_t)(hash >> 32) % LABEL_BUCKETS;
    uint32_t entry = find(session, packed, size, &bucket);
    if (!entry) entry = insert(session, packed, size, bucket);
    return entry ? entry - 1 : LABEL_INLINE;
}
