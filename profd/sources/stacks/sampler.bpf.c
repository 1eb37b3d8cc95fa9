/* Runs in the kernel, each time that a client's thread has used one period of CPU time.
 * ebpf.py is its other half, and `make bpf` rebuilds the object beside it.
 *
 * A function's name and lines are copied out the first time that it is seen. By the time the daemon
 * looks, the code object may have been freed and its address reused, or the process may be dead.
 *
 * It includes no header, so that it builds anywhere and depends on no kernel's structures. */
typedef unsigned char u8;
typedef unsigned u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
/* The verifier checks such a function once, not once for each turn of its caller's loop. */
#define SEPARATE __attribute__((noinline))
#define MAP_NUMBER(name, value) int (*name)[value]
#define MAP_TYPE(name, type) type *name

/* The kernel's helpers, by number. */
static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static long (*const map_update)(void *map, const void *key, const void *value, u64) = (void *)2;
static u64 (*const monotonic_ns)(void) = (void *)5;
static long (*const get_stack)(void *event, void *to, u32 size, u64 flags) = (void *)67;
static long (*const read_user)(void *to, u32 size, u64 from) = (void *)112;
static long (*const ids_in_namespace)(u64 device, u64 inode, void *to, u32 size) = (void *)120;
static long (*const ring_output)(void *ring, void *data, u64 size, u64 flags) = (void *)130;
static u64 (*const ring_query)(void *ring, u64 what) = (void *)134;

enum { ARRAY = 2, PER_CPU_ARRAY = 6, LRU_HASH = 9, RING_BUFFER = 27, MAPPABLE = 1 << 10 };
enum { USER_STACK = 1 << 8, UNREAD_BYTES = 0, NO_WAKEUP = 1, FORCE_WAKEUP = 2 };

enum { TARGETS = 4096, RING_BYTES = 2 << 20, MAX_THREADS = 2048, MAX_FRAMES = 256 };
enum { MAX_NAME = 512, MAX_FILE = 1024, MAX_LINES = 24 << 10, MAX_PARTS = 10, MAX_HINT_TABLES = 8 };
enum record_kind { SAMPLE, CODE };
enum walk { WHOLE, TOO_DEEP, TORN, GOES_ON };

/* interpreter.py explains these. */
struct interpreter {
    u64 version, first_thread, thread_next, thread_pthread, pthread_tid, thread_link, thread_frame;
    u64 frame_previous, frame_code, frame_instruction;
    u64 code_type, code_bytecode, code_name, code_file, code_lines, code_first_line;
    u64 ascii_data, text_data, context, task_hints, hint_tables;
};

struct target {
    u64 lost, serial; /* a serial of 0 marks a free place */
    u64 salt;         /* a new one has every function sent again */
    u64 namespace_device, namespace_inode, nonce_address, nonce;
    struct interpreter python;
};

struct sample {
    u32 kind, serial;
    u64 time, native_address;
    u32 tid, task, walk, depth;
    struct {
        u64 code, instruction;
    } frames[MAX_FRAMES]; /* innermost first */
};

struct code {
    u32 kind, serial;
    u64 fingerprint;
    u32 first_line, name_size, name_width, file_size, file_width;
    u32 lines_offset, lines_size, lines_total; /* a long table takes several records */
    u8 name[MAX_NAME], file[MAX_FILE], lines[MAX_LINES];
};

struct scratch {
    u64 next_frame;
    struct sample sample;
    struct code code;
};

struct {
    MAP_NUMBER(type, ARRAY);
    MAP_NUMBER(map_flags, MAPPABLE);
    MAP_NUMBER(max_entries, TARGETS);
    MAP_TYPE(key, u32);
    MAP_TYPE(value, struct target);
} targets SECTION(".maps");

struct {
    MAP_NUMBER(type, PER_CPU_ARRAY);
    MAP_NUMBER(max_entries, 1);
    MAP_TYPE(key, u32);
    MAP_TYPE(value, struct scratch);
} scratches SECTION(".maps");

struct {
    MAP_NUMBER(type, LRU_HASH);
    MAP_NUMBER(max_entries, 16384);
    MAP_TYPE(key, u64);
    MAP_TYPE(value, u32);
} codes_sent SECTION(".maps");

struct {
    MAP_NUMBER(type, RING_BUFFER);
    MAP_NUMBER(max_entries, RING_BYTES);
} records SECTION(".maps");

INLINE struct scratch *own_scratch(void) {
    u32 zero = 0;
    return map_lookup(&scratches, &zero);
}

/* 0 if it cannot be read. */
INLINE u64 word_at(u64 address) {
    u64 word;
    read_user(&word, sizeof word, address);
    return word;
}

/* The barrier keeps the bound where the verifier can see it. */
INLINE u64 at_most(u64 size, u64 limit) {
    asm volatile("" : "+r"(size));
    if (size > limit) size = limit;
    asm volatile("" : "+r"(size));
    return size;
}

/* The daemon comes by itself about once a second, and is woken only if that would be too late. */
INLINE long send(void *record, u64 size) {
    u64 is_filling = ring_query(&records, UNREAD_BYTES) > RING_BYTES / 8;
    return ring_output(&records, record, size, is_filling ? FORCE_WAKEUP : NO_WAKEUP);
}

/* The contents of a str or bytes object. */
struct data {
    u64 address, size, width;
};

INLINE struct data str_data(const struct interpreter *python, u64 str) {
    struct {
        u64 length, hash;
        u32 state;
    } head;
    read_user(&head, sizeof head, str + 16);
    u64 width = head.state >> 2 & 7, is_compact = head.state >> 5 & 1;
    u64 offset = head.state >> 6 & 1 ? python->ascii_data : python->text_data;
    return (struct data){str + offset, head.length * width * is_compact, width};
}

INLINE struct data bytes_data(u64 bytes) {
    return (struct data){bytes + 32, word_at(bytes + 16), 1};
}

INLINE u64 mix(u64 hash, u64 word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15ull;
    return hash ^ hash >> 32;
}

/* Names and paths differ most at their ends. */
INLINE u64 mix_ending(u64 hash, struct data data) {
    u64 words[8] = {0}, size = at_most(data.size, sizeof words);
    read_user(words, size, data.address + data.size - size);
    for (int i = 0; i < 8; i++) hash = mix(hash, words[i]);
    return mix(hash, data.size);
}

INLINE u32 copy(u8 *to, u64 room, struct data data) {
    u64 size = at_most(data.size, room);
    return read_user(to, size, data.address) ? 0 : size;
}

/* Returns the code's fingerprint, having sent what it stands for. */
INLINE u64 introduce(struct target *target, struct code *out, u64 code) {
    const struct interpreter *python = &target->python;
    struct data name = str_data(python, word_at(code + python->code_name));
    struct data file = str_data(python, word_at(code + python->code_file));
    struct data lines = bytes_data(word_at(code + python->code_lines));
    u32 first_line = word_at(code + python->code_first_line), yes = 1;
    u64 fingerprint = mix(mix(target->salt, first_line), file.address);
    fingerprint = mix_ending(mix_ending(mix_ending(fingerprint, name), file), lines);
    if (map_lookup(&codes_sent, &fingerprint)) return fingerprint;

    out->kind = CODE;
    out->serial = target->serial;
    out->fingerprint = fingerprint;
    out->first_line = first_line;
    out->name_size = copy(out->name, MAX_NAME, name);
    out->name_width = name.width;
    out->file_size = copy(out->file, MAX_FILE, file);
    out->file_width = file.width;
    out->lines_total = at_most(lines.size, MAX_PARTS * MAX_LINES);
    for (u32 part = 0; part < MAX_PARTS; part++) {
        u32 offset = out->lines_offset = part * MAX_LINES;
        if (part && offset >= lines.size) break;
        struct data rest = {lines.address + offset, lines.size - offset, 1};
        out->lines_size = copy(out->lines, MAX_LINES, rest);
        if (send(out,
                 __builtin_offsetof(struct code, lines) + at_most(out->lines_size, MAX_LINES)) ||
            (rest.size && !out->lines_size))
            return fingerprint;
    }
    map_update(&codes_sent, &fingerprint, &yes, 0);
    return fingerprint;
}

SEPARATE int add_frame(u32 place) {
    struct target *target = map_lookup(&targets, &place);
    struct scratch *scratch = own_scratch();
    if (!target || !scratch) return TORN;
    const struct interpreter *python = &target->python;
    u64 frame = scratch->next_frame, depth = scratch->sample.depth;
    if (!frame) return WHOLE;
    if (depth >= MAX_FRAMES) return TOO_DEEP;
    if (read_user(&scratch->next_frame, 8, frame + python->frame_previous)) return TORN;

    u64 code = word_at(frame + python->frame_code) & ~3ull;
    u64 type = word_at(code + 8);
    if (type != python->code_type) return type ? GOES_ON : TORN; /* C has called Python here */
    u64 instruction = word_at(frame + python->frame_instruction);
    if (python->code_bytecode) instruction = (instruction - code - python->code_bytecode) / 2;
    u64 fingerprint = introduce(target, &scratch->code, code);
    depth = at_most(depth, MAX_FRAMES - 1);
    scratch->sample.frames[depth].code = fingerprint;
    scratch->sample.frames[depth].instruction = (u32)instruction;
    scratch->sample.depth++;
    return GOES_ON;
}

INLINE u32 running_task(const struct interpreter *python, u64 thread) {
    u64 context = python->task_hints ? word_at(thread + python->context) : 0;
    for (u64 table = 0; context && table < at_most(python->hint_tables, MAX_HINT_TABLES); table++) {
        u64 hint = word_at(python->task_hints + 8 * (table << 16 | (context >> 6 & 0xffff)));
        if (hint >> 32 == (u32)(context >> 22)) return hint;
    }
    return 0;
}

/* Returns whether `thread`, a thread state, is the one that is being sampled. */
SEPARATE int begin_at(u32 place, u64 thread) {
    struct target *target = map_lookup(&targets, &place);
    struct scratch *scratch = own_scratch();
    if (!target || !scratch) return 0;
    const struct interpreter *python = &target->python;
    u32 tid = word_at(word_at(thread + python->thread_pthread) + python->pthread_tid);
    if (tid != scratch->sample.tid) return 0;
    u64 holder = python->thread_link ? word_at(thread + python->thread_link) : thread;
    scratch->next_frame = word_at(holder + python->thread_frame);
    scratch->sample.task = running_task(python, thread);
    return scratch->next_frame != 0; /* a thread about to start borrows its parent's id */
}

INLINE enum walk walk_python(u32 place, const struct interpreter *python) {
    u64 thread = python->first_thread ? word_at(python->first_thread) : 0;
    for (int i = 0; i < MAX_THREADS && thread && !begin_at(place, thread); i++)
        thread = word_at(thread + python->thread_next);
    for (int i = 0; i < 2 * MAX_FRAMES; i++) {
        enum walk walk = add_frame(place);
        if (walk != GOES_ON) return walk;
    }
    return TOO_DEEP;
}

/* The low bits of the event's period are the target's place. Unlike a pid, that is the same in
 * every PID namespace, and unlike a cookie, new threads inherit it. */
INLINE int on_tick(void *event, u64 period) {
    u32 place = period % TARGETS;
    struct target *target = map_lookup(&targets, &place);
    struct scratch *scratch = own_scratch();
    if (!target || !scratch || !target->serial) return 0;
    if (target->nonce_address && (word_at(target->nonce_address) != target->nonce ||
                                  word_at(target->nonce_address + 8) /* paused */))
        return 0;
    u32 ids[2];
    if (ids_in_namespace(target->namespace_device, target->namespace_inode, ids, sizeof ids))
        return 0;

    struct sample *sample = &scratch->sample;
    sample->kind = SAMPLE;
    sample->serial = target->serial;
    sample->time = monotonic_ns();
    sample->tid = ids[0];
    sample->task = sample->depth = scratch->next_frame = 0;
    get_stack(event, &sample->native_address, sizeof sample->native_address, USER_STACK);
    sample->walk = walk_python(place, &target->python);
    u64 frames_size = at_most(sample->depth, MAX_FRAMES) * sizeof *sample->frames;
    if (send(sample, __builtin_offsetof(struct sample, frames) + frames_size))
        __sync_fetch_and_add(&target->lost, 1);
    return 0;
}

/* An event is the registers, then the period. The daemon loads the one for its machine. */
SECTION("perf_event") int on_x86_64(u64 *event) { return on_tick(event, event[21]); }
SECTION("perf_event") int on_aarch64(u64 *event) { return on_tick(event, event[34]); }

/* The kernel lets only programs that say so read a process's memory. */
char LICENSE[] SECTION("license") = "Dual MIT/GPL";
