/* Settings that arrive as text. */
#ifndef BASE_ENV_H
#define BASE_ENV_H

#include <stdbool.h>

/* A whole decimal number within the bounds. */
bool parse_number(const char *string, long lowest, long highest, long *number);
/* "90", "90s", "500ms", "10m" or "1.5h", as seconds. */
bool parse_duration(const char *string, double *seconds);

/* NULL if unset or empty. */
const char *env_string(const char *name);
long env_number(const char *name, long fallback);
/* Set to anything but "", "0", "false", "no" or "off". */
bool env_flag(const char *name);

#endif
