/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The access registers: the physical port, and the firmware's version. */
#include "cx5.h"

enum {
    PMTU = 0x5003, PTYS = 0x5004, PAOS = 0x5006, PFCC = 0x5007, PPCNT = 0x5008, PDDR = 0x5031, PCMR = 0x5041,
    PCAM = 0x507f, HOST_ENDIANNESS = 0x7004, MPCNT = 0x9051, MCQS = 0x9060, MCQI = 0x9061, MCAM = 0x907f,
};
enum { WRITE = 0, PORT_UP = 1, PORT_DOWN = 2, MAX_MTU = 10000, IEEE_802_3 = 0 };
enum { CR_10G = 1 << 12, CR_25G = 1 << 27, CONNECTOR_DIRECT_ATTACH = 7 };

static void port_counters(const Port *port, uint8_t *set)
{
    const Vport *v = &port->uplink; /* what the uplink sends to the eswitch, the port has received */
    Traffic in = {}, out = {};

    for (Cast cast = 0; cast < CASTS; cast++) {
        in.packets += v->sent[cast].packets;
        in.bytes += v->sent[cast].bytes;
        out.packets += v->received[cast].packets;
        out.bytes += v->received[cast].bytes;
    }
#define PUT(name, value) stq_be_p(AT(eth_802_3_cntrs_grp_data_layout, set, name##_high), value)
    PUT(a_frames_received_ok, in.packets);
    PUT(a_octets_received_ok, in.bytes + FCS_BYTES * in.packets);
    PUT(a_frames_transmitted_ok, out.packets);
    PUT(a_octets_transmitted_ok, out.bytes + FCS_BYTES * out.packets);
    PUT(a_multicast_frames_received_ok, v->sent[MULTICAST].packets);
    PUT(a_broadcast_frames_received_ok, v->sent[BROADCAST].packets);
    PUT(a_multicast_frames_xmitted_ok, v->received[MULTICAST].packets);
    PUT(a_broadcast_frames_xmitted_ok, v->received[BROADCAST].packets);
    PUT(a_frame_too_long_errors, port->too_long);
#undef PUT
}

/* The registers whose writing has an effect, and so can be made to fail. */
bool cx5_is_register(const char *name)
{
    return !strcmp(name, "PMTU");
}

static Status access_register(Command *c)
{
    Port *port = c->function->port;
    const uint8_t *in = AT(access_register_in, c->in, register_data);
    uint8_t *out = AT(access_register_out, c->out, register_data);
    bool write = GET(access_register_in, c->in, op_mod) == WRITE && is_pf(c->function);

    switch (GET(access_register_in, c->in, register_id)) {
    case PMTU:
        if (write) {
            if (cx5_told_to_fail(port, "PMTU")) {
                return INTERNAL_ERROR;
            }
            port->mtu = MIN(GET(pmtu_reg, in, admin_mtu), MAX_MTU);
        }
        SET(pmtu_reg, out, max_mtu, MAX_MTU);
        SET(pmtu_reg, out, admin_mtu, port->mtu);
        SET(pmtu_reg, out, oper_mtu, port->mtu);
        return OK;
    case PTYS:
        SET(ptys_reg, out, eth_proto_capability, CR_10G | CR_25G);
        SET(ptys_reg, out, eth_proto_admin, CR_10G | CR_25G);
        SET(ptys_reg, out, eth_proto_oper, cx5_cable_up(port) ? CR_25G : 0);
        SET(ptys_reg, out, connector_type, CONNECTOR_DIRECT_ATTACH);
        return OK;
    case PAOS: /* the link stays up whatever the driver asks, as with KEEP_ETH_LINK_UP */
        SET(paos_reg, out, admin_status, PORT_UP);
        SET(paos_reg, out, oper_status, cx5_cable_up(port) ? PORT_UP : PORT_DOWN);
        return OK;
    case PPCNT:
        if (GET(ppcnt_reg, in, grp) == IEEE_802_3 && is_pf(c->function)) {
            port_counters(port, AT(ppcnt_reg, out, counter_set));
        }
        return OK;
    case PCAM:
        SET(pcam_reg, out, port_access_reg_cap_mask.regs_5000_to_507f.ppcnt, is_pf(c->function));
        SET(pcam_reg, out, feature_cap_mask.enhanced_features.ptys_connector_type, 1);
        return OK;
    case MCAM:
        if (GET(mcam_reg, in, access_reg_group) == 0) {
            SET(mcam_reg, out, mng_access_reg_cap_mask.access_regs.mcqi, 1);
            SET(mcam_reg, out, mng_access_reg_cap_mask.access_regs.mcqs, 1);
        }
        return OK;
    case MCQS:
        SET(mcqs_reg, out, last_index_flag, 1);
        SET(mcqs_reg, out, identifier, 1 /* the boot image */);
        return OK;
    case MCQI:
        SET(mcqi_version, AT(mcqi_reg, out, data), version, FW_MAJOR << 24 | FW_MINOR << 16 | FW_BUILD);
        return OK;
    case HOST_ENDIANNESS: case PFCC: case PDDR: case PCMR: case MPCNT:
        return OK;
    default:
        return BAD_PARAM;
    }
}

const Handler cx5_register_commands[] = { ON(ACCESS_REG, access_register), {} };
