/* Reads a job's source files, to quote their lines and to outline their control flow. */
#ifndef REPORT_SOURCE_H
#define REPORT_SOURCE_H

#include "base/map.h"
#include "model/stack.h"

#include <stdbool.h>

typedef struct {
    pool memory;
    map files;
    int64_t parsing_ns; /* spent so far */
    bool only_python; /* the paths come from a stranger's file, which must not get others quoted */
} sources;

typedef enum {
    BLOCK_DEF,
    BLOCK_IF,
    BLOCK_ELSE, /* `line` and `code` are those of its `if` */
    BLOCK_FOR,
    BLOCK_WHILE,
    BLOCK_EXCEPT, /* a handler that does not raise again; it governs the body of its `try` */
    BLOCK_BREAK,
    BLOCK_CONTINUE,
    BLOCK_RETURN,
    BLOCK_EXIT, /* a statement that can end the process with code 0 */
    BLOCK_KINDS
} block_kind;

/* A statement that steers the flow of control, and the lines that it governs. */
typedef struct {
    block_kind kind;
    const char *file, *code;
    int line, first, last;
    bool tests_rank;
    bool is_periodic; /* a test of a remainder */
    bool is_constant; /* a test with the same result, or a `for` of one length, on all ranks */
} block;

typedef struct {
    const block *blocks;
    size_t count;
} outline;

void sources_free(sources *cache);
/* Returns the line without its indentation, or "" if the file cannot be read. */
const char *source_at(sources *cache, const char *file, int number);
/*
 * Has Python parse the file. The outline is empty if that fails, or if this cache has used up its
 * time.
 */
outline source_outline(sources *cache, const char *file);

#endif
