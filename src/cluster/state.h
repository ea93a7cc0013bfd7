/* Defines the state that the cluster's files share. Every host keeps the state of both roles. */
#ifndef CLUSTER_STATE_H
#define CLUSTER_STATE_H

#include "cluster/cluster.h"
#include "cluster/follower.h"
#include "cluster/leader.h"

/* A link that is not up within this time is reported as a problem. */
#define LINKING_NS (3 * NS_PER_S)

enum { INBOX_RESULTS = 8 };

struct cluster {
    const char *host;
    leader leader;
    follower follower;
    cluster_result inbox[INBOX_RESULTS]; /* oldest first */
    size_t inbox_count;

    bool wants_status;
    int64_t heartbeat_ns;
    uint64_t warnings, answered_warnings; /* hashes: current, and at this host's last answer */
    int64_t failed_ns;                    /* when this host's part of the job failed */
    int64_t finished_ns;  /* when this host told its followers that the job has ended, or 0 */
    long awaited_attempt; /* the latest that a follower waits for */
    bool awaits_return;   /* of the host with the store */
    int64_t restart_ns;   /* when this host began to await the next attempt */

    /* The link, if there is one. */
    bool is_linked;
    bool is_first; /* this is the host with rank 0 */
    long host_index, local_size;
    link_keys keys;
    link_end server;
    long port, backup_port;
    long spare_port; /* for when `port` is taken, or 0 */
    char first_endpoint[ENDPOINT_CAPACITY], spare_endpoint[ENDPOINT_CAPACITY];
    bool only_loopback, master_is_name;
    int64_t family_ns;         /* since when the name is tried as IPv4, or as IPv6 */
    int64_t opened_ns, met_ns; /* when the link was opened, and when the ranks had met */
    text problem;
    bool problem_is_new, is_alone, met_other_version;
};

/* In connection.c. Opens the sockets that are still missing, and notes a link that never came. */
void maintain_link(cluster *self, const snapshot *job);
/* In connection.c. Records the problem that a peer runs another version of the protocol. */
void note_other_version(void *context, const message *got, const char *address);

#endif
