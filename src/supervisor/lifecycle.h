/*
 * Defines the phases of a job, until the supervisor exits, as a pure state machine.
 * docs/architecture.md has the diagram. ending.c feeds it events and carries out its actions.
 */
#ifndef SUPERVISOR_LIFECYCLE_H
#define SUPERVISOR_LIFECYCLE_H

#include "cluster/cluster.h"

typedef enum {
    PHASE_RUNNING,
    PHASE_HOLDING,           /* after a verdict, the job is left alive for a debugger */
    PHASE_INTERRUPTING,      /* a signal came; it is passed on once the reports are out */
    PHASE_STOPPING_RANKS,    /* the ranks were signalled, and have until the deadline */
    PHASE_AWAITING_LAUNCHER, /* the user's launcher may exit, or start new ranks */
    PHASE_STOPPING_LAUNCHER,
    PHASE_CONCLUDING,       /* the job has ended here, and its last round is under way */
    PHASE_SWEEPING,         /* what a failed job left running is being killed */
    PHASE_AWAITING_RESTART, /* until the host with the store has begun the next attempt */
    PHASE_DONE,
} phase;

/* What the launcher leaves to be done once the supervisor has stopped the ranks. */
typedef enum {
    AFTER_STOP_END,            /* nothing, since the ranks were the whole job */
    AFTER_STOP_AWAIT_LAUNCHER, /* the user's launcher decides whether the job goes on */
    AFTER_STOP_KEEP_WATCHING,  /* a notebook kernel may live on, and start another job */
} after_stop;

typedef struct {
    phase phase;
    int fault_code;        /* the exit code of the verdict that is ending the job, or 0 */
    int exit_code;         /* the command's exit code, set from PHASE_SWEEPING on */
    int signal;            /* the signal that interrupted the job, or 0 */
    bool restarts;         /* another attempt follows this one */
    int64_t since_ns;      /* when the fault or the signal came */
    int64_t busy_ns;       /* when the user's launcher was last seen at work after the fault */
    bool launcher_decides; /* it has seen ranks fail, so the job has succeeded if it does */
    bool is_unnoticed;     /* the fault spoiled the results, and no rank has failed of it */
    int unnoticed_code;    /* of such a fault in an earlier job of the same launcher, or 0 */
    int inner_code;   /* of the last verdict on a job that the launcher's only process started */
    int64_t inner_ns; /* when that came */
} lifecycle;

/* The current state of the job, which ON_TICK carries. */
typedef struct {
    after_stop after_stop;
    bool is_reporting;      /* stacks are being taken, or a report is being saved */
    bool is_stopping;       /* signalled processes are still there */
    bool has_ended;         /* everything that was started on this host has ended */
    int job_exit_code;      /* valid once `has_ended` is set */
    bool has_new_ranks;     /* ranks have connected since the fault */
    bool launcher_restarts; /* the user's launcher is set to restart failed workers */
    bool has_failed_rank;   /* a rank that a verdict was about has ended, and not with code 0 */
    bool launcher_is_busy;  /* it, or something that it started, uses the CPU */
    bool is_judged;         /* no further result can come, and none is still to be delivered */
    next_attempt next_attempt;
} job_facts;

typedef struct {
    enum {
        ON_TICK,
        ON_VERDICT,       /* a verdict that ends the job */
        ON_HELD_VERDICT,  /* a verdict under --on-fault hold */
        ON_INNER_VERDICT, /* a verdict on a job that the launcher's process only started */
        ON_SIGNAL,
        ON_STORE_LOST,
    } kind;
    int64_t now;
    int number;             /* a verdict's exit code, or the signal */
    bool restarts;          /* for ON_VERDICT: another attempt follows */
    bool has_wrong_results; /* for a verdict: it holds even if every rank exits cleanly */
    job_facts facts;
} lifecycle_event;

typedef enum {
    DO_NOTHING,
    DO_STOP_RANKS,
    DO_REPORT_INTERRUPT,
    DO_PASS_ON_SIGNAL,
    DO_KILL_NOW, /* kill without waiting for the deadline */
    DO_STOP_LAUNCHER,
    DO_STOP_STUCK_LAUNCHER,
    DO_SWEEP,
    DO_RESTART,
} lifecycle_action;

typedef struct {
    lifecycle next;
    lifecycle_action action;
} transition;

transition lifecycle_step(lifecycle state, lifecycle_event event);

#endif
