/* Encodes args, as JSON, and flow keys into an event's details. It takes bounded time and space,
 * whatever the values are. */
#include "native.h"

#include "writer.h"

enum {
    MAX_NESTING = 8, /* of lists and dicts; this also ends a cycle */
    MAX_ITEMS = 256, /* of one list or dict */
};

/* A pending exception stops the encoding too: it was not suppressed, so it is the program's. */
static bool has_stopped(const struct writer *out) { return out->full || PyErr_Occurred(); }

static void put_string(struct writer *out, PyObject *value) {
    PyObject *str = to_text(value);
    put_quoted(out, str_text(str));
    Py_XDECREF(str);
}

static void put_integer(struct writer *out, PyObject *value) {
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow)
        put_string(out, value);
    else
        put_signed(out, number);
}

/* Writes it as repr() does. JSON has no NaN or infinity, so those become strings. */
static void put_float(struct writer *out, double number) {
    char *text = PyOS_double_to_string(number, 'r', 0, Py_DTSF_ADD_DOT_0, NULL);
    if (!text) {
        PyErr_Clear();
        out->full = true;
        return;
    }
    if (!isfinite(number)) put_char(out, '"');
    put(out, c_text(text));
    if (!isfinite(number)) put_char(out, '"');
    PyMem_Free(text);
}

static void put_value(struct writer *out, PyObject *value, int nesting);

/* Like PyDict_Next, but gives new references, since converting an item may run code that changes
 * its container. */
static bool next_pair(PyObject *dict, Py_ssize_t *at, PyObject **key, PyObject **value) {
    if (!PyDict_Next(dict, at, key, value)) return false;
    Py_INCREF(*key);
    Py_INCREF(*value);
    return true;
}

/* Consumes the references from next_pair. */
static void put_pair(struct writer *out, PyObject *key, char separator, PyObject *value,
                     int nesting) {
    put_string(out, key);
    put_char(out, separator);
    if (!has_stopped(out)) put_value(out, value, nesting);
    Py_DECREF(key);
    Py_DECREF(value);
}

static void put_dict(struct writer *out, PyObject *dict, int nesting) {
    PyObject *key, *value;
    Py_ssize_t at = 0;
    out->clipped |= PyDict_GET_SIZE(dict) > MAX_ITEMS;
    put_char(out, '{');
    for (int i = 0; i < MAX_ITEMS && !has_stopped(out) && next_pair(dict, &at, &key, &value); i++) {
        if (i) put_char(out, ',');
        put_pair(out, key, ':', value, nesting);
    }
    put_char(out, '}');
}

static bool is_list(PyObject *value) { return PyList_Check(value) || PyTuple_Check(value); }

static void put_list(struct writer *out, PyObject *list, int nesting) {
    out->clipped |= Py_SIZE(list) > MAX_ITEMS;
    put_char(out, '[');
    for (Py_ssize_t i = 0; i < MAX_ITEMS && i < Py_SIZE(list) && !has_stopped(out); i++) {
        PyObject *item = Py_NewRef(PySequence_Fast_GET_ITEM(list, i));
        if (i) put_char(out, ',');
        put_value(out, item, nesting);
        Py_DECREF(item);
    }
    put_char(out, ']');
}

/* Writes the stand-in that values.describe gives for a type that JSON lacks. */
static void put_other(struct writer *out, PyObject *value, int nesting) {
    PyObject *plain = PyObject_CallOneArg(describe_value, value);
    if (plain)
        put_value(out, plain, nesting);
    else if (suppress_error() == 0)
        put(out, PROFD_TEXT("\"?\""));
    Py_XDECREF(plain);
}

static void put_value(struct writer *out, PyObject *value, int nesting) {
    if (value == Py_None) {
        put(out, PROFD_TEXT("null"));
    } else if (PyBool_Check(value)) {
        put(out, c_text(value == Py_True ? "true" : "false"));
    } else if (PyLong_Check(value)) {
        put_integer(out, value);
    } else if (PyFloat_Check(value)) {
        put_float(out, PyFloat_AS_DOUBLE(value));
    } else if (PyUnicode_Check(value)) {
        put_string(out, value);
    } else if (nesting == MAX_NESTING) {
        put(out, PROFD_TEXT("\"…\""));
        out->clipped = true;
    } else if (PyDict_Check(value)) {
        put_dict(out, value, nesting + 1);
    } else if (is_list(value)) {
        put_list(out, value, nesting + 1);
    } else {
        put_other(out, value, nesting + 1);
    }
}

static void put_args(struct writer *out, PyObject *args) {
    /* Any other mapping is copied into a dict. */
    PyObject *dict = PyDict_Check(args) ? Py_NewRef(args) : PyDict_New();
    if (!dict || (dict != args && PyDict_Update(dict, args) < 0)) {
        suppress_error();
        Py_XDECREF(dict);
        return;
    }
    out->clipped |= PyDict_GET_SIZE(dict) > MAX_ITEMS;
    PyObject *key, *value;
    Py_ssize_t at = 0;
    for (int i = 0; i < MAX_ITEMS && !PyErr_Occurred() && next_pair(dict, &at, &key, &value); i++) {
        size_t start = begin_item(out);
        put_pair(out, key, '\0', value, 0);
        end_item(out, start, PROFD_DETAIL_ARG);
    }
    Py_DECREF(dict);
}

static void put_flow(struct writer *out, PyObject *key, enum profd_detail tag) {
    Py_INCREF(key);
    PyObject *str = to_text(key);
    profd_text text = str_text(str);
    size_t start = begin_item(out);
    out->full |= text.size > PROFD_MAX_FLOW_KEY;
    put(out, text);
    end_item(out, start, tag);
    Py_XDECREF(str);
    Py_DECREF(key);
}

static void put_flows(struct writer *out, PyObject *keys, enum profd_detail tag) {
    if (!is_list(keys)) {
        put_flow(out, keys, tag);
        return;
    }
    out->clipped |= Py_SIZE(keys) > PROFD_MAX_FLOW_KEYS;
    for (Py_ssize_t i = 0; i < PROFD_MAX_FLOW_KEYS && i < Py_SIZE(keys) && !PyErr_Occurred(); i++)
        put_flow(out, PySequence_Fast_GET_ITEM(keys, i), tag);
}

/* The last buffer, for the next call. The GIL guards it. A call that finds it in use makes another.
 * Buffers are on the heap, since a program may give its threads small stacks. */
static char *spare_buffer;

static char *take_buffer(void) {
    char *buffer = spare_buffer ? spare_buffer : PyMem_RawMalloc(PROFD_MAX_DETAILS);
    spare_buffer = NULL;
    return buffer;
}

static void give_back_buffer(char *buffer) {
    if (spare_buffer) PyMem_RawFree(spare_buffer);
    spare_buffer = buffer;
}

PyObject *encode_details(PyObject *args, PyObject *flow_out, PyObject *flow_in) {
    struct writer out = {.data = profd_core_enabled() ? take_buffer() : NULL,
                         .capacity = PROFD_MAX_DETAILS};
    if (!out.data) return PyBytes_FromString("");
    if (flow_out) put_flows(&out, flow_out, PROFD_DETAIL_FLOW_OUT);
    if (flow_in && !PyErr_Occurred()) put_flows(&out, flow_in, PROFD_DETAIL_FLOW_IN);
    if (args && !PyErr_Occurred()) put_args(&out, args);
    profd_text text = written(&out);
    PyObject *details =
        PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize(text.data, (Py_ssize_t)text.size);
    give_back_buffer(out.data);
    return details;
}
