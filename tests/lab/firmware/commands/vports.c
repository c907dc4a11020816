/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The eswitch's ports: addresses, link state, counters and tunnel ports. */
#include "cx5.h"

enum { LINK_WENT_DOWN = 1, LINK_CAME_UP = 4, LIST_ENTRY = 8, INLINE_L2 = 1 };

Vport *cx5_vport(Port *port, unsigned number)
{
    if (number == UPLINK) {
        return &port->uplink;
    }
    if (port->card->embedded) {
        if (number == ECPF) {
            return port->card->ports[0]->vports;
        }
        port = port->card->ports[HOST_SIDE];
    }
    return number <= pf_of(port)->total_vfs ? &port->vports[number] : NULL;
}

/* Every command that can act for another vport names it in the same place. */
Vport *cx5_addressed_vport(Command *c)
{
    if (!GET(query_vport_state_in, c->in, other_vport)) {
        return c->function->vport;
    }
    return is_pf(c->function) ? cx5_vport(c->function->port, GET(query_vport_state_in, c->in, vport_number)) : NULL;
}

void cx5_reset_vport(Vport *v)
{
    for (size_t list = 0; list < ARRAY_SIZE(v->lists); list++) {
        g_clear_pointer(&v->lists[list], g_bytes_unref);
    }
    *v = (Vport){ .port = v->port, .function = v->function, .number = v->number, .admin = ADMIN_AUTO };
    SET(nic_vport_context, v->nic, system_image_guid, v->port->card->guid);
    SET(nic_vport_context, v->nic, mtu, 1522);
    SET(nic_vport_context, v->nic, min_wqe_inline_mode, INLINE_L2); /* read only if the capabilities ask for one */
    if (v->number == 0) {
        SET(nic_vport_context, v->nic, node_guid, v->port->card->guid + v->function->port->index);
        memcpy(AT(nic_vport_context, v->nic, permanent_address) + 2, v->function->conf.macaddr.a, 6);
    }
}

bool cx5_cable_up(const Port *port)
{
    return !qemu_get_queue(port->nic)->link_down;
}

bool cx5_vport_up(const Vport *v)
{
    const Card *card = v->port->card;

    if (is_manager(v) || v->number == UPLINK) {
        return cx5_cable_up(v->port);
    }
    if (v->admin != ADMIN_AUTO) {
        return v->admin == ADMIN_UP;
    }
    if (card->lag) {
        return cx5_cable_up(card->ports[0]) || cx5_cable_up(card->ports[1]);
    }
    return cx5_cable_up(v->port) && v->port->uplink.admin != ADMIN_DOWN;
}

void cx5_report_links(Port *changed)
{
    for (unsigned index = 0; index < PORTS && changed->card->ports[index]; index++) {
        Port *port = changed->card->ports[index];

        for (Vport *v = port->vports; v <= &port->vports[pf_of(port)->total_vfs]; v++) {
            if (v->reported_up != cx5_vport_up(v)) {
                v->reported_up = !v->reported_up;
                cx5_event(v->function, EVENT_PORT, v->reported_up ? LINK_CAME_UP : LINK_WENT_DOWN, 2, 1 << 28);
            }
        }
    }
}

static Vport *state_vport(Command *c)
{
    bool uplink = GET(query_vport_state_in, c->in, op_mod) == MLX5_VPORT_STATE_OP_MOD_UPLINK;

    return uplink && is_pf(c->function) ? &c->function->port->uplink : cx5_addressed_vport(c);
}

static Status query_state(Command *c)
{
    Vport *v = state_vport(c);

    if (!v) {
        return BAD_PARAM;
    }
    cx5_report_links(v->port);
    SET(query_vport_state_out, c->out, admin_state, v->admin);
    SET(query_vport_state_out, c->out, state, cx5_vport_up(v));
    return OK;
}

static Status modify_state(Command *c)
{
    Vport *v = state_vport(c);

    if (!v || !is_pf(c->function)) {
        return BAD_PARAM;
    }
    v->admin = GET(modify_vport_state_in, c->in, admin_state);
    cx5_report_links(v->port);
    return OK;
}

static Status query_nic_context(Command *c)
{
    Vport *v = cx5_addressed_vport(c);
    unsigned list = GET(query_nic_vport_context_in, c->in, allowed_list_type);
    uint8_t *out = AT(query_nic_vport_context_out, c->out, nic_vport_context);

    if (!v || list >= ARRAY_SIZE(v->lists)) {
        return BAD_PARAM;
    }
    memcpy(out, v->nic, sizeof(v->nic));
    if (v->lists[list] && c->out_size > BYTES(query_nic_vport_context_out)) {
        size_t size = MIN(g_bytes_get_size(v->lists[list]), c->out_size - BYTES(query_nic_vport_context_out));

        memcpy(out + sizeof(v->nic), g_bytes_get_data(v->lists[list], NULL), size);
        SET(nic_vport_context, out, allowed_list_size, size / LIST_ENTRY);
    }
    return OK;
}

static Status modify_nic_context(Command *c)
{
    Vport *v = cx5_addressed_vport(c);
    const uint8_t *in = AT(modify_nic_vport_context_in, c->in, nic_vport_context);
    unsigned list = GET(nic_vport_context, in, allowed_list_type);
    size_t size = GET(nic_vport_context, in, allowed_list_size) * LIST_ENTRY;
    bool news = false;

    if (!v || list >= ARRAY_SIZE(v->lists) || BYTES(modify_nic_vport_context_in) + size > c->in_size) {
        return BAD_PARAM;
    }
#define SELECTED(what) GET(modify_nic_vport_context_in, c->in, field_select.what)
#define TAKE(what, field) if (SELECTED(what)) SET(nic_vport_context, v->nic, field, GET(nic_vport_context, in, field))
    TAKE(mtu, mtu);
    TAKE(node_guid, node_guid);
    TAKE(min_inline, min_wqe_inline_mode);
    TAKE(permanent_address, permanent_address);
    TAKE(promisc, promisc_uc);
    TAKE(promisc, promisc_mc);
    TAKE(promisc, promisc_all);
    TAKE(change_event, arm_change_event);
    TAKE(change_event, event_on_uc_address_change);
    TAKE(change_event, event_on_mc_address_change);
    TAKE(change_event, event_on_promisc_change);
    if (SELECTED(addresses_list)) {
        g_bytes_unref(v->lists[list]);
        v->lists[list] = g_bytes_new(in + sizeof(v->nic), size);
        news = (list == 0 && GET(nic_vport_context, v->nic, event_on_uc_address_change)) ||
               (list == 1 && GET(nic_vport_context, v->nic, event_on_mc_address_change));
    }
    news |= SELECTED(promisc) && GET(nic_vport_context, v->nic, event_on_promisc_change);
#undef TAKE
#undef SELECTED
    if (news && GET(nic_vport_context, v->nic, arm_change_event)) {
        SET(nic_vport_context, v->nic, arm_change_event, 0);
        cx5_event(pf_of(v->port), EVENT_VPORT, 0, 0, number_on_eswitch(v));
    }
    return OK;
}

static Status query_esw_context(Command *c)
{
    Vport *v = cx5_addressed_vport(c);

    if (!v) {
        return BAD_PARAM;
    }
    memcpy(AT(query_esw_vport_context_out, c->out, esw_vport_context), v->esw, sizeof(v->esw));
    return OK;
}

static Status modify_esw_context(Command *c)
{
    Vport *v = cx5_addressed_vport(c);
    const uint8_t *in = AT(modify_esw_vport_context_in, c->in, esw_vport_context);

    if (!v || !is_pf(c->function)) {
        return BAD_PARAM;
    }
#define TAKE(what, field) \
    if (GET(modify_esw_vport_context_in, c->in, field_select.what)) \
        SET(esw_vport_context, v->esw, field, GET(esw_vport_context, in, field))
    TAKE(fdb_to_vport_reg_c_id, fdb_to_vport_reg_c_id);
    TAKE(vport_cvlan_strip, vport_cvlan_strip);
    TAKE(vport_cvlan_insert, vport_cvlan_insert);
    TAKE(vport_cvlan_insert, cvlan_pcp);
    TAKE(vport_cvlan_insert, cvlan_id);
#undef TAKE
    return OK;
}

static Status query_counters(Command *c)
{
    Vport *v = cx5_addressed_vport(c);

    if (!v) {
        return BAD_PARAM;
    }
#define PUT(field, traffic) \
    SET(query_vport_counter_out, c->out, field.packets, (traffic).packets); \
    SET(query_vport_counter_out, c->out, field.octets, (traffic).bytes)
    PUT(received_eth_unicast, v->received[UNICAST]);
    PUT(received_eth_multicast, v->received[MULTICAST]);
    PUT(received_eth_broadcast, v->received[BROADCAST]);
    PUT(transmitted_eth_unicast, v->sent[UNICAST]);
    PUT(transmitted_eth_multicast, v->sent[MULTICAST]);
    PUT(transmitted_eth_broadcast, v->sent[BROADCAST]);
#undef PUT
    return OK;
}

static Status query_environment(Command *c)
{
    Vport *v = cx5_addressed_vport(c);

    if (!v) {
        return BAD_PARAM;
    }
    SET(query_vnic_env_out, c->out, vport_env.nic_receive_steering_discard, v->steering_misses);
    SET(query_vnic_env_out, c->out, vport_env.receive_discard_vport_down, v->received_while_down);
    SET(query_vnic_env_out, c->out, vport_env.transmit_discard_vport_down, v->sent_while_down);
    return OK;
}

static Status replace_vxlan_port(Command *c, uint16_t old, uint16_t new)
{
    for (unsigned slot = 0; slot < MAX_VXLAN_PORTS; slot++) {
        if (c->function->port->vxlan_ports[slot] == old) {
            c->function->port->vxlan_ports[slot] = new;
            return OK;
        }
    }
    return old ? BAD_RESOURCE : LIMIT;
}

#define VXLAN_PORT(c) GET(add_vxlan_udp_dport_in, (c)->in, vxlan_udp_port)
static Status add_vxlan_port(Command *c) { return replace_vxlan_port(c, 0, VXLAN_PORT(c)); }
static Status delete_vxlan_port(Command *c) { return replace_vxlan_port(c, VXLAN_PORT(c), 0); }

const Handler cx5_vport_commands[] = {
    ON(QUERY_VPORT_STATE, query_state), ON(MODIFY_VPORT_STATE, modify_state),
    ON(QUERY_NIC_VPORT_CONTEXT, query_nic_context), ON(MODIFY_NIC_VPORT_CONTEXT, modify_nic_context),
    ON(QUERY_ESW_VPORT_CONTEXT, query_esw_context), ON(MODIFY_ESW_VPORT_CONTEXT, modify_esw_context),
    ON(QUERY_VPORT_COUNTER, query_counters), ON(QUERY_VNIC_ENV, query_environment),
    ON(ADD_VXLAN_UDP_DPORT, add_vxlan_port), ON(DELETE_VXLAN_UDP_DPORT, delete_vxlan_port),
    {},
};
