/* Provides nonblocking, encrypted and authenticated sockets, using ZeroMQ with CURVE. */
#ifndef CLUSTER_LINK_H
#define CLUSTER_LINK_H

#include "base/text.h"
#include "cluster/keys.h"

#include <stdint.h>

typedef struct {
    void *socket, *monitor;
    bool is_server, prefers_ipv6, has_spare;
    bool was_reached;  /* a peer was reached at the TCP level */
    bool was_refused;  /* a peer failed the handshake */
    bool was_accepted; /* a peer passed the handshake */
} link_end;

typedef struct {
    uint64_t sender; /* the client's id; set only on a server */
    char address[64];
    text bytes;
} link_message;

/* `*port` may be 0 for any, and is set to the one that was taken. */
instep_status link_listen(link_end *end, const link_keys *keys, bool only_loopback, long *port);
/* A host name is looked up as an IPv4 address, unless `end->prefers_ipv6` is set. */
instep_status link_connect(link_end *end, const link_keys *keys, const char *endpoint,
                           uint64_t own_id);
/* Lets a client try a second endpoint as well. Its server listens on only one of the two. */
void link_add_spare(link_end *end, const char *endpoint);
void link_close(link_end *end);

/* Drops the message if it cannot be queued. A client ignores `receiver`. */
void link_send(link_end *end, uint64_t receiver, const text *bytes);
bool link_receive(link_end *end, link_message *received);

#endif
