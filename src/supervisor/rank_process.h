/* Tracks a process on this host that has sent the supervisor its ledger. */
#ifndef SUPERVISOR_RANK_PROCESS_H
#define SUPERVISOR_RANK_PROCESS_H

#include "ledger/protocol.h"
#include "ledger/reader.h"
#include "model/snapshot.h"
#include "supervisor/vitals.h"

typedef struct {
    int64_t at_ns, cpu_ns, family_cpu_ns;
    uint64_t io_bytes;
    bool has_family;
} usage;

typedef struct rank_process {
    struct rank_process *next;
    process who;
    int connection, ledger_fd, dump_fd;
    void *memory;
    ledger_reader *reader;
    rank_state state; /* its `view` belongs to `reader` */
    struct job_attempt *attempt;
    int rank;
    int launched_rank, launched_size; /* what its launcher said; the size is 0 if that is unknown */
    uint64_t key;                     /* the job key with which it joined `attempt` */
    int64_t arrived_ns, changed_ns, checked_ns;
    int64_t alive_ns;           /* when it was last known not to be exiting */
    int64_t disturbed_until_ns; /* a stack dump may stop, trace or wake it until then */
    /* When a fault detached this notebook kernel from its attempt, or 0 once it joins again. */
    int64_t detached_ns;
    bool damage_told, death_examined, is_stuck_in_rescue;
    bool was_stopped;        /* the supervisor ended it while it was still running */
    uint64_t events_told;    /* how many of its events have been looked at */
    uint64_t sampled_total;  /* how many of its calls the leader has been told of */
    uint64_t sampled_prints; /* and how many of its fingerprints */
    rhythm_tracker rhythm;
    usage usage;
    vital_signs vitals;
    pool stack_memory;
} rank_process;

/* Takes ownership of the descriptors. Returns NULL if the ledger cannot be used. */
rank_process *rank_process_new(pid_t id, int connection, int ledger_fd, int dump_fd,
                               const char *host);
void rank_process_free(rank_process *self);
/* Reads the ledger, and /proc when that is due. Returns whether anything is new. */
bool rank_process_refresh(rank_process *self, int64_t now);
/* Call when the process's connection has closed, which usually means that it is ending. */
void rank_process_hung_up(rank_process *self, int64_t now);
void rank_process_ask(const rank_process *self, request_kind kind, int code, const char *path);
/* Reads /proc afresh, since an exiting process stays connected until its memory is freed. */
bool rank_process_has_begun_exit(const rank_process *self);
/* Whether the process still holds its end of the connection, which exec would have closed. */
bool rank_process_is_connected(const rank_process *self);
/* Call when a stack dump is over, so that the CPU time it cost does not make the rank look busy. */
void rank_process_end_disturbance(rank_process *self);

/* Marks a rank as ended, from a status as wait() gives it. */
void note_wait_status(rank_state *state, int wait_status, int64_t now);

#endif
