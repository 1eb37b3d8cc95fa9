/* Builds an event's details in a buffer that the caller provides. Every binding writes its args
 * with this, as in:
 *
 *     size_t start = begin_arg(&out, PROFD_TEXT("rows"));
 *     put_signed(&out, 7);
 *     end_item(&out, start, PROFD_DETAIL_ARG);
 *     profd_core_annotate(range, written(&out));
 *
 * No call fails. An item that does not fit is left out whole, and counted as a loss. */
#ifndef PROFD_WRITER_H
#define PROFD_WRITER_H

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "core.h"

enum { MAX_STRING = 4096 }; /* bytes of a string that are kept */

struct writer {
    char *data;
    size_t capacity, size;
    bool full;    /* the current item did not fit */
    bool clipped; /* something was shortened or left out */
};

static inline bool is_utf8_continuation(char byte) { return (byte & 0xc0) == 0x80; }

/* Wraps a C string. NULL is taken as empty. */
static inline profd_text c_text(const char *text) {
    return text ? (profd_text){text, strlen(text)} : PROFD_NO_TEXT;
}

/* Appends the bytes as they are. */
static inline void put(struct writer *out, profd_text text) {
    out->full |= out->size + text.size > out->capacity;
    if (out->full) return;
    memcpy(out->data + out->size, text.data, text.size);
    out->size += text.size;
}

static inline void put_char(struct writer *out, char c) { put(out, (profd_text){&c, 1}); }

static inline bool needs_escape(char c) { return (unsigned char)c < ' ' || c == '"' || c == '\\'; }

/* Appends a JSON string. A long one is shortened, between characters, and ends in an ellipsis. */
static inline void put_quoted(struct writer *out, profd_text text) {
    put_char(out, '"');
    size_t plain = 0; /* most text needs no escape, and is copied at once */
    while (plain < text.size && plain < MAX_STRING && !needs_escape(text.data[plain])) plain++;
    if (plain) put(out, (profd_text){text.data, plain});
    for (size_t i = plain; i < text.size; i++) {
        unsigned char c = (unsigned char)text.data[i];
        if (i >= MAX_STRING && !is_utf8_continuation(text.data[i])) {
            put(out, PROFD_TEXT("…"));
            out->clipped = true;
            break;
        }
        if (needs_escape(text.data[i])) {
            char escape[7];
            snprintf(escape, sizeof escape, "\\u%04x", c);
            put(out, c_text(escape));
        } else {
            put_char(out, (char)c);
        }
    }
    put_char(out, '"');
}

static inline void put_digits(struct writer *out, uint64_t number) {
    char digits[20], *first = digits + sizeof digits;
    do *--first = (char)('0' + number % 10);
    while (number /= 10);
    put(out, (profd_text){first, (size_t)(digits + sizeof digits - first)});
}

static inline void put_signed(struct writer *out, int64_t number) {
    if (number < 0) put_char(out, '-');
    put_digits(out, number < 0 ? -(uint64_t)number : (uint64_t)number);
}

/* A number that needs all 64 bits is written as a string, so that no reader rounds it. */
static inline void put_unsigned(struct writer *out, uint64_t number) {
    if (number > INT64_MAX) put_char(out, '"');
    put_digits(out, number);
    if (number > INT64_MAX) put_char(out, '"');
}

/* Writes that many significant digits. JSON has no NaN or infinity, so those become strings. */
static inline void put_double(struct writer *out, double number, int digits) {
    if (!isfinite(number)) {
        put_quoted(out, c_text(isnan(number) ? "nan" : number < 0 ? "-inf" : "inf"));
        return;
    }
    char text[40];
    snprintf(text, sizeof text, "%.*g", digits, number);
    /* The decimal point depends on the program's locale, so whatever it is becomes a dot. */
    for (const char *c = text; *c;) {
        size_t plain = strspn(c, "0123456789+-e");
        put(out, (profd_text){c, plain});
        c += plain;
        if (*c) put_char(out, '.');
        c += strcspn(c, "0123456789");
    }
}

/* Leaves space for an item's header, and returns the position to pass to end_item. */
static inline size_t begin_item(struct writer *out) {
    size_t start = out->size;
    put(out, PROFD_TEXT("\0\0\0\0"));
    return start;
}

/* Begins an arg. A JSON value must follow, and then end_item with PROFD_DETAIL_ARG. */
static inline size_t begin_arg(struct writer *out, profd_text name) {
    size_t start = begin_item(out);
    put_quoted(out, name);
    put_char(out, '\0');
    return start;
}

/* Fills in the header. An item that did not fit is removed, and a smaller one may still follow. */
static inline void end_item(struct writer *out, size_t start, enum profd_detail tag) {
    uint32_t header = profd_item_header(tag, out->size - start - sizeof header);
    if (out->full)
        out->size = start;
    else
        memcpy(out->data + start, &header, sizeof header);
    out->clipped |= out->full;
    out->full = false;
}

/* Returns the finished details, and counts a loss if anything was shortened or left out. */
static inline profd_text written(const struct writer *out) {
    if (out->clipped) profd_core_count_loss(PROFD_CLIPPED);
    return (profd_text){out->data, out->size};
}

#endif
