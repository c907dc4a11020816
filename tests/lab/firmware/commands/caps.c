/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The capabilities. They decide what the driver offers and refuses. None was read from a real card. */
#include "cx5.h"

enum { CAP_GENERAL, CAP_ETHERNET, CAP_NIC_TABLES = 7, CAP_ESWITCH_TABLES, CAP_ESWITCH, CAP_QOS = 0xc };
enum { CAP_BYTES = 4096, CURRENT = 1 };

typedef struct {
    const char *name;
    unsigned at, width;
    uint64_t value;
} Cap;

/* PAGE is the layout of the list that follows its definition. */
#define CAP(layout, field, value) { #field, offsetof(LAYOUT(layout), field), WIDTH(layout, field), value }
#define IS(field, value) CAP(PAGE, field, value)
#define HAS(field) IS(field, 1)

#define PAGE cmd_hca_cap
static const Cap every_function[] = {
    IS(port_type, MLX5_CAP_PORT_TYPE_ETH), IS(num_ports, 1), HAS(eth_net_offloads), HAS(nic_flow_table),
    IS(log_max_qp, 18), IS(log_max_qp_sz, 15), IS(log_max_cq, 24), IS(log_max_cq_sz, 22), IS(log_max_eq, 5),
    IS(log_max_eq_sz, 22), IS(log_max_mkey, 24), IS(log_max_pd, 23), IS(log_max_transport_domain, 16),
    IS(log_max_rq, 23), IS(log_max_sq, 23), IS(log_max_tir, 16), IS(log_max_tis, 16), IS(log_max_rqt, 16),
    IS(log_max_rqt_size, 11), IS(log_max_wq_sz, 15), IS(max_wqe_sz_sq, 1024), IS(max_wqe_sz_rq, 512),
    IS(log_max_msg, 30), IS(log_pg_sz, 12), HAS(bf), IS(log_bf_reg_size, 9), HAS(cqe_version), HAS(cq_moderation),
    HAS(cq_period_start_from_cqe), HAS(pad_tx_eth_packet), HAS(driver_version), IS(max_tc, 8),
    IS(device_frequency_khz, CLOCK_KHZ), IS(device_frequency_mhz, CLOCK_KHZ / 1000),
    IS(max_qp_cnt, 31), HAS(vport_counters), HAS(nic_vport_change_event), HAS(nic_receive_steering_discard),
    IS(log_max_vlan_list, 12), IS(log_max_current_uc_list, 7), IS(log_max_current_mc_list, 11),
    IS(max_flow_counter_31_16, 0x100), IS(log_max_flow_counter_bulk, 15), IS(flow_counter_bulk_alloc, 0xff),
    HAS(pcam_reg), HAS(mcam_reg), IS(flex_parser_protocols, 1 << 3 /* Geneve */),
    {},
};
static const Cap physical_function[] = {
    HAS(vport_group_manager), HAS(eswitch_manager), HAS(vhca_resource_manager), IS(log_max_l2_table, 16),
    HAS(lag_master), IS(num_lag_ports, PORTS), HAS(lag_tx_port_affinity), HAS(lag_native_fdb_selection),
    HAS(uplink_follow), HAS(qos), HAS(ports_check), HAS(receive_discard_vport_down), HAS(transmit_discard_vport_down),
    IS(general_obj_types, MLX5_GENERAL_OBJ_TYPES_CAP_GENEVE_TLV_OPT), IS(max_geneve_tlv_options, 1),
    IS(max_geneve_tlv_option_data_len, 1), IS(reg_c_preserve, 0 /* 1 lets the driver offload internal ports */),
    {},
};
static const Cap host_function[] = { HAS(vport_group_manager), {} }; /* a PF whose eswitch an embedded CPU manages */
#undef PAGE

#define PAGE per_protocol_networking_offload_caps
static const Cap ethernet[] = {
    HAS(csum_cap), HAS(vlan_cap), HAS(wqe_vlan_insert), HAS(self_lb_en_modifiable), IS(max_lso_cap, 18),
    IS(wqe_inline_mode, 2 /* not required */), IS(rss_ind_tbl_cap, 11), HAS(cqe_checksum_full),
    HAS(tunnel_stateless_vxlan), HAS(tunnel_stateless_gre), HAS(tunnel_stateless_geneve_rx),
    IS(max_vxlan_udp_ports, MAX_VXLAN_PORTS),
    {},
};
#undef PAGE

#define PAGE flow_table_prop_layout
static const Cap every_table[] = {
    HAS(ft_support), HAS(flow_counter), HAS(flow_modify_en), HAS(modify_root), HAS(identified_miss_table_mode),
    HAS(flow_table_modify), IS(log_max_ft_size, 24), IS(max_ft_level, 255), IS(log_max_ft_num, 16),
    IS(log_max_flow, 24), IS(log_max_flow_counter, 1), IS(log_max_destination, 6),
    IS(log_max_modify_header_context, 23), IS(max_modify_header_actions, 16),
    {},
};
static const Cap fdb_table[] = {
    HAS(reformat), HAS(decap), HAS(pop_vlan), HAS(push_vlan), HAS(pop_vlan_2), HAS(push_vlan_2),
    HAS(reformat_and_vlan_action), HAS(reformat_and_modify_action), HAS(ignore_flow_level), HAS(termination_table),
    {},
};
#undef PAGE

#define PAGE flow_table_fields_supported
#define BOTH(field) HAS(outer_##field), HAS(inner_##field)
static const Cap fields[] = {
    BOTH(dmac), BOTH(smac), BOTH(ether_type), BOTH(ip_version), BOTH(first_prio), BOTH(first_cfi), BOTH(first_vid),
    BOTH(second_prio), BOTH(second_cfi), BOTH(second_vid), BOTH(sip), BOTH(dip), BOTH(frag), BOTH(ip_protocol),
    BOTH(ip_ecn), BOTH(ip_dscp), BOTH(udp_sport), BOTH(udp_dport), BOTH(tcp_sport), BOTH(tcp_dport), BOTH(tcp_flags),
    HAS(outer_ipv4_ttl), HAS(outer_gre_protocol), HAS(outer_gre_key), HAS(outer_vxlan_vni), HAS(outer_geneve_vni),
    HAS(outer_geneve_oam), HAS(outer_geneve_protocol_type), HAS(outer_geneve_opt_len), HAS(geneve_tlv_option_0_data),
    HAS(source_eswitch_port), HAS(metadata_reg_c_0), HAS(metadata_reg_c_1), HAS(metadata_reg_c_2),
    HAS(metadata_reg_c_3), HAS(metadata_reg_c_4), HAS(metadata_reg_c_5),
    {},
};
#undef PAGE

#define PAGE flow_table_eswitch_cap
static const Cap eswitch_tables[] = {
    IS(fdb_to_vport_reg_c_id, MLX5_FDB_TO_VPORT_REG_C_0 | MLX5_FDB_TO_VPORT_REG_C_1),
    HAS(fdb_modify_header_fwd_to_table), HAS(fdb_multi_path_to_table), HAS(flow_source), HAS(multi_fdb_encap),
    {},
};
#undef PAGE

#define PAGE e_switch_cap
static const Cap eswitch[] = {
    HAS(vport_cvlan_strip), HAS(vport_cvlan_insert_if_not_exist), HAS(vport_cvlan_insert_overwrite),
    HAS(esw_uplink_ingress_acl), HAS(merged_eswitch), HAS(counter_eswitch_affinity), HAS(nic_vport_node_guid_modify),
    HAS(esw_shared_ingress_acl), HAS(root_ft_on_other_esw), HAS(vxlan_encap_decap), HAS(nvgre_encap_decap),
    IS(log_max_fdb_encap_uplink, 3), IS(log_max_packet_reformat_context, 23), IS(max_encap_header_size, 128),
    {},
};
#undef PAGE

#define PAGE qos_cap
static const Cap qos[] = {
    HAS(esw_scheduling), HAS(esw_bw_share), HAS(esw_rate_limit), IS(max_tsar_bw_share, 100),
    IS(log_esw_max_sched_depth, 1), IS(esw_tsar_type, TSAR_TYPE_CAP_MASK_DWRR),
    IS(esw_element_type, ELEMENT_TYPE_CAP_MASK_TSAR | ELEMENT_TYPE_CAP_MASK_VPORT),
    {},
};
#undef PAGE

bool cx5_is_capability(const char *name)
{
    static const Cap *const lists[] = {
        every_function, physical_function, ethernet, every_table, fdb_table, fields, eswitch_tables, eswitch, qos,
    };

    for (size_t list = 0; list < ARRAY_SIZE(lists); list++) {
        for (const Cap *cap = lists[list]; cap->name; cap++) {
            if (!strcmp(cap->name, name)) {
                return true;
            }
        }
    }
    return false;
}

static void put(const Vport *v, uint8_t *page, const Cap *caps)
{
    for (const Cap *cap = caps; cap->name; cap++) {
        bits_set(page, cap->at, cap->width, cx5_capability(v->port, cap->name, cap->value));
    }
}

static void put_table(const Vport *v, uint8_t *table)
{
    put(v, table, every_table);
    put(v, AT(flow_table_prop_layout, table, ft_field_support), fields);
    put(v, AT(flow_table_prop_layout, table, ft_field_bitmask_support), fields);
}

static Status query(Command *c)
{
    unsigned op_mod = GET(query_hca_cap_in, c->in, op_mod);
    uint8_t *page = AT(query_hca_cap_out, c->out, capability);
    Vport *v = cx5_addressed_vport(c);

    if (!v || !v->function) {
        return BAD_PARAM;
    }
    switch (op_mod >> 1) {
    case CAP_GENERAL:
        if (op_mod & CURRENT && v->function->general_caps) {
            memcpy(page, v->function->general_caps, CAP_BYTES);
            break;
        }
        put(v, page, every_function);
        if (is_pf(v->function)) {
            put(v, page, is_manager(v) ? physical_function : host_function);
        }
        SET(cmd_hca_cap, page, vhca_id, vhca_id(v));
        SET(cmd_hca_cap, page, native_port_num, v->function->port->index + 1);
        break;
    case CAP_ETHERNET:
        put(v, page, ethernet);
        break;
    case CAP_NIC_TABLES:
        put_table(v, AT(flow_table_nic_cap, page, flow_table_properties_nic_receive));
        put_table(v, AT(flow_table_nic_cap, page, flow_table_properties_nic_transmit));
        break;
    case CAP_ESWITCH_TABLES:
        put(v, page, eswitch_tables);
        put(v, AT(flow_table_eswitch_cap, page, flow_table_properties_nic_esw_fdb), fdb_table);
        put_table(v, AT(flow_table_eswitch_cap, page, flow_table_properties_nic_esw_fdb));
        put_table(v, AT(flow_table_eswitch_cap, page, flow_table_properties_esw_acl_ingress));
        put_table(v, AT(flow_table_eswitch_cap, page, flow_table_properties_esw_acl_egress));
        break;
    case CAP_ESWITCH:
        put(v, page, eswitch);
        break;
    case CAP_QOS:
        put(v, page, qos);
        break;
    default:
        return BAD_PARAM;
    }
    return OK;
}

static Status set(Command *c)
{
    Vport *v = cx5_addressed_vport(c);

    if (!v || !v->function || GET(set_hca_cap_in, c->in, op_mod) >> 1 != CAP_GENERAL) {
        return BAD_PARAM;
    }
    g_free(v->function->general_caps);
    v->function->general_caps = g_memdup2(AT(set_hca_cap_in, c->in, capability), CAP_BYTES);
    return OK;
}

const Handler cx5_cap_commands[] = { ON(QUERY_HCA_CAP, query), ON(SET_HCA_CAP, set), {} };
