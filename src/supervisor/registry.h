/*
 * Tracks the rank processes on this host, and the job attempts that they belong to. A supervisor
 * may see several attempts: one after another when a launcher restarts its workers, or side by side
 * when a script starts more than one job. An inner attempt is a job that a rank of another started.
 */
#ifndef SUPERVISOR_REGISTRY_H
#define SUPERVISOR_REGISTRY_H

#include "cluster/cluster.h"
#include "os/stop.h"
#include "stacks/dump.h"
#include "supervisor/diagnoser.h"
#include "supervisor/rank_process.h"
#include "supervisor/saver.h"

typedef struct job_attempt {
    struct job_attempt *next; /* the next older attempt */
    uint64_t key;             /* 0 until a rank has joined */
    int size;
    rank_state *ranks; /* the array that this attempt's snapshots use */
    int64_t began_ns;
    pid_t owner; /* of an inner attempt: the rank process that started it; else 0 */
    int owner_rank;
    stopper stopper; /* ends an inner attempt's ranks after its verdict */
    bool is_closed;  /* it has had its verdict, or has ended */
    bool has_had_verdict;
    bool has_wrong_results; /* its verdict holds even if every rank exits cleanly */
    bool is_provisional;    /* it holds ranks only until one of them joins its job */
    bool is_spread;         /* some of its ranks are on other hosts */
    bool has_departed_rank; /* a rank has left to join another job, and is not observed here */

    /* These fields hold the state of judging. */
    cluster *cluster;
    diagnoser diagnoser;
    int64_t judged_ns;
    bool has_changed; /* a rank has changed since `judged_ns` */
    bool is_troubled, is_settling;
    bool has_diverged;        /* that finding was given, or is not wanted */
    stack_dump *dump;         /* under way, or NULL */
    uint64_t dumped_question; /* the serial of the last question that stacks were taken for */
    enum {
        INTERRUPT_REPORT_NONE,
        INTERRUPT_REPORT_WANTED,
        INTERRUPT_REPORT_READY
    } interrupt_report;

    /* A verdict that is acted on once its report is saved. */
    cluster_result verdict;
    /*
     * When the verdict was reached, or when the last rank ended if the launcher replaced the ranks
     * sooner. A launcher does not wait for the report, and this tells its new ranks from the old.
     */
    int64_t decided_ns;
    int64_t rescuing_since_ns; /* the report waits for the rescue; 0 once that is over */
    saver *saver;
    int64_t saving_since_ns;
} job_attempt;

typedef struct {
    rank_process *processes; /* newest first */
    job_attempt *attempts;   /* newest first */
    const char *host;
    bool spans_hosts; /* the launcher says that every attempt spans hosts */
} registry;

job_attempt *registry_add_attempt(registry *self, int size);
/* Returns the newest attempt that is not an inner one, which is the launcher's job, or NULL. */
job_attempt *registry_current(const registry *self);
/* Like registry_current. But if the launcher's processes only start other jobs, the newest of
 * those. */
job_attempt *registry_main_job(const registry *self);
/* Puts a process that has begun to join a job into that job's attempt. */
void registry_assign(registry *self, rank_process *newcomer);
/*
 * Under another launcher an attempt begins only when a rank joins. This keeps a provisional one for
 * ranks that take long to get that far.
 */
void registry_watch_early_ranks(registry *self, int64_t now);
/* The live process with that id, or NULL. */
rank_process *registry_find(const registry *self, pid_t id);
/* Frees processes that can no longer matter. */
void registry_tidy(registry *self);
void registry_drop_attempt(registry *self, job_attempt *gone);
void registry_free(registry *self);

/* Whether the process is one of the attempt's ranks, or is expected to become one. */
bool attempt_includes(const registry *self, const job_attempt *of, const rank_process *who);
/* The flags of all of its ranks on this host, or-ed together. */
uint32_t attempt_flags(const registry *self, const job_attempt *of);
bool attempt_has_life(const registry *self, const job_attempt *of);
/* When its last rank ended, if a new process has since taken the place of one of them; else 0. */
int64_t attempt_replaced_at(const registry *self, const job_attempt *of);
/* Brings `is_spread` up to date. */
void attempt_look_for_hosts(const registry *self, job_attempt *of, int64_t now);
/* Fills in the attempt's `ranks` from its processes. Valid until a ledger is read again. */
snapshot attempt_snapshot(const registry *self, job_attempt *of, int64_t now);

#endif
