/* Turns the details that most ranges have into JSON, with no Python for each event.
 *
 * Details are plain if they hold only a few args, with ASCII names and values that need no escapes.
 * records.py parses all others. The program can have written anything, so every byte is checked.
 * _plain_args.pyi documents the function. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <string.h>

#include "core.h"

enum {
    MAX_BYTES = 400,   /* of plain details */
    MAX_ARGS = 16,     /* of plain details, since each name is compared with all the others */
    MAX_DIGITS = 17,   /* on each side of a decimal point; any reader holds such a number */
    CACHE_SIZE = 1024, /* details that are remembered; a power of two */
    NOT_PLAIN = -1,
};

static bool are_equal(profd_text a, profd_text b) {
    return a.size == b.size && !memcmp(a.data, b.data, a.size);
}

static bool is_plain_string(profd_text text) {
    if (text.size < 2 || text.data[0] != '"' || text.data[text.size - 1] != '"') return false;
    for (size_t i = 1; i < text.size - 1; i++) {
        unsigned char c = (unsigned char)text.data[i];
        if (c < ' ' || c > '~' || c == '"' || c == '\\') return false;
    }
    return true;
}

/* Moves `*at` past some digits. Returns whether there were from one to MAX_DIGITS. */
static bool skip_digits(const char **at, const char *end) {
    const char *first = *at;
    while (*at < end && **at >= '0' && **at <= '9') ++*at;
    return *at > first && *at - first <= MAX_DIGITS;
}

static bool is_plain_number(profd_text text) {
    const char *at = text.data, *end = at + text.size;
    if (at < end && *at == '-') at++;
    const char *first = at;
    if (!skip_digits(&at, end) || (*first == '0' && at - first > 1)) return false;
    return at == end || (*at++ == '.' && skip_digits(&at, end) && at == end);
}

static bool is_plain_value(profd_text text) {
    return is_plain_number(text) || is_plain_string(text) || are_equal(text, PROFD_TEXT("true")) ||
           are_equal(text, PROFD_TEXT("false")) || are_equal(text, PROFD_TEXT("null"));
}

/* The names that an arg must not have: the special ones, and then those of the earlier args. */
struct names {
    size_t count;
    profd_text items[2 * MAX_ARGS];
};

static bool is_among(profd_text name, const struct names *names, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (are_equal(name, names->items[i])) return true;
    return false;
}

/* Writes the args as members of a JSON object, each after a comma, which takes no more room than
 * they had. Returns the size, or NOT_PLAIN. */
static Py_ssize_t write_members(profd_text details, struct names *taken, char *out) {
    size_t at = 0, size = 0, name_count = taken->count;
    uint32_t header;
    while (details.size - at >= sizeof header) {
        memcpy(&header, details.data + at, sizeof header);
        if (!header) return (Py_ssize_t)size; /* the rest is padding */
        at += sizeof header;
        profd_text item = {details.data + at, header & ((1u << PROFD_ITEM_TAG_SHIFT) - 1)};
        if (header >> PROFD_ITEM_TAG_SHIFT != PROFD_DETAIL_ARG || item.size > details.size - at ||
            name_count == taken->count + MAX_ARGS)
            return NOT_PLAIN;
        at += item.size;

        /* An arg is a JSON string, a NUL and a JSON value. */
        profd_text key = {item.data, strnlen(item.data, item.size)};
        if (key.size == item.size || !is_plain_string(key)) return NOT_PLAIN;
        profd_text name = {key.data + 1, key.size - 2};
        profd_text value = {item.data + key.size + 1, item.size - key.size - 1};
        if (is_among(name, taken, name_count) || !is_plain_value(value)) return NOT_PLAIN;
        taken->items[name_count++] = name;

        out[size++] = ',';
        memcpy(out + size, item.data, item.size);
        out[size + key.size] = ':';
        size += item.size;
    }
    return (Py_ssize_t)size;
}

static size_t hash_of(profd_text text) {
    uint64_t hash = 0, word;
    for (size_t at = 0; at + sizeof word <= text.size; at += sizeof word) {
        memcpy(&word, text.data + at, sizeof word);
        hash = (hash ^ word ^ hash >> 32) * 0x9e3779b97f4a7c15;
    }
    return hash >> 40;
}

struct decoder {
    struct names special;
    PyObject *members; /* the list that is returned */
    /* The latest details with each hash, so that those which repeat are decoded once. */
    struct cached {
        profd_text details;
        int32_t number;
    } cache[CACHE_SIZE];
};

/* Sets `*number` as `decode` does for a row. Returns false with an exception on failure. */
static bool decode_row(struct decoder *decoder, profd_text details, int32_t *number) {
    *number = details.size ? NOT_PLAIN : 0;
    if (!details.size || details.size > MAX_BYTES) return true;
    struct cached *cached = &decoder->cache[hash_of(details) % CACHE_SIZE];
    if (!are_equal(cached->details, details)) {
        char out[MAX_BYTES];
        Py_ssize_t size = write_members(details, &decoder->special, out);
        if (size > 0) {
            PyObject *text = PyBytes_FromStringAndSize(out, size);
            bool is_added = text && PyList_Append(decoder->members, text) == 0;
            Py_XDECREF(text);
            if (!is_added) return false;
            *number = (int32_t)PyList_GET_SIZE(decoder->members);
        }
        *cached = (struct cached){details, *number};
    }
    *number = cached->number;
    return true;
}

static bool read_special_names(PyObject *given, struct names *names) {
    if (PyTuple_GET_SIZE(given) > MAX_ARGS) return PyErr_Format(PyExc_ValueError, "too many names");
    for (Py_ssize_t i = 0, size; i < PyTuple_GET_SIZE(given); i++) {
        const char *name = PyUnicode_AsUTF8AndSize(PyTuple_GET_ITEM(given, i), &size);
        if (!name) return false;
        names->items[names->count++] = (profd_text){name, (size_t)size};
    }
    return true;
}

static bool decode_rows(struct decoder *decoder, Py_buffer text, Py_buffer starts, Py_buffer stops,
                        Py_buffer numbers) {
    Py_ssize_t count = numbers.len / (Py_ssize_t)sizeof(int32_t);
    if (starts.len != count * (Py_ssize_t)sizeof(int64_t) || stops.len != starts.len)
        return PyErr_Format(PyExc_ValueError, "the columns differ in length");
    for (Py_ssize_t row = 0; row < count; row++) {
        int64_t start = ((int64_t *)starts.buf)[row], stop = ((int64_t *)stops.buf)[row];
        if (start < 0 || stop < start || stop > text.len)
            return PyErr_Format(PyExc_ValueError, "row %zd is outside the text", row);
        profd_text details = {(char *)text.buf + start, (size_t)(stop - start)};
        if (!decode_row(decoder, details, (int32_t *)numbers.buf + row)) return false;
    }
    return true;
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer text, starts, stops, numbers;
    PyObject *special;
    if (!PyArg_ParseTuple(args, "y*y*y*O!w*", &text, &starts, &stops, &PyTuple_Type, &special,
                          &numbers))
        return NULL;
    struct decoder decoder = {.members = PyList_New(0)};
    if (!decoder.members || !read_special_names(special, &decoder.special) ||
        !decode_rows(&decoder, text, starts, stops, numbers))
        Py_CLEAR(decoder.members);
    PyBuffer_Release(&text);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&stops);
    PyBuffer_Release(&numbers);
    return decoder.members;
}

PyMODINIT_FUNC PyInit__plain_args(void) {
    static PyMethodDef functions[] = {{"decode", decode, METH_VARARGS, NULL},
                                      {NULL, NULL, 0, NULL}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                                     .m_name = "profd.daemon.ingest.shared_memory._plain_args",
                                     .m_size = -1, .m_methods = functions};
    return PyModule_Create(&definition);
}
