/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A packet's way through the card:
 *   NIC TX tables or the wire -> ingress ACL -> FDB -> egress ACL -> NIC RX tables or the wire
 */
#include "cx5.h"

enum { MAX_HOPS = 256, ETHERNET_HEADER = 14 };

/* Where a packet goes when a set of tables allows it, or has no rule for it. */
typedef void Onward(Vport *v, Packet *p);

static void to_vport(Vport *v, Packet *p);
static void walk(Vport *v, uint32_t table_id, Packet *p, Onward *onward);

static Cast cast_of(const Packet *p)
{
    if (!(p->data[0] & 1)) {
        return UNICAST;
    }
    return memcmp(p->data, "\xff\xff\xff\xff\xff\xff", 6) ? MULTICAST : BROADCAST;
}

/* Item `number` of the list that holds an entry's destinations and then its counters. */
static const uint8_t *item(const uint8_t *flow, unsigned number)
{
    return AT(flow_context, flow, destination) +
           (number * BYTES(dest_format_struct) << GET(flow_context, flow, extended_destination));
}

/* The order of the actions is fixed. */
static void act(Card *card, const uint8_t *flow, Packet *p)
{
    unsigned actions = GET(flow_context, flow, action), destinations = GET(flow_context, flow, destination_list_size);

    for (unsigned number = 0; number < GET(flow_context, flow, flow_counter_list_size); number++) {
        const uint8_t *named = item(flow, destinations + number);
        Traffic *counter = cx5_counter(card, GET(flow_counter_list, named, flow_counter_id));

        if (counter) {
            count(counter, p->size);
        }
    }
    p->tag = GET(flow_context, flow, flow_tag) ?: p->tag;
#define WITH(action) if (actions & MLX5_FLOW_CONTEXT_ACTION_##action)
    WITH(DECAP) cx5_decapsulate(p);
    WITH(VLAN_POP) cx5_pop_vlan(p);
    WITH(VLAN_POP_2) cx5_pop_vlan(p);
    WITH(MOD_HDR) cx5_rewrite(p, cx5_find(card, REWRITE, GET(flow_context, flow, modify_header_id)));
    WITH(VLAN_PUSH) cx5_push_vlan(p, GET(flow_context, flow, push_vlan));
    WITH(VLAN_PUSH_2) cx5_push_vlan(p, GET(flow_context, flow, push_vlan_2));
    WITH(PACKET_REFORMAT) cx5_encapsulate(p, cx5_find(card, REFORMAT, GET(flow_context, flow, packet_reformat_id)));
#undef WITH
}

static Vport *destination_vport(const Resource *table, const uint8_t *destination)
{
    Port *port = table->owner->port;
    bool uplink = GET(dest_format_struct, destination, destination_type) == MLX5_IFC_FLOW_DESTINATION_TYPE_UPLINK;

    if (GET(dest_format_struct, destination, destination_eswitch_owner_vhca_id_valid)) {
        port = port->card->ports[GET(dest_format_struct, destination, destination_eswitch_owner_vhca_id) % PORTS];
    }
    return port ? cx5_vport(port, uplink ? UPLINK : GET(dest_format_struct, destination, destination_id)) : NULL;
}

static void forward(Vport *v, const Resource *table, const uint8_t *flow, Packet *original, Onward *onward)
{
    Card *card = v->port->card;
    unsigned destinations = GET(flow_context, flow, destination_list_size);

    for (unsigned number = 0; number < destinations; number++) {
        const uint8_t *destination = item(flow, number);
        uint32_t id = GET(dest_format_struct, destination, destination_id);
        g_autofree Packet *copy = number + 1 < destinations ? g_memdup2(original, sizeof(Packet)) : NULL;
        Packet *p = copy ?: original;
        Vport *target;

        if (GET(flow_context, flow, extended_destination) && GET(dest_format_struct, destination, packet_reformat)) {
            cx5_encapsulate(p, cx5_find(card, REFORMAT, GET(extended_dest_format, destination, packet_reformat_id)));
        }
        switch (GET(dest_format_struct, destination, destination_type)) {
        case MLX5_IFC_FLOW_DESTINATION_TYPE_FLOW_TABLE:
            walk(v, id, p, onward);
            break;
        case MLX5_IFC_FLOW_DESTINATION_TYPE_TIR:
            cx5_receive(card, id, p);
            break;
        case MLX5_IFC_FLOW_DESTINATION_TYPE_VPORT:
        case MLX5_IFC_FLOW_DESTINATION_TYPE_UPLINK:
            target = destination_vport(table, destination);
            /* A flood leaves out the port that it came from. */
            if (target && !(target == p->source && destinations > 1 && cast_of(p) != UNICAST)) {
                to_vport(target, p);
            }
            break;
        }
    }
}

static void walk(Vport *v, uint32_t table_id, Packet *p, Onward *onward)
{
    Card *card = v->port->card;
    const uint8_t *flow = NULL;
    Resource *table;
    uint8_t key[KEY_BYTES];

    if (table_id) {
        cx5_key(p, key);
    }
    while ((table = cx5_find(card, TABLE, table_id))) {
        const uint8_t *context = AT(create_flow_table_in, table->in, flow_table_context);

        if (++p->hops > MAX_HOPS) {
            return;
        }
        flow = cx5_lookup(table, key);
        if (flow || GET(flow_table_context, context, table_miss_action) != MLX5_FLOW_TABLE_MISS_ACTION_FWD) {
            break;
        }
        table_id = GET(flow_table_context, context, table_miss_id);
    }
    unsigned actions = flow ? GET(flow_context, flow, action) : 0;

    if (flow) {
        act(card, flow, p);
    }
    if (actions & MLX5_FLOW_CONTEXT_ACTION_FWD_DEST) {
        forward(v, table, flow, p, onward);
    } else if (!(actions & MLX5_FLOW_CONTEXT_ACTION_DROP)) {
        onward(v, p);
    }
}

static void unclaimed(Vport *v, Packet *p)
{
    v->steering_misses++;
}

static bool fits(const Port *port, const Packet *p)
{
    return p->size + FCS_BYTES <= port->mtu;
}

static void to_wire(Vport *uplink, Packet *p)
{
    Port *port = uplink->port;
    const uint8_t *lag = port->card->lag_context;

    if (port->card->lag && !p->keeps_port) {
        unsigned number = cx5_flow_hash(p) % PORTS ? GET(lagc, lag, tx_remap_affinity_2)
                                                   : GET(lagc, lag, tx_remap_affinity_1);
        port = port->card->ports[(number - 1) % PORTS];
    }
    if (cx5_cable_up(port) && fits(port, p)) {
        count(&port->uplink.received[cast_of(p)], p->size);
        qemu_send_packet(qemu_get_queue(port->nic), p->data, p->size);
    }
}

static void to_function(Vport *v, Packet *p)
{
    unsigned kept = GET(esw_vport_context, v->esw, fdb_to_vport_reg_c_id);

    if (v->admin == ADMIN_DOWN) {
        v->received_while_down++;
        return;
    }
    if (GET(esw_vport_context, v->esw, vport_cvlan_strip)) {
        cx5_pop_vlan(p);
    }
    for (size_t reg = 0; reg < ARRAY_SIZE(p->reg_c); reg++) {
        p->reg_c[reg] = kept >> reg & 1 ? p->reg_c[reg] : 0;
    }
    p->tag = 0;
    count(&v->received[cast_of(p)], p->size);
    walk(v, v->roots[NIC_RX], p, unclaimed);
}

static void to_vport(Vport *v, Packet *p)
{
    if (cx5_over_card_rate(v, p)) {
        return;
    }
    walk(v, v->roots[EGRESS_ACL], p, v->function ? to_function : to_wire);
}

/* Without an FDB, the PF gets all that arrives. */
static void fdb_missed(Vport *v, Packet *p)
{
    Vport *pf = &v->port->vports[0];

    if (v->number != UPLINK) {
        to_vport(&v->port->uplink, p);
    } else if (!cx5_find(v->port->card, TABLE, pf->roots[FDB])) {
        to_vport(pf, p);
    }
}

static void to_fdb(Vport *v, Packet *p)
{
    if (GET(esw_vport_context, v->esw, vport_cvlan_insert) && lduw_be_p(p->data + 12) != 0x8100) {
        cx5_push_vlan(p, 0x8100u << 16 | GET(esw_vport_context, v->esw, cvlan_pcp) << 13 |
                         GET(esw_vport_context, v->esw, cvlan_id));
    }
    walk(v, v->port->vports[0].roots[FDB], p, fdb_missed);
}

static void to_eswitch(Vport *v, Packet *p)
{
    if (v->function && v->admin == ADMIN_DOWN) {
        v->sent_while_down++;
        return;
    }
    if (cx5_over_vport_rate(v, p)) {
        return;
    }
    count(&v->sent[cast_of(p)], p->size);
    walk(v, v->roots[INGRESS_ACL], p, to_fdb);
}

void cx5_from_function(Function *f, Packet *p)
{
    walk(f->vport, f->vport->roots[NIC_TX], p, to_eswitch);
}

void cx5_from_wire(Port *port, const uint8_t *frame, size_t size)
{
    Packet p;

    if (port->card->embedded && port->index == HOST_SIDE) {
        return;
    }
    memset(&p, 0, offsetof(Packet, data));
    p.source = &port->uplink;
    p.size = size;
    if (!fits(port, &p)) {
        port->too_long++;
    } else if (size >= ETHERNET_HEADER) {
        memcpy(p.data, frame, size);
        to_eswitch(&port->uplink, &p);
    }
}
