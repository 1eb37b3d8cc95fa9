/* Facts about the program. They are kept in private memory too, which a forked child inherits. */
#include <stdlib.h>
#include <string.h>

#include "internal.h"

/* However much source there is, an interpreter can still be declared. */
enum { SOURCE_BYTES = DECLARATION_BYTES - (1 << 16) };

static char *declared; /* its pages cost nothing until they are used */
static _Atomic size_t declared_size;
static _Atomic uint64_t dropped;

void share_declarations(struct session *session) {
    struct shared *shared = session->shared;
    pthread_mutex_lock(&session->lock);
    size_t done = shared->header.declarations_used, size = declared_size;
    if (done < size) {
        memcpy(shared->declarations + done, declared + done, size - done);
        STORE(shared->header.declarations_used, size, release);
    }
    pthread_mutex_unlock(&session->lock);
    ADD(shared->header.lost[PROFD_CLIPPED], atomic_exchange(&dropped, 0));
}

void profd_core_declare(enum profd_declaration kind, profd_text text) {
    struct callers_state callers = set_aside();
    uint32_t header = (uint32_t)kind << 24 | (uint32_t)text.size;
    size_t size = declared_size + sizeof header + text.size;
    if (!declared) declared = malloc(DECLARATION_BYTES);
    if (declared && text.size &&
        size <= (kind == PROFD_DECLARE_SOURCE ? SOURCE_BYTES : DECLARATION_BYTES)) {
        memcpy(mempcpy(declared + declared_size, &header, sizeof header), text.data, text.size);
        declared_size = size;
    } else {
        dropped++;
    }
    struct session *session = existing_session();
    if (session) share_declarations(session);
    restore(callers);
}
