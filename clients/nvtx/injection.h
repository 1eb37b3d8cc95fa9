/* What the files of the NVTX injection library offer one another. */
#ifndef PROFD_INJECTION_H
#define PROFD_INJECTION_H

#define NVTX_NO_IMPL /* only its types */
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtPayload.h>
#include <wchar.h>

#include "writer.h"

/* registry.c: what a program registers lasts for good, since it may keep the handle. */

/* Equal strings have one address, which serves as the handle of a string or a domain. */
const profd_text *intern(profd_text text);

void *keep(size_t size); /* zeroed; NULL once too much is kept */

enum registered { CATEGORY, SCHEMA };
void remember(enum registered kind, nvtxDomainHandle_t domain, uint64_t id, const void *value);
const void *recall(enum registered kind, nvtxDomainHandle_t domain, uint64_t id);

/* `room` takes one byte more than a name may have, so that the core sees when it is too long. */
enum { NAME_ROOM = PROFD_MAX_NAME + 8 };
profd_text narrow(const wchar_t *wide, char room[static NAME_ROOM]);

/* pytorch.c: returns whether the range is worth recording. */
bool adapt_pytorch_operator(profd_label *label, struct writer *args);

/* payloads.c */
uint64_t register_schema(nvtxDomainHandle_t domain, const nvtxPayloadSchemaAttr_t *attributes);
uint64_t register_enum(nvtxDomainHandle_t domain, const nvtxPayloadEnumAttr_t *attributes);
/* Writes their fields as args. One that is the event's message goes to `name` instead. */
void put_payloads(struct writer *out, nvtxDomainHandle_t domain, const nvtxPayloadData_t *payloads,
                  size_t count, profd_text *name);

#endif
