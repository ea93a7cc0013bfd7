/*
 * Declares the shared-memory communicator, which connects the members of a group on one host.
 *
 * All traffic moves in rounds. In each, every member writes its data, publishes the round in its
 * own slot, waits until all others have, and reads theirs. Each member has two slots, used in
 * turn. That needs no closing barrier: a member that has published round r + 1 has finished reading
 * round r, and nobody fills round r + 2 before it has seen every member publish r + 1.
 */
#ifndef COLLECTIVE_SHM_COMM_H
#define COLLECTIVE_SHM_COMM_H

#include "collective/routes.h"

#include <instep/collective.h>

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum { CACHE_LINE = 64, INLINE_BYTES = 32, SLOT_HEADER_BYTES = 128 };

/* Raise this version with any change to the shared memory's layout, on which members must agree. */
enum { SHM_COMM_LAYOUT = 5 };

/*
 * A member's description of its call, which the others compare with their own. It lies in the cache
 * line that publishes the call's first round.
 */
typedef struct {
    uint64_t size, digest;
    uint32_t position;
    unsigned op : 4, dtype : 4, reduce : 4, root : 20;
} signature;

typedef struct {
    _Atomic uint32_t stamp; /* of the last round published; only ever compared for equality */
    signature signature;
    char inline_data[INLINE_BYTES];
} slot;

_Static_assert(sizeof(slot) == CACHE_LINE, "a tiny call must cost one cache line per member");

typedef struct {
    _Alignas(SLOT_HEADER_BYTES) _Atomic uint32_t wake_futex; /* the futex that sleepers wait on */
    _Alignas(SLOT_HEADER_BYTES) _Atomic uint32_t sleepers;
    _Atomic uint32_t aborted_by; /* 1 + the index of the first member that gave up, or 0 */
    _Atomic uint32_t diversions; /* rises after a member has diverted a call to the backend */
    _Atomic bool left[INSTEP_MAX_MEMBERS];
    /* 1 + the core on which each member last had to wait, or 0. It only guides how others wait. */
    _Alignas(SLOT_HEADER_BYTES) _Atomic int core_of[INSTEP_MAX_MEMBERS];
    _Alignas(SLOT_HEADER_BYTES) route_table routes;
} control_block;

typedef struct {
    control_block *control_block;
    char *slots;
    size_t slot_bytes; /* the bytes of data in a slot, without its header */
    int fd;            /* each member locks one byte while it lives; -1 if members are threads */
    int index, size;
    const int *numbers; /* each member's rank in the group, if the group spans several hosts */
    pid_t process;
    uint32_t round;    /* the round being filled or awaited */
    int64_t waited_ns; /* the time spent asleep in this round */

    /* These stay 0 unless calls can be diverted. */
    uint32_t position;        /* of the current call */
    uint32_t seen_diversions; /* a wait ends early if the control block counts more */
    int64_t wake_at_ns;       /* if it is not 0, no sleep lasts past this time */
} shm_comm;

size_t shm_comm_memory_bytes(int size, size_t slot_bytes);
/* The process that created the memory calls this once, before any member attaches. */
void shm_comm_prepare(void *memory, int size, size_t slot_bytes);
bool shm_comm_attach(shm_comm *self, void *memory, int fd, int index, int size, size_t slot_bytes);
/* After this, members that wait for this member get INSTEP_PEER_GONE. */
void shm_comm_leave(shm_comm *self);
/* After this, members that wait for any member get INSTEP_PEER_GONE. */
void shm_comm_give_up(shm_comm *self);
/* Makes the members that wait look at the routes of their calls again. */
void shm_comm_tell_diversion(const shm_comm *self);

static inline bool shm_comm_has_diversions(const shm_comm *self) {
    return self->control_block->diversions != self->seen_diversions;
}

/*
 * A round that was published for a call which was then diverted is used again for the next call.
 * The position makes the stale stamp differ.
 */
static inline uint32_t shm_comm_stamp(const shm_comm *self) {
    return self->round + self->position;
}

static inline slot *shm_comm_slot(const shm_comm *self, int member, uint32_t round) {
    size_t index = 2 * (size_t)member + (round & 1);
    return (slot *)(self->slots + index * (SLOT_HEADER_BYTES + self->slot_bytes));
}

/* Returns where a payload of `bytes` goes: in the slot's first cache line if it fits there. */
static inline char *slot_data(slot *in, size_t bytes) {
    return bytes <= INLINE_BYTES ? in->inline_data : (char *)in + SLOT_HEADER_BYTES;
}

static inline void shm_comm_publish(shm_comm *self) {
    /* The release ensures that whoever sees the stamp also sees the signature and data. */
    atomic_store_explicit(&shm_comm_slot(self, self->index, self->round)->stamp,
                          shm_comm_stamp(self), memory_order_release);
}

/* Starts to fetch what another member has published, for a caller that has other work first. */
static inline void shm_comm_prefetch(const shm_comm *self) {
    __builtin_prefetch(shm_comm_slot(self, self->index ? 0 : self->size - 1, self->round));
}

typedef enum {
    WAIT_NOT_AT_ALL,
    WAIT_AWAKE,         /* spin, then yield the core a while, but do not sleep */
    WAIT_ONE_SLICE,     /* spin and yield, then sleep for at most WAIT_SLICE_NS */
    WAIT_IN_BACKGROUND, /* spin briefly and sleep: the core is wanted for compute */
} patience;

#define WAIT_SLICE_NS INT64_C(50000000)

/*
 * Returns INSTEP_OK once all members have published this round. INSTEP_PENDING means "call again".
 */
instep_status shm_comm_await(shm_comm *self, patience how, int64_t timeout_ns);

static inline void shm_comm_next_round(shm_comm *self) {
    self->round++;
    self->waited_ns = 0;
}

#endif
