/* Sets up the link between hosts, and explains to the user why it failed if it does. */
#include "cluster/state.h"

#include "cluster/trouble.h"

#include <sodium.h>
#include <stdio.h>

/* The default link port is far from the master's, since jobs often use the ports next to it. */
#define LINK_OFFSET 1009
#define FAMILY_TURN_NS (500 * NS_PER_MS)
/* Once something answers, a turn is longer, so that a busy leader can finish its handshake. */
#define HANDSHAKE_TURN_NS (1500 * NS_PER_MS)
/* The agreed port gets this long before the spare one is used too. */
#define SPARE_PORT_NS (500 * NS_PER_MS)

enum { FIRST_EPHEMERAL_PORT = 32768, FIRST_SPARE_PORT = 20000, SPARE_PORTS = 8000 };

static void write_endpoint(char out[ENDPOINT_CAPACITY], const char *address, long port) {
    bool is_ipv6 = strchr(address, ':') && address[0] != '[';
    snprintf(out, ENDPOINT_CAPACITY, "tcp://%s%.255s%s:%ld", is_ipv6 ? "[" : "", address,
             is_ipv6 ? "]" : "", port);
}

instep_status cluster_link(cluster *self, link_plan plan, int64_t now) {
    instep_status status = link_keys_load(&self->keys, plan.master_port);
    if (status)
        return status;
    const char *master = plan.master_address;
    self->is_linked = true;
    self->opened_ns = self->family_ns = now;
    self->host_index = plan.host_index;
    self->local_size = plan.local_size;
    self->port = plan.link_port                            ? plan.link_port
                 : plan.master_port + LINK_OFFSET <= 65535 ? plan.master_port + LINK_OFFSET
                                                           : plan.master_port - LINK_OFFSET;
    self->only_loopback = starts_with(master, "127.") || strcmp(master, "localhost") == 0;
    self->master_is_name =
        !self->only_loopback && !strchr(master, ':') && master[strspn(master, "0123456789.")];
    /*
     * torchrun's c10d rendezvous lets the kernel choose the master's port. The link's port is then
     * among those that the kernel gives to outgoing connections, and any of them may hold it.
     */
    bool needs_spare = !plan.link_port && self->port >= FIRST_EPHEMERAL_PORT;
    self->spare_port = needs_spare ? FIRST_SPARE_PORT + self->port % SPARE_PORTS : 0;
    const char *address = self->only_loopback ? "127.0.0.1" : master;
    write_endpoint(self->first_endpoint, address, self->port);
    write_endpoint(self->spare_endpoint, address, self->spare_port);
    uint64_t id = 0;
    randombytes_buf(&id, sizeof id);
    /* ZeroMQ keeps ids that begin with a zero byte for itself. */
    self->leader.id = self->follower.id = id | 1;
    return INSTEP_OK;
}

bool cluster_is_linked(const cluster *self) {
    return self->is_linked;
}

/* The user is told of one problem only: the later ones follow from it. */
static text *begin_problem(cluster *self, bool is_alone) {
    if (self->problem.length)
        return NULL;
    self->problem_is_new = true;
    self->is_alone = is_alone;
    return &self->problem;
}

static void note_problem(cluster *self, bool is_alone, const char *words) {
    text *out = begin_problem(self, is_alone);
    if (out)
        text_add(out, words);
}

link_problem cluster_take_problem(cluster *self) {
    link_problem problem = {self->problem_is_new ? text_string(&self->problem) : NULL,
                            self->is_alone};
    self->problem_is_new = false;
    return problem;
}

void note_other_version(void *context, const message *got, const char *address) {
    cluster *self = context;
    self->met_other_version = true;
    text *out = begin_problem(self, !self->is_first);
    if (!out)
        return;
    text_printf(out, "host %.255s runs ", *got->host ? got->host : address);
    if (*got->release)
        text_printf(out, "instep %.40s", got->release);
    else
        text_add(out, "an earlier instep");
    text_printf(
        out,
        " (link protocol %u) and this one runs instep %s (link protocol %d), so they cannot "
        "be linked; install the same version on every host",
        got->protocol, instep_version(), PROTOCOL_VERSION);
}

/*
 * ZeroMQ tries only one address of a name, which may have just an IPv6 address, or both kinds with
 * only one reachable. So the two kinds are tried in turn, each for longer than the time before.
 * Only a handshake ends the search, since whatever accepts a connection may be another program.
 */
static void try_other_family(cluster *self, link_end *to_first, int64_t now) {
    int64_t turn_ns = to_first->was_reached ? HANDSHAKE_TURN_NS : FAMILY_TURN_NS;
    if (!self->master_is_name || !to_first->socket || to_first->was_accepted ||
        now - self->family_ns < MIN(turn_ns + (now - self->opened_ns) / 8, 5 * NS_PER_S))
        return;
    /* `was_reached` outlives the turn: a host that may have answered must not count as absent. */
    link_end next = {.prefers_ipv6 = !to_first->prefers_ipv6, .was_reached = to_first->was_reached};
    link_close(to_first);
    *to_first = next;
    self->family_ns = now;
}

/* Returns whether the host with rank 0 now listens on the spare port. */
static bool try_spare_port(cluster *self, link_end *to_first, int64_t now) {
    if (!self->spare_port || now - self->opened_ns < SPARE_PORT_NS)
        return false;
    if (self->is_first)
        return !self->server.socket &&
               !link_listen(&self->server, &self->keys, self->only_loopback, &self->spare_port);
    /* Having connected proves nothing, since the port's holder may be an earlier job's leader. */
    int64_t heard_ns = self->follower.candidates->heard_ns;
    if (to_first->socket && (!heard_ns || now - heard_ns > LINKING_NS))
        link_add_spare(to_first, self->spare_endpoint);
    return false;
}

/* The host with rank 0 listens on the agreed port. Any other listens on some port, as a backup. */
static void open_sockets(cluster *self, const snapshot *job) {
    link_end *to_first = &self->follower.candidates->end;
    /*
     * Prefer the host's index if it is known: a process on another host may be rank 0 of a
     * separate, private world.
     */
    bool has_rank_0 =
        self->host_index >= 0 ? self->host_index == 0 : rank_is_on(job->ranks, self->host);
    if (!self->is_first && has_rank_0) {
        self->is_first = self->leader.names_backups = true;
        link_close(&self->server);
        link_close(to_first);
    }
    try_other_family(self, to_first, job->now_ns);
    long *port = self->is_first ? &self->port : &self->backup_port;
    bool failed = (!self->server.socket &&
                   link_listen(&self->server, &self->keys, self->only_loopback, port)) ||
                  (!self->is_first && !to_first->socket &&
                   link_connect(to_first, &self->keys, self->first_endpoint, self->follower.id));
    failed &= !try_spare_port(self, to_first, job->now_ns);
    text *out =
        failed && job->now_ns - self->opened_ns > LINKING_NS ? begin_problem(self, true) : NULL;
    if (out)
        text_printf(out, "%s; choose a port other than %ld with --link-port", instep_last_error(),
                    self->port);
}

static const char *why_unanswered(const link_end *to_first) {
    if (to_first->was_accepted)
        return "the leading host accepts this one's secret but does not answer; check that every "
               "host runs the same version of instep, and that no earlier job still holds the "
               "link's port";
    if (to_first->was_reached)
        return "something listens on the link's port but does not accept this one's secret; set "
               "the same INSTEP_SECRET on every host; if you already have, the listener may be "
               "another program or job, so choose a free port with --link-port";
    return "nothing answers on the link's port (the master's port + 1009, or --link-port); check "
           "the firewall, and that every host runs instep";
}

/* Once the ranks have met, the other hosts are up, and so a missing link is worth a message. */
static void check_link(cluster *self, const snapshot *job) {
    const leader_candidate *first = self->follower.candidates;
    bool all_are_here = true; /* true if a rank of this host was merely late */
    for (int r = 0; r < job->size; r++) {
        all_are_here &= rank_is_on(&job->ranks[r], self->host);
        if (!self->met_ns && job->ranks[r].view->sequence_count > 1)
            self->met_ns = job->now_ns;
    }
    bool has_peer = self->is_first ? self->leader.follower_count > 0 : first->heard_ns != 0;
    if (self->met_ns && self->is_first && self->server.was_refused)
        note_problem(
            self, false,
            "a peer failed the handshake and gets no link; if it is a host of this job, give it "
            "the same secret");
    else if (self->met_ns && !all_are_here && !has_peer && job->now_ns - self->met_ns > LINKING_NS)
        note_problem(self, true, why_unanswered(&first->end));
}

void maintain_link(cluster *self, const snapshot *job) {
    open_sockets(self, job);
    check_link(self, job);
}
