/* The C half of profd/integrations/event_loop, which samples what tasks with open ranges await.
 * _native.pyi documents its functions. */
#include "native.h"

#include "writer.h"

enum { MAX_TASKS = 16 }; /* that are looked at in one round */
/* A task that stays in one place is marked again after this, so that every trace file has it. */
static const uint64_t REPEAT_NS = 10000000000;

/* A task that has just begun or ended a range was running then, so that counts as a look. */
static uint64_t last_seen(const struct task *task) {
    uint64_t busy_since = profd_core_busy_since(task->track);
    return busy_since && task->looked_at > busy_since ? task->looked_at : busy_since;
}

static PyObject *tasks_to_look_at(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    struct choice {
        uint64_t seen;
        PyObject *reference;
    } chosen[MAX_TASKS + 1]; /* by `seen`; the extra place is for the one that drops out */
    int count = 0;
    uint64_t thread = PyThreadState_Get()->id;
    /* Making the list may start a collection, which frees tasks. So it comes first. */
    PyObject *list = PyList_New(0), *capsule;
    for (Py_ssize_t position = 0; list && PyDict_Next(tasks, &position, NULL, &capsule);) {
        struct task *task = PyCapsule_GetPointer(capsule, NULL);
        uint64_t seen = task->thread == thread ? last_seen(task) : 0;
        if (!seen) continue;
        int place = count;
        for (; place && chosen[place - 1].seen > seen; place--) chosen[place] = chosen[place - 1];
        chosen[place] = (struct choice){seen, task->reference};
        if (count < MAX_TASKS) count++;
    }
    for (int i = 0; list && i < count; i++)
        if (PyList_Append(list, chosen[i].reference) < 0) Py_CLEAR(list);
    return list;
}

static PyObject *mark_await(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object, *frames;
    unsigned long long now;
    if (!PyArg_ParseTuple(args, "OO!K", &object, &PyList_Type, &frames, &now)) return NULL;
    PyObject *key = PyLong_FromVoidPtr(object);
    if (!key) return NULL;
    PyObject *capsule = PyDict_GetItem(tasks, key);
    Py_DECREF(key);
    if (!capsule) Py_RETURN_NONE;

    struct task *task = PyCapsule_GetPointer(capsule, NULL);
    profd_stack stack = stack_of_frames(frames);
    bool is_known = stack == task->marked_stack && now < task->marked_at + REPEAT_NS &&
                    task->marked_at > profd_core_busy_since(task->track);
    task->looked_at = now;
    if (!stack || is_known) Py_RETURN_NONE;
    task->marked_stack = stack;
    task->marked_at = now;

    char data[40];
    struct writer out = {.data = data, .capacity = sizeof data};
    size_t start = begin_arg(&out, PROFD_TEXT("task"));
    put_unsigned(&out, profd_core_task_of(task->track));
    end_item(&out, start, PROFD_DETAIL_ARG);
    /* This is AWAITING in profd/evidence.py. */
    profd_label label = {.name = PROFD_TEXT("awaiting"),
                         .category = PROFD_TEXT("event loop"),
                         .color = PROFD_NO_COLOR,
                         .stack = stack};
    profd_core_mark(PROFD_THREAD, &label, written(&out));
    Py_RETURN_NONE;
}

/* An event loop enters and leaves a context for each callback, and both raise this version. */
static PyObject *callback_count(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromUnsignedLongLong(PyThreadState_Get()->context_ver / 2);
}

static PyMethodDef functions[] = {
    {"tasks_to_look_at", tasks_to_look_at, METH_NOARGS, NULL},
    {"mark_await", mark_await, METH_VARARGS, NULL},
    {"callback_count", callback_count, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

int awaits_init(PyObject *module) { return PyModule_AddFunctions(module, functions); }
