/* A session is one process's shared memory, with the private state that goes with it. It is created
 * at first use and never unmapped. A forked child does not inherit it, and creates its own. */
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "internal.h"

enum state { NOT_STARTED, STARTING, RUNNING, UNAVAILABLE };

struct process_state {
    _Atomic enum state state;
    struct session *_Atomic session;
};

_Atomic uint64_t next_id_block = 1;
atomic_bool paused;

/* When the library loads, this moves to a page that the kernel zeroes on fork. So a child starts
 * afresh even after a raw clone(), which runs no fork handlers. */
static struct process_state fallback_state;
static struct process_state *process = &fallback_state;

/* Outside that page, so that a child can still find the descriptors that it has inherited. */
static struct session *_Atomic session_to_close_in_child;

static bool disabled, reports_exit;

/* Past RLIMIT_FSIZE, ftruncate would kill the program with SIGXFSZ. */
static bool fits_file_limit(size_t size) {
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur >= size;
}

/* Creates a memfd and maps it. Its size is sealed, so the daemon's mapping can never fault. */
static struct shared *map_memory(struct descriptor *memory, size_t size) {
    if (!fits_file_limit(size)) return NULL;
    if (!descriptor_adopt(memory, memfd_create("profd", MFD_CLOEXEC | MFD_ALLOW_SEALING)))
        return NULL;
    void *mapped = MAP_FAILED;
    if (!ftruncate(memory->number, (off_t)size) &&
        !fcntl(memory->number, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
        mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory->number, 0);
    if (mapped == MAP_FAILED) {
        descriptor_close(memory);
        return NULL;
    }
    madvise(mapped, size, MADV_DONTFORK);
    return mapped;
}

static void fill_header(struct session *session) {
    struct header *header = &session->shared->header;
    struct stat namespace;
    header->magic = LAYOUT_MAGIC;
    header->version = LAYOUT_VERSION;
    header->created = monotonic_ns();
    header->capacity = session->capacity;
    header->pid = (uint64_t)getpid();
    header->parent_pid = (uint64_t)getppid();
    header->pid_namespace = stat("/proc/self/ns/pid", &namespace) ? 0 : namespace.st_ino;
    header->descriptor = (uint64_t)session->memory.number;
    header->address = (uintptr_t)header;
    header->features = FEATURE_FAILED_DETAIL | (reports_exit ? FEATURE_EXIT_STATUS : 0);
    header->paused = paused;
    header->flags = FLAG_RECORDING;
}

static struct session *create_session(void) {
    struct session *session = calloc(1, sizeof *session);
    if (!session) return NULL;
    session->capacity = configured_ring_bytes() / sizeof(struct record);
    session->shared = map_memory(&session->memory,
                                 sizeof(struct shared) + session->capacity * sizeof(struct record));
    if (!session->shared) {
        free(session);
        return NULL;
    }
    session->first_id = LOAD(next_id_block, relaxed);
    pthread_mutex_init(&session->lock, NULL);
    fill_header(session);
    struct shared *shared = session->shared;
    table_init(&session->labels, shared->labels, LABEL_BYTES, &shared->header.labels_used);
    table_init(&session->frames, shared->frames, FRAME_BYTES, &shared->header.frames_used);
    describe_process(shared);
    connection_init(&session->connection);
    restart_root_counts();
    return session;
}

struct session *existing_session(void) {
    return LOAD(process->session, acquire);
}

struct session *ensure_session(void) {
    struct session *session = existing_session();
    if (session || disabled) return session;

    enum state expected = NOT_STARTED;
    if (atomic_compare_exchange_strong(&process->state, &expected, STARTING)) {
        struct caller_state saved = save_caller_state();
        session = create_session();
        process->session = session;
        session_to_close_in_child = session;
        process->state = session ? RUNNING : UNAVAILABLE;
        if (session) publish_declarations(session);
        restore_caller_state(saved);
    }
    while (process->state == STARTING) sched_yield();
    return existing_session();
}

bool profd_core_enabled(void) { return !disabled; }

void profd_core_connect(void) {
    struct session *session = ensure_session();
    if (session) connection_check(session);
}

void profd_core_reconnect(void) {
    if (existing_session()) profd_core_connect();
}

void profd_core_pause(bool pause) {
    STORE(paused, pause, relaxed);
    struct session *session = existing_session();
    if (session) STORE(session->shared->header.paused, pause, relaxed);
}

bool profd_core_is_paused(void) { return LOAD(paused, relaxed); }

uint32_t profd_core_settings(void) {
    struct session *session = existing_session();
    return session ? (uint32_t)LOAD(session->shared->header.settings, relaxed) : 0;
}

uint64_t profd_core_capture_request(void) {
    struct session *session = existing_session();
    return session ? LOAD(session->shared->header.capture, relaxed) : 0;
}

double profd_core_ring_use(void) {
    struct session *session = existing_session();
    if (!session) return 0;
    uint64_t tail = LOAD(session->shared->header.tail, acquire);
    return (double)(LOAD(session->shared->header.head, relaxed) - tail) / (double)session->capacity;
}

void profd_core_count_loss(enum profd_loss cause) {
    struct session *session = ensure_session();
    if (session) count_loss(session, cause);
}

static void after_fork_in_child(void) {
    struct session *inherited = atomic_exchange(&session_to_close_in_child, NULL);
    if (inherited) {
        struct caller_state saved = save_caller_state();
        descriptor_close(&inherited->connection.socket);
        descriptor_close(&inherited->memory);
        restore_caller_state(saved);
    }
    process->session = NULL;
    process->state = NOT_STARTED;
}

static bool is_true(const char *text) {
    return text && *text && strcmp(text, "0") && strcasecmp(text, "false") &&
           strcasecmp(text, "no") && strcasecmp(text, "off");
}

__attribute__((constructor)) static void on_library_load(void) {
    disabled = is_true(getenv("PROFD_DISABLE"));
    void *page =
        mmap(NULL, sizeof *process, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page != MAP_FAILED) {
        madvise(page, sizeof *process, MADV_WIPEONFORK);
        process = page;
    }
    reports_exit = watch_for_exit();
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

/* Tries to connect one last time. A descriptor that has been sent outlives its sender, so this
 * saves what a short-lived program recorded. */
__attribute__((destructor)) static void on_process_exit(void) {
    struct session *session = existing_session();
    if (!session) return;
    profd_core_end_step(true);
    connection_check(session);
}
