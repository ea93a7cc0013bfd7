/* Defines small helpers that every layer uses: sizes, clocks and a non-cryptographic hash. */
#ifndef BASE_UTIL_H
#define BASE_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define NS_PER_MS INT64_C(1000000)
#define NS_PER_S INT64_C(1000000000)

static inline int64_t clock_ns(clockid_t clock) {
    struct timespec now = {0};
    clock_gettime(clock, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

static inline int64_t now_ns(void) {
    return clock_ns(CLOCK_MONOTONIC);
}

static inline double seconds_of(int64_t ns) {
    return (double)ns / 1e9;
}

/* About three years. Longer durations are clamped, so that sums of times cannot overflow. */
#define MAX_SECONDS 1e8

/* Clamps the duration to between 0 and MAX_SECONDS. */
static inline int64_t ns_of(double seconds) {
    return seconds > 0 ? (int64_t)(MIN(seconds, MAX_SECONDS) * 1e9) : 0;
}

static inline double now_seconds(void) {
    return seconds_of(now_ns());
}

static inline double unix_seconds(void) {
    return seconds_of(clock_ns(CLOCK_REALTIME));
}

static inline struct timespec timespec_of(int64_t ns) {
    return (struct timespec){.tv_sec = ns / NS_PER_S, .tv_nsec = ns % NS_PER_S};
}

static inline void sleep_ms(int64_t ms) {
    struct timespec length = timespec_of(ms * NS_PER_MS);
    nanosleep(&length, NULL);
}

/* Never returns 0, which hash tables use to mark an empty entry. */
static inline uint64_t hash_mix(uint64_t seed, uint64_t value) {
    uint64_t x = (seed * 0x9e3779b97f4a7c15U + 0x632be59bd9b4e019U) ^ value;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93U;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93U;
    x ^= x >> 32;
    return x ? x : 1;
}

static inline uint64_t hash_bytes(uint64_t seed, const void *data, size_t size) {
    const unsigned char *bytes = data;
    seed = hash_mix(seed, size);
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = 0;
        memcpy(&word, bytes + at, MIN(size - at, sizeof word));
        seed = hash_mix(seed, word);
    }
    return seed;
}

static inline uint64_t hash_string(uint64_t seed, const char *string) {
    return hash_bytes(seed, string, strlen(string));
}

static inline bool starts_with(const char *string, const char *prefix) {
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

static inline bool ends_with(const char *string, const char *suffix) {
    size_t length = strlen(string), tail = strlen(suffix);
    return length >= tail && strcmp(string + length - tail, suffix) == 0;
}

static inline const char *base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

#endif
