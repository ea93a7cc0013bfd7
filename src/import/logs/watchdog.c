/* Reads the lines of torch's NCCL watchdog, in each of their wordings. */
#include "import/logs/log.h"

#include "base/dtype.h"
#include "import/names.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

/* Whether a number follows the marker, and a paste has not been cut in the middle of it. */
static long whole_number_after(const char *line, const char *marker) {
    const char *at = after(line, marker);
    return at && at[strspn(at, "0123456789")] ? number_after(line, marker) : -1;
}

/* Reads "[PG ID 2 PG GUID 7(tp) Rank 1]", "[PG 0 (default_pg) Rank 1]" or "[name=7]". */
static void read_group(job_log *log, logged_timeout *into, const char *body) {
    const char *name = after(body, " PG GUID ") ? after(body, " PG GUID ") : after(body, "][name=");
    /* A bare number counts the groups that this rank has made, so only 0 is equal on all ranks. */
    name = name ? name : strstr(body, "[PG 0 ") ? "0" : NULL;
    into->is_subgroup |= !name && strstr(body, "[PG ");
    if (!name || into->group)
        return;
    int length = (int)MIN(strcspn(name, "( ]"), 64);
    char words[80];
    snprintf(words, sizeof words, "group %.*s", length, name);
    into->group = hash_string(0, words);
    into->is_default = strcmp(words, "group 0") == 0;
    into->group_words =
        into->is_default ? "the default group" : pool_copy(&log->into->memory, words);
}

static void read_work(call *made, const char *work) {
    const char *type = after(work, "OpType=");
    bool is_whole = type && strpbrk(type, ",)");
    long position = whole_number_after(work, "SeqNum=");
    long in = whole_number_after(work, "NumelIn="), out = whole_number_after(work, "NumelOut=");
    made->op = is_whole && !strstr(type, "COALESCED") ? operation_named(type) : OP_OTHER;
    /* Messages and batches are counted apart from collectives, or not at all. */
    made->position = position > 0 && made->op != OP_OTHER && operation_is_collective(made->op)
                         ? (uint64_t)position
                         : 0;
    long size = made->op == OP_ALL_GATHER || made->op == OP_REDUCE_SCATTER ? MIN(in, out) : in;
    made->flags =
        size < 0 || made->op == OP_ALL_TO_ALL || made->op == OP_GATHER || made->op == OP_SCATTER
            ? CALL_SIZE_LOCAL
            : 0;
    made->dtype = DTYPE_UNTOLD;
    if (size >= 0 && size < INT64_C(1) << 50) {
        made->element_bytes = 1;
        made->count = (uint64_t)size;
    }
}

/* Only a rank's first timeout counts, since the later ones follow from it. */
static void read_timeout(job_log *log, speaker *of, const char *body, long rank_in_group) {
    logged_timeout *into = &of->timeout;
    const char *work = after(body, "WorkNCCL(");
    if (!into->call.op)
        into->call = (call){.op = OP_OTHER,
                            .flags = CALL_SIZE_LOCAL,
                            .peer = NO_PEER,
                            .reduce = REDUCE_OTHER,
                            .site.stack = &empty_stack};
    else if (work && into->call.position &&
             whole_number_after(work, "SeqNum=") != (long)into->call.position)
        return;
    if (work && !into->call.count)
        read_work(&into->call, work);
    if (!into->seconds)
        into->seconds =
            MIN((double)MAX(whole_number_after(body, "Timeout(ms)="), 0) / 1e3, MAX_SECONDS);
    into->is_subgroup |= rank_in_group >= 0 && rank_in_group != of->number;
    read_group(log, into, body);
}

/* The counts are those of the group that the line names, and old releases print garbage there. */
static void read_progress(speaker *of, const char *body) {
    long issued = whole_number_after(body, "Last enqueued NCCL work: ");
    if (issued < 0 || !(strstr(body, "PG GUID 0(") || strstr(body, "[PG 0 ")))
        return;
    of->is_idle = issued == whole_number_after(body, "last completed NCCL work: ");
    of->issued = (uint64_t)issued;
}

/* Reads "[1, 3] finished collective #7, but didn't join collective #8", of TORCH_NCCL_DESYNC_DEBUG.
 */
static bool read_desync_report(job_log *log, const char *body) {
    const char *end = strstr(body, "] finished collective #"),
               *at = end ? memrchr(body, '[', (size_t)(end - body)) : NULL;
    long position = whole_number_after(body, "] finished collective #");
    for (char *next = NULL;
         at && at < end && position >= 0 && isdigit((unsigned char)at[1 + (at[1] == ' ')]);
         at = next) {
        speaker *late = log_speaker(log, BY_RANK, strtol(at + 1, &next, 10));
        if (late) {
            late->is_idle = true;
            late->issued = (uint64_t)position;
        }
    }
    return at != NULL;
}

void close_stack(job_log *log) {
    if (log->stack_owner)
        log->stack_owner->timeout.call.site.stack = frames_take(log, &log->stack, true);
    log->stack_owner = NULL;
}

/* Reads "#2 main from /job/train.py:12". These lines have no prefix, but they come in one piece. */
static bool read_stack_line(job_log *log, const char *body) {
    const char *function = *body == '#' ? strchr(body, ' ') : NULL;
    const char *file = function ? after(function, " from ") : NULL,
               *colon = file ? strrchr(file, ':') : NULL;
    if (!colon || log->stack.length > LOG_MAX_LINE_BYTES) {
        close_stack(log);
        return false;
    }
    function++;
    frames_add(&log->stack, file, (size_t)(colon - file), function, strcspn(function, " "),
               strtol(colon + 1, NULL, 10));
    return true;
}

/* Before torch 2.2 a line has only the rank within the group, which for most jobs is the rank. */
static long rank_in_group(const char *body) {
    long rank = number_after(body, "Rank ");
    return rank >= 0 ? rank : number_after(body, "[TC][rank=");
}

bool read_watchdog_line(job_log *log, const log_line *line) {
    const char *body = line->body;
    if (log->stack_owner && read_stack_line(log, body))
        return true;
    if (!strstr(body, "NCCL") && !strstr(body, "atchdog") && !strstr(body, "collective") &&
        !strstr(body, "[TC]"))
        return false;
    long in_group = rank_in_group(body);
    speaker *of = line->from->naming == BY_RANK || in_group < 0
                      ? line->from
                      : log_speaker(log, BY_RANK, in_group);
    const char *death = after(body, "thread terminated with exception: ");
    if (!of)
        return false;
    if (strstr(body, "collective operation timeout") ||
        strstr(body, "] Operation timed out after") || strstr(body, "due to timeout - ") ||
        (strstr(body, "WorkNCCL(") && strstr(body, "before timing out"))) {
        read_timeout(log, of, body, in_group);
    } else if (strstr(body, "Timeout at NCCL work") ||
               strstr(body, "detected by watchdog at work")) {
        long position =
            number_after(body, strstr(body, "sequence id: ") ? "sequence id: " : " work: ");
        if (of->timeout.call.op
                ? !of->timeout.call.position || of->timeout.call.position == (uint64_t)position
                : strstr(body, "Timeout at") != NULL)
            read_timeout(log, of, body, in_group);
    } else if (strstr(body, "WorkNCCL::checkTimeout")) {
        launcher_says(log, "the NCCL watchdog of a rank timed out, and the line that says in which "
                           "call is missing");
    } else if (strstr(body, "Stack trace of the failed collective:")) {
        log->stack_owner = of->timeout.call.op && !of->timeout.call.site.stack->depth ? of : NULL;
    } else if (strstr(body, "Last enqueued NCCL work")) {
        read_progress(of, body);
    } else if (death && *death && !of->error.kind) {
        /* Any error of a GPU surfaces in the watchdog, since that is the thread that asks. */
        bool is_own =
            starts_with(death, "CUDA error") && classify_error(death, &empty_stack) == ERROR_OWN;
        log_error(log, of,
                  (logged_error){.kind = is_own ? ERROR_OWN : ERROR_SHARED,
                                 .stack = &empty_stack,
                                 .is_fatal = true},
                  death);
    } else {
        return read_desync_report(log, body);
    }
    return true;
}
