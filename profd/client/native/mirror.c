/* Calls the Python code that listens to ranges and steps: mirror.py while another profiler is
 * attached, and the GPU timer once a range has had gpu=True. Until then, each costs one branch. */
#include "native.h"

PyObject *mirror, *gpu_timer, *step_callback;

/* Discards the result of a call into Python. If the call failed, it tries to suppress the error. */
static int check_call(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : suppress_error();
}

/* mirror.py takes -1 for no colour. */
static long color_of(const struct spec *spec) {
    return spec->color == PROFD_NO_COLOR ? -1 : (long)spec->color;
}

int load_mirror(void) {
    static bool is_loaded;
    if (is_loaded) return 0;
    is_loaded = true;
    return check_call(PyObject_CallMethod(mirror, "load", NULL));
}

/* Under `profctl run` it is running already. Otherwise a task's first range is the cue. */
int load_loop_monitor(void) {
    static bool is_loaded;
    if (is_loaded) return 0;
    is_loaded = true;
    PyObject *module = PyImport_ImportModule("profd.integrations.event_loop");
    PyObject *result = module ? PyObject_CallMethod(module, "instrument", NULL) : NULL;
    Py_XDECREF(module);
    return check_call(result);
}

/* `gpu=True` needs no set-up, so the first range that uses it imports the timer. It never makes a
 * program load PyTorch. */
static int begin_on_gpu(profd_handle range, profd_text name) {
    if (!gpu_timer && !PyDict_GetItemString(PyImport_GetModuleDict(), "torch.cuda")) return 0;
    if (!gpu_timer && !(gpu_timer = PyImport_ImportModule("profd.integrations.torch.gpu_time")))
        return suppress_error();
    return check_call(PyObject_CallMethod(gpu_timer, "begin_range", "Ks#",
                                          (unsigned long long)range, name.data,
                                          (Py_ssize_t)name.size));
}

int notify_begin(profd_handle range, const struct spec *spec, bool is_on_thread) {
    profd_text name = profd_core_name_of(range);
    if (!name.data) return 0;
    if (spec->gpu && begin_on_gpu(range, name) < 0) return -1;
    if (!mirror) return 0;
    return check_call(PyObject_CallMethod(
        mirror, "begin", "Ks#OOOlO", (unsigned long long)range, name.data, (Py_ssize_t)name.size,
        or_none(spec->op ? spec->op : spec->name), or_none(spec->domain), or_none(spec->category),
        color_of(spec), is_on_thread ? Py_True : Py_False));
}

int notify_end(profd_handle range) {
    unsigned long long handle = range;
    if (gpu_timer && check_call(PyObject_CallMethod(gpu_timer, "end_range", "K", handle)) < 0)
        return -1;
    return mirror ? check_call(PyObject_CallMethod(mirror, "end", "K", handle)) : 0;
}

int mirror_mark(const struct spec *spec) {
    if (profd_core_is_paused()) return 0;
    return check_call(PyObject_CallMethod(mirror, "mark", "OOOl", or_none(spec->name),
                                          or_none(spec->domain), or_none(spec->category),
                                          color_of(spec)));
}

int notify_step(void) {
    if (step_callback && check_call(PyObject_CallNoArgs(step_callback)) < 0) return -1;
    if (!mirror) return 0;
    return check_call(
        PyObject_CallMethod(mirror, "step", "O", profd_core_is_paused() ? Py_False : Py_True));
}
