#ifndef BASE_ERROR_H
#define BASE_ERROR_H

#include <instep/status.h>

enum { ERROR_CAPACITY = 768 };

void set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Sets this thread's message and yields `status`. A macro, so that analysers see the value. */
#define fail(status, ...) (set_error(__VA_ARGS__), (status))
#define fail_no_memory() fail(INSTEP_NO_RESOURCE, "out of memory")

#endif
