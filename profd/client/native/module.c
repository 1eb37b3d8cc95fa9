/* The extension module profd.client._native, and its recording calls other than profd.range. */
#include "native.h"

#include <math.h>

/* Declares a function that takes METH_FASTCALL arguments with keywords. */
#define RECORDING_CALL(name)                                                                       \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,    \
                          PyObject *keywords)
/* Declares one that accepts any arguments and ignores them, since it is natural to write
 * `pop_range(domain)`, as with the nvtx package. */
#define PLAIN_CALL(name)                                                                           \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *Py_UNUSED(args),           \
                          Py_ssize_t Py_UNUSED(count), PyObject *Py_UNUSED(keywords))

PyObject *describe_value, *decorate, *color_names;
static PyObject *is_the_programs_own;

int suppress_error(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    PyObject *verdict = PyObject_CallOneArg(is_the_programs_own, error);
    Py_XDECREF(verdict); /* it is True or False, which are never freed */
    if (verdict == Py_True) {
        PyErr_Restore(type, error, traceback);
        return -1;
    }
    Py_DECREF(type);
    Py_DECREF(error);
    Py_XDECREF(traceback);
    /* Near the recursion limit, the check itself may fail. */
    if (!verdict && PyErr_ExceptionMatches(PyExc_RecursionError)) PyErr_Clear();
    if (PyErr_Occurred()) return -1;
    profd_core_count_loss(PROFD_BAD_CALL);
    return 0;
}

/* Parses a call's arguments, and does the set-up that must precede an event. */
static int parse_spec(PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                      struct spec *spec) {
    arguments given = {0};
    parse_arguments(args, count, keywords, given);
    publish_thread_name();
    return mirror && load_mirror() < 0 ? -1 : spec_init(spec, given);
}

RECORDING_CALL(op) {
    arguments given = {0};
    parse_arguments(args, count, keywords, given);
    return new_operator(given);
}

RECORDING_CALL(push_range) {
    struct spec spec;
    if (parse_spec(args, count, keywords, &spec) < 0) return NULL;
    profd_label label = spec_label(&spec);
    profd_track *track = current_track();
    profd_handle range = profd_core_push(track, NULL, &label, bytes_text(spec.details)).range;
    bool failed = announce_begin(range, &spec, track) < 0;
    spec_clear(&spec);
    return none_unless(failed);
}

PLAIN_CALL(pop_range) {
    profd_pushed popped = profd_core_pop(current_track(), NULL, PROFD_NO_TEXT);
    if (popped.level < 0) profd_core_count_loss(PROFD_BAD_CALL);
    return none_unless(announce_end(popped.range) < 0);
}

RECORDING_CALL(start_range) {
    struct spec spec;
    if (parse_spec(args, count, keywords, &spec) < 0) return NULL;
    profd_label label = spec_label(&spec);
    profd_handle range =
        profd_core_begin(current_track(), PROFD_OWN_TRACK, &label, bytes_text(spec.details));
    bool failed = announce_begin(range, &spec, NULL) < 0;
    spec_clear(&spec);
    if (failed) profd_core_end(NULL, range);
    return failed ? NULL : PyLong_FromUnsignedLongLong(range);
}

static PyObject *end_range(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
                           PyObject *keywords) {
    if (!(count || keywords) || !PyLong_Check(args[0])) {
        profd_core_count_loss(PROFD_BAD_CALL);
        Py_RETURN_NONE;
    }
    profd_handle range = PyLong_AsUnsignedLongLongMask(args[0]);
    profd_core_end(NULL, range);
    return none_unless(announce_end(range) < 0);
}

static PyObject *record_mark(enum profd_scope scope, PyObject *const *args, Py_ssize_t count,
                             PyObject *keywords) {
    struct spec spec;
    if (parse_spec(args, count, keywords, &spec) < 0) return NULL;
    profd_label label = spec_label(&spec);
    profd_core_mark(scope, &label, bytes_text(spec.details));
    bool failed = mirror && mirror_mark(&spec) < 0;
    spec_clear(&spec);
    return none_unless(failed);
}

RECORDING_CALL(mark) { return record_mark(PROFD_THREAD, args, count, keywords); }

static enum profd_scope scope_named(PyObject *name) {
    static const struct {
        const char *name;
        enum profd_scope scope;
    } SCOPES[] = {
        {"thread", PROFD_THREAD},
        {"process", PROFD_PROCESS},
        {"global", PROFD_GLOBAL},
        /* MXNet also has these, which are drawn on the thread. */
        {"task", PROFD_THREAD},
        {"marker", PROFD_THREAD},
    };
    for (size_t i = 0; PyUnicode_Check(name) && i < Py_ARRAY_LENGTH(SCOPES); i++)
        if (!PyUnicode_CompareWithASCIIString(name, SCOPES[i].name)) return SCOPES[i].scope;
    profd_core_count_loss(PROFD_BAD_CALL);
    return PROFD_PROCESS;
}

RECORDING_CALL(mark_in_scope) {
    return count ? record_mark(scope_named(args[0]), args + 1, count - 1, keywords)
                 : Py_NewRef(Py_None);
}

RECORDING_CALL(counter) {
    if (!profd_core_enabled()) Py_RETURN_NONE;
    arguments given = {0};
    parse_arguments(args, count, keywords, given);
    double value = given[VALUE] ? PyFloat_AsDouble(given[VALUE]) : Py_NAN;
    if (PyErr_Occurred()) return none_unless(suppress_error() < 0);
    given[VALUE] = NULL;
    struct spec spec;
    if (spec_init(&spec, given) < 0) return NULL;
    profd_label label = spec_label(&spec);
    profd_core_counter(&label, value);
    spec_clear(&spec);
    Py_RETURN_NONE;
}

/* Whether it is one of WORK_ARGS in profd/evidence.py. */
static bool is_work_keyword(PyObject *keyword) {
    static const char *const NAMES[] = {"samples", "tokens", "flops"};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(NAMES); i++)
        if (!PyUnicode_CompareWithASCIIString(keyword, NAMES[i])) return true;
    return false;
}

static bool is_number(PyObject *value) {
    return PyFloat_Check(value) || (PyLong_Check(value) && !PyBool_Check(value));
}

/* Returns an amount of work as an int or a float, or NULL with an exception if it is none. */
static PyObject *to_amount(PyObject *value) {
    /* This turns a NumPy scalar into a number, and a tensor into text without reading it. */
    PyObject *number =
        is_number(value) ? Py_NewRef(value) : PyObject_CallOneArg(describe_value, value);
    if (!number) return NULL;
    double amount = !is_number(number)     ? Py_NAN
                    : PyLong_Check(number) ? PyLong_AsDouble(number)
                                           : PyFloat_AS_DOUBLE(number);
    if (!isfinite(amount) || amount < 0) {
        Py_DECREF(number);
        return PyErr_Format(PyExc_ValueError, "not an amount of work");
    }
    /* A count of FLOPs can pass 64 bits, and such an integer would be written as text. */
    if (amount >= 0x1p63) Py_SETREF(number, PyFloat_FromDouble(amount));
    return number;
}

/* Encodes the keywords of step() that tell its work. An unusable value is left out and counted. */
static PyObject *encode_work(PyObject *const *values, PyObject *keywords) {
    PyObject *work = PyDict_New();
    for (Py_ssize_t i = 0; work && i < PyTuple_GET_SIZE(keywords); i++) {
        PyObject *keyword = PyTuple_GET_ITEM(keywords, i);
        if (values[i] == Py_None || !is_work_keyword(keyword)) continue;
        PyObject *amount = to_amount(values[i]);
        if ((!amount || PyDict_SetItem(work, keyword, amount) < 0) && suppress_error() < 0)
            Py_CLEAR(work);
        Py_XDECREF(amount);
    }
    PyObject *details = work ? encode_details(work, NULL, NULL) : NULL;
    Py_XDECREF(work);
    return details;
}

/* It ignores any other arguments, since it is natural to write `step(i)`. */
RECORDING_CALL(step) {
    PyObject *work = keywords ? encode_work(args + count, keywords) : NULL;
    if (keywords && !work) return NULL;
    publish_thread_name();
    profd_core_step_with(current_track(), bytes_text(work));
    Py_XDECREF(work);
    return none_unless(notify_step() < 0);
}

PLAIN_CALL(pause_process) {
    profd_core_pause(true);
    Py_RETURN_NONE;
}

PLAIN_CALL(resume_process) {
    profd_core_pause(false);
    Py_RETURN_NONE;
}

PLAIN_CALL(task_hints) { return describe_task_hints(); }

PLAIN_CALL(hand_over) {
    profd_core_reconnect();
    Py_RETURN_NONE;
}

static PyObject *set_mirror(PyObject *Py_UNUSED(module), PyObject *given) {
    if (profd_core_enabled()) Py_XSETREF(mirror, Py_NewRef(given));
    Py_RETURN_NONE;
}

#define WITH_KEYWORDS (METH_FASTCALL | METH_KEYWORDS)

static PyMethodDef functions[] = {
    {"op", METHOD(op), WITH_KEYWORDS, "A range for an operator, which gets a unique name."},
    {"push_range", METHOD(push_range), WITH_KEYWORDS, "Begin a range in this thread or task."},
    {"pop_range", METHOD(pop_range), WITH_KEYWORDS, "End the range that was pushed last."},
    {"start_range", METHOD(start_range), WITH_KEYWORDS, "Begin a range that may overlap others."},
    {"end_range", METHOD(end_range), WITH_KEYWORDS, "End a range from start_range, on any thread."},
    {"mark", METHOD(mark), WITH_KEYWORDS, "Record an instant."},
    {"mark_in_scope", METHOD(mark_in_scope), WITH_KEYWORDS,
     "Like mark, with a scope as the first argument."},
    {"set_mirror", set_mirror, METH_O, "Forward all ranges and marks to a mirror.Mirror."},
    {"counter", METHOD(counter), WITH_KEYWORDS, "Record the value of a counter."},
    {"step", METHOD(step), WITH_KEYWORDS,
     "End one step and begin the next, whose work may be given as samples, tokens and flops."},
    {"pause", METHOD(pause_process), WITH_KEYWORDS,
     "Stop recording the events that this process begins from now on."},
    {"resume", METHOD(resume_process), WITH_KEYWORDS, "Undo pause()."},
    {"task_hints", METHOD(task_hints), WITH_KEYWORDS,
     "Return what a sampler needs to find a thread's running task."},
    {"hand_over", METHOD(hand_over), WITH_KEYWORDS,
     "Try to connect to the daemon now, if anything has been recorded."},
    {NULL, NULL, 0, NULL},
};

static PyObject *import_from(const char *module_name, const char *name) {
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return value;
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "profd.client._native",
                                     .m_size = -1, .m_methods = functions};
    if (arguments_init() < 0 || callers_init() < 0 || tracks_init() < 0 || awaitable_init() < 0 ||
        range_init() < 0 || !(describe_value = import_from("profd.client.values", "describe")) ||
        !(is_the_programs_own = import_from("profd.client.values", "is_the_programs_own")) ||
        !(color_names = import_from("profd.colors", "NAMED")) ||
        !(decorate = import_from("profd.client.decorators", "decorate")))
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &RangeType) < 0 || integrations_init(module) < 0))
        Py_CLEAR(module);
    return module;
}
