/*
 * Finds out which members are on which host, and forms a communicator on each host. Member 0
 * gathers this information and broadcasts it.
 */
#include "collective/bridge/stage.h"

#include "base/error.h"
#include "base/map.h"
#include "collective/join.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* This size was tuned with bench/run.py across_hosts. */
enum { ROUND_BYTES = 8 << 20 };

uint64_t this_host_id(void) {
    char boot[64] = "", name[256] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (file) {
        if (!fgets(boot, sizeof boot, file))
            boot[0] = '\0';
        fclose(file);
    }
    gethostname(name, sizeof name - 1);
    struct stat network = {0}; /* each network namespace has its own abstract sockets */
    stat("/proc/self/ns/net", &network);
    return hash_mix(hash_string(hash_string(network.st_ino, boot), name), geteuid());
}

static instep_status exchange(bridge *self, int64_t timeout_ns) {
    instep_status status = exchange_start(self);
    status = status ? status : INSTEP_PENDING;
    while (status == INSTEP_PENDING)
        status = exchange_finish(self, WAIT_ONE_SLICE, timeout_ns);
    if (status)
        bridge_cancel(self);
    self->message_count = 0;
    return status;
}

/* Gathers one 64-bit word from every member into `words` on member 0. */
static instep_status gather(bridge *self, uint64_t own, uint64_t *words, int64_t timeout_ns) {
    words[0] = own;
    if (self->backend.index)
        post_send(self, 0, (span){(char *)words, sizeof *words});
    for (int m = 1; m < self->backend.size && !self->backend.index; m++)
        post_receive(self, m, (span){(char *)&words[m], sizeof *words});
    return exchange(self, timeout_ns);
}

static instep_status broadcast(bridge *self, uint64_t *words, int count, int64_t timeout_ns) {
    span bytes = {(char *)words, (size_t)count * sizeof *words};
    if (self->backend.index)
        post_receive(self, 0, bytes);
    for (int m = 1; m < self->backend.size && !self->backend.index; m++)
        post_send(self, m, bytes);
    return exchange(self, timeout_ns);
}

/* Fails on every member if any member passes a failure as `own`. */
static instep_status agree(bridge *self, instep_status own, uint64_t *words, int64_t timeout_ns) {
    instep_status status =
        gather(self, own ? (uint64_t)self->backend.index + 1 : 0, words, timeout_ns);
    for (int m = 1; m < self->backend.size && !self->backend.index; m++)
        words[0] = words[0] ? words[0] : words[m];
    if (!status)
        status = broadcast(self, words, 1, timeout_ns);
    if (status || !words[0])
        return status;
    return own == INSTEP_NO_RESOURCE
               ? own
               : fail(INSTEP_INVALID,
                      "member %d could not share memory on its host, where at most %d may",
                      (int)words[0] - 1, INSTEP_MAX_MEMBERS);
}

/* Hosts are numbered in the order of their first members. */
static instep_status place_members(bridge *self, const uint64_t *host_ids) {
    int size = self->backend.size;
    map numbers = {0};
    for (int m = 0; m < size; m++) {
        map_value *known = map_slot(&numbers, host_ids[m]);
        if (!known) {
            map_free(&numbers);
            return fail_no_memory();
        }
        known->number = known->number ? known->number : (uint64_t)++self->hosts;
        self->host_of[m] = (int)known->number - 1;
        self->starts[self->host_of[m]]++;
    }
    map_free(&numbers);
    for (int host = 0; host <= self->hosts; host++) {
        self->max_host_members = MAX(self->max_host_members, self->starts[host]);
        self->starts[host] += host ? self->starts[host - 1] : 0;
    }
    /* This moves each entry of `starts` from its host's end to its start. */
    for (int m = size; m--;)
        self->order[--self->starts[self->host_of[m]]] = m;
    self->host = self->host_of[self->backend.index];
    return INSTEP_OK;
}

/* The buffers are not zeroed, so pages that no call needs are never touched. */
static instep_status allocate_buffers(bridge *self) {
    size_t hosts = (size_t)self->hosts;
    self->scratch_bytes = MAX((size_t)ROUND_BYTES, hosts * INSTEP_MAX_MEMBERS * CACHE_LINE);
    self->scratch = malloc(self->scratch_bytes);
    self->inbox = malloc(self->scratch_bytes + hosts * CACHE_LINE);
    self->summaries = calloc(hosts + INSTEP_MAX_MEMBERS, sizeof *self->summaries);
    self->bounds = calloc(hosts + 1, sizeof *self->bounds);
    self->operands = calloc(hosts + 1, sizeof *self->operands);
    return self->scratch && self->inbox && self->summaries && self->bounds && self->operands
               ? INSTEP_OK
               : fail_no_memory();
}

static instep_status form_shm_comms(bridge *self, shm_comm *local, uint64_t key, uint64_t *words,
                                    int64_t timeout_ns) {
    shm_comm_offer offer = {.socket = -1};
    instep_status status = allocate_buffers(self);
    if (!status)
        status = offer_make(&offer, hash_mix(key, (uint64_t)self->host),
                            local_index_of(self, self->backend.index), count_on(self, self->host));
    status = agree(self, status, words, timeout_ns);
    if (!status)
        status = agree(self, shm_comm_join(local, &offer, true, timeout_ns), words, timeout_ns);
    offer_withdraw(&offer);
    if (status)
        shm_comm_release(local);
    return status;
}

static instep_status rendezvous(bridge *self, shm_comm *local, uint64_t *key, uint64_t host_id,
                                bool only_to_share, int64_t timeout_ns) {
    int size = self->backend.size;
    uint64_t *words = calloc((size_t)size + 1, sizeof *words);
    instep_status status = words ? gather(self, host_id, words, timeout_ns) : fail_no_memory();
    if (!status) {
        words[size] = hash_mix(hash_mix(host_id, (uint64_t)getpid()), (uint64_t)now_ns());
        status = broadcast(self, words, size + 1, timeout_ns);
    }
    if (!status) {
        *key = words[size];
        status = place_members(self, words);
    }
    if (!status && only_to_share && self->max_host_members == 1)
        status = fail(INSTEP_INVALID, "no two members are on one host");
    if (!status)
        status = form_shm_comms(self, local, *key, words, timeout_ns);
    free(words);
    return status;
}

instep_status bridge_form(bridge **made, shm_comm *local, uint64_t *key, backend link,
                          uint64_t host_id, bool only_to_share, int64_t timeout_ns) {
    *local = (shm_comm){0};
    bridge *self = *made = calloc(1, sizeof *self);
    if (!self) {
        link.close(link.context);
        return fail_no_memory();
    }
    size_t size = (size_t)link.size;
    self->backend = link;
    self->host_of = calloc(size, sizeof(int));
    self->order = calloc(size, sizeof(int));
    self->starts = calloc(size + 1, sizeof(int));
    self->messages = calloc(2 * size, sizeof(peer_message));
    instep_status status = self->host_of && self->order && self->starts && self->messages
                               ? rendezvous(self, local, key, host_id, only_to_share, timeout_ns)
                               : fail_no_memory();
    if (!status && self->hosts > 1) {
        local->numbers = &self->order[self->starts[self->host]];
    } else {
        bridge_free(self);
        *made = NULL;
    }
    return status;
}

void bridge_free(bridge *self) {
    if (!self)
        return;
    self->backend.close(self->backend.context);
    if (self->must_leak)
        return;
    void *owned[] = {self->host_of,  self->order,     self->starts,
                     self->messages, self->summaries, self->scratch,
                     self->inbox,    self->bounds,    (void *)self->operands};
    for (size_t i = 0; i < COUNT_OF(owned); i++)
        free(owned[i]);
    free(self);
}
