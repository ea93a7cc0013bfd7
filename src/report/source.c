/* Loads source files, and runs outline.py on them. */
#include "report/source.h"

#include "base/text.h"
#include "base/util.h"
#include "os/locate.h"
#include "os/spawn.h"

#include <ctype.h>
#include <jansson.h>
#include <sys/stat.h>

/* The main loop waits for the parser, and other hosts count it as lost after 4 s. */
#define PARSING_NS (2500 * NS_PER_MS)

enum { MAX_FILE_BYTES = 4 << 20, MAX_CACHED_BYTES = 32 << 20, MAX_QUOTED_BYTES = 200 };

typedef struct {
    const char **lines; /* with their indentation */
    int count;
    bool is_parsed;
    outline outline;
} source_file;

void sources_free(sources *cache) {
    pool_free(&cache->memory);
    map_free(&cache->files);
}

/* Python counts "\n", "\r\n" and a lone "\r" as line ends, and skips a byte order mark. */
static void split_lines(source_file *file, const text *content, pool *memory) {
    const char *at = text_string(content), *end = at + content->length;
    size_t capacity = 1;
    for (const char *scan = at; scan < end; scan++)
        capacity += *scan == '\n' || *scan == '\r';
    file->lines = POOL_NEW(memory, const char *, capacity);
    at += starts_with(at, "\xef\xbb\xbf") ? 3 : 0;
    while (file->lines && at < end) {
        const char *stop = at;
        while (stop < end && *stop != '\n' && *stop != '\r')
            stop++;
        size_t length = MIN((size_t)(stop - at), (size_t)MAX_QUOTED_BYTES);
        while (length && (isspace((unsigned char)at[length - 1]) || (at[length] & 0xc0) == 0x80))
            length--;
        file->lines[file->count++] = pool_string(memory, at, length);
        at = stop + (stop[0] == '\r' && stop[1] == '\n' ? 2 : 1);
    }
}

/* Returns NULL if memory runs out. */
static source_file *load(sources *cache, const char *path) {
    map_value *known = map_slot(&cache->files, hash_string(0, path));
    if (!known || known->pointer)
        return known ? (source_file *)known->pointer : NULL;
    struct stat info;
    text content = {0};
    source_file *file = POOL_NEW(&cache->memory, source_file, 1);
    if (file && cache->memory.total < MAX_CACHED_BYTES && stat(path, &info) == 0 &&
        S_ISREG(info.st_mode) && text_add_file(&content, path, MAX_FILE_BYTES))
        split_lines(file, &content, &cache->memory);
    text_free(&content);
    known->pointer = file;
    return file;
}

const char *source_at(sources *cache, const char *file, int number) {
    const source_file *loaded =
        cache->only_python && !ends_with(file, ".py") ? NULL : load(cache, file);
    const char *line =
        loaded && number >= 1 && number <= loaded->count ? loaded->lines[number - 1] : "";
    return line + strspn(line, " \t");
}

static bool read_block(block *out, json_t *entry, pool *memory) {
    static const char *const kinds[BLOCK_KINDS] = {"def",    "if",    "else",     "for",    "while",
                                                   "except", "break", "continue", "return", "exit"};
    enum { TESTS_RANK = 1, IS_CONSTANT = 2, IS_PERIODIC = 4 };
    const char *kind = "", *code = "";
    int flags = 0;
    if (json_unpack(entry, "[siiisi]", &kind, &out->line, &out->first, &out->last, &code, &flags))
        return false;
    out->code = pool_copy(memory, code);
    out->tests_rank = flags & TESTS_RANK;
    out->is_periodic = flags & IS_PERIODIC;
    out->is_constant = flags & IS_CONSTANT;
    for (out->kind = BLOCK_DEF; out->kind < BLOCK_KINDS; out->kind++)
        if (strcmp(kind, kinds[out->kind]) == 0)
            return true;
    return false;
}

static json_t *run_parser(const char *path, int64_t limit_ns) {
    static char parser[] = {
#include "outline.inc"
        0};
    text python = {0}, output = {0};
    find_python(&python);
    /* With -I and -S, nothing of the job's or of any package is imported. */
    char *arguments[] = {
        (char *)text_string(&python), "-I", "-S", "-c", parser, (char *)path, NULL};
    json_t *entries = spawn_for_output(arguments, &output, limit_ns)
                          ? json_loadb(text_string(&output), output.length, 0, NULL)
                          : NULL;
    text_free(&python);
    text_free(&output);
    return entries;
}

outline source_outline(sources *cache, const char *file) {
    source_file *loaded = ends_with(file, ".py") ? load(cache, file) : NULL;
    if (!loaded || !loaded->count || loaded->is_parsed || cache->parsing_ns >= PARSING_NS)
        return loaded ? loaded->outline : (outline){0};
    loaded->is_parsed = true;
    int64_t began_ns = now_ns();
    json_t *entries = run_parser(file, PARSING_NS - cache->parsing_ns);
    cache->parsing_ns += now_ns() - began_ns;
    block *blocks = POOL_NEW(&cache->memory, block, json_array_size(entries));
    for (size_t i = 0; blocks && i < json_array_size(entries); i++) {
        blocks[loaded->outline.count].file = file;
        loaded->outline.count +=
            read_block(&blocks[loaded->outline.count], json_array_get(entries, i), &cache->memory);
    }
    loaded->outline.blocks = blocks;
    json_decref(entries);
    return loaded->outline;
}
