/* The memory that a program shares with the daemon. This is its only definition: the daemon gets
 * these offsets and tags through profd.client._layout. docs/shared-memory.md gives the protocol.
 *
 *   | header | description | threads | labels | slots | declarations | frames | ring ... |
 *
 * An open range occupies a slot. When it ends it becomes a record in the ring, like a mark or a
 * counter value. Records refer by offset to the tables of labels and stack frames.
 *
 * The memory is self-describing, so a daemon that was never connected to the program can read it
 * after the program has died. Any change of meaning needs a new LAYOUT_VERSION, and the daemon must
 * go on reading every version that was released. */
#ifndef PROFD_LAYOUT_H
#define PROFD_LAYOUT_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "core.h"

#define LAYOUT_MAGIC 0x6d687364666f7270ull /* "profdshm" */

enum {
    LAYOUT_VERSION = 2,
    THREAD_COUNT = 1024,          /* threads that can have a name at once */
    LABEL_BYTES = 2 << 20,        /* the label table */
    SLOT_BITS = 14,               /* the low bits of a handle, which hold its slot's index */
    SLOT_COUNT = 1 << SLOT_BITS,  /* ranges that can be open at once */
    DECLARATION_BYTES = 12 << 20, /* mostly for the text of source files */
    FRAME_BYTES = 4 << 20,        /* the table of stack frames */
    LOSS_COUNT = 8,               /* counters, one for each enum profd_loss and some spare */
    MIN_RING_BYTES = 64000,       /* enough for the largest event, with all its details */
    MAX_RING_BYTES = 1 << 30,     /* the daemon refuses to map a larger ring */
};

typedef _Atomic uint64_t shared_word;

/* The bits of header.flags. */
enum header_flag {
    FLAG_RECORDING = 1, /* while it is clear, the program writes nothing to the ring */
    FLAG_RETIRED = 2,   /* the daemon is done with this memory, which must not be attached again */
};

/* The bits of header.features: additions to this version since its first release. Older daemons
 * ignore them. */
enum header_feature {
    FEATURE_FAILED_DETAIL = 1, /* a range that failed has PROFD_DETAIL_FAILED */
    FEATURE_EXIT_STATUS = 2,   /* exit() sets header.exit_status */
};

enum { EXIT_STATUS_KNOWN = 1 << 16 }; /* in header.exit_status, above the status itself */

/* Fields are grouped by who writes them and how often, and each group has its own cache line. */
struct header {
    /* Written once by the program. */
    uint64_t magic;
    uint64_t version;
    uint64_t created;       /* CLOCK_MONOTONIC, ns */
    uint64_t capacity;      /* of the ring, in records */
    uint64_t pid;           /* as the program sees it */
    uint64_t pid_namespace; /* its inode, or 0 */
    uint64_t descriptor;    /* the memfd's number, by which a restarted daemon reopens it */
    uint64_t address;       /* where the program has mapped this header */

    /* Written by the program. Ring positions count records from 0 and never wrap. */
    _Alignas(64) shared_word head;       /* the next position to reserve */
    _Alignas(64) shared_word slots_used; /* slots from this index on have never been used */
    shared_word labels_used;             /* bytes */
    shared_word description_version;     /* odd while the description is being rewritten */
    shared_word declarations_used;       /* bytes */
    shared_word frames_used;             /* bytes */
    shared_word step;                    /* the handle of the open step, or 0 */
    uint64_t features;
    shared_word exit_status; /* as waitpid() will report it, once the program knows that */
    _Alignas(64) shared_word lost[LOSS_COUNT]; /* by enum profd_loss */

    /* Written by the daemon, which keeps its progress here so that a restart can resume from it. */
    _Alignas(64) shared_word tail; /* records before this position may be overwritten */
    shared_word flags;
    shared_word rotation_boundary; /* when the last trace file ended: CLOCK_MONOTONIC, ns */
    /* Whenever a sampler reads the program's memory, it also reads the next two words there,
     * through `address`. If the nonce is not the daemon's, then the process has called exec or its
     * pid has been reused. */
    shared_word nonce;
    shared_word paused;   /* the exception: the program writes it, but seldom */
    shared_word settings; /* enum profd_setting */
    uint64_t parent_pid;  /* written once by the program, as it sees it; older ones leave 0 */
    shared_word capture; /* the steps whose kernels are wanted, or 0: see PROFD_CAPTURE_STEP_BITS */
    _Alignas(64) shared_word lost_reported[LOSS_COUNT]; /* how much of `lost` is in a trace */
};

/* Both fields are sequences of NUL-terminated strings. */
struct description {
    char command[4096];
    char environment[8192]; /* NAME=VALUE, for the few variables that describe.c lists */
};

struct thread_entry {
    _Atomic uint32_t tid; /* written last */
    char name[60];
};

/* A label is followed by its domain, category, operator type and name, as UTF-8 of the given sizes.
 * In the table, the word before it holds its call site: the frame of its first use, or 0. */
struct label {
    uint32_t color;
    uint16_t domain_size, category_size, op_size, name_size;
};
enum { MAX_LABEL_BYTES = sizeof(struct label) + 2 * PROFD_MAX_GROUP + 2 * PROFD_MAX_NAME };

/* In event.label: the table was full, so the label is the event's first detail. */
#define LABEL_INLINE UINT32_MAX

/* A stack frame is followed by its function's name and its file's path. A stack is identified by
 * the offset of its innermost frame, which is never 0. */
struct frame {
    uint16_t function_size, file_size;
    uint32_t line;
    uint32_t caller; /* the offset of the calling frame, or 0 */
};
enum {
    MAX_FUNCTION_BYTES = 256,
    MAX_FILE_BYTES = 512,
    MAX_FRAME_BYTES = sizeof(struct frame) + MAX_FUNCTION_BYTES + MAX_FILE_BYTES,
};

enum event_kind { KIND_RANGE, KIND_MARK, KIND_COUNTER };

/* Where an event is drawn. */
enum track_kind {
    TRACK_THREAD,
    TRACK_TASK,
    TRACK_OWN, /* a range that does not nest with others has a track to itself */
    TRACK_PROCESS,
    TRACK_GLOBAL,
};

struct event {
    uint64_t start; /* CLOCK_MONOTONIC, ns */
    uint64_t end;   /* for a counter, the bits of its value, a double */
    uint64_t id;    /* unique in the process, and never 0 */
    uint32_t label; /* a byte offset in the label table, or LABEL_INLINE */
    uint32_t tid;
    uint32_t task;  /* 0 outside a task */
    uint8_t kind;   /* enum event_kind */
    uint8_t track;  /* enum track_kind */
    uint16_t depth; /* how many nested ranges were open on the track when it began */
};

/* An element of the ring. A record is committed once its commit word equals its position plus one.
 * An event's details follow it in continuation records, whose commit words have the top bit set as
 * well. Those are written before the event's own record is committed. */
struct record {
    shared_word mark; /* the commit word */
    union {
        struct event event;
        char details[sizeof(struct event)];
    };
};
#define MARK_CONTINUATION (1ull << 63)

/* The daemon treats an event with more continuation records than this as corruption. */
enum { MAX_RECORDS_PER_EVENT = 512 };

/* An open range. From `commit` to the end of `event`, it has the shape of a record. */
struct slot {
    shared_word id; /* written last; 0 while the slot is free */
    /* Once the range is ending, the commit word that its record will have; until then 0. If that
     * record has been committed, the slot is stale. */
    shared_word commit;
    struct event event;
    _Atomic uint32_t details_size;
    uint32_t hidden;   /* it is not to be recorded, as when it began while the program was paused */
    char details[448]; /* as much of them as fits */
};

struct shared {
    struct header header;
    _Alignas(4096) struct description description;
    struct thread_entry threads[THREAD_COUNT];
    char labels[LABEL_BYTES];
    struct slot slots[SLOT_COUNT];
    char declarations[DECLARATION_BYTES]; /* items: see core.h */
    char frames[FRAME_BYTES];
    struct record ring[];
};

/* These hold on every compiler and machine. tests/unit/test_layout.py pins each field as well. */
_Static_assert(sizeof(struct header) == 384, "header");
_Static_assert(sizeof(struct label) == 12, "label");
_Static_assert(sizeof(struct frame) == 12, "frame");
_Static_assert(sizeof(struct record) == 48, "record");
_Static_assert(sizeof(struct slot) == 512, "slot");
_Static_assert(offsetof(struct shared, threads) == 0x4000, "threads");
_Static_assert(offsetof(struct shared, labels) == 0x14000, "labels");
_Static_assert(offsetof(struct shared, slots) == 0x214000, "slots");
_Static_assert(offsetof(struct shared, declarations) == 0xa14000, "declarations");
_Static_assert(offsetof(struct shared, frames) == 0x1614000, "frames");
_Static_assert(offsetof(struct shared, ring) == 0x1a14000, "ring");
_Static_assert(MAX_LABEL_BYTES + PROFD_MAX_DETAILS <
                   (MAX_RECORDS_PER_EVENT - 1) * sizeof(struct event),
               "the largest event must not look corrupt");

#endif
