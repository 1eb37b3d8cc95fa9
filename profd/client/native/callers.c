/* Captures where in the program a recording call was made: the call site of each new label, and the
 * whole stack for traceback=True. */
#include "native.h"

#include <frameobject.h>

enum { MAX_FRAMES = 256 }; /* of a deeper stack, the innermost are kept */

static PyObject *wrapper_flag_key, *name_key;

int callers_init(void) {
    wrapper_flag_key = PyUnicode_InternFromString("_IS_PROFD_WRAPPER");
    name_key = PyUnicode_InternFromString("__name__");
    return wrapper_flag_key && name_key ? 0 : -1;
}

static profd_text text_or_placeholder(PyObject *str) {
    profd_text text = str_text(str);
    if (text.data) return text;
    PyErr_Clear(); /* it has a lone surrogate, and so no UTF-8 */
    return PROFD_TEXT("?");
}

static profd_stack add_frame(bool may_use_reserve, profd_stack caller, PyCodeObject *code,
                             int line) {
#if PY_VERSION_HEX >= 0x030b0000
    PyObject *function = code->co_qualname;
#else
    PyObject *function = code->co_name;
#endif
    return profd_core_frame(may_use_reserve, caller, text_or_placeholder(function),
                            text_or_placeholder(code->co_filename), line > 0 ? (uint32_t)line : 0);
}

/* A range that is entered through contextlib.ExitStack belongs to the code that uses the stack. */
static bool is_contextlib(PyObject *globals) {
    PyObject *name = PyDict_GetItem(globals, name_key);
    return name && PyUnicode_Check(name) && !PyUnicode_CompareWithASCIIString(name, "contextlib");
}

/* A module of profd's that records on the program's behalf sets the global _IS_PROFD_WRAPPER. */
static bool is_wrapper(PyFrameObject *frame) {
#if PY_VERSION_HEX >= 0x030b0000
    PyObject *globals = PyFrame_GetGlobals(frame);
#else
    PyObject *globals = Py_NewRef(frame->f_globals);
#endif
    bool found = PyDict_GetItem(globals, wrapper_flag_key) || is_contextlib(globals);
    Py_DECREF(globals);
    return found;
}

/* Collects the running frames from the innermost outwards, skipping wrappers at the inner end, and
 * returns their count. The references are borrowed, since running frames outlive this call. */
static int running_frames(PyFrameObject **frames, int max_count) {
    /* Frame objects are allocated on demand. That could start a garbage collection, whose
     * finalizers might record events in the middle of this one. */
    int was_collecting = PyGC_Disable();
    int count = 0;
    for (PyFrameObject *frame = PyEval_GetFrame(); frame && count < max_count;) {
        if (count || !is_wrapper(frame)) frames[count++] = frame;
        frame = count < max_count ? PyFrame_GetBack(frame) : NULL;
        Py_XDECREF(frame);
    }
    if (was_collecting) PyGC_Enable();
    PyErr_Clear();
    return count;
}

static profd_stack stack_of(bool may_use_reserve, PyFrameObject **frames, int count) {
    profd_stack stack = 0;
    while (count--) {
        PyCodeObject *code = PyFrame_GetCode(frames[count]);
        stack = add_frame(may_use_reserve, stack, code, PyFrame_GetLineNumber(frames[count]));
        Py_DECREF(code);
        if (!stack) break;
    }
    return stack;
}

profd_stack current_stack(void) {
    PyFrameObject *frames[MAX_FRAMES];
    return profd_core_enabled() ? stack_of(false, frames, running_frames(frames, MAX_FRAMES)) : 0;
}

profd_stack stack_of_frames(PyObject *list) {
    PyFrameObject *frames[MAX_FRAMES];
    int count = 0;
    for (Py_ssize_t i = PyList_GET_SIZE(list) - 1; i >= 0 && count < MAX_FRAMES; i--) {
        PyObject *frame = PyList_GET_ITEM(list, i);
        if (PyFrame_Check(frame)) frames[count++] = (PyFrameObject *)frame;
    }
    return stack_of(false, frames, count);
}

profd_stack find_call_site(void *definition) {
    PyCodeObject *code = definition;
    if (code) return add_frame(true, 0, code, code->co_firstlineno);
    PyFrameObject *frame;
    return stack_of(true, &frame, running_frames(&frame, 1));
}
