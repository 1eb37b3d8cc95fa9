/* Building details, in a buffer of the caller's. Every binding writes its args with this. */
#ifndef PROFD_WRITER_H
#define PROFD_WRITER_H

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "core.h"

enum { MAX_STRING = 4096 };

struct writer {
    char *data;
    size_t capacity, size;
    bool full;    /* the current item has run out of room */
    bool clipped; /* something was shortened or left out */
};

static inline profd_text c_text(const char *text) {
    return text ? (profd_text){text, strlen(text)} : PROFD_NO_TEXT;
}

static inline void put(struct writer *out, profd_text text) {
    out->full |= out->size + text.size > out->capacity;
    if (out->full) return;
    memcpy(out->data + out->size, text.data, text.size);
    out->size += text.size;
}

static inline void put_char(struct writer *out, char c) { put(out, (profd_text){&c, 1}); }

static inline void put_quoted(struct writer *out, profd_text text) {
    put_char(out, '"');
    for (size_t i = 0; i < text.size; i++) {
        unsigned char c = (unsigned char)text.data[i];
        if (i >= MAX_STRING && (c & 0xc0) != 0x80) {
            put(out, PROFD_TEXT("…"));
            out->clipped = true;
            break;
        }
        if (c < ' ' || c == '"' || c == '\\') {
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

/* Past 63 bits it becomes text, which no reader rounds. */
static inline void put_unsigned(struct writer *out, uint64_t number) {
    if (number > INT64_MAX) put_char(out, '"');
    put_digits(out, number);
    if (number > INT64_MAX) put_char(out, '"');
}

/* JSON has no NaN or infinity, so those become text. */
static inline void put_double(struct writer *out, double number, int digits) {
    if (!isfinite(number)) {
        put_quoted(out, c_text(isnan(number) ? "nan" : number < 0 ? "-inf" : "inf"));
        return;
    }
    char text[40];
    snprintf(text, sizeof text, "%.*g", digits, number);
    for (const char *c = text; *c;) { /* the decimal point follows the program's locale */
        size_t plain = strspn(c, "0123456789+-e");
        put(out, (profd_text){c, plain});
        if (*(c += plain)) put_char(out, '.');
        c += strcspn(c, "0123456789");
    }
}

static inline size_t begin_item(struct writer *out) {
    size_t start = out->size;
    put(out, PROFD_TEXT("\0\0\0\0"));
    return start;
}

/* A value must follow, and then end_item with PROFD_DETAIL_ARG. */
static inline size_t begin_arg(struct writer *out, profd_text name) {
    size_t start = begin_item(out);
    put_quoted(out, name);
    put_char(out, '\0');
    return start;
}

/* An item that did not fit is taken back whole, and a smaller one may still follow. */
static inline void end_item(struct writer *out, size_t start, enum profd_detail tag) {
    uint32_t header = (uint32_t)tag << 24 | (uint32_t)(out->size - start - sizeof header);
    if (out->full)
        out->size = start;
    else
        memcpy(out->data + start, &header, sizeof header);
    out->clipped |= out->full;
    out->full = false;
}

static inline profd_text written(const struct writer *out) {
    if (out->clipped) profd_core_count_loss(PROFD_CLIPPED);
    return (profd_text){out->data, out->size};
}

#endif
