/* Where in the program a recording call was made. */
#include "native.h"

#include <frameobject.h>

enum { MAX_FRAMES = 256 };

static PyObject *wrapper_flag, *name_key;

int callers_init(void) {
    wrapper_flag = PyUnicode_InternFromString("_IS_PROFD_WRAPPER");
    name_key = PyUnicode_InternFromString("__name__");
    return wrapper_flag && name_key ? 0 : -1;
}

static profd_text text_or_mark(PyObject *str) {
    profd_text text = str_text(str);
    if (text.data) return text;
    PyErr_Clear(); /* a lone surrogate */
    return PROFD_TEXT("?");
}

static profd_stack add_frame(bool is_vital, profd_stack caller, PyCodeObject *code, int line) {
#if PY_VERSION_HEX >= 0x030b0000
    PyObject *function = code->co_qualname;
#else
    PyObject *function = code->co_name;
#endif
    return profd_core_frame(is_vital, caller, text_or_mark(function),
                            text_or_mark(code->co_filename), line > 0 ? (uint32_t)line : 0);
}

/* An ExitStack stands between a range and the code that wants it. */
static bool is_contextlib(PyObject *globals) {
    PyObject *name = PyDict_GetItem(globals, name_key);
    return name && PyUnicode_Check(name) && !PyUnicode_CompareWithASCIIString(name, "contextlib");
}

static bool is_wrapper(PyFrameObject *frame) {
#if PY_VERSION_HEX >= 0x030b0000
    PyObject *globals = PyFrame_GetGlobals(frame);
#else
    PyObject *globals = Py_NewRef(frame->f_globals);
#endif
    bool found = PyDict_GetItem(globals, wrapper_flag) || is_contextlib(globals);
    Py_DECREF(globals);
    return found;
}

/* The innermost frames that are running, but for one in a file of profd's own.
 * They outlive this call, so it holds no references to them. */
static int running_frames(PyFrameObject **frames, int most) {
    /* Frame objects are made on demand, and a collection would run finalizers, which may record. */
    int was_collecting = PyGC_Disable(), count = 0;
    for (PyFrameObject *frame = PyEval_GetFrame(); frame && count < most;) {
        if (count || !is_wrapper(frame)) frames[count++] = frame;
        frame = count < most ? PyFrame_GetBack(frame) : NULL;
        Py_XDECREF(frame);
    }
    if (was_collecting) PyGC_Enable();
    PyErr_Clear();
    return count;
}

static profd_stack stack_of(bool is_vital, PyFrameObject **frames, int count) {
    profd_stack stack = 0;
    while (count--) {
        PyCodeObject *code = PyFrame_GetCode(frames[count]);
        stack = add_frame(is_vital, stack, code, PyFrame_GetLineNumber(frames[count]));
        Py_DECREF(code);
        if (!stack) break;
    }
    return stack;
}

profd_stack callers_stack(void) {
    PyFrameObject *frames[MAX_FRAMES];
    return profd_core_enabled() ? stack_of(false, frames, running_frames(frames, MAX_FRAMES)) : 0;
}

profd_stack call_site(void *definition) {
    PyCodeObject *code = definition;
    if (code) return add_frame(true, 0, code, code->co_firstlineno);
    PyFrameObject *frame;
    return stack_of(true, &frame, running_frames(&frame, 1));
}
