/* profd.client._layout: the offsets, sizes, tags and limits of the C headers, for Python.
 *
 * The headers are the only definition of these values. _layout.pyi lists them. This module has no
 * functions, does not link to the core, and is not loaded by `import profd`. */
#include <Python.h>

#include "core.h"
#include "layout.h"
#include "task_hints.h"

struct named_value {
    const char *name; /* NULL ends a list */
    unsigned long long value;
};

struct field {
    const char *name; /* NULL ends the list */
    size_t offset, size;
};

/* clang-format off */
#define CONSTANT(name) {#name, name}
#define CORE_CONSTANT(name) {#name, PROFD_##name}
#define STRUCT(type) {#type, 0, sizeof(struct type)}
#define FIELD(type, name) \
    {#type "." #name, offsetof(struct type, name), sizeof ((struct type *)0)->name}

static const struct named_value CONSTANTS[] = {
    CONSTANT(LAYOUT_MAGIC),
    CONSTANT(LAYOUT_VERSION),
    CONSTANT(FLAG_RECORDING),
    CONSTANT(FLAG_RETIRED),
    CONSTANT(FEATURE_FAILED_DETAIL),
    CONSTANT(FEATURE_EXIT_STATUS),
    CONSTANT(EXIT_STATUS_KNOWN),
    CORE_CONSTANT(SETTINGS_KNOWN),
    CORE_CONSTANT(LAYER_PERIOD_SHIFT),
    CORE_CONSTANT(LAYER_PERIOD_AUTO),
    CORE_CONSTANT(CAPTURE_STEP_BITS),
    {"COMMIT_CONTINUATION", MARK_CONTINUATION},
    CONSTANT(LABEL_INLINE),
    CORE_CONSTANT(NO_COLOR),
    CORE_CONSTANT(RGB_MASK),
    CORE_CONSTANT(ITEM_TAG_SHIFT),

    CONSTANT(KIND_RANGE),
    CONSTANT(KIND_MARK),
    CONSTANT(KIND_COUNTER),

    CONSTANT(TRACK_THREAD),
    CONSTANT(TRACK_TASK),
    CONSTANT(TRACK_OWN),
    CONSTANT(TRACK_PROCESS),
    CONSTANT(TRACK_GLOBAL),

    CORE_CONSTANT(DETAIL_LABEL),
    CORE_CONSTANT(DETAIL_ARG),
    CORE_CONSTANT(DETAIL_FLOW_OUT),
    CORE_CONSTANT(DETAIL_FLOW_IN),
    CORE_CONSTANT(DETAIL_UNFINISHED),
    CORE_CONSTANT(DETAIL_STACK),
    CORE_CONSTANT(DETAIL_FAILED),
    CORE_CONSTANT(DETAIL_FRAME),

    CORE_CONSTANT(DECLARE_INTERPRETER),
    CORE_CONSTANT(DECLARE_SOURCE),
    CORE_CONSTANT(DECLARE_FACT),

    CONSTANT(THREAD_COUNT),
    CONSTANT(SLOT_COUNT),
    CONSTANT(MIN_RING_BYTES),
    CONSTANT(MAX_RING_BYTES),
    CONSTANT(MAX_LABEL_BYTES),
    CONSTANT(MAX_FRAME_BYTES),
    CONSTANT(MAX_RECORDS_PER_EVENT),
    CORE_CONSTANT(MAX_NAME),
    CORE_CONSTANT(MAX_GROUP),
    CORE_CONSTANT(MAX_DETAILS),
    CORE_CONSTANT(MAX_FLOW_KEY),
    CORE_CONSTANT(MAX_FLOW_KEYS),
    CORE_CONSTANT(MAX_DEPTH),
    CORE_CONSTANT(MAX_OPERATOR_TYPES),
    CORE_CONSTANT(MAX_OPERATOR_NUMBER),
    CORE_CONSTANT(MAX_OPERATOR_SUFFIX),

    CONSTANT(HINT_INDEX_SHIFT),
    CONSTANT(HINT_TAG_SHIFT),
    CONSTANT(HINT_TASK_BITS),
    CONSTANT(HINTS_PER_TABLE),
    CONSTANT(HINT_TABLES),
    {0},
};

static const struct named_value SETTING_BITS[] = {
    {"profile_layers", PROFD_SETTING_LAYERS},
    {"profile_ops", PROFD_SETTING_OPS},
    {"profile_memory", PROFD_SETTING_MEMORY},
    {"profile_api", PROFD_SETTING_API},
    {"profile_communication", PROFD_SETTING_COMMUNICATION},
    {0},
};

static const struct named_value LOSS_INDICES[] = {
    {"ring_full", PROFD_RING_FULL},
    {"too_many_open", PROFD_TOO_MANY_OPEN},
    {"bad_call", PROFD_BAD_CALL},
    {"clipped", PROFD_CLIPPED},
    {"gpu_time_unread", PROFD_GPU_TIME_UNREAD},
    {0},
};

static const struct field FIELDS[] = {
    FIELD(shared, header),
    FIELD(shared, description.command),
    FIELD(shared, description.environment),
    FIELD(shared, threads),
    FIELD(shared, labels),
    FIELD(shared, slots),
    FIELD(shared, declarations),
    FIELD(shared, frames),
    {"shared.ring", offsetof(struct shared, ring), 0}, /* each program chooses its size */

    FIELD(header, magic),
    FIELD(header, version),
    FIELD(header, created),
    FIELD(header, capacity),
    FIELD(header, pid),
    FIELD(header, pid_namespace),
    FIELD(header, descriptor),
    FIELD(header, address),
    FIELD(header, head),
    FIELD(header, slots_used),
    FIELD(header, labels_used),
    FIELD(header, description_version),
    FIELD(header, declarations_used),
    FIELD(header, frames_used),
    FIELD(header, step),
    FIELD(header, features),
    FIELD(header, parent_pid),
    FIELD(header, capture),
    FIELD(header, exit_status),
    FIELD(header, lost),
    FIELD(header, tail),
    FIELD(header, flags),
    FIELD(header, rotation_boundary),
    FIELD(header, nonce),
    FIELD(header, paused),
    FIELD(header, settings),
    FIELD(header, lost_reported),

    STRUCT(thread_entry),
    FIELD(thread_entry, tid),
    FIELD(thread_entry, name),

    STRUCT(label),
    FIELD(label, color),
    FIELD(label, domain_size),
    FIELD(label, category_size),
    FIELD(label, op_size),
    FIELD(label, name_size),

    STRUCT(frame),
    FIELD(frame, function_size),
    FIELD(frame, file_size),
    FIELD(frame, line),
    FIELD(frame, caller),

    STRUCT(event),
    FIELD(event, start),
    FIELD(event, end),
    FIELD(event, id),
    FIELD(event, label),
    FIELD(event, tid),
    FIELD(event, task),
    FIELD(event, kind),
    FIELD(event, track),
    FIELD(event, depth),

    STRUCT(record),
    FIELD(record, event),
    FIELD(record, details),

    STRUCT(slot),
    FIELD(slot, id),
    FIELD(slot, commit),
    FIELD(slot, event),
    FIELD(slot, details_size),
    FIELD(slot, hidden),
    FIELD(slot, details),
    {0},
};
/* clang-format on */

/* These return false with an exception on failure. */

static bool set_number(PyObject *dict, const char *name, unsigned long long value) {
    PyObject *number = PyLong_FromUnsignedLongLong(value);
    bool is_set = number && PyDict_SetItemString(dict, name, number) == 0;
    Py_XDECREF(number);
    return is_set;
}

static bool set_values(PyObject *dict, const struct named_value *values) {
    if (!dict) return false;
    for (; values->name; values++)
        if (!set_number(dict, values->name, values->value)) return false;
    return true;
}

static bool set_fields(PyObject *offsets, PyObject *sizes) {
    if (!sizes) return false;
    for (const struct field *field = FIELDS; field->name; field++)
        if (!set_number(offsets, field->name, field->offset) ||
            !set_number(sizes, field->name, field->size))
            return false;
    return true;
}

/* Adds an empty dict to the module, and returns a borrowed reference to it, or NULL. */
static PyObject *add_dict(PyObject *module, const char *name) {
    PyObject *dict = PyDict_New();
    bool is_added = PyModule_AddObjectRef(module, name, dict) == 0;
    Py_XDECREF(dict);
    return is_added ? dict : NULL;
}

static bool fill_module(PyObject *module) {
    PyObject *offsets = add_dict(module, "OFFSETS");
    return offsets && PyModule_AddStringMacro(module, PROFD_VERSION) == 0 &&
           set_fields(offsets, add_dict(module, "SIZES")) &&
           set_values(add_dict(module, "SETTING_BITS"), SETTING_BITS) &&
           set_values(add_dict(module, "LOSS_INDICES"), LOSS_INDICES) &&
           set_values(PyModule_GetDict(module), CONSTANTS);
}

PyMODINIT_FUNC PyInit__layout(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "profd.client._layout",
                                     .m_size = -1};
    PyObject *module = PyModule_Create(&definition);
    if (module && !fill_module(module)) Py_CLEAR(module);
    return module;
}
