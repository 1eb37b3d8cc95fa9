/* Finds the caller's track: its asyncio task's, or else its thread's. It also publishes the names
 * of threads, and the task hints that task_hints.h describes.
 *
 * It imports nothing and runs no Python code, since a signal handler could raise in such code. */
#include "native.h"

#include <pthread.h>

#include "task_hints.h"

/* The thread's last track. Every switch between tasks enters a contextvars context, which raises
 * the thread state's context_ver. So this is valid until that changes or a track is freed. */
static _Thread_local struct {
    uint64_t thread_state, context_version, tracks_freed;
    profd_track *track;
} cache;
static uint64_t tracks_freed;

/* A thread publishes its name once, and once more in a forked child. */
static _Thread_local uint64_t named_in_generation;
static uint64_t fork_generation = 1;

static PyObject *asyncio_name, *get_running_loop, *current_task;

PyObject *tasks;
bool has_seen_task;

/* Its pages cost nothing until they are used. */
static uint64_t task_hints[HINT_TABLES][HINTS_PER_TABLE];

/* Puts the context's hint in the first table. Each hint that is displaced moves down one table,
 * until one overwrites an empty place or this context's old hint, or drops off the end. */
static void store_task_hint(PyObject *context, uint32_t task) {
    if (!context) return;
    uintptr_t address = (uintptr_t)context;
    size_t index = (address >> HINT_INDEX_SHIFT) % HINTS_PER_TABLE;
    uint32_t tag = (uint32_t)(address >> HINT_TAG_SHIFT);
    uint64_t hint = (uint64_t)tag << HINT_TASK_BITS | task;
    for (size_t table = 0; table < HINT_TABLES; table++) {
        uint64_t displaced = task_hints[table][index];
        task_hints[table][index] = hint;
        if (!displaced || displaced >> HINT_TASK_BITS == tag) break;
        hint = displaced;
    }
}

PyObject *describe_task_hints(void) {
    return Py_BuildValue("{snsKsn}", "context", (Py_ssize_t)offsetof(PyThreadState, context),
                         "task_hints", (unsigned long long)(uintptr_t)task_hints, "hint_tables",
                         (Py_ssize_t)HINT_TABLES);
}

static void count_fork(void) { fork_generation++; }

int tracks_init(void) {
    pthread_atfork(NULL, NULL, count_fork);
    asyncio_name = PyUnicode_InternFromString("_asyncio");
    tasks = PyDict_New();
    return asyncio_name && tasks ? 0 : -1;
}

/* Looks up asyncio's functions, if the program has imported it. Before 3.12, current_task is
 * written in Python, so this reads the dict behind it instead. */
static bool find_asyncio(void) {
    if (current_task) return true;
    PyObject *asyncio = Py_XNewRef(PyDict_GetItem(PyImport_GetModuleDict(), asyncio_name));
    if (!asyncio) return false;
    Py_XSETREF(get_running_loop, PyObject_GetAttrString(asyncio, "_get_running_loop"));
#if PY_VERSION_HEX >= 0x030c0000
    if (get_running_loop) current_task = PyObject_GetAttrString(asyncio, "current_task");
#else
    PyObject *running = get_running_loop ? PyObject_GetAttrString(asyncio, "_current_tasks") : NULL;
    if (running) current_task = PyObject_GetAttrString(running, "get");
    Py_XDECREF(running);
#endif
    Py_DECREF(asyncio);
    return current_task;
}

/* The destructor of a task's capsule. */
static void free_task(PyObject *capsule) {
    struct task *task = PyCapsule_GetPointer(capsule, NULL);
    tracks_freed++;
    if (task->track) profd_core_free_task_track(task->track);
    Py_XDECREF(task->reference);
    PyMem_Free(task);
}

static PyObject *forget_task(PyObject *key, PyObject *Py_UNUSED(reference)) {
    if (PyDict_DelItem(tasks, key) < 0) PyErr_Clear();
    Py_RETURN_NONE;
}

/* When the task is collected, the callback of its weak reference removes its capsule from `tasks`,
 * which frees the track. */
static struct task *add_task(PyObject *object, PyObject *key) {
    static PyMethodDef forget = {"forget_task", forget_task, METH_O, NULL};
    struct task *task = PyMem_Calloc(1, sizeof *task);
    PyObject *capsule = task ? PyCapsule_New(task, NULL, free_task) : NULL;
    if (!capsule) {
        PyMem_Free(task);
        return NULL;
    }
    PyObject *callback = PyCFunction_New(&forget, key);
    task->reference = callback ? PyWeakref_NewRef(object, callback) : NULL;
    task->track = task->reference ? profd_core_new_task_track() : NULL;
    task->thread = PyThreadState_Get()->id;
    if (!task->track || PyDict_SetItem(tasks, key, capsule) < 0) task = NULL;
    Py_DECREF(capsule);
    Py_XDECREF(callback);
    has_seen_task = true;
    return task;
}

static profd_track *task_track(PyObject *object) {
    PyObject *key = PyLong_FromVoidPtr(object);
    if (!key) return NULL;
    PyObject *capsule = PyDict_GetItem(tasks, key);
    struct task *task = capsule ? PyCapsule_GetPointer(capsule, NULL) : add_task(object, key);
    Py_DECREF(key);
    return task ? task->track : NULL;
}

/* Returns NULL inside an event loop that is not running a task. The caller then uses the thread's
 * track, but must not cache it, since a task may start at any moment. */
static profd_track *find_track(void) {
    PyObject *loop = find_asyncio() ? PyObject_CallNoArgs(get_running_loop) : NULL;
    if (!loop || loop == Py_None) {
        Py_XDECREF(loop);
        return profd_core_thread_track();
    }
    PyObject *task = PyObject_CallOneArg(current_task, loop);
    profd_track *track = task && task != Py_None ? task_track(task) : NULL;
    Py_XDECREF(task);
    Py_DECREF(loop);
    return track;
}

profd_track *current_track(void) {
    PyThreadState *state = PyThreadState_Get();
    if (cache.track && cache.thread_state == state->id &&
        cache.context_version == state->context_ver && cache.tracks_freed == tracks_freed)
        return cache.track;
    profd_track *track = find_track();
    PyErr_Clear();
    store_task_hint(state->context, track ? profd_core_task_of(track) : 0);
    cache.track = track;
    cache.thread_state = state->id;
    cache.context_version = state->context_ver;
    cache.tracks_freed = tracks_freed;
    return track ? track : profd_core_thread_track();
}

/* It avoids threading.current_thread(), which registers threads that Python did not start. */
static PyObject *python_thread_name(void) {
    PyObject *threading = PyDict_GetItemString(PyImport_GetModuleDict(), "threading");
    if (!threading) return NULL;
    PyObject *active = PyObject_GetAttrString(threading, "_active");
    PyObject *thread =
        active ? PyObject_CallMethod(active, "get", "k", PyThread_get_thread_ident()) : NULL;
    PyObject *name = thread ? PyObject_GetAttrString(thread, "_name") : NULL;
    Py_XDECREF(thread);
    Py_XDECREF(active);
    return name;
}

void publish_thread_name(void) {
    if (named_in_generation == fork_generation) return;
    named_in_generation = fork_generation;
    PyObject *name = python_thread_name();
    PyObject *text = name && PyUnicode_Check(name) ? to_text(name) : NULL;
    if (text) profd_core_name_thread(str_text(text));
    Py_XDECREF(text);
    Py_XDECREF(name);
    PyErr_Clear();
}
