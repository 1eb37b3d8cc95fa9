/* NVTX's payload extension, as far as NCCL uses it: structs of numbers, enums and strings. */
#include <stdatomic.h>
#include <stdlib.h>

#include "injection.h"

enum { MAX_FIELDS = 256, MAX_ALIGNMENT = 8 };
enum form { UNKNOWN, SIGNED, UNSIGNED, REAL, ADDRESS, CHARACTERS, C_STRING, REGISTERED, ENUM };

struct field {
    const profd_text *name;
    enum form form;
    size_t offset, size;
    uint64_t value; /* of an ENUM field, its schema's id; of an enum's member, its value */
    bool is_message;
};

/* A struct and its fields, or an enum and its members. */
struct schema {
    bool is_enum, is_partial;
    size_t size, count;
    struct field fields[];
};

#define TYPE(name) NVTX_PAYLOAD_ENTRY_TYPE_##name
static const struct {
    uint8_t form, size;
} TYPES[] = {
    [TYPE(CHAR)] = {SIGNED, 1},
    [TYPE(UCHAR)] = {UNSIGNED, 1},
    [TYPE(SHORT)] = {SIGNED, 2},
    [TYPE(USHORT)] = {UNSIGNED, 2},
    [TYPE(INT)] = {SIGNED, 4},
    [TYPE(UINT)] = {UNSIGNED, 4},
    [TYPE(LONG)] = {SIGNED, 8},
    [TYPE(ULONG)] = {UNSIGNED, 8},
    [TYPE(LONGLONG)] = {SIGNED, 8},
    [TYPE(ULONGLONG)] = {UNSIGNED, 8},
    [TYPE(INT8)] = {SIGNED, 1},
    [TYPE(UINT8)] = {UNSIGNED, 1},
    [TYPE(INT16)] = {SIGNED, 2},
    [TYPE(UINT16)] = {UNSIGNED, 2},
    [TYPE(INT32)] = {SIGNED, 4},
    [TYPE(UINT32)] = {UNSIGNED, 4},
    [TYPE(INT64)] = {SIGNED, 8},
    [TYPE(UINT64)] = {UNSIGNED, 8},
    [TYPE(FLOAT)] = {REAL, 4},
    [TYPE(DOUBLE)] = {REAL, 8},
    [TYPE(FLOAT32)] = {REAL, 4},
    [TYPE(FLOAT64)] = {REAL, 8},
    [TYPE(SIZE)] = {UNSIGNED, 8},
    [TYPE(ADDRESS)] = {ADDRESS, 8},
    [TYPE(CSTRING)] = {C_STRING, 8},
    [TYPE(CSTRING_UTF8)] = {C_STRING, 8},
    [TYPE(NVTX_REGISTERED_STRING_HANDLE)] = {REGISTERED, 8},
};

static struct schema *new_schema(size_t count) {
    struct schema *schema = keep(sizeof *schema + count * sizeof(struct field));
    if (schema) schema->count = count;
    return schema;
}

static uint64_t publish(nvtxDomainHandle_t domain, uint64_t given_id, struct schema *schema) {
    static _Atomic uint64_t next_id = NVTX_PAYLOAD_SCHEMA_ID_DYNAMIC_START;
    uint64_t id = given_id ? given_id : next_id++;
    remember(SCHEMA, domain, id, schema);
    return id;
}

uint64_t register_enum(nvtxDomainHandle_t domain, const nvtxPayloadEnumAttr_t *given) {
    bool is_usable = given && given->entries && given->numEntries <= MAX_FIELDS &&
                     given->sizeOfEnum && given->sizeOfEnum <= sizeof(uint64_t);
    struct schema *schema = is_usable ? new_schema(given->numEntries) : NULL;
    if (!schema) return 0;
    schema->is_enum = true;
    schema->size = given->sizeOfEnum;
    for (size_t i = 0; i < schema->count; i++) {
        const nvtxPayloadEnum_t *member = &given->entries[i];
        schema->fields[i] = (struct field){intern(c_text(member->name)), .value = member->value};
    }
    bool has_id = given->fieldMask & NVTX_PAYLOAD_ENUM_ATTR_FIELD_SCHEMA_ID;
    return publish(domain, has_id ? given->schemaId : 0, schema);
}

/* Without its offset. An enum that is not registered yet is taken to be an int's size. */
static struct field field_of(nvtxDomainHandle_t domain, const nvtxPayloadSchemaEntry_t *entry,
                             size_t index) {
    char nameless[32];
    snprintf(nameless, sizeof nameless, index ? "payload%zu" : "payload", index);
    struct field field = {
        .name = intern(c_text(entry->name ? entry->name : nameless)),
        .is_message = (entry->flags & 3 << 10) == NVTX_PAYLOAD_ENTRY_FLAG_EVENT_MESSAGE,
    };
    if (entry->type < sizeof TYPES / sizeof *TYPES) {
        field.form = TYPES[entry->type].form;
        field.size = TYPES[entry->type].size;
    } else if (entry->type >= NVTX_PAYLOAD_SCHEMA_ID_STATIC_START) {
        const struct schema *inner = recall(SCHEMA, domain, entry->type);
        if (!inner || inner->is_enum) {
            field.form = ENUM;
            field.size = inner ? inner->size : sizeof(int);
            field.value = entry->type;
        }
    }
    uint64_t array = NVTX_PAYLOAD_ENTRY_FLAG_ARRAY_TYPE(entry->flags);
    uint64_t indirect = entry->flags & (NVTX_PAYLOAD_ENTRY_FLAG_OFFSET_FROM_BASE |
                                        NVTX_PAYLOAD_ENTRY_FLAG_OFFSET_FROM_HERE);
    bool is_pointer = entry->flags & NVTX_PAYLOAD_ENTRY_FLAG_POINTER;
    if (field.form == C_STRING && is_pointer &&
        array == NVTX_PAYLOAD_ENTRY_FLAG_ARRAY_ZERO_TERMINATED)
        array = 0;
    if (field.form == C_STRING && entry->arrayOrUnionDetail && !is_pointer && !indirect &&
        array <= NVTX_PAYLOAD_ENTRY_FLAG_ARRAY_FIXED_SIZE) {
        field.form = CHARACTERS;
        field.size = entry->arrayOrUnionDetail;
    } else if (array || indirect || entry->arrayOrUnionDetail ||
               is_pointer != (field.form == C_STRING)) {
        field.form = UNKNOWN;
    }
    return field;
}

uint64_t register_schema(nvtxDomainHandle_t domain, const nvtxPayloadSchemaAttr_t *given) {
    if (!given || !given->entries) return 0;
    bool is_counted =
        given->fieldMask & NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_NUM_ENTRIES && given->numEntries;
    size_t count = 0;
    while (count < MAX_FIELDS &&
           (is_counted ? count < given->numEntries : given->entries[count].type))
        count++;
    struct schema *schema = new_schema(count);
    if (!schema) return 0;
    bool is_static = given->type == NVTX_PAYLOAD_SCHEMA_TYPE_STATIC;
    bool is_packed =
        given->fieldMask & NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_ALIGNMENT && given->packAlign;
    size_t packing = is_packed ? given->packAlign : MAX_ALIGNMENT, end = 0;
    schema->size = is_static ? given->payloadStaticSize : 0;
    schema->count = 0;
    bool knows_end = true;
    for (size_t i = 0; i < count; i++) {
        const nvtxPayloadSchemaEntry_t *entry = &given->entries[i];
        struct field field = field_of(domain, entry, i);
        knows_end = is_static && field.form != UNKNOWN && (knows_end || entry->offset);
        if (!knows_end) {
            schema->is_partial = true;
            continue;
        }
        size_t alignment = field.form == CHARACTERS ? 1
                           : field.size < packing   ? field.size
                                                    : packing;
        field.offset =
            entry->offset ? entry->offset : (end + alignment - 1) / alignment * alignment;
        end = field.offset + field.size;
        if (!(entry->flags & NVTX_PAYLOAD_ENTRY_FLAG_HIDE) || field.is_message)
            schema->fields[schema->count++] = field;
    }
    bool has_id = given->fieldMask & NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_SCHEMA_ID;
    return publish(domain, has_id ? given->schemaId : 0, schema);
}

static uint64_t bits_of(const struct field *field, const char *data) {
    uint64_t bits = 0; /* little-endian */
    memcpy(&bits, data, field->size < sizeof bits ? field->size : sizeof bits);
    return bits;
}

static bool is_text(const struct field *field) {
    return field->form == CHARACTERS || field->form == C_STRING || field->form == REGISTERED;
}

static profd_text text_of(const struct field *field, const char *data) {
    if (field->form == CHARACTERS) return (profd_text){data, strnlen(data, field->size)};
    const void *pointer = (const void *)(uintptr_t)bits_of(field, data);
    return field->form == REGISTERED && pointer ? *(const profd_text *)pointer : c_text(pointer);
}

static void put_member(struct writer *out, const struct schema *schema, uint64_t value) {
    for (size_t i = 0; schema && schema->is_enum && i < schema->count; i++)
        if (schema->fields[i].value == value) {
            put_quoted(out, *schema->fields[i].name);
            return;
        }
    put_unsigned(out, value);
}

static void put_field(struct writer *out, nvtxDomainHandle_t domain, const struct field *field,
                      const char *data) {
    union {
        uint64_t bits;
        float single;
        double twice;
    } value = {bits_of(field, data)};
    if (is_text(field)) {
        put_quoted(out, text_of(field, data));
    } else if (field->form == SIGNED) {
        size_t unused = 64 - 8 * field->size;
        put_signed(out, (int64_t)(value.bits << unused) >> unused);
    } else if (field->form == REAL) {
        put_double(out, field->size == 4 ? value.single : value.twice, field->size == 4 ? 9 : 17);
    } else if (field->form == ADDRESS) {
        char text[20];
        snprintf(text, sizeof text, "0x%llx", (unsigned long long)value.bits);
        put_quoted(out, c_text(text));
    } else {
        put_member(out, field->form == ENUM ? recall(SCHEMA, domain, field->value) : NULL,
                   value.bits);
    }
}

void put_payloads(struct writer *out, nvtxDomainHandle_t domain, const nvtxPayloadData_t *payloads,
                  size_t count, profd_text *name) {
    for (const nvtxPayloadData_t *each = payloads; each && each < payloads + count; each++) {
        const struct schema *schema = recall(SCHEMA, domain, each->schemaId);
        if (!schema || schema->is_enum || !each->payload) {
            out->clipped = true;
            continue;
        }
        out->clipped |= schema->is_partial;
        size_t size = each->size < schema->size ? each->size : schema->size;
        for (const struct field *field = schema->fields; field < schema->fields + schema->count;
             field++) {
            if (field->offset > size || field->size > size - field->offset) {
                out->clipped = true;
                continue;
            }
            const char *data = (const char *)each->payload + field->offset;
            if (field->is_message && is_text(field) && name) {
                *name = text_of(field, data);
                continue;
            }
            size_t start = begin_arg(out, *field->name);
            put_field(out, domain, field, data);
            end_item(out, start, PROFD_DETAIL_ARG);
        }
    }
}
