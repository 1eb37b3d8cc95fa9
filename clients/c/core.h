/* The interface between the recording core, libprofd, and profd's own bindings: Python, NVTX and
 * the public C API. It is not public, but see symbols.map before changing it.
 *
 * No call waits for the daemon, fails, prints or starts a thread. Whatever cannot be recorded is
 * counted as a loss. Calls are thread-safe, except that a thread's track may be used only by that
 * thread, and a task's by one thread at a time. */
#ifndef PROFD_CORE_H
#define PROFD_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PROFD_EXPORT __attribute__((visibility("default")))

/* Limits. The daemon applies most of them to clients that send messages, too. */
enum {
    PROFD_MAX_NAME = 1024,     /* bytes of a name or an operator's type */
    PROFD_MAX_GROUP = 128,     /* bytes of a domain or a category */
    PROFD_MAX_DETAILS = 16384, /* bytes of one event's details */
    PROFD_MAX_FLOW_KEY = 256,  /* bytes of a flow's key */
    PROFD_MAX_FLOW_KEYS = 256, /* flows that leave one event, and flows that enter it */
    PROFD_MAX_DEPTH = 500,     /* ranges nested on one track; Perfetto draws up to 512 */

    PROFD_MAX_OPERATOR_TYPES = 16384,               /* types that are counted under one parent */
    PROFD_MAX_OPERATOR_NUMBER = 9999,               /* after conv#9999 comes conv#many */
    PROFD_MAX_OPERATOR_SUFFIX = sizeof "#many" - 1, /* bytes */
};

/* Borrowed bytes, usually UTF-8, which need not end in NUL. */
typedef struct {
    const char *data;
    size_t size;
} profd_text;
#define PROFD_TEXT(literal) ((profd_text){literal, sizeof(literal) - 1})
#define PROFD_NO_TEXT PROFD_TEXT("")

/* A call stack from profd_core_frame, or 0 for none. It is not valid in a forked child. */
typedef uint32_t profd_stack;

/* What an event is called, and where it comes from. */
typedef struct {
    profd_text name, domain, category;
    uint32_t color;    /* 0xRRGGBB, or PROFD_NO_COLOR */
    profd_text op;     /* if set, an operator's type; `name` is then already its unique name */
    profd_stack stack; /* if set, it is recorded with the event */
    /* If set, this is called with `context` when the label is first used, for its call site. */
    profd_stack (*locate)(void *context);
    void *context;
} profd_label;
#define PROFD_NO_COLOR UINT32_MAX
#define PROFD_RGB_MASK 0xffffff

/* Details and declarations are sequences of items. An item is a uint32_t header, with a tag in its
 * top byte and a size below that, followed by that many bytes. writer.h builds them. */
enum { PROFD_ITEM_TAG_SHIFT = 24 };

static inline uint32_t profd_item_header(uint32_t tag, size_t size) {
    return tag << PROFD_ITEM_TAG_SHIFT | (uint32_t)size;
}

/* The tags of details, which are the variable-sized part of an event. */
enum profd_detail {
    PROFD_DETAIL_LABEL = 1,  /* a label that did not fit in the table */
    PROFD_DETAIL_ARG,        /* its name as a JSON string, NUL, then a JSON value */
    PROFD_DETAIL_FLOW_OUT,   /* the key of a flow that starts here */
    PROFD_DETAIL_FLOW_IN,    /* the key of a flow that ends here */
    PROFD_DETAIL_UNFINISHED, /* empty: the range's thread or task ended before it did */
    PROFD_DETAIL_STACK,      /* a profd_stack */
    PROFD_DETAIL_FAILED,     /* empty: an exception ended the range */
    PROFD_DETAIL_FRAME, /* of a stack, innermost first: a uint32_t line, function, NUL, file, NUL */
};

/* The tags of declarations, which describe the whole process. */
enum profd_declaration {
    /* JSON: the interpreter's offsets, which profd/sources/stacks/interpreter.py reads. */
    PROFD_DECLARE_INTERPRETER = 1,
    /* A source file: when it was read (8 bytes of monotonic ns), its path, NUL, then its text. */
    PROFD_DECLARE_SOURCE,
    /* JSON: a warning, a rank, a GPU or versions. See `Fact` in the daemon's declarations.py. */
    PROFD_DECLARE_FACT,
};

/* The ways in which a client loses data. `Loss` in profd/events.py explains each to the user. */
enum profd_loss {
    PROFD_RING_FULL,
    PROFD_TOO_MANY_OPEN,
    PROFD_BAD_CALL,
    PROFD_CLIPPED,
    PROFD_GPU_TIME_UNREAD,
};

/* The bits of profd_core_settings(). Each but the first is one of the profile_* settings. */
enum profd_setting {
    PROFD_SETTINGS_KNOWN = 1 << 0, /* the daemon has written the other bits */
    PROFD_SETTING_LAYERS = 1 << 1,
    PROFD_SETTING_OPS = 1 << 2,
    PROFD_SETTING_MEMORY = 1 << 3,
    PROFD_SETTING_API = 1 << 4,
    PROFD_SETTING_COMMUNICATION = 1 << 5,
};

/* The bits from the shift up hold layer_period. A daemon that lacks that setting leaves them 0. */
enum { PROFD_LAYER_PERIOD_SHIFT = 16, PROFD_LAYER_PERIOD_AUTO = 0xffff };

/* A request for kernels has the number of steps in this many low bits, and the first step above. */
enum { PROFD_CAPTURE_STEP_BITS = 16 };

enum profd_placement {
    PROFD_NESTED,    /* inside the track's innermost open range */
    PROFD_OWN_TRACK, /* on a track to itself, so that it may overlap other ranges */
};

/* How widely a mark is drawn. */
enum profd_scope { PROFD_THREAD, PROFD_PROCESS, PROFD_GLOBAL };

/* The timeline of a thread or of an async task. The ranges on one track nest. */
typedef struct profd_track profd_track;

/* An open range, or 0 for none. Ending one that was inherited through fork does nothing. */
typedef uint64_t profd_handle;

/* The process */

/* Returns false if PROFD_DISABLE was set when the library was loaded. */
PROFD_EXPORT bool profd_core_enabled(void);
/* Creates the shared memory if need be, and tries to connect to the daemon now. Recording an event
 * does this too, at most once a second. */
PROFD_EXPORT void profd_core_connect(void);
/* Like profd_core_connect, but does nothing in a process that has no shared memory yet. */
PROFD_EXPORT void profd_core_reconnect(void);
/* Events that begin while the process is paused are not recorded. */
PROFD_EXPORT void profd_core_pause(bool paused);
PROFD_EXPORT bool profd_core_is_paused(void);
/* Returns this process's settings, as bits of enum profd_setting, or 0 until a daemon sets them. */
PROFD_EXPORT uint32_t profd_core_settings(void);
/* Returns the daemon's request for kernels, or 0. */
PROFD_EXPORT uint64_t profd_core_capture_request(void);
/* Returns the share of the ring that the daemon has yet to read, from 0 to 1. */
PROFD_EXPORT double profd_core_ring_use(void);
PROFD_EXPORT void profd_core_count_loss(enum profd_loss cause);

/* Publishes a declaration for this process and those that it forks, without connecting. Empty text
 * stands for a declaration that was too large, and is counted as a loss. Unlike the other calls,
 * this is not thread-safe. */
PROFD_EXPORT void profd_core_declare(enum profd_declaration kind, profd_text text);
/* Returns the stack that is `caller` plus one frame, or 0 if the frame table is full. Part of the
 * table is held in reserve for call sites, and for the exception that ends a program. */
PROFD_EXPORT profd_stack profd_core_frame(bool may_use_reserve, profd_stack caller,
                                          profd_text function, profd_text file, uint32_t line);

/* Threads and tasks */

/* Names the calling thread. */
PROFD_EXPORT void profd_core_name_thread(profd_text name);
PROFD_EXPORT void profd_core_name_other_thread(uint32_t tid, profd_text name);

/* The next three keep the symbols under which they were released, since one installation's NVTX
 * library may be loaded beside another's core. */

/* Returns the calling thread's track. */
PROFD_EXPORT profd_track *profd_core_thread_track(void) __asm__("profd_core_thread_lane");
/* Returns a track with a new task number, or NULL if there is no memory. */
PROFD_EXPORT profd_track *profd_core_new_task_track(void) __asm__("profd_core_new_task_lane");
/* Frees it, after ending as unfinished any ranges that were pushed on it and never popped. */
PROFD_EXPORT void
profd_core_free_task_track(profd_track *track) __asm__("profd_core_free_task_lane");
/* Returns the track's task number, or 0 for a thread's track. */
PROFD_EXPORT uint32_t profd_core_task_of(const profd_track *track);
/* Returns when a range last began or ended on the track, or 0 if none is open there. */
PROFD_EXPORT uint64_t profd_core_busy_since(profd_track *track);

/* Ranges */

/* Begins a range. Returns 0 if profd is disabled, or if too many ranges are open. */
PROFD_EXPORT profd_handle profd_core_begin(profd_track *track, enum profd_placement placement,
                                           const profd_label *label, profd_text details);
/* Adds details to an open range. An arg replaces an earlier one of the same name. */
PROFD_EXPORT void profd_core_annotate(profd_handle range, profd_text details);
/* Records that an exception is ending an open range. The caller names it in the arg `error`. */
static inline void profd_core_set_failed(profd_handle range) {
    uint32_t failed = profd_item_header(PROFD_DETAIL_FAILED, 0);
    profd_core_annotate(range, (profd_text){(const char *)&failed, sizeof failed});
}
/* Ends a range. `track` is the caller's, or NULL. Unless the range is the innermost one on that
 * track, it no longer nests, and moves to a track of its own. */
PROFD_EXPORT void profd_core_end(profd_track *track, profd_handle range);
/* Ends a range on a track of its own, at a past time in monotonic ns. A time of 0 means now. */
PROFD_EXPORT void profd_core_end_at(profd_handle range, uint64_t time);
/* Moves the start of an open range on a track of its own back to a past time, in monotonic ns. */
PROFD_EXPORT void profd_core_backdate(profd_handle range, uint64_t start);
/* Returns a range's name (for an operator, its unique name), which is valid while it is open.
 * `data` is NULL if the range is not being recorded. */
PROFD_EXPORT profd_text profd_core_name_of(profd_handle range);

/* The range that a push began or that a pop ended. */
typedef struct {
    profd_handle range;
    int level; /* its depth in its stack, from 0; -1 for a pop with no push */
} profd_pushed;
/* Begins a nested range that profd_core_pop will end. A track has a separate stack for each value
 * of `stack`: NULL is for profd's own API, and each NVTX domain has another. A NULL label records
 * nothing, but still pairs with a pop. */
PROFD_EXPORT profd_pushed profd_core_push(profd_track *track, const void *stack,
                                          const profd_label *label, profd_text details);
/* Adds the details to the range that was pushed last on that stack, and ends it. */
PROFD_EXPORT profd_pushed profd_core_pop(profd_track *track, const void *stack, profd_text details);

/* The time and place of a range that has already ended. */
typedef struct {
    uint64_t start, end; /* CLOCK_MONOTONIC, ns */
    uint32_t tid;        /* a thread, or something that is drawn as one, such as a GPU's stream */
    uint16_t depth;
    enum profd_placement placement; /* the caller must make sure that nested ranges do nest */
} profd_span;
/* Records a range that has already ended. */
PROFD_EXPORT void profd_core_record(profd_span span, const profd_label *label, profd_text details);

/* Steps, marks and counters */

/* Ends the open step, if any, and begins the next. */
PROFD_EXPORT void profd_core_step(profd_track *track);
/* As profd_core_step, and gives the new step these details as well as its number. */
PROFD_EXPORT void profd_core_step_with(profd_track *track, profd_text details);
/* Ends the open step without beginning another. Unless `keep`, the step is not recorded. */
PROFD_EXPORT void profd_core_end_step(bool keep);
/* Returns how many steps this process has begun. */
PROFD_EXPORT uint64_t profd_core_step_count(void);
/* Records an instant event. */
PROFD_EXPORT void profd_core_mark(enum profd_scope scope, const profd_label *label,
                                  profd_text details);
/* Records a counter's value. One that is not finite is counted as a bad call. */
PROFD_EXPORT void profd_core_counter(const profd_label *label, double value);
/* Records that this thread got a signal that will end the process. It is async-signal-safe, but
 * only one thread may call it, with at most PROFD_MAX_DETAILS bytes. */
PROFD_EXPORT void profd_core_fatal_signal(int number, profd_text details);

#endif
