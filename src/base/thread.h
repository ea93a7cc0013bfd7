#ifndef BASE_THREAD_H
#define BASE_THREAD_H

#include <pthread.h>
#include <stdbool.h>
#include <sys/types.h>

#define OWN_THREAD_PREFIX "instep-"

/* Starts a thread that takes none of the host program's signals. `role` has at most 8 letters. */
bool thread_start(pthread_t *thread, const char *role, void *(*run)(void *), void *argument);
/* The kernel's id of this thread, without a system call after the first. */
pid_t thread_id(void);

#endif
