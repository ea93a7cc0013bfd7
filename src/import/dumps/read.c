/* Reads the groups and calls of one Flight Recorder dump from its tree. */
#include "import/dumps/dump.h"

#include "base/dtype.h"
#include "base/error.h"
#include "import/names.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

/* A pickle can repeat a large value at the cost of two bytes, so the work on a dump is counted. */
enum { MAX_WORK = 1 << 26, MAX_ENTRIES = 1 << 20, MAX_GROUPS = 1024, MAX_NAME_BYTES = 200 };

typedef struct {
    dump_set *set;
    dump *out;
    pool *memory, scratch;
    map part_of_name, stack_of_frames;
    size_t work;
    entry *entries;
    value *records; /* the source of each entry */
    size_t count;
} reader;

static bool may_work(reader *self, size_t steps) {
    return (self->work += steps) <= MAX_WORK;
}

static const char *short_words(value string) {
    return string.length <= MAX_NAME_BYTES ? words_of(string) : "";
}

/* torch writes the ranks as a list, or as the text of one. */
static const member_list *read_members(reader *self, value listed) {
    member_run *runs = NULL;
    size_t count = 0;
    for (const char *at = words_of(listed); *at || count < count_of(listed);) {
        char *end = NULL;
        if (*at && !isdigit((unsigned char)*at)) {
            at++;
            continue;
        }
        int64_t rank = *at ? strtoll(at, &end, 10) : number_of(item_of(listed, count));
        at = end ? end : at;
        runs = pool_grow(&self->scratch, runs, count, sizeof *runs);
        if (!runs || rank < 0 || rank >= IMPORT_MAX_RANKS || count == IMPORT_MAX_RANKS) {
            self->work = MAX_WORK + 1;
            return NULL;
        }
        runs[count++] = (member_run){(int32_t)rank, 1, 1};
    }
    return members_from_runs(self->memory, runs, count);
}

static const char *group_words(reader *self, const char *name, const char *purpose) {
    char words[3 * MAX_NAME_BYTES];
    bool has_purpose = *purpose && strcmp(purpose, "undefined") != 0;
    snprintf(words, sizeof words, has_purpose ? "group %s (%s)" : "group %s", name, purpose);
    return strcmp(purpose, "default_pg") == 0 ? "the default group"
                                              : pool_copy(self->memory, words);
}

/* Groups that are split off side by side may share a name, so their members tell them apart. */
static dump_group *find_group(reader *self, const char *name, value config) {
    value listed = field_of(config, "ranks");
    if (!may_work(self, count_of(listed) + listed.length))
        return NULL;
    uint64_t spelling = hash_string(hash_string(0, name), words_of(listed));
    for (size_t i = 0; i < count_of(listed); i++)
        spelling = hash_mix(spelling, (uint64_t)number_of(item_of(listed, i)));
    const map_value *known = map_find(&self->set->groups, spelling);
    if (known)
        return (dump_group *)known->pointer;
    const member_list *members = read_members(self, listed);
    uint64_t id = hash_mix(hash_string(1, name), members ? members->hash : 0);
    known = map_find(&self->set->groups, id);
    dump_group *group =
        known ? (dump_group *)known->pointer : POOL_NEW(self->memory, dump_group, 1);
    if (group && !known)
        *group =
            (dump_group){.id = id,
                         .members = members,
                         .words = group_words(self, name, short_words(field_of(config, "desc")))};
    for (int i = 0; group && i < 2; i++) {
        map_value *slot = map_slot(&self->set->groups, i ? id : spelling);
        if (!slot)
            return NULL;
        slot->pointer = group;
    }
    return group;
}

static void read_groups(reader *self, value configs, value statuses) {
    dump *out = self->out;
    size_t count = pair_count_of(configs);
    may_work(self, count > MAX_GROUPS || pair_count_of(statuses) > MAX_GROUPS ? MAX_WORK + 1 : 0);
    out->parts = POOL_NEW(self->memory, part, MIN(count, MAX_GROUPS));
    out->statuses = POOL_NEW(self->memory, group_status, MIN(pair_count_of(statuses), MAX_GROUPS));
    for (size_t i = 0; !self->memory->failed && i < count && may_work(self, 1); i++) {
        const char *name = short_words(configs.branch->items[2 * i]);
        dump_group *group = find_group(self, name, configs.branch->items[2 * i + 1]);
        map_value *slot = group ? map_slot(&self->part_of_name, hash_string(0, name)) : NULL;
        if (!slot || slot->pointer)
            continue;
        slot->pointer = &out->parts[out->part_count];
        out->parts[out->part_count++] = (part){.group = group, .recorder_id = -1};
    }
    for (size_t i = 0; out->statuses && i < pair_count_of(statuses) && may_work(self, 1); i++) {
        const value *pair = &statuses.branch->items[2 * i];
        out->statuses[out->status_count++] = (group_status){
            number_of(pair[0]), number_of(field_of(pair[1], "last_enqueued_collective")),
            number_of(field_of(pair[1], "last_completed_collective"))};
    }
}

/* Counts the elements of all tensors of one side, and keeps the shape if there is only one. */
static void read_tensors(reader *self, call *made, value record, bool of_outputs) {
    value sizes = field_of(record, of_outputs ? "output_sizes" : "input_sizes");
    for (size_t i = 0; i < count_of(sizes) && may_work(self, 1 + count_of(item_of(sizes, i)));
         i++) {
        value shape = item_of(sizes, i);
        bool is_kept = count_of(sizes) == 1 && count_of(shape) <= CALL_MAX_DIMS;
        uint64_t count = 1;
        for (size_t k = 0; k < count_of(shape); k++) {
            uint64_t size = (uint64_t)number_of(item_of(shape, k));
            count *= size;
            if (is_kept)
                made->dims[made->dim_count++] = (uint32_t)size;
        }
        made->count += count;
    }
    value types = field_of(record, of_outputs ? "output_dtypes" : "input_dtypes");
    if (count_of(sizes))
        set_dtype_named(made, short_words(item_of(types, 0)));
    else
        made->flags |= CALL_SIZE_LOCAL;
}

/* Takes the side of a call whose size is equal on all ranks, where it has one. */
static void read_size(reader *self, call *made, value record) {
    const char *name = short_words(field_of(record, "profiling_name"));
    bool is_one_tensor = strstr(name, "_base") || strstr(name, "_tensor");
    if (made->op == OP_BARRIER || made->op == OP_OTHER) {
        made->flags |= CALL_SIZE_LOCAL;
        return;
    }
    read_tensors(self, made, record,
                 made->op == OP_RECV || made->op == OP_RECV_ANY || made->op == OP_SCATTER ||
                     (made->op == (is_one_tensor ? OP_REDUCE_SCATTER : OP_ALL_GATHER)));
    if (made->op == OP_ALL_TO_ALL || made->op == OP_GATHER || made->op == OP_SCATTER ||
        strstr(name, "sparse"))
        made->flags |= CALL_SIZE_LOCAL;
}

static const call_stack *read_stack(reader *self, value record) {
    value listed = field_of(record, "frames");
    int depth = (int)MIN(count_of(listed), LEDGER_MAX_FRAMES);
    uint64_t key = 1; /* a pickle stores each frame once, so their addresses identify a stack */
    for (int i = 0; i < depth; i++)
        key = hash_mix(key, (uint64_t)item_of(listed, (size_t)i).number);
    map_value *known = depth ? map_slot(&self->stack_of_frames, key) : NULL;
    if (!known || known->pointer)
        return known ? known->pointer : &empty_stack;
    frame frames[LEDGER_MAX_FRAMES];
    for (int i = 0; i < depth; i++) {
        value at = item_of(listed, (size_t)i), file = field_of(at, "filename");
        if (!may_work(self, 16 + file.length / 8))
            return &empty_stack;
        frames[i] = (frame){.file = file.length < LEDGER_MAX_STRING ? words_of(file) : "",
                            .function = short_words(field_of(at, "name")),
                            .line = (int)MIN(number_of(field_of(at, "line")), INT32_MAX)};
    }
    return known->pointer = draft_stack(self->set->into, frames, depth);
}

/*
 * Before torch 2.16, the calls of a batch stay "scheduled" for ever, and one more entry after them
 * has their state.
 */
static void close_batch(reader *self, const entry *marker) {
    for (size_t i = self->count; i-- && may_work(self, 1);) {
        entry *member = &self->entries[i];
        if (member->part != marker->part || member->message_number != marker->message_number ||
            member->call.position != marker->call.position ||
            entry_is_message(member) != entry_is_message(&self->entries[self->count - 1]))
            return;
        member->is_finished |= marker->is_finished;
        member->has_started |= marker->has_started;
        member->has_marker = true;
    }
}

/* Reads the other end from a name such as "send 0->3" or "recv 0<-3". */
static int32_t peer_named(const char *name) {
    const char *arrow = strstr(name, "->") ? strstr(name, "->") : strstr(name, "<-");
    long peer = arrow && isdigit((unsigned char)arrow[2]) ? strtol(arrow + 2, NULL, 10) : NO_PEER;
    return peer < IMPORT_MAX_RANKS ? (int32_t)peer : NO_PEER;
}

static void note_position(dump *out, const entry *read, bool follows_directly) {
    part *own = read->part;
    if (entry_is_message(read) && follows_directly && (out->is_whole || own->recorder_id >= 0) &&
        read->call.position > own->issued)
        own->group->has_lost_count = true;
    own->issued = MAX(own->issued, read->call.position);
    out->newest_ns = MAX(out->newest_ns, read->call.time_ns);
}

static void read_entry(reader *self, value record, int64_t *last_record) {
    dump *out = self->out;
    const char *full = short_words(field_of(record, "profiling_name"));
    const char *name = strchr(full, ':') ? strchr(full, ':') + 1 : full;
    const char *state = words_of(field_of(record, "state"));
    const map_value *own =
        map_find(&self->part_of_name,
                 hash_string(0, short_words(item_of(field_of(record, "process_group"), 0))));
    entry read = {
        .call = {.op = strstr(name, "_oop") ? OP_OTHER : operation_named(name),
                 .position = (uint64_t)MAX(number_of(field_of(record, "collective_seq_id")), 0),
                 .time_ns = MAX(number_of(field_of(record, "time_created_ns")), 0),
                 .peer = peer_named(name),
                 .reduce = REDUCE_OTHER},
        .part = own ? (part *)own->pointer : NULL,
        .record = number_of(field_of(record, "record_id")),
        .message_number = number_of(field_of(record, "p2p_seq_id")),
        .has_started = strcmp(state, "started") == 0,
        /* The older NCCL backend also retires a call that has timed out. */
        .is_finished = strcmp(state, "completed") == 0 ||
                       (!starts_with(full, "nccl:") && number_of(field_of(record, "retired")) > 0)};
    bool follows_directly = read.record == *last_record + 1;
    out->is_whole &= follows_directly;
    out->has_history |= read.is_finished;
    *last_record = read.record;
    if (!follows_directly && self->count) /* a dump of the active calls omits the finished ones */
        self->entries[self->count - 1].is_overtaken = true;
    if (!read.part || operation_creates_group(read.call.op))
        return;
    out->backend = hash_bytes(0, full, (size_t)(name - full));
    out->has_markers = starts_with(full, "nccl:");
    out->is_on_cpu = starts_with(full, "gloo");
    out->timeout_s = MAX(out->timeout_s, (double)number_of(field_of(record, "timeout_ms")) / 1e3);
    out->timeout_s = MIN(out->timeout_s, MAX_SECONDS);
    if (strcmp(name, "coalesced") == 0 ||
        (isupper((unsigned char)*name) && strstr(name, "_coalesced"))) {
        close_batch(self, &read);
        return;
    }
    note_position(out, &read, follows_directly && (out->is_whole || out->has_history));
    read.part->recorder_id = (int)MIN(MAX(number_of(field_of(record, "pg_id")), 0), INT32_MAX);
    const entry *before = self->count ? &self->entries[self->count - 1] : NULL;
    bool is_same_call = before && before->part == read.part &&
                        before->call.position == read.call.position &&
                        before->message_number == read.message_number &&
                        entry_is_message(before) == entry_is_message(&read);
    if (is_same_call && !entry_is_message(&read))
        return;
    read.is_batched = is_same_call;
    self->records[self->count] = record;
    self->entries[self->count++] = read;
}

/* A dump of the active calls has the calls of finished batches, but not the entry that says so. */
static void finish_orphans(reader *self) {
    for (size_t i = 0; i < self->count; i++) {
        entry *each = &self->entries[i];
        bool is_in_batch =
            each->is_batched || (i + 1 < self->count && each[1].is_batched) ||
            strstr(short_words(field_of(self->records[i], "profiling_name")), "_oop");
        each->is_finished |=
            is_in_batch && !each->has_marker && !self->out->has_history && self->out->has_markers;
    }
}

/* Goes from the newest call back, since a finished collective shows that earlier ones have too. */
static void settle_entries(reader *self) {
    bool has_later_finished = false;
    for (size_t i = self->count; i--;) {
        entry *each = &self->entries[i];
        part *own = each->part;
        bool is_collective = !entry_is_message(each);
        uint64_t position = each->call.position;
        each->is_finished |= is_collective && !self->out->is_on_cpu && position <= own->completed;
        has_later_finished |= each->is_overtaken;
        each->is_overtaken = has_later_finished;
        has_later_finished |= each->is_finished;
        self->out->unfinished_count += !each->is_finished;
        if (!each->is_finished)
            self->out->waiting_since_ns = each->call.time_ns;
        if (!is_collective)
            continue;
        own->last_ns = MAX(own->last_ns, each->call.time_ns);
        if (!each->is_finished)
            own->first_unfinished = position;
        else
            own->completed = MAX(own->completed, position);
        if (each->is_finished && !operation_has_root(each->call.op) && each->call.op != OP_OTHER)
            own->met = MAX(own->met, position);
    }
    for (part *own = self->out->parts; own < self->out->parts + self->out->part_count; own++) {
        own->completed = own->first_unfinished ? own->first_unfinished - 1 : own->issued;
        own->met = self->out->has_history ? own->met : own->completed;
    }
}

/* Keeps the oldest unfinished calls, and the finished ones that came last. */
static void keep_entries(reader *self) {
    dump *out = self->out;
    size_t finished = self->count - out->unfinished_count, unfinished = 0;
    size_t skipped = finished - MIN(finished, self->set->history);
    out->is_whole &= !skipped && out->unfinished_count <= LEDGER_CALLS;
    out->entries = POOL_NEW(self->memory, entry,
                            finished - skipped + MIN(out->unfinished_count, LEDGER_CALLS));
    for (size_t i = 0; out->entries && i < self->count; i++) {
        entry each = self->entries[i];
        if (each.is_finished ? skipped && skipped-- : unfinished++ >= LEDGER_CALLS)
            continue;
        read_size(self, &each.call, self->records[i]);
        each.call.site.stack = read_stack(self, self->records[i]);
        out->entries[out->entry_count++] = each;
    }
}

instep_status read_dump(dump_set *set, value tree, const char *path, bool is_cut,
                        int64_t written_ns) {
    value records = field_of(tree, "entries"), configs = field_of(tree, "pg_config");
    if (configs.kind != VALUE_DICT || (!count_of(records) && !*words_of(field_of(tree, "version"))))
        return fail(INSTEP_INVALID, is_cut
                                        ? "it is cut short before its first call; copy it again"
                                        : "it is not a Flight Recorder dump of torch 2.4 or later");
    pool *memory = &set->into->memory;
    dump read = {.path = pool_copy(memory, path),
                 .written_ns = written_ns,
                 .is_cut = is_cut,
                 .is_whole = count_of(records) && !is_cut,
                 .rank = -1};
    reader self = {.set = set, .out = &read, .memory = memory};
    size_t count = MIN(count_of(records), MAX_ENTRIES);
    self.work = count < count_of(records) ? MAX_WORK + 1 : 0;
    self.entries = POOL_NEW(&self.scratch, entry, count);
    self.records = POOL_NEW(&self.scratch, value, count);
    read_groups(&self, configs, field_of(tree, "pg_status"));
    int64_t last_record = -1;
    for (size_t i = 0; self.entries && self.records && i < count && may_work(&self, 1); i++)
        read_entry(&self, item_of(records, i), &last_record);
    if (self.entries && self.records && !memory->failed) {
        finish_orphans(&self);
        settle_entries(&self);
        keep_entries(&self);
    }
    dump *grown = pool_grow(memory, set->dumps, set->count, sizeof read);
    memory->failed |= self.scratch.failed;
    map_free(&self.part_of_name);
    map_free(&self.stack_of_frames);
    pool_free(&self.scratch);
    if (memory->failed || !grown)
        return fail_no_memory();
    set->dumps = grown;
    if (self.work > MAX_WORK)
        return fail(INSTEP_INVALID,
                    "it is past the limits of a dump: %d calls, %d groups and %d ranks",
                    MAX_ENTRIES, MAX_GROUPS, IMPORT_MAX_RANKS);
    grown[set->count++] = read;
    return INSTEP_OK;
}
