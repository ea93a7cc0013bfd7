/* Waiting for a request in a way that the supervisor can see. */
#ifndef COLLECTIVE_WAITING_H
#define COLLECTIVE_WAITING_H

#include "collective/queue.h"

typedef struct {
    uint32_t site;    /* 0 for the place of the call */
    int64_t limit_ns; /* of this wait alone; the call goes on after it. 0 for none */
    bool unrecorded;  /* the program did not ask for this wait, so it is no evidence of a fault */
    /* Called between slices of sleep. Returning true ends the wait. */
    bool (*interrupt)(void *context);
    void *context;
} wait_terms;

/* The request's result, or INSTEP_PENDING if the limit or an interruption came first. */
instep_status request_wait(queue *self, request *target, const wait_terms *terms);

#endif
