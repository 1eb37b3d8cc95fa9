/* Records ranges, steps, marks and counters. This is the hot path.
 *
 * While a range is open it occupies a slot, where the daemon can see it even if the program hangs
 * or dies. When it ends, it is written to the ring. Other events go straight to the ring. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"
#include "writer.h"

/* A slot keeps its buffer of details for the next range, unless it has grown larger than this. */
enum { MAX_REUSED_BUFFER_BYTES = 512 };

/* A track's timestamps strictly increase, so that its ranges nest unambiguously whatever their
 * order in a file. */
static uint64_t next_timestamp(profd_track *track) {
    uint64_t now = monotonic_ns();
    track->last_timestamp = now > track->last_timestamp ? now : track->last_timestamp + 1;
    return track->last_timestamp;
}

/* Returns the track's innermost open range, or 0. On the way it drops the handles of ranges that
 * were ended out of order, or from another track. */
static profd_handle innermost_range(struct session *session, profd_track *track) {
    for (struct handles *nested = &track->nested; nested->count; nested->count--)
        if (is_open(session, nested->items[nested->count - 1]))
            return nested->items[nested->count - 1];
    return 0;
}

/* The slow path for a label that is not cached. If the table is full, it goes into `out`. */
static uint32_t look_up_label(struct session *session, const profd_label *label, profd_text op,
                              struct buffer *out) {
    union packed_label packed;
    size_t size = pack_label(session, label, op, &packed);
    uint32_t offset = intern_label(session, label, &packed, size);
    if (offset == LABEL_INLINE && !details_add_label(out, &packed, size)) {
        count_loss(session, PROFD_CLIPPED);
        offset = FIRST_ENTRY_OFFSET; /* out of memory: a wrong name is better than a broken ring */
    }
    return offset;
}

/* Writes all of an event's details to `out`, which must be empty, and returns the value for its
 * `label` field. */
static inline uint32_t encode_event(struct session *session, const profd_label *label,
                                    profd_text op, profd_text details, struct buffer *out) {
    uint32_t offset = find_cached_label(session, label, op);
    if (!offset) offset = look_up_label(session, label, op, out);
    if (label->stack && !details_add_stack(out, label->stack)) count_loss(session, PROFD_CLIPPED);
    if (details.size && !details_merge(out, details)) count_loss(session, PROFD_CLIPPED);
    return offset;
}

/* Copies as much as fits into the slot, for the daemon to read while the range is open. */
static void publish_details(struct slot *slot, const struct buffer *details) {
    size_t size = details->size < sizeof slot->details ? details->size : sizeof slot->details;
    STORE(slot->details_size, 0, release);
    if (!size) return;
    memcpy(slot->details, details->data, size);
    STORE(slot->details_size, (uint32_t)size, release);
}

profd_handle profd_core_begin(profd_track *track, enum profd_placement placement,
                              const profd_label *given, profd_text details) {
    struct thread *thread = thread_for_track(track);
    if (!thread) return 0;
    struct session *session = thread->session;

    profd_handle parent = innermost_range(session, track);
    const profd_label *label = given;
    profd_label numbered;
    profd_text op = given->op;
    char name[PROFD_MAX_NAME];
    /* Number an operator before anything can fail, so that dropping it does not renumber others. */
    if (!op.size && is_operator(given)) {
        op = given->name;
        numbered = *given;
        numbered.name = name_operator(session, track, parent, op, name);
        label = &numbered;
    }
    int index = take_slot(thread);
    if (index < 0) {
        count_loss(session, PROFD_TOO_MANY_OPEN);
        return 0;
    }
    uint64_t id = take_id(thread);
    profd_handle range = id << SLOT_BITS | (uint32_t)index;
    uint16_t depth = (uint16_t)track->nested.count;
    bool nests = placement == PROFD_NESTED && handles_push(&track->nested, range, PROFD_MAX_DEPTH);

    struct open_range *open = &session->open[index];
    struct slot *slot = &session->shared->slots[index];
    open->is_operator = is_operator(given);
    slot->hidden = LOAD(paused, relaxed);
    slot->event = (struct event){
        .id = id,
        .label = encode_event(session, label, op, details, &open->details),
        .tid = thread->tid,
        .task = track->task,
        .kind = KIND_RANGE,
        .track = !nests        ? TRACK_OWN
                 : track->task ? TRACK_TASK
                               : TRACK_THREAD,
        .depth = depth,
    };
    publish_details(slot, &open->details);
    STORE(slot->commit, 0, relaxed);
    slot->event.start = next_timestamp(track);
    /* Checking the connection takes system calls, whose time should not count as the range's. */
    if (connection_check_if_due(session, slot->event.start))
        slot->event.start = next_timestamp(track);
    STORE(slot->id, id, release);
    return range;
}

void profd_core_annotate(profd_handle range, profd_text details) {
    struct session *session = existing_session();
    if (!session || !is_open(session, range)) return;
    struct buffer *kept = &session->open[handle_slot(range)].details;
    if (!details_merge(kept, details)) count_loss(session, PROFD_CLIPPED);
    publish_details(&session->shared->slots[handle_slot(range)], kept);
}

void profd_core_backdate(profd_handle range, uint64_t start) {
    struct session *session = existing_session();
    if (!session || !is_open(session, range)) return;
    struct event *event = &session->shared->slots[handle_slot(range)].event;
    if (event->track == TRACK_OWN && start < event->start) event->start = start;
}

static void reset_open_range(struct open_range *open) {
    if (open->child_counts) free(open->child_counts);
    open->child_counts = NULL;
    open->details.size = 0;
    if (open->details.capacity > MAX_REUSED_BUFFER_BYTES) {
        free(open->details.data);
        open->details = (struct buffer){0};
    }
}

static inline void end_range(profd_track *track, profd_handle range, uint64_t time) {
    struct session *session = existing_session();
    if (!session || handle_id(range) < session->first_id) return; /* 0, or from before a fork */
    if (!is_open(session, range)) {
        count_loss(session, PROFD_BAD_CALL);
        return;
    }
    struct open_range *open = &session->open[handle_slot(range)];
    struct slot *slot = &session->shared->slots[handle_slot(range)];
    struct event event = slot->event;
    if (track && innermost_range(session, track) == range) {
        event.end = next_timestamp(track);
        track->nested.count--;
    } else {
        if (!time) time = monotonic_ns();
        event.end = time > event.start ? time : event.start;
        event.track = TRACK_OWN;
    }
    if (!slot->hidden) ring_write(session, &event, &open->details, slot);
    reset_open_range(open);
    STORE(slot->id, 0, release);
    atomic_thread_fence(memory_order_release); /* it must look free before it is refilled */
    release_slot(thread_for_track(track), handle_slot(range));
    connection_check_if_due(session, event.end);
}

void profd_core_end(profd_track *track, profd_handle range) { end_range(track, range, 0); }
void profd_core_end_at(profd_handle range, uint64_t time) { end_range(NULL, range, time); }

uint64_t profd_core_busy_since(profd_track *track) {
    struct session *session = existing_session();
    return session && innermost_range(session, track) ? track->last_timestamp : 0;
}

profd_text profd_core_name_of(profd_handle range) {
    struct session *session = existing_session();
    if (!session || !is_open(session, range) || session->shared->slots[handle_slot(range)].hidden)
        return (profd_text){0};
    return open_range_name(session, handle_slot(range));
}

/* A step need not nest with the ranges around it, so it has a track of its own. */
void profd_core_step_with(profd_track *track, profd_text details) {
    struct session *session = ensure_session();
    if (!session) return;
    char data[40];
    struct writer out = {.data = data, .capacity = sizeof data};
    size_t start = begin_arg(&out, PROFD_TEXT("step"));
    put_unsigned(&out, ADD(session->step_count, 1));
    end_item(&out, start, PROFD_DETAIL_ARG);
    profd_label label = {
        .name = PROFD_TEXT("step"), .category = PROFD_TEXT("step"), .color = PROFD_NO_COLOR};

    restart_operator_counts(session, track);
    /* Begin the next step before ending this one, so that the daemon always sees one open. */
    uint64_t boundary = next_timestamp(track);
    profd_handle next = profd_core_begin(track, PROFD_OWN_TRACK, &label, written(&out));
    if (details.size) profd_core_annotate(next, details);
    profd_core_end_at(atomic_exchange(&session->shared->header.step, next), boundary);
}

void profd_core_step(profd_track *track) { profd_core_step_with(track, PROFD_NO_TEXT); }

void profd_core_end_step(bool keep) {
    struct session *session = existing_session();
    profd_handle step = session ? atomic_exchange(&session->shared->header.step, 0) : 0;
    if (step && !keep) session->shared->slots[handle_slot(step)].hidden = true;
    profd_core_end(NULL, step);
}

uint64_t profd_core_step_count(void) {
    struct session *session = existing_session();
    return session ? LOAD(session->step_count, relaxed) : 0;
}

/* Writes an event that needs no slot. If its tid is 0, it gets this thread's, and the time now. */
static void write_finished_event(struct event event, const profd_label *label, profd_text details) {
    struct thread *thread = recording_thread();
    if (!thread || LOAD(paused, relaxed)) return;
    struct buffer buffer = {0};
    event.id = take_id(thread);
    event.label = encode_event(thread->session, label, PROFD_NO_TEXT, details, &buffer);
    if (!event.tid) {
        event.tid = thread->tid;
        event.start = next_timestamp(&thread->track);
    }
    ring_write(thread->session, &event, &buffer, NULL);
    free(buffer.data);
    connection_check_if_due(thread->session, event.start);
}

void profd_core_record(profd_span span, const profd_label *label, profd_text details) {
    struct event event = {.start = span.start,
                          .end = span.end,
                          .tid = span.tid,
                          .kind = KIND_RANGE,
                          .depth = span.depth};
    event.track =
        span.placement == PROFD_NESTED && span.depth < PROFD_MAX_DEPTH ? TRACK_THREAD : TRACK_OWN;
    if (span.start <= span.end)
        write_finished_event(event, label, details);
    else
        profd_core_count_loss(PROFD_BAD_CALL);
}

void profd_core_mark(enum profd_scope scope, const profd_label *label, profd_text details) {
    static const uint8_t TRACKS[] = {
        [PROFD_THREAD] = TRACK_THREAD,
        [PROFD_PROCESS] = TRACK_PROCESS,
        [PROFD_GLOBAL] = TRACK_GLOBAL,
    };
    write_finished_event((struct event){.kind = KIND_MARK, .track = TRACKS[scope]}, label, details);
}

void profd_core_counter(const profd_label *label, double value) {
    struct event event = {.kind = KIND_COUNTER, .track = TRACK_PROCESS};
    memcpy(&event.end, &value, sizeof value);
    if (isfinite(value))
        write_finished_event(event, label, PROFD_NO_TEXT);
    else
        profd_core_count_loss(PROFD_BAD_CALL);
}
