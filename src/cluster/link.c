/* Opens ZeroMQ sockets, moves bytes through them, and notes how their handshakes went. */
#include "cluster/link.h"

#include "base/error.h"
#include "cluster/protocol.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <zmq.h>

enum { QUEUED_MESSAGES = 16, LINGER_MS = 300 };

static bool set_number(void *socket, int option, int value) {
    return zmq_setsockopt(socket, option, &value, sizeof value) == 0;
}

static bool set_key(void *socket, int option, const char *key) {
    return zmq_setsockopt(socket, option, key, KEY_TEXT_BYTES) == 0;
}

static bool open_end(link_end *end, const link_keys *keys, bool is_server) {
    static unsigned monitors;
    char name[48];
    int64_t max_bytes = MAX_MESSAGE_BYTES;
    snprintf(name, sizeof name, "inproc://monitor-%u", monitors++);
    *end = (link_end){.socket = zmq_socket(keys->context, is_server ? ZMQ_ROUTER : ZMQ_DEALER),
                      .monitor = zmq_socket(keys->context, ZMQ_PAIR),
                      .is_server = is_server};
    int events = ZMQ_EVENT_CONNECTED | ZMQ_EVENT_HANDSHAKE_SUCCEEDED |
                 ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH;
    return end->socket && end->monitor && set_number(end->socket, ZMQ_LINGER, LINGER_MS) &&
           set_number(end->socket, ZMQ_SNDHWM, QUEUED_MESSAGES) &&
           set_number(end->socket, ZMQ_RCVHWM, QUEUED_MESSAGES) &&
           zmq_setsockopt(end->socket, ZMQ_MAXMSGSIZE, &max_bytes, sizeof max_bytes) == 0 &&
           zmq_socket_monitor(end->socket, name, events) == 0 &&
           zmq_connect(end->monitor, name) == 0;
}

static instep_status give_up(link_end *end, const char *what) {
    int error = errno;
    link_close(end);
    return fail(INSTEP_NO_RESOURCE, "%s: %s", what, zmq_strerror(error));
}

instep_status link_listen(link_end *end, const link_keys *keys, bool only_loopback, long *port) {
    char endpoint[ENDPOINT_CAPACITY];
    size_t size = sizeof endpoint;
    snprintf(endpoint, sizeof endpoint, "tcp://%s:%ld", only_loopback ? "127.0.0.1" : "*", *port);
    if (!open_end(end, keys, true) || !set_number(end->socket, ZMQ_CURVE_SERVER, 1) ||
        !set_key(end->socket, ZMQ_CURVE_SECRETKEY, keys->server_secret) ||
        !set_number(end->socket, ZMQ_ROUTER_HANDOVER, 1) ||
        !set_number(end->socket, ZMQ_IPV6, !only_loopback) ||
        !set_number(end->socket, ZMQ_BACKLOG, 4096) || zmq_bind(end->socket, endpoint) < 0 ||
        zmq_getsockopt(end->socket, ZMQ_LAST_ENDPOINT, endpoint, &size) < 0)
        return give_up(end, "cannot listen for other hosts");
    *port = strtol(strrchr(endpoint, ':') + 1, NULL, 10);
    return INSTEP_OK;
}

instep_status link_connect(link_end *end, const link_keys *keys, const char *endpoint,
                           uint64_t own_id) {
    bool is_ipv6 = end->prefers_ipv6 || strchr(endpoint, '['), was_reached = end->was_reached;
    /* IMMEDIATE: without a connection, messages are dropped instead of arriving stale. */
    if (!open_end(end, keys, false) ||
        !set_key(end->socket, ZMQ_CURVE_SERVERKEY, keys->server_public) ||
        !set_key(end->socket, ZMQ_CURVE_PUBLICKEY, keys->client_public) ||
        !set_key(end->socket, ZMQ_CURVE_SECRETKEY, keys->client_secret) ||
        zmq_setsockopt(end->socket, ZMQ_ROUTING_ID, &own_id, sizeof own_id) < 0 ||
        !set_number(end->socket, ZMQ_IMMEDIATE, 1) || !set_number(end->socket, ZMQ_IPV6, is_ipv6) ||
        !set_number(end->socket, ZMQ_RECONNECT_IVL_MAX, 500) ||
        zmq_connect(end->socket, endpoint) < 0)
        return give_up(end, "cannot connect to the leading host");
    end->prefers_ipv6 = is_ipv6;
    end->was_reached = was_reached;
    return INSTEP_OK;
}

void link_add_spare(link_end *end, const char *endpoint) {
    end->has_spare = end->has_spare || zmq_connect(end->socket, endpoint) == 0;
}

void link_close(link_end *end) {
    if (end->socket) {
        zmq_socket_monitor(end->socket, NULL, 0);
        zmq_close(end->socket);
    }
    if (end->monitor)
        zmq_close(end->monitor);
    *end = (link_end){0};
}

void link_send(link_end *end, uint64_t receiver, const text *bytes) {
    if (end->socket && !bytes->failed && bytes->length <= MAX_MESSAGE_BYTES &&
        (!end->is_server ||
         zmq_send(end->socket, &receiver, sizeof receiver, ZMQ_SNDMORE | ZMQ_DONTWAIT) > 0))
        zmq_send(end->socket, text_string(bytes), bytes->length, ZMQ_DONTWAIT);
}

static void read_events(link_end *end) {
    uint16_t event = 0;
    while (zmq_recv(end->monitor, &event, sizeof event, ZMQ_DONTWAIT) >= 0) {
        end->was_reached = true;
        end->was_accepted |= event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED;
        end->was_refused |= event != ZMQ_EVENT_CONNECTED && event != ZMQ_EVENT_HANDSHAKE_SUCCEEDED;
        zmq_recv(end->monitor, NULL, 0, ZMQ_DONTWAIT); /* the address that follows each event */
    }
}

bool link_receive(link_end *end, link_message *received) {
    if (!end->socket)
        return false;
    zmq_msg_t part;
    zmq_msg_init(&part);
    bool got = false;
    received->sender = 0;
    for (int index = 0;
         (!index || zmq_msg_more(&part)) && zmq_msg_recv(&part, end->socket, ZMQ_DONTWAIT) >= 0;
         index++) {
        got = true;
        text_clear(&received->bytes);
        if (end->is_server && index == 0 && zmq_msg_size(&part) == sizeof received->sender)
            memcpy(&received->sender, zmq_msg_data(&part), sizeof received->sender);
        else
            text_add_bytes(&received->bytes, zmq_msg_data(&part), zmq_msg_size(&part));
    }
    const char *address = got ? zmq_msg_gets(&part, "Peer-Address") : NULL;
    snprintf(received->address, sizeof received->address, "%s", address ? address : "");
    zmq_msg_close(&part);
    if (!got)
        read_events(end);
    return got;
}
