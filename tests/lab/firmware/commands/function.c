/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The commands that start and stop a function, and give it its plain resources. */
#include "cx5.h"

enum { NIC_INTERFACE_SHIFT = 8 };

/* Nearly every command has the new object's id, or the id of the one to destroy, in this place. */
#define ID_IN(c) GET(dealloc_pd_in, (c)->in, pd)

static Status nothing(Command *c) { return OK; }
static Status create_plain(Command *c) { cx5_create(c, PLAIN); return OK; }
static Status destroy_plain(Command *c) { return cx5_destroy(c, PLAIN, ID_IN(c)); }

/* Function 0 is the sender itself. An embedded CPU says so with a flag, and without it means the host's PF. */
static bool for_another(const Command *c)
{
    return GET(enable_hca_in, c->in, function_id) ||
           (is_ecpf(c->function->vport) && !GET(enable_hca_in, c->in, embedded_cpu_function));
}

static Status enable_hca(Command *c)
{
    if (!for_another(c)) {
        cx5_forget(c->function);
        c->function->enabled = true;
    }
    return OK;
}

static Status disable_hca(Command *c)
{
    unsigned id = GET(disable_hca_in, c->in, function_id);
    Vport *v = for_another(c) && is_pf(c->function) ? cx5_vport(c->function->port, id) : c->function->vport;

    if (!v || !v->function) {
        return BAD_PARAM;
    }
    /* A VF's driver sees this in the init segment, and starts again. */
    if (v->function != c->function && v->function->enabled) {
        v->function->command_queue |= MLX5_INITIAL_SEG_NIC_INTERFACE_DISABLED << NIC_INTERFACE_SHIFT;
    }
    cx5_forget(v->function);
    return OK;
}

static Status query_issi(Command *c)
{
    SET(query_issi_out, c->out, supported_issi_dw0, 1 << 1);
    return OK;
}

static Status query_adapter(Command *c)
{
    strcpy((char *)AT(query_adapter_out, c->out, query_adapter_struct.vsd_contd_psid), "MT_0000000080");
    return OK;
}

static Status take_bit(Command *c, uint32_t *used, unsigned first, unsigned end)
{
    for (unsigned bit = first; bit < end; bit++) {
        if (!(*used & 1u << bit)) {
            *used |= 1u << bit;
            SET(alloc_pd_out, c->out, pd, bit);
            return OK;
        }
    }
    return LIMIT;
}

static Status alloc_uar(Command *c) { return take_bit(c, &c->function->uars, UAR_FIRST, UAR_END); }
static Status dealloc_uar(Command *c) { c->function->uars &= ~(1u << ID_IN(c) % 32); return OK; }
static Status alloc_q_counter(Command *c) { return take_bit(c, &c->function->q_counters, 1, 32); }

static Status dealloc_q_counter(Command *c)
{
    c->function->q_counters &= ~(1u << ID_IN(c) % 32);
    c->function->out_of_buffer[ID_IN(c) % 32] = 0;
    return OK;
}

static Status query_q_counter(Command *c)
{
    unsigned id = GET(query_q_counter_in, c->in, counter_set_id);

    SET(query_q_counter_out, c->out, out_of_buffer, c->function->out_of_buffer[id % 32]);
    return OK;
}

static Status create_general(Command *c)
{
    if (GET(general_obj_in_cmd_hdr, c->in, obj_type) != MLX5_OBJ_TYPE_GENEVE_TLV_OPT) {
        return BAD_PARAM;
    }
    c->function->port->geneve_option = cx5_create(c, GENERAL)->id;
    return OK;
}

static Status destroy_general(Command *c) { return cx5_destroy(c, GENERAL, ID_IN(c)); }

const Handler cx5_function_commands[] = {
    ON(ENABLE_HCA, enable_hca), ON(DISABLE_HCA, disable_hca),
    ON(INIT_HCA, nothing), ON(TEARDOWN_HCA, nothing), ON(NOP, nothing), ON(SET_DRIVER_VERSION, nothing),
    ON(QUERY_ISSI, query_issi), ON(SET_ISSI, nothing), ON(QUERY_ADAPTER, query_adapter),
    /* The model asks for no pages, and takes every address as it stands, whatever its key. */
    ON(QUERY_PAGES, nothing), ON(MANAGE_PAGES, nothing), ON(QUERY_SPECIAL_CONTEXTS, nothing),
    ON(CREATE_MKEY, create_plain), ON(DESTROY_MKEY, destroy_plain),
    ON(ALLOC_PD, create_plain), ON(DEALLOC_PD, destroy_plain),
    ON(ALLOC_TRANSPORT_DOMAIN, create_plain), ON(DEALLOC_TRANSPORT_DOMAIN, destroy_plain),
    ON(ALLOC_UAR, alloc_uar), ON(DEALLOC_UAR, dealloc_uar),
    ON(ALLOC_Q_COUNTER, alloc_q_counter), ON(DEALLOC_Q_COUNTER, dealloc_q_counter),
    ON(QUERY_Q_COUNTER, query_q_counter),
    ON(CREATE_GENERAL_OBJECT, create_general), ON(DESTROY_GENERAL_OBJECT, destroy_general),
    /* Accepted, with no effect: the address table in front of the eswitch. */
    ON(SET_L2_TABLE_ENTRY, nothing), ON(DELETE_L2_TABLE_ENTRY, nothing),
    {},
};
