/* Tells mirror.py of each range while another profiler is attached. Otherwise it costs a test. */
#include "native.h"

PyObject *mirror;

static int outcome(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : forgive_error();
}

static PyObject *or_none(PyObject *object) { return object ? object : Py_None; }

static long color_of(const struct spec *spec) {
    return spec->color == PROFD_NO_COLOR ? -1 : (long)spec->color;
}

int mirror_begin(profd_handle range, const struct spec *spec, bool is_on_thread) {
    profd_text name = profd_core_name_of(range);
    if (!name.data) return 0;
    return outcome(PyObject_CallMethod(mirror, "begin", "Ks#OOOlO", (unsigned long long)range,
                                       name.data, (Py_ssize_t)name.size, or_none(spec->name),
                                       or_none(spec->domain), or_none(spec->category),
                                       color_of(spec), is_on_thread ? Py_True : Py_False));
}

int mirror_end(profd_handle range) {
    return outcome(PyObject_CallMethod(mirror, "end", "K", (unsigned long long)range));
}

int mirror_mark(const struct spec *spec) {
    if (profd_core_is_paused()) return 0;
    return outcome(PyObject_CallMethod(mirror, "mark", "OOOl", or_none(spec->name),
                                       or_none(spec->domain), or_none(spec->category),
                                       color_of(spec)));
}

int mirror_step(void) {
    return outcome(
        PyObject_CallMethod(mirror, "step", "O", profd_core_is_paused() ? Py_False : Py_True));
}
