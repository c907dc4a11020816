/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Flow tables as the firmware manages them ("dmfs"): groups, entries, counters and the contexts of actions. */
#include "cx5.h"

enum { SECTION = 64, COUNTERS_IN_BULK = 128, MAX_COUNTERS = 1 << 24, DISCONNECT = 1 };

/* The entries of a group share a mask. */
typedef struct {
    uint32_t id, first, last;
    uint8_t mask[KEY_BYTES];
    GHashTable *by_value; /* of GPtrArray of Entry, because two entries may match the same */
} Group;

typedef struct {
    Group *group;
    uint8_t context[]; /* a flow_context, with its destinations */
} Entry;

static guint hash_key(const void *key)
{
    uint64_t hash = 0;

    for (size_t at = 0; at < KEY_BYTES; at += 8) {
        hash = (hash ^ hash >> 29 ^ ldq_he_p(key + at)) * 0x9e3779b97f4a7c15ull;
    }
    return hash >> 32;
}

static gboolean same_key(const void *a, const void *b) { return !memcmp(a, b, KEY_BYTES); }

static void apply_mask(const Group *group, const uint8_t *key, uint8_t *masked)
{
    for (size_t at = 0; at < KEY_BYTES; at += 8) {
        stq_he_p(masked + at, ldq_he_p(key + at) & ldq_he_p(group->mask + at));
    }
}

const uint8_t *cx5_lookup(const Resource *table, const uint8_t *key)
{
    for (unsigned number = 0; number < table->groups->len; number++) {
        const Group *group = table->groups->pdata[number];
        uint8_t masked[KEY_BYTES];

        apply_mask(group, key, masked);
        GPtrArray *equals = g_hash_table_lookup(group->by_value, masked);
        if (equals) {
            return ((Entry *)equals->pdata[0])->context;
        }
    }
    return NULL;
}

static void free_group(void *group)
{
    g_hash_table_unref(((Group *)group)->by_value);
    g_free(group);
}

/* Every command on a table names it in the same place. */
static Resource *named_table(Command *c) { return cx5_own(c, TABLE, GET(set_fte_in, c->in, table_id)); }

static Group *find_group(const Resource *table, uint32_t id)
{
    for (unsigned number = 0; table && number < table->groups->len; number++) {
        if (((Group *)table->groups->pdata[number])->id == id) {
            return table->groups->pdata[number];
        }
    }
    return NULL;
}

static void trace_table(const Resource *table)
{
    const uint8_t *context = AT(create_flow_table_in, table->in, flow_table_context);

    if (table->owner->port->controls.trace) {
        info_report("cx5: table %u: type %u, level %u, misses to table %u", table->id,
                    (unsigned)GET(create_flow_table_in, table->in, table_type),
                    (unsigned)GET(flow_table_context, context, level),
                    (unsigned)GET(flow_table_context, context, table_miss_id));
    }
}

static Status create_table(Command *c)
{
    if (GET(create_flow_table_in, c->in, table_type) >= TABLE_TYPES || !cx5_addressed_vport(c)) {
        return BAD_PARAM;
    }
    Resource *table = cx5_create(c, TABLE);

    table->groups = g_ptr_array_new_with_free_func(free_group);
    table->entries = g_hash_table_new_full(NULL, NULL, NULL, g_free);
    trace_table(table);
    return OK;
}

static Status modify_table(Command *c)
{
    Resource *table = named_table(c);

    if (!table) {
        return BAD_RESOURCE;
    }
#define TAKE(field) \
    SET(create_flow_table_in, table->in, flow_table_context.field, \
        GET(modify_flow_table_in, c->in, flow_table_context.field))
    TAKE(table_miss_action);
    TAKE(table_miss_id);
#undef TAKE
    trace_table(table);
    return OK;
}

static Status destroy_table(Command *c) { return cx5_destroy(c, TABLE, GET(destroy_flow_table_in, c->in, table_id)); }

/* The FDB's root is kept with the PF's vport. In a LAG it may be a table of the other PF. */
static Status set_root(Command *c)
{
    Vport *v = cx5_addressed_vport(c);
    TableType type = GET(set_flow_table_root_in, c->in, table_type);
    bool disconnect = GET(set_flow_table_root_in, c->in, op_mod) == DISCONNECT;

    if (!v || type >= TABLE_TYPES) {
        return BAD_PARAM;
    }
    v->roots[type] = disconnect ? 0 : GET(set_flow_table_root_in, c->in, table_id);
    return OK;
}

static Status create_group(Command *c)
{
    Resource *table = named_table(c);
    unsigned sections = GET(create_flow_group_in, c->in, match_criteria_enable), place = 0;

    if (!table) {
        return BAD_RESOURCE;
    }
    Group *group = g_new0(Group, 1);

    for (group->id = 1; find_group(table, group->id); group->id++) {
    }
    group->first = GET(create_flow_group_in, c->in, start_flow_index);
    group->last = GET(create_flow_group_in, c->in, end_flow_index);
    group->by_value = g_hash_table_new_full(hash_key, same_key, g_free, (GDestroyNotify)g_ptr_array_unref);
    for (size_t at = 0; at < KEY_BYTES; at += SECTION) {
        if (sections >> at / SECTION & 1) {
            memcpy(group->mask + at, AT(create_flow_group_in, c->in, match_criteria) + at, SECTION);
        }
    }
    while (place < table->groups->len && ((Group *)table->groups->pdata[place])->first < group->first) {
        place++;
    }
    g_ptr_array_insert(table->groups, place, group);
    SET(create_flow_group_out, c->out, group_id, group->id);
    return OK;
}

static Status destroy_group(Command *c)
{
    Resource *table = named_table(c);
    Group *group = find_group(table, GET(destroy_flow_group_in, c->in, group_id));

    if (!group) {
        return BAD_RESOURCE;
    }
    if (g_hash_table_size(group->by_value)) {
        return BUSY;
    }
    g_ptr_array_remove(table->groups, group);
    return OK;
}

static bool remove_entry(Resource *table, uint32_t index)
{
    Entry *entry = g_hash_table_lookup(table->entries, GUINT_TO_POINTER(index));
    uint8_t value[KEY_BYTES];

    if (!entry) {
        return false;
    }
    apply_mask(entry->group, AT(flow_context, entry->context, match_value), value);
    GPtrArray *equals = g_hash_table_lookup(entry->group->by_value, value);
    g_ptr_array_remove(equals, entry);
    if (!equals->len) {
        g_hash_table_remove(entry->group->by_value, value);
    }
    return g_hash_table_remove(table->entries, GUINT_TO_POINTER(index));
}

/* A table takes tunnel actions only if it was created for them, which is what the eswitch's encap mode decides. */
static bool table_allows(const Resource *table, unsigned actions)
{
    const uint8_t *context = AT(create_flow_table_in, table->in, flow_table_context);

    return !(actions & MLX5_FLOW_CONTEXT_ACTION_PACKET_REFORMAT && !GET(flow_table_context, context, reformat_en)) &&
           !(actions & MLX5_FLOW_CONTEXT_ACTION_DECAP && !GET(flow_table_context, context, decap_en));
}

/* The driver sends the whole entry, whether it adds one or changes one. */
static Status set_entry(Command *c)
{
    Resource *table = named_table(c);
    const uint8_t *context = AT(set_fte_in, c->in, flow_context);
    Group *group = find_group(table, GET(flow_context, context, group_id));
    uint32_t index = GET(set_fte_in, c->in, flow_index);
    size_t items = GET(flow_context, context, destination_list_size) +
                   GET(flow_context, context, flow_counter_list_size);
    size_t size = BYTES(flow_context) + (items * BYTES(dest_format_struct) <<
                                         GET(flow_context, context, extended_destination));
    uint8_t value[KEY_BYTES];

    if (!group || index < group->first || index > group->last ||
        !table_allows(table, GET(flow_context, context, action))) {
        return BAD_PARAM;
    }
    if (OFFSET(set_fte_in, flow_context) + size > c->in_size) {
        return BAD_LENGTH;
    }
    remove_entry(table, index);
    Entry *entry = g_malloc(sizeof(Entry) + size);
    entry->group = group;
    memcpy(entry->context, context, size);
    g_hash_table_insert(table->entries, GUINT_TO_POINTER(index), entry);

    apply_mask(group, AT(flow_context, context, match_value), value);
    GPtrArray *equals = g_hash_table_lookup(group->by_value, value);
    if (!equals) {
        equals = g_ptr_array_new();
        g_hash_table_insert(group->by_value, g_memdup2(value, KEY_BYTES), equals);
    }
    g_ptr_array_add(equals, entry);
    return OK;
}

static Status delete_entry(Command *c)
{
    Resource *table = named_table(c);

    return table && remove_entry(table, GET(delete_fte_in, c->in, flow_index)) ? OK : BAD_RESOURCE;
}

Traffic *cx5_counter(Card *card, uint32_t id)
{
    return id < card->counters->len ? &g_array_index(card->counters, Traffic, id) : NULL;
}

/* Ids are never used again, so freeing a counter does nothing. */
static Status alloc_counters(Command *c)
{
    GArray *counters = c->function->port->card->counters;
    unsigned number = GET(alloc_flow_counter_in, c->in, flow_counter_bulk) * COUNTERS_IN_BULK ?: 1;
    unsigned first = QEMU_ALIGN_UP(MAX(counters->len, 1), number);

    if (first + number > MAX_COUNTERS) {
        return LIMIT;
    }
    g_array_set_size(counters, first + number);
    SET(alloc_flow_counter_out, c->out, flow_counter_id, first);
    return OK;
}

static Status free_counters(Command *c) { return OK; }

static Status query_counters(Command *c)
{
    unsigned number = GET(query_flow_counter_in, c->in, num_of_counters) ?: 1;
    uint32_t id = GET(query_flow_counter_in, c->in, flow_counter_id);
    uint8_t *out = AT(query_flow_counter_out, c->out, flow_statistics);

    if (BYTES(query_flow_counter_out) + number * BYTES(traffic_counter) > c->out_size) {
        return BAD_LENGTH;
    }
    for (; number--; out += BYTES(traffic_counter)) {
        Traffic *counter = cx5_counter(c->function->port->card, id++);

        if (counter) {
            SET(traffic_counter, out, packets, counter->packets);
            SET(traffic_counter, out, octets, counter->bytes);
        }
    }
    return OK;
}

static Status alloc_reformat(Command *c)
{
    const uint8_t *context = AT(alloc_packet_reformat_context_in, c->in, packet_reformat_context);
    size_t size = GET(packet_reformat_context_in, context, reformat_data_size);

    if (GET(packet_reformat_context_in, context, reformat_type) > MLX5_REFORMAT_TYPE_L2_TO_L2_TUNNEL ||
        AT(packet_reformat_context_in, context, reformat_data) + size > c->in + c->in_size) {
        return BAD_PARAM;
    }
    cx5_create(c, REFORMAT);
    return OK;
}

static Status alloc_rewrite(Command *c)
{
    size_t size = GET(alloc_modify_header_context_in, c->in, num_of_actions) * BYTES(set_action_in);

    if (BYTES(alloc_modify_header_context_in) + size > c->in_size) {
        return BAD_LENGTH;
    }
    cx5_create(c, REWRITE);
    return OK;
}

static Status free_reformat(Command *c)
{
    return cx5_destroy(c, REFORMAT, GET(dealloc_packet_reformat_context_in, c->in, packet_reformat_id));
}

static Status free_rewrite(Command *c)
{
    return cx5_destroy(c, REWRITE, GET(dealloc_modify_header_context_in, c->in, modify_header_id));
}

const Handler cx5_table_commands[] = {
    ON(SET_FLOW_TABLE_ENTRY, set_entry), ON(DELETE_FLOW_TABLE_ENTRY, delete_entry),
    ON(CREATE_FLOW_GROUP, create_group), ON(DESTROY_FLOW_GROUP, destroy_group),
    ON(CREATE_FLOW_TABLE, create_table), ON(MODIFY_FLOW_TABLE, modify_table), ON(DESTROY_FLOW_TABLE, destroy_table),
    ON(SET_FLOW_TABLE_ROOT, set_root),
    ON(ALLOC_FLOW_COUNTER, alloc_counters), ON(DEALLOC_FLOW_COUNTER, free_counters),
    ON(QUERY_FLOW_COUNTER, query_counters),
    ON(ALLOC_PACKET_REFORMAT_CONTEXT, alloc_reformat), ON(DEALLOC_PACKET_REFORMAT_CONTEXT, free_reformat),
    ON(ALLOC_MODIFY_HEADER_CONTEXT, alloc_rewrite), ON(DEALLOC_MODIFY_HEADER_CONTEXT, free_rewrite),
    {},
};
