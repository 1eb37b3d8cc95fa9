/* Strings, categories and schemas, by what NVTX calls them. */
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "injection.h"

enum { MOST_BYTES = 128 << 20, OVERHEAD = 64 };

struct fact {
    enum registered kind;
    nvtxDomainHandle_t domain;
    uint64_t id;
    const void *value;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *strings, *facts;
static _Atomic size_t bytes_used;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

__attribute__((constructor)) static void load(void) { pthread_atfork(lock, unlock, unlock); }

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int compare_strings(const void *left, const void *right) {
    const profd_text *a = left, *b = right;
    return a->size != b->size ? COMPARE(a->size, b->size) : memcmp(a->data, b->data, a->size);
}

static int compare_facts(const void *left, const void *right) {
    const struct fact *a = left, *b = right;
    if (a->id != b->id) return COMPARE(a->id, b->id);
    return a->kind != b->kind ? COMPARE(a->kind, b->kind)
                              : COMPARE((uintptr_t)a->domain, (uintptr_t)b->domain);
}

void *keep(size_t size) {
    if (bytes_used > MOST_BYTES) return NULL;
    bytes_used += size + OVERHEAD;
    return calloc(1, size);
}

const profd_text *intern(profd_text text) {
    static const char LAST_RESORT[] = "(too many names)";
    static const profd_text last_resort = {LAST_RESORT, sizeof LAST_RESORT - 1};
    if (text.size > NAME_ROOM) text.size = NAME_ROOM;
    lock();
    profd_text **found = tfind(&text, &strings, compare_strings), *copy;
    if (!found && (copy = keep(sizeof *copy + text.size))) {
        *copy = (profd_text){memcpy(copy + 1, text.data, text.size), text.size};
        found = tsearch(copy, &strings, compare_strings);
    }
    const profd_text *interned = found ? *found : &last_resort;
    unlock();
    if (!found) profd_core_count_loss(PROFD_CLIPPED);
    return interned;
}

void remember(enum registered kind, nvtxDomainHandle_t domain, uint64_t id, const void *value) {
    struct fact fact = {kind, domain, id, value}, *copy;
    lock();
    struct fact **found = tfind(&fact, &facts, compare_facts);
    if (found) {
        (*found)->value = value;
    } else if ((copy = keep(sizeof fact))) {
        *copy = fact;
        tsearch(copy, &facts, compare_facts);
    }
    unlock();
}

const void *recall(enum registered kind, nvtxDomainHandle_t domain, uint64_t id) {
    struct fact fact = {kind, domain, id, NULL};
    lock();
    struct fact **found = tfind(&fact, &facts, compare_facts);
    const void *value = found ? (*found)->value : NULL;
    unlock();
    return value;
}

/* Not wcstombs, which follows the program's locale. */
profd_text narrow(const wchar_t *wide, char room[static NAME_ROOM]) {
    size_t size = 0;
    for (; wide && *wide && size <= PROFD_MAX_NAME; wide++) {
        uint32_t c = (uint32_t)*wide > 0x10ffff ? 0xfffd : (uint32_t)*wide;
        int following = (c >= 0x80) + (c >= 0x800) + (c >= 0x10000);
        room[size++] = (char)((following ? 0xff80 >> following : 0) | c >> 6 * following);
        while (following--) room[size++] = (char)(0x80 | (c >> 6 * following & 0x3f));
    }
    return (profd_text){room, size};
}
