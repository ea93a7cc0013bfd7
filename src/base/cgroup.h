/* Where this process's control group (version 2) keeps its files. */
#ifndef BASE_CGROUP_H
#define BASE_CGROUP_H

#include <stdbool.h>

enum { CGROUP_PATH_BYTES = 4200 };

/* Of the group itself, or of the one `above` levels up. False past the root. */
bool cgroup_file(char path[CGROUP_PATH_BYTES], int above, const char *name);

#endif
