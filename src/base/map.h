/* A hash map from non-zero 64-bit keys, which must be hashes already, to a number or a pointer. */
#ifndef BASE_MAP_H
#define BASE_MAP_H

#include <stddef.h>
#include <stdint.h>

typedef union {
    uint64_t number;
    const void *pointer;
} map_value;

typedef struct {
    uint64_t key;
    map_value value;
} map_entry;

typedef struct {
    map_entry *entries;
    size_t capacity, count;
} map;

/* NULL if absent. */
map_value *map_find(const map *table, uint64_t key);
/* Adds a zero value if absent. NULL if out of memory. Valid until the next insertion. */
map_value *map_slot(map *table, uint64_t key);
void map_free(map *table);

#endif
