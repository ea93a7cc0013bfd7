/* Runs the stages of a call across hosts, one step at a time. */
#include "collective/bridge/stage.h"

#include "base/error.h"
#include "collective/signature.h"

enum { LARGE_CALL_BYTES = 1 << 20 };

instep_status exchange_start(bridge *self) {
    self->waited_ns = 0;
    return self->message_count
               ? self->backend.start(self->backend.context, self->messages, self->message_count)
               : INSTEP_OK;
}

instep_status exchange_finish(bridge *self, patience how, int64_t timeout_ns) {
    if (!self->message_count)
        return INSTEP_OK;
    int64_t start = now_ns();
    instep_status status = self->backend.finish(self->backend.context, how, timeout_ns);
    /* A much longer wait means that the job was suspended, which must not count as a timeout. */
    self->waited_ns += MIN(now_ns() - start, 4 * WAIT_SLICE_NS);
    if (status == INSTEP_PENDING && timeout_ns > 0 && self->waited_ns >= timeout_ns)
        return fail(INSTEP_TIMEOUT, "Timed out waiting %lldms for members on another host",
                    (long long)(timeout_ns / NS_PER_MS));
    return status;
}

instep_status bridge_plan(const bridge *self, transfer *work) {
    work->steps = CHECK_STAGES;
    return transfer_sign(work, self->backend.index, self->backend.size);
}

static instep_status begin(bridge *self, const stage *current, const transfer *work,
                           shm_comm *local) {
    self->message_count = 0;
    self->within =
        (transfer){.dtype = work->dtype, .in = &self->within_in, .out = self->within_out};
    current->begin(self, work);
    self->has_begun = true;
    return self->within.op ? transfer_plan(&self->within, local) : exchange_start(self);
}

/*
 * A member that waits for a broadcast is really waiting for the network. If it spun meanwhile, it
 * would compete for a core with the backend's threads. In a large call those are busy throughout.
 */
static patience patience_within(const bridge *self, const transfer *work, patience how) {
    bool awaits_network =
        self->within.op == OP_BROADCAST && !self->within.step && !leads_host(self);
    if (!awaits_network && work->longest < LARGE_CALL_BYTES)
        return how;
    return how == WAIT_AWAKE ? WAIT_NOT_AT_ALL : how == WAIT_ONE_SLICE ? WAIT_IN_BACKGROUND : how;
}

instep_status bridge_step(bridge *self, transfer *work, shm_comm *local, patience how,
                          int64_t timeout_ns) {
    const stage *current = work->step < CHECK_STAGES ? &check_stages[work->step] : data_stage(work);
    instep_status status = self->has_begun ? INSTEP_OK : begin(self, current, work, local);
    while (!status && self->within.step < self->within.steps)
        status = transfer_step(&self->within, local, patience_within(self, work, how), timeout_ns);
    if (!status)
        status = exchange_finish(self, how, timeout_ns);
    if (status)
        return status;
    self->has_begun = false;
    status = current->end ? current->end(self, work) : INSTEP_OK;
    work->step++;
    return status;
}
