/* Records the Python stack of a thread that crashes, and then lets the signal take its course.
 *
 * The handler takes no lock and allocates nothing. It follows the offsets that interpreter.py has
 * found, which keeps this file to the stable ABI. The process is broken by then, so a second fault
 * only ends the walk. */
#include "fatal_signals.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "core.h"

/* Outside the limited API, but the same in every version. faulthandler calls it from its handler.
 */
PyAPI_FUNC(int) PyCode_Addr2Line(void *code, int byte_offset);

/* An older libprofd, from another installation, may be the one that the process has loaded. */
#pragma weak profd_core_fatal_signal

enum {
    MAX_FRAMES = 256,             /* the innermost are kept */
    MAX_TEXT_BYTES = 256,         /* of a function's name or a file's path */
    CODE_TAG_MASK = 3,            /* from 3.14 on, a frame's reference to its code may be tagged */
    SIGNAL_STACK_BYTES = 1 << 20, /* the program's own handlers may run on it too */
    MAX_WAIT_MS = 100,            /* for another thread that crashed first to finish its record */
};

static const int FATAL_SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};
static struct sigaction previous[NSIG];

/* profd/sources/stacks/interpreter.py explains these. */
static struct {
    Py_ssize_t thread_link, thread_frame;
    Py_ssize_t frame_previous, frame_code, frame_instruction;
    Py_ssize_t code_type, code_bytecode, code_name, code_file;
} offsets;

static _Atomic pthread_t recording_thread; /* the first to crash */
static atomic_bool is_recorded;
static sigjmp_buf end_of_walk;
static volatile sig_atomic_t is_walking;
static char details[PROFD_MAX_DETAILS];
static volatile size_t details_size;

static char *pointer_at(const char *base, Py_ssize_t offset) {
    return *(char *const *)(base + offset);
}

/* Writes a str as UTF-8 and a NUL. PyUnicode_AsUTF8 would allocate for one that is not ASCII. */
static char *append_str(char *out, PyObject *str) {
    static const unsigned char LEAD_BYTES[] = {0, 0xc0, 0xe0, 0xf0};
    const char *limit = out + MAX_TEXT_BYTES;
    Py_ssize_t length = PyUnicode_Check(str) ? PyUnicode_GetLength(str) : 0;
    for (Py_ssize_t index = 0; index < length && out + 4 < limit; index++) {
        Py_UCS4 character = PyUnicode_ReadChar(str, index);
        int more = (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
        *out++ = (char)(LEAD_BYTES[more] | character >> 6 * more);
        while (more--) *out++ = (char)(0x80 | (character >> 6 * more & 0x3f));
    }
    *out++ = '\0';
    return out;
}

static void append_frame(const char *frame, char *code) {
    int byte_offset =
        offsets.code_bytecode
            ? (int)(pointer_at(frame, offsets.frame_instruction) - (code + offsets.code_bytecode))
            : 2 * *(const int *)(frame + offsets.frame_instruction);
    int line = PyCode_Addr2Line(code, byte_offset);
    uint32_t head[2] = {0, line > 0 ? (uint32_t)line : 0}; /* the item's header, and the line */
    char *item = details + details_size;
    char *end = append_str(item + sizeof head, (PyObject *)pointer_at(code, offsets.code_name));
    end = append_str(end, (PyObject *)pointer_at(code, offsets.code_file));
    head[0] = profd_item_header(PROFD_DETAIL_FRAME, (size_t)(end - item) - sizeof head[0]);
    memcpy(item, head, sizeof head);
    details_size = (size_t)(end - details);
}

static void append_stack(void) {
    const char *state = (const char *)PyGILState_GetThisThreadState();
    if (!state || !Py_IsInitialized()) return;
    const char *holder = offsets.thread_link ? pointer_at(state, offsets.thread_link) : state;
    const char *frame = pointer_at(holder, offsets.thread_frame);
    for (int count = 0; frame && count < MAX_FRAMES; count++) {
        if (details_size + 2 * sizeof(uint32_t) + 2 * MAX_TEXT_BYTES > sizeof details) break;
        char *code = (char *)((uintptr_t)pointer_at(frame, offsets.frame_code) & ~CODE_TAG_MASK);
        if (code && (Py_ssize_t)Py_TYPE((PyObject *)code) == offsets.code_type)
            append_frame(frame, code);
        frame = pointer_at(frame, offsets.frame_previous);
    }
}

static void append_signal_arg(int number) {
    char arg[] = "\"signal\"\0 0"; /* its name, a NUL and two digits */
    size_t size = sizeof arg - 1;
    if (number >= 10) arg[size - 2] = (char)('0' + number / 10);
    arg[size - 1] = (char)('0' + number % 10);
    uint32_t header = profd_item_header(PROFD_DETAIL_ARG, size);
    memcpy(mempcpy(details, &header, sizeof header), arg, size);
    details_size = sizeof header + size;
}

static void record_once(int number) {
    pthread_t first = 0;
    if (atomic_compare_exchange_strong(&recording_thread, &first, pthread_self())) {
        append_signal_arg(number);
        if (!sigsetjmp(end_of_walk, true)) {
            is_walking = true;
            append_stack();
        }
        is_walking = false;
        profd_core_fatal_signal(number, (profd_text){details, details_size});
        is_recorded = true;
    } else if (first == pthread_self()) {
        if (is_walking) siglongjmp(end_of_walk, 1);
    } else {
        for (int waited = 0; !is_recorded && waited < MAX_WAIT_MS; waited++)
            nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    }
}

static void on_fatal_signal(int number, siginfo_t *info, void *Py_UNUSED(context)) {
    int saved_errno = errno;
    record_once(number);
    sigaction(number, &previous[number], NULL);
    /* A faulting instruction runs again on return, so the kernel's log and the core file are just
     * what they would have been. Any other signal must be sent again. */
    bool will_repeat = info && info->si_code > 0 && number != SIGABRT &&
                       !(number == SIGBUS && info->si_code == BUS_MCEERR_AO);
    if (!will_repeat) raise(number);
    errno = saved_errno;
}

static bool is_in_python(void (*handler)(int)) {
    Dl_info its, pythons;
    return dladdr(handler, &its) && dladdr(Py_IsInitialized, &pythons) &&
           its.dli_fbase == pythons.dli_fbase;
}

/* Without a stack of its own, the handler could not run after a stack overflow. */
static void ensure_signal_stack(void) {
    stack_t stack;
    if (sigaltstack(NULL, &stack) || !(stack.ss_flags & SS_DISABLE)) return;
    stack = (stack_t){.ss_size = SIGNAL_STACK_BYTES};
    stack.ss_sp = mmap(NULL, stack.ss_size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (stack.ss_sp != MAP_FAILED) sigaltstack(&stack, NULL);
}

static const struct sigaction OURS = {.sa_sigaction = on_fatal_signal,
                                      .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
static bool is_installed;

PyObject *catch_fatal_signals(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long faulthandlers_signals;
    if (!PyArg_ParseTuple(args, "(nnnnnnnnn)k", &offsets.thread_link, &offsets.thread_frame,
                          &offsets.frame_previous, &offsets.frame_code, &offsets.frame_instruction,
                          &offsets.code_type, &offsets.code_bytecode, &offsets.code_name,
                          &offsets.code_file, &faulthandlers_signals))
        return NULL;
    if (is_installed || !profd_core_fatal_signal) return Py_NewRef(Py_None);
    is_installed = true;
    ensure_signal_stack();
    for (size_t index = 0; index < sizeof FATAL_SIGNALS / sizeof *FATAL_SIGNALS; index++) {
        int number = FATAL_SIGNALS[index];
        if (sigaction(number, NULL, &previous[number])) continue;
        /* Any other handler may recover from the signal, as a JVM's does, and is left in charge. */
        void (*handler)(int) = previous[number].sa_handler;
        if (handler == SIG_DFL || (faulthandlers_signals >> number & 1 && is_in_python(handler)))
            sigaction(number, &OURS, NULL);
    }
    return Py_NewRef(Py_None);
}

PyObject *precede_fatal_handlers(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    static const int REPLACED[] = {SIGSEGV, SIGBUS, SIGFPE};
    for (size_t index = 0; is_installed && index < sizeof REPLACED / sizeof *REPLACED; index++) {
        struct sigaction theirs;
        int number = REPLACED[index];
        if (sigaction(number, &OURS, &theirs) == 0 && theirs.sa_sigaction != on_fatal_signal)
            previous[number] = theirs;
    }
    return Py_NewRef(Py_None);
}
