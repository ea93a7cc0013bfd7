/* Defines a finding: what a rule detected, which ranks it suspects, and each rank's role. */
#ifndef VERDICT_FINDING_H
#define VERDICT_FINDING_H

#include "model/snapshot.h"
#include "model/splits.h"

typedef enum {
    FINDING_NONE, /* as a cause: an imported snapshot does not show what went wrong */
    /* These can become verdicts, which end a job. Saved snapshots hold their numbers. */
    FINDING_MISMATCH,
    FINDING_DEADLOCK,
    FINDING_EXITED,
    FINDING_LEAK,
    FINDING_STALL,
    FINDING_ABSENT,
    FINDING_TRANSPORT,
    FINDING_GPU_MISUSE, /* only ever a warning */
    /* These are about a job that still runs. They are warnings unless the user makes them fatal. */
    FINDING_DIVERGED,
    FINDING_NONFINITE,
    FINDING_DATA,
    FINDING_UNWAITED,
    FINDING_SLOW, /* its rule reads an account, not a snapshot: see pace/slow.h */
    FINDING_KINDS
} finding_kind;

enum { VERDICT_KINDS = FINDING_TRANSPORT + 1 };

static inline bool is_advisory(finding_kind kind) {
    return kind >= FINDING_DIVERGED;
}

/* Whether this kind, as a verdict, holds even if every rank exits cleanly. */
static inline bool spoils_results(finding_kind kind) {
    return kind == FINDING_MISMATCH || is_advisory(kind);
}

typedef enum {
    CONFIDENCE_TIMED,     /* only a timeout makes it a fault */
    CONFIDENCE_SUSPECTED, /* unproved too, but reported as a notice at once */
    CONFIDENCE_SETTLING,  /* certain, but a short wait may show which rank is to blame */
    CONFIDENCE_PROVED,
} confidence;

typedef enum {
    REASON_NONE,
    REASON_SPLIT_SIZES,   /* mismatch: all_to_all sizes that do not pair up */
    REASON_MEMBER_LISTS,  /* mismatch: different groups made at one position */
    REASON_SMALL_BUFFER,  /* mismatch: a send whose size its receive does not take */
    REASON_SHORT_TIMEOUT, /* deadlock, unproved: a wait in it ends by itself within a minute */
    REASON_ON_STORE,      /* deadlock, unproved: something outside could set the key */
    REASON_OTHER_THREADS, /* deadlock, unproved: a rank has a thread that might act */
    REASON_QUEUED,        /* the calls were queued on a device; issued is not blocked */
    REASON_LEFT_GROUP,    /* exited: the rank lives, but destroyed the group */
    REASON_ALL_IDLE,      /* stall or transport: no wait is visible */
    REASON_UNSEEN_PEER,   /* stall or exited: the awaited ranks cannot be observed */
    REASON_CUT_OFF,       /* transport: a host does not answer */
    REASON_TIMED_OUT,     /* the job's own timeout has raised already */
    REASON_WRONG_GPU,     /* GPU misuse: the rank's current GPU is not that of its tensors */
    REASON_SHARED_GPU,    /* GPU misuse: two ranks use one GPU */
    REASON_NO_PROGRESS,   /* stall: no rank waits or sleeps, yet none makes progress */
    REASON_POLLED,        /* stall: like that, but ranks poll a call that others have not made */
    REASON_TWO_THREADS,   /* mismatch: several threads of a rank use the group */
    REASON_OTHER_PORTS,   /* absent: the ranks wait for each other at different ports */
    REASON_SAME_RANK,     /* absent: several processes try to join as one rank */
    /* The rest say why replicas have diverged. */
    REASON_STEP_COUNTS,
    REASON_UNEQUAL_START,
    REASON_CHANGED_OUTSIDE, /* weights were changed outside the optimizer's step */
    REASON_RATES,
    REASON_SCALES,
    REASON_BYPASSED,
    REASON_NO_SYNC,
    REASON_THAWED,
    REASON_UNSENT,
    REASON_HOOKED,
    REASON_GRADIENTS,
    REASON_OPTIMIZERS, /* equal gradients gave different weights */
    /* Only an imported snapshot gives this one. */
    REASON_MOST_ABSENT, /* stall: most ranks did not come, so the few that wait may be the wrong
                           ones */
} finding_reason;

enum { EXIT_USAGE = 2, EXIT_JOB_BUG = 70, EXIT_RETRY = 75 };

/* One rank's part in a finding. */
typedef struct {
    const call *call;        /* the call that the finding is about, or NULL */
    const call_stack *stack; /* at that call or its wait */
    const wait_view *wait;   /* NULL if it is not known to wait */
    const int *awaited;      /* ascending; shared between ranks that wait for the same thing */
    size_t awaited_count;
    bool awaits_any;
    /* In a finding about numbers: what the rank recorded, if it takes part. `stack` is of that. */
    const fingerprint *print;
    const rank_event *event;
} role;

/* Where two ranks fell out of step, before the call that exposed it. */
typedef struct {
    enum { DESYNC_NONE, DESYNC_IN_COUNTERS, DESYNC_IN_SITES } kind;
    int rank, other;
    bool rank_deviated; /* recent calls show that `rank`, not `other`, broke its pattern */
    const call *own, *others;
    int forwards, backwards, steps; /* how many more `rank` ran than `other`, just before */
} desync;

typedef struct finding {
    const struct finding *next;
    bool is_warning; /* the finding does not keep the job from going on */
    finding_kind kind;
    confidence confidence;
    finding_reason reason;
    difference difference;
    bool is_cycle; /* a deadlock, or a stall that is a cycle which could not be proved */
    int *suspects; /* ascending */
    size_t suspect_count;
    role *roles; /* by rank */
    desync desync;
    split_error splits; /* of REASON_SPLIT_SIZES */
    int exit_code;

    /* The policy uses these fields to decide when to give a notice or a verdict. */
    int64_t waited_ns;
    int64_t quiet_ns;       /* since any rank made a call or left a wait */
    int64_t backend_due_ns; /* when the job's own timeout may first raise, or 0 */
    double backend_timeout_s;
    /* If nobody waits: how long the job has made no progress, and its longest earlier pause. */
    int64_t paused_ns, usual_pause_ns;
    bool calls_go_on, may_be_evaluating; /* the latter if they do without backward passes */
    bool lacks_deadline;                 /* the wait may rightly outlast that timeout */
    bool is_guess; /* no evidence shows a rank blocked, so this may get a notice but no more */
    bool awaited_are_idle, wants_stacks;
    uint64_t place; /* a hash that is equal when the same fault recurs at the same line */

    const sequence_view *leaked; /* one of the leaked groups */
    size_t leaked_count;

    const rank_event *event; /* the event that the finding is based on, or NULL */

    /* Of a finding about numbers. */
    uint32_t step;           /* at which it first went wrong */
    const call_stack *stack; /* where the user should look */
    const rank_event *harm;  /* nonfinite: what came of `event` */
    int odd, other;          /* diverged: two ranks that differ; `odd` is a suspect if any is */
} finding;

typedef struct {
    const finding *first; /* in the order of the table of rules */
    const finding *cause; /* the one finding that is not a warning, or NULL */
    pool memory;
} findings;

static inline bool finding_is_proved(const finding *found) {
    return found->confidence >= CONFIDENCE_SETTLING && found->reason != REASON_TIMED_OUT;
}

/* Whether the finding is about a job that gets no further although no rank is blocked in a call. */
static inline bool nobody_waits(const finding *found) {
    return found->reason == REASON_ALL_IDLE || found->reason == REASON_NO_PROGRESS ||
           found->reason == REASON_POLLED;
}

const char *kind_name(finding_kind kind);

static inline bool is_excused(const snapshot *job, finding_kind kind) {
    return kind && (job->excused >> kind & 1);
}

#endif
