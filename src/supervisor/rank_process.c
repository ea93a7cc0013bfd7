/* Follows one rank's process: reads its ledger, and looks in /proc for its state and use of CPU. */
#include "supervisor/rank_process.h"

#include "base/share.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define FAST_POLL_NS (200 * NS_PER_MS)
#define SLOW_POLL_NS (1000 * NS_PER_MS)
/* Timers and heartbeats in a process that does nothing stay well below these. */
#define IDLE_CPU_SHARE 0.03
#define IDLE_BYTES_PER_S 4096.0

rank_process *rank_process_new(pid_t id, int connection, int ledger_fd, int dump_fd,
                               const char *host) {
    rank_process *self = calloc(1, sizeof *self);
    void *memory = self ? share_map(ledger_fd, sizeof(ledger), false) : NULL;
    if (!self) {
        share_close(&ledger_fd);
        share_close(&connection);
        share_close(&dump_fd);
        return NULL;
    }
    *self = (rank_process){.who = proc_identify(id),
                           .connection = connection,
                           .ledger_fd = ledger_fd,
                           .dump_fd = dump_fd,
                           .memory = memory,
                           .reader = memory ? reader_new(memory) : NULL,
                           .arrived_ns = now_ns(),
                           .alive_ns = now_ns()};
    if (!self->reader) {
        rank_process_free(self);
        return NULL;
    }
    self->state = (rank_state){.presence = RANK_ALIVE,
                               .view = reader_view(self->reader),
                               .host = host,
                               .process = id,
                               .exit_code = EXIT_UNKNOWN};
    return self;
}

void rank_process_free(rank_process *self) {
    reader_free(self->reader);
    if (self->memory)
        munmap(self->memory, sizeof(ledger));
    share_close(&self->connection);
    share_close(&self->ledger_fd);
    share_close(&self->dump_fd);
    pool_free(&self->stack_memory);
    vitals_free(&self->vitals);
    free(self);
}

void rank_process_ask(const rank_process *self, request_kind kind, int code, const char *path) {
    agent_request request = {.kind = (int32_t)kind, .code = code};
    snprintf(request.path, sizeof request.path, "%s", path ? path : "");
    if (self->connection >= 0)
        share_send(self->connection, &request, offsetof(agent_request, path) + strlen(request.path),
                   NULL, 0);
}

void note_wait_status(rank_state *state, int wait_status, int64_t now) {
    state->ended_ns = state->presence == RANK_ENDED ? state->ended_ns : now;
    state->presence = RANK_ENDED;
    state->stopped = false;
    state->signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0;
    state->exit_code = state->signal ? 128 + state->signal : WEXITSTATUS(wait_status);
}

static void look_at_process(rank_process *self, int64_t now) {
    rank_state *state = &self->state;
    process_info info;
    self->checked_ns = now;
    if (!proc_info(self->who.id, 0, &info) || info.who.started != self->who.started) {
        /* Its parent has reaped it already, and only the ledger may know how it ended. */
        reader_refresh(self->reader);
        note_wait_status(state, 0, now);
        state->exit_code =
            state->view->flags & RANK_EXIT_KNOWN ? state->view->exit_code : EXIT_UNKNOWN;
    } else if (info.is_exiting && (info.threads == 1 || self->connection < 0)) {
        reader_refresh(self->reader);
        note_wait_status(state, info.wait_status, now);
        /* Without ptrace rights, /proc shows an exit status of 0, so prefer the ledger's. */
        if (!info.wait_status && (state->view->flags & RANK_EXIT_KNOWN))
            state->exit_code = state->view->exit_code;
    } else {
        state->stopped = info.state == 'T';
        state->traced = info.state == 't';
        self->alive_ns = info.is_exiting ? self->alive_ns : now;
    }
}

void rank_process_hung_up(rank_process *self, int64_t now) {
    share_close(&self->connection);
    if (self->state.presence == RANK_ALIVE)
        look_at_process(self, now);
}

static void add_family(usage *used, pid_t id) {
    process_list family = {0};
    proc_descendants(id, &family);
    used->has_family = true;
    used->io_bytes = proc_io_bytes(id);
    for (size_t i = 0; i < family.count; i++) {
        used->family_cpu_ns += proc_cpu_ns(family.items[i].id);
        used->io_bytes += proc_io_bytes(family.items[i].id);
    }
    process_list_free(&family);
}

static void look_at_usage(rank_process *self, int64_t now) {
    usage before = self->usage, after = {.at_ns = now, .cpu_ns = proc_cpu_ns(self->who.id)};
    double seconds = seconds_of(now - before.at_ns), cpu = seconds_of(after.cpu_ns - before.cpu_ns);
    bool is_idle = !before.at_ns || cpu < IDLE_CPU_SHARE * seconds;
    if (is_idle) /* measuring the children is costly, so do it only for an idle rank */
        add_family(&after, self->who.id);
    self->usage = after;
    if (is_idle && !before.has_family)
        return;
    cpu += seconds_of(llabs(after.family_cpu_ns - before.family_cpu_ns));
    is_idle = is_idle && cpu < IDLE_CPU_SHARE * seconds &&
              (double)(after.io_bytes - before.io_bytes) < IDLE_BYTES_PER_S * seconds;
    int64_t since = self->state.idle_since_ns;
    self->state.idle_since_ns = !is_idle ? 0 : since ? since : before.at_ns;
}

bool rank_process_has_begun_exit(const rank_process *self) {
    process_info info;
    return !proc_info(self->who.id, 0, &info) || info.who.started != self->who.started ||
           info.is_exiting;
}

bool rank_process_is_connected(const rank_process *self) {
    struct pollfd watched = {.fd = self->connection, .events = POLLRDHUP};
    return self->connection >= 0 && poll(&watched, 1, 0) == 0;
}

void rank_process_end_disturbance(rank_process *self) {
    self->disturbed_until_ns = 0;
    self->usage = (usage){0};
}

bool rank_process_refresh(rank_process *self, int64_t now) {
    rank_state *state = &self->state, before = *state;
    bool changed = reader_refresh(self->reader);
    if (state->presence != RANK_ALIVE)
        return changed;
    rhythm_observe(&state->rhythm, &self->rhythm, state->view, now);
    if (state->view->active_ns > self->changed_ns) {
        self->changed_ns = state->view->active_ns;
        self->checked_ns = now;
        state->idle_since_ns = 0;
        state->stopped = self->state.traced = false;
        self->usage = (usage){0};
        self->alive_ns = MAX(self->alive_ns, self->changed_ns);
    }
    if (now < self->disturbed_until_ns && self->connection >= 0)
        return changed;
    bool is_recent = now - MAX(self->changed_ns, self->arrived_ns) < SLOW_POLL_NS || state->stopped;
    if (self->connection < 0 || now - self->checked_ns >= (is_recent ? FAST_POLL_NS : SLOW_POLL_NS))
        look_at_process(self, now);
    if (state->presence == RANK_ALIVE && self->checked_ns == now &&
        now - self->changed_ns >= FAST_POLL_NS / 2 && now - self->usage.at_ns >= FAST_POLL_NS)
        look_at_usage(self, now);
    return changed || state->presence != before.presence || state->stopped != before.stopped;
}
