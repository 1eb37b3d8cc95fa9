/* Reads another process's memory, and follows a thread's Python frames there, for memory.py.
 * _remote.pyi documents the functions. They release the GIL, since a read can block for ever. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>
#include <time.h>

enum {
    PAGE_BYTES = 4096,  /* the unit of reading; no host has smaller pages */
    MAX_REGIONS = 1023, /* in one system call: Linux's limit, less one for the nonce */
    MAX_COPIES = 3,
    MAX_PAGES = MAX_REGIONS / MAX_COPIES, /* of one stack; it has at most one for each frame */
    MAX_CHAIN = 257,                      /* frames: one more than a stack may have */
    CODE_TAG_MASK = 3, /* from 3.14 on, a frame's reference to its code may be tagged */
};

struct process {
    int pid;
    unsigned long long nonce_address, nonce;
};

/* The functions that read return 0, or an errno: EFAULT for an address that is not mapped, and
 * ESRCH if the process is no longer the client. */

static int read_some(const struct process *process, const struct iovec *regions, size_t count,
                     char *out, size_t size) {
    uint64_t nonce = ~process->nonce;
    struct iovec local[] = {{&nonce, sizeof nonce}, {out, size}}, remote[MAX_REGIONS + 1];
    remote[0] = (struct iovec){(void *)(uintptr_t)process->nonce_address, sizeof nonce};
    memcpy(remote + 1, regions, count * sizeof *regions);
    ssize_t done = process_vm_readv(process->pid, local, 2, remote, count + 1, 0);
    if (done < 0 && errno != EFAULT) return errno;
    if (nonce != process->nonce) return ESRCH;
    return (size_t)done < sizeof nonce + size ? EFAULT : 0;
}

static size_t total_size(const struct iovec *regions, size_t count) {
    size_t size = 0;
    for (size_t i = 0; i < count; i++) size += regions[i].iov_len;
    return size;
}

static int read_regions(const struct process *process, const struct iovec *regions, size_t count,
                        char *out) {
    size_t some = count < MAX_REGIONS ? count : MAX_REGIONS, size = total_size(regions, some);
    int error = read_some(process, regions, some, out, size);
    if (error || some == count) return error;
    return read_regions(process, regions + some, count - some, out + size);
}

/* Returns None for EFAULT, and otherwise raises OSError. */
static PyObject *failure(int error) {
    if (error == EFAULT) Py_RETURN_NONE;
    const char *reason = error == ESRCH ? "it has called exec, or ended" : strerror(error);
    PyObject *exception = PyObject_CallFunction(PyExc_OSError, "is", error, reason);
    if (exception) PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_XDECREF(exception);
    return NULL;
}

static PyObject *read_memory(PyObject *Py_UNUSED(module), PyObject *args) {
    struct process process;
    const char *packed;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "(iKK)y#", &process.pid, &process.nonce_address, &process.nonce,
                          &packed, &size))
        return NULL;
    const struct iovec *regions = (const void *)packed;
    size_t count = (size_t)size / sizeof *regions;
    PyObject *data = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)total_size(regions, count));
    if (!data) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int error = read_regions(&process, regions, count, PyBytes_AS_STRING(data));
    PyEval_RestoreThread(thread);
    if (!error) return data;
    Py_DECREF(data);
    return failure(error);
}

/* As in Interpreter, in interpreter.py. */
struct offsets {
    unsigned long long thread_link, thread_frame, frame_previous, frame_code, frame_instruction,
        context;
};

/* One copy of the pages that a stack is on, and the frames that were found there. */
struct copy {
    const struct process *process;
    int error; /* of the first read that failed; later words are 0 */
    size_t page_count, frame_count;
    struct iovec pages[MAX_PAGES];
    const uint64_t *words[MAX_PAGES]; /* of each page */
    size_t first_own_page;            /* from this one on, `words` are its to free */
    struct {
        uint64_t address, code, instruction;
    } frames[MAX_CHAIN]; /* innermost first */
};

/* A page that the copy lacks is read now. */
static uint64_t word_at(struct copy *copy, uint64_t address) {
    struct iovec page = {(void *)(uintptr_t)(address & ~(uint64_t)(PAGE_BYTES - 1)), PAGE_BYTES};
    size_t word = address % PAGE_BYTES / sizeof(uint64_t);
    for (size_t i = copy->page_count; !copy->error && i--;)
        if (copy->pages[i].iov_base == page.iov_base) return copy->words[i][word];
    if (!copy->error && copy->page_count == MAX_PAGES) copy->error = EFAULT;
    if (copy->error) return 0;
    uint64_t *words = malloc(PAGE_BYTES);
    if ((copy->error = words ? read_regions(copy->process, &page, 1, (char *)words) : ENOMEM)) {
        free(words);
        return 0;
    }
    copy->pages[copy->page_count] = page;
    copy->words[copy->page_count++] = words;
    return words[word];
}

static void follow_frames(struct copy *copy, const struct offsets *at, uint64_t state) {
    uint64_t holder = at->thread_link ? word_at(copy, state + at->thread_link) : state;
    uint64_t frame = word_at(copy, holder + at->thread_frame);
    for (; frame && copy->frame_count < MAX_CHAIN; copy->frame_count++) {
        copy->frames[copy->frame_count].address = frame;
        copy->frames[copy->frame_count].code =
            word_at(copy, frame + at->frame_code) & ~(uint64_t)CODE_TAG_MASK;
        copy->frames[copy->frame_count].instruction = word_at(copy, frame + at->frame_instruction);
        frame = word_at(copy, frame + at->frame_previous);
    }
}

static int64_t monotonic_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

struct walk {
    struct copy copies[1 + MAX_COPIES]; /* the first only finds the pages */
    char *pages;                        /* of the others */
    int64_t began, ended;               /* the reading of those */
    uint64_t context;
};

static int walk_stack(struct walk *walk, const struct offsets *at, uint64_t state, size_t copies) {
    struct copy *first = &walk->copies[0];
    follow_frames(first, at, state);
    if (first->error && first->error != EFAULT) return first->error;
    if (first->error) first->frame_count = 0; /* it has changed meanwhile */

    size_t count = first->page_count;
    struct iovec regions[MAX_REGIONS];
    for (size_t i = 0; i < copies * count; i++) regions[i] = first->pages[i % count];
    if (!(walk->pages = malloc(copies * count * PAGE_BYTES + 1))) return ENOMEM;
    walk->began = monotonic_ns();
    int error = read_regions(first->process, regions, copies * count, walk->pages);
    walk->ended = monotonic_ns();

    for (size_t n = 0; n < copies && !error; n++) {
        struct copy *copy = &walk->copies[n + 1];
        copy->page_count = copy->first_own_page = count;
        memcpy(copy->pages, first->pages, count * sizeof *first->pages);
        for (size_t i = 0; i < count; i++)
            copy->words[i] = (const void *)(walk->pages + (n * count + i) * PAGE_BYTES);
        follow_frames(copy, at, state);
        if (!n && at->context) walk->context = word_at(copy, state + at->context);
        error = copy->error;
    }
    return error;
}

static PyObject *result_of(const struct walk *walk, size_t copies) {
    PyObject *chains = PyList_New((Py_ssize_t)copies + 1);
    for (size_t n = 0; chains && n <= copies; n++) {
        const struct copy *copy = &walk->copies[n];
        PyObject *chain = PyBytes_FromStringAndSize(
            (const char *)copy->frames, (Py_ssize_t)(copy->frame_count * sizeof *copy->frames));
        if (chain)
            PyList_SET_ITEM(chains, (Py_ssize_t)n, chain);
        else
            Py_CLEAR(chains);
    }
    return Py_BuildValue("NKLL", chains, (unsigned long long)walk->context, (long long)walk->began,
                         (long long)walk->ended);
}

static PyObject *read_chains(PyObject *Py_UNUSED(module), PyObject *args) {
    struct process process;
    struct offsets at;
    unsigned long long state;
    unsigned copies;
    if (!PyArg_ParseTuple(args, "(iKK)(KKKKKK)KI", &process.pid, &process.nonce_address,
                          &process.nonce, &at.thread_link, &at.thread_frame, &at.frame_previous,
                          &at.frame_code, &at.frame_instruction, &at.context, &state, &copies))
        return NULL;
    if (copies > MAX_COPIES) return PyErr_Format(PyExc_ValueError, "too many copies");
    struct walk *walk = malloc(sizeof *walk); /* clearing it all would cost more than the walk */
    if (!walk) return PyErr_NoMemory();
    walk->pages = NULL;
    walk->context = 0;
    for (struct copy *copy = walk->copies; copy <= walk->copies + copies; copy++) {
        copy->process = &process;
        copy->error = 0;
        copy->page_count = copy->frame_count = copy->first_own_page = 0;
    }

    PyThreadState *thread = PyEval_SaveThread();
    int error = walk_stack(walk, &at, state, copies);
    PyEval_RestoreThread(thread);
    PyObject *result = error ? failure(error) : result_of(walk, copies);

    for (struct copy *copy = walk->copies; copy <= walk->copies + copies; copy++)
        for (size_t i = copy->first_own_page; i < copy->page_count; i++)
            free((void *)copy->words[i]);
    free(walk->pages);
    free(walk);
    return result;
}

PyMODINIT_FUNC PyInit__remote(void) {
    static PyMethodDef functions[] = {
        {"read_memory", read_memory, METH_VARARGS, NULL},
        {"read_chains", read_chains, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                                     .m_name = "profd.sources.stacks._remote", .m_size = -1,
                                     .m_methods = functions};
    return PyModule_Create(&definition);
}
