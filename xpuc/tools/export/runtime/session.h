/* The library's interface, without the model's name. */
#pragma once

#include <stdint.h>

#include "dlpack.h"

typedef struct Session Session;

int open_session(const char *folder, const char *device, Session **session);
int call_session(Session *session, const char *entry, const DLTensor *inputs, DLTensor *results);
int reset_session(Session *session, const uint64_t *seed);
void close_session(Session *session);
const char *device_of(const Session *session);
const char *target_of(const Session *session);
const char *last_message(void);
