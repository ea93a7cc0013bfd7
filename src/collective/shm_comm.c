/* Lays out a communicator's shared memory, waits for each round, and detects dead members. */
#include "collective/shm_comm.h"

#include "base/error.h"
#include "base/util.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

/*
 * The round counter starts just below its wrap-around, so that every job exercises the wrap at
 * start-up and none first meets it weeks into a run.
 */
#define FIRST_ROUND (UINT32_MAX - 20)

enum { QUICK_POLLS = 32, SPIN_NS = 5000, BACKGROUND_SPIN_NS = 30000, YIELD_NS = 300000 };
enum { CROWDED_WAITS_PER_SLEEP = 32 };

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
}

size_t shm_comm_memory_bytes(int size, size_t slot_bytes) {
    return sizeof(control_block) + 2 * (size_t)size * (SLOT_HEADER_BYTES + slot_bytes);
}

static shm_comm lay_out(void *memory, int size, size_t slot_bytes) {
    return (shm_comm){.control_block = memory,
                      .slots = (char *)memory + sizeof(control_block),
                      .slot_bytes = slot_bytes,
                      .size = size,
                      .round = FIRST_ROUND};
}

void shm_comm_prepare(void *memory, int size, size_t slot_bytes) {
    shm_comm all = lay_out(memory, size, slot_bytes);
    for (int member = 0; member < size; member++)
        for (uint32_t round = FIRST_ROUND - 2; round != FIRST_ROUND; round++)
            shm_comm_slot(&all, member, round)->stamp = round;
}

static struct flock lock_of(int member) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = member, .l_len = 1};
}

bool shm_comm_attach(shm_comm *self, void *memory, int fd, int index, int size, size_t slot_bytes) {
    *self = lay_out(memory, size, slot_bytes);
    self->fd = fd;
    self->index = index;
    self->process = getpid();
    /*
     * The lock shows that this member is alive: the kernel drops it at death or exec, and no child
     * inherits it.
     */
    struct flock lock = lock_of(index);
    return fd < 0 || fcntl(fd, F_SETLK, &lock) == 0;
}

static void wake_all(control_block *shared) {
    atomic_fetch_add(&shared->wake_futex, 1);
    syscall(SYS_futex, &shared->wake_futex, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void shm_comm_leave(shm_comm *self) {
    self->control_block->left[self->index] = true;
    wake_all(self->control_block);
}

void shm_comm_give_up(shm_comm *self) {
    uint32_t nobody = 0;
    atomic_compare_exchange_strong(&self->control_block->aborted_by, &nobody,
                                   (uint32_t)self->index + 1);
    wake_all(self->control_block);
}

/* No wake-up is lost: a sleeper increments `sleepers` and then reads `diversions`. */
void shm_comm_tell_diversion(const shm_comm *self) {
    atomic_fetch_add(&self->control_block->diversions, 1);
    if (atomic_load(&self->control_block->sleepers))
        wake_all(self->control_block);
}

static bool has_published(const shm_comm *self, int member) {
    return atomic_load_explicit(&shm_comm_slot(self, member, self->round)->stamp,
                                memory_order_acquire) == shm_comm_stamp(self);
}

/*
 * Returns the first member, starting at `from`, that has not published this round, or the
 * communicator's size if all have.
 */
static int first_missing(const shm_comm *self, int from) {
    while (from < self->size && (from == self->index || has_published(self, from)))
        from++;
    return from;
}

/*
 * No wake-up is lost. A sleeper increments `sleepers` and then reads the slots; a publisher stores
 * its slot and then reads `sleepers`. Both go through a sequentially consistent operation in
 * between, so at least one sees the other's write. Only a member that finds the round complete
 * wakes the sleepers, and the last one to publish always finds it complete.
 */
static void wake_sleepers_if_complete(const shm_comm *self) {
#if defined(INSTEP_THREAD_SANITIZER)
    /* ThreadSanitizer does not support fences, so a read-modify-write stands in for one. */
    uint32_t sleepers = atomic_fetch_add(&self->control_block->sleepers, 0);
#else
    atomic_thread_fence(memory_order_seq_cst);
    uint32_t sleepers = atomic_load_explicit(&self->control_block->sleepers, memory_order_relaxed);
#endif
    if (sleepers && first_missing(self, 0) == self->size)
        wake_all(self->control_block);
}

static void sleep_one_slice(shm_comm *self) {
    control_block *shared = self->control_block;
    int64_t start = now_ns();
    uint32_t wake_futex = shared->wake_futex;
    atomic_fetch_add(&shared->sleepers, 1);
    int64_t left_ns = self->wake_at_ns ? MAX(self->wake_at_ns - start, 0) : WAIT_SLICE_NS;
    struct timespec slice = timespec_of(MIN(left_ns, WAIT_SLICE_NS));
    if (first_missing(self, 0) < self->size && !shm_comm_has_diversions(self))
        syscall(SYS_futex, &shared->wake_futex, FUTEX_WAIT, wake_futex, &slice, NULL, 0);
    atomic_fetch_sub(&shared->sleepers, 1);
    /* A much longer sleep means that the job was suspended, which must not count as a timeout. */
    self->waited_ns += MIN(now_ns() - start, 4 * WAIT_SLICE_NS);
}

static bool is_dead(const shm_comm *self, int member) {
    struct flock lock = lock_of(member);
    return self->fd >= 0 && fcntl(self->fd, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

static int number_of(const shm_comm *self, int member) {
    return self->numbers && member < self->size ? self->numbers[member] : member;
}

static instep_status reason_to_stop(const shm_comm *self, int64_t timeout_ns) {
    uint32_t aborted_by = self->control_block->aborted_by;
    int late = self->size;
    for (int m = first_missing(self, 0); m < self->size; m = first_missing(self, m + 1)) {
        bool left = self->control_block->left[m];
        /* The member may have published just before it left or died, so check again afterwards. */
        if ((left || is_dead(self, m)) && !has_published(self, m))
            return fail(
                INSTEP_PEER_GONE,
                "Connection closed by peer: member %d of the group %s before this call was done",
                number_of(self, m), left ? "left it" : "ended");
        late = MIN(late, m);
    }
    if (late == self->size)
        return INSTEP_PENDING;
    if (timeout_ns > 0 && self->waited_ns >= timeout_ns)
        return fail(INSTEP_TIMEOUT, "Timed out waiting %lldms for member %d of the group",
                    (long long)(timeout_ns / NS_PER_MS), number_of(self, late));
    if (aborted_by)
        return fail(INSTEP_PEER_GONE, "member %d of the group gave up after an error or an abort",
                    number_of(self, (int)(aborted_by - 1) % INSTEP_MAX_MEMBERS));
    return INSTEP_PENDING;
}

/* Notes this member's core, and returns whether `member` last waited on the same one. */
static bool shares_core_with(const shm_comm *self, int member) {
    _Atomic int *core_of = self->control_block->core_of;
    int core = sched_getcpu() + 1;
    /* Storing an unchanged value would take the cache line from every other member. */
    if (atomic_load_explicit(&core_of[self->index], memory_order_relaxed) != core)
        atomic_store_explicit(&core_of[self->index], core, memory_order_relaxed);
    return core && atomic_load_explicit(&core_of[member], memory_order_relaxed) == core;
}

static bool spin_then_yield(shm_comm *self, patience how, int missing) {
    if (shares_core_with(self, missing)) {
        /*
         * Members that only yield to each other can stay on one core for tens of milliseconds while
         * another is idle. The kernel looks for an idle core when it wakes a thread, so sleep now
         * and then.
         */
        if (how == WAIT_IN_BACKGROUND || self->round % CROWDED_WAITS_PER_SLEEP < 2)
            return false;
        sched_yield(); /* spinning would only keep that member from running */
    }
    int64_t spin_ns = how == WAIT_IN_BACKGROUND ? BACKGROUND_SPIN_NS : SPIN_NS;
    int64_t limit_ns = how == WAIT_IN_BACKGROUND ? spin_ns : YIELD_NS;
    for (int64_t start = now_ns(), spent = 0; spent < limit_ns; spent = now_ns() - start) {
        for (int i = 0; i < QUICK_POLLS; i++) {
            if ((missing = first_missing(self, missing)) == self->size)
                return true;
            relax();
        }
        if (shm_comm_has_diversions(self))
            break;
        if (spent >= spin_ns)
            sched_yield(); /* the missing member may be waiting for this very core */
    }
    return false;
}

instep_status shm_comm_await(shm_comm *self, patience how, int64_t timeout_ns) {
    /*
     * Poll before the fence in wake_sleepers_if_complete, so that our store and our loads travel
     * between cores at the same time.
     */
    int missing = first_missing(self, 0);
    for (int i = 0; missing < self->size && how != WAIT_NOT_AT_ALL && i < QUICK_POLLS; i++) {
        relax();
        missing = first_missing(self, missing);
    }
    if (!self->waited_ns)
        wake_sleepers_if_complete(self);
    if (missing == self->size)
        return INSTEP_OK;
    if (how == WAIT_NOT_AT_ALL)
        return INSTEP_PENDING;
    if (!self->waited_ns && spin_then_yield(self, how, missing))
        return INSTEP_OK;
    if (how == WAIT_AWAKE)
        return INSTEP_PENDING;
    sleep_one_slice(self);
    return first_missing(self, 0) == self->size ? INSTEP_OK : reason_to_stop(self, timeout_ns);
}
