/* The variable part of an event: its args, flows and stack, and a label that the table had no room
 * for. */
#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum { ITEM_HEADER = sizeof(uint32_t) };

static uint32_t item_header(const char *item) {
    uint32_t header;
    memcpy(&header, item, sizeof header);
    return header;
}

static uint32_t item_tag(const char *item) { return item_header(item) >> 24; }
static size_t item_size(const char *item) { return ITEM_HEADER + (item_header(item) & 0xffffff); }

static bool reserve(struct buffer *buffer, size_t size) {
    if (size <= buffer->capacity) return true;
    char *data = realloc(buffer->data, 2 * size);
    if (!data) return false;
    buffer->data = data;
    buffer->capacity = 2 * size;
    return true;
}

bool details_add_label(struct buffer *details, const union packed_label *packed, size_t size) {
    uint32_t header = PROFD_DETAIL_LABEL << 24 | (uint32_t)size;
    if (!reserve(details, ITEM_HEADER + size)) return false;
    memcpy(mempcpy(details->data, &header, ITEM_HEADER), packed, size);
    details->size = ITEM_HEADER + size;
    return true;
}

const void *details_label(const struct buffer *details) { return details->data + ITEM_HEADER; }

bool details_add_stack(struct buffer *details, profd_stack stack) {
    uint32_t item[] = {PROFD_DETAIL_STACK << 24 | sizeof stack, stack};
    return details_merge(details, (profd_text){(const char *)item, sizeof item});
}

static void remove_namesake(struct buffer *details, const char *arg) {
    for (size_t at = 0; at < details->size; at += item_size(details->data + at)) {
        char *item = details->data + at;
        if (item_tag(item) == PROFD_DETAIL_ARG && !strcmp(item + ITEM_HEADER, arg + ITEM_HEADER)) {
            size_t size = item_size(item);
            details->size -= size;
            memmove(item, item + size, details->size - at);
            return;
        }
    }
}

/* Returns whether every item found room. */
bool details_merge(struct buffer *details, profd_text more) {
    bool complete = true, may_repeat = details->size > 0;
    for (size_t at = 0; at < more.size; at += item_size(more.data + at)) {
        const char *item = more.data + at;
        if (may_repeat && item_tag(item) == PROFD_DETAIL_ARG) remove_namesake(details, item);
        size_t size = details->size + item_size(item);
        if (size <= MAX_LABEL + PROFD_MAX_DETAILS && reserve(details, size)) {
            memcpy(details->data + details->size, item, item_size(item));
            details->size = size;
        } else {
            complete = false;
        }
    }
    return complete;
}
