#ifndef SUPERVISOR_BLOCKED_H
#define SUPERVISOR_BLOCKED_H

#include "supervisor/procfs.h"

/* What the kernel shows a thread to be doing, as words that follow "is". May add nothing. */
void describe_blocking(text *out, pid_t id, const process_info *thread);

#endif
