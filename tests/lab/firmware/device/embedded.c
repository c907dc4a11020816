/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The card as a one-port BlueField, with both sides in one guest. Function 0 is the embedded CPU's, and manages the
 * eswitch. Function 1 and its VFs are the host's, and are that eswitch's vports 0 and up.
 */
#include "cx5.h"
#include "qapi/error.h"

enum { INITIALIZING = 0x1fc, EMBEDDED_CPU = 1 << 23 }; /* a word of the init segment, and its bit */

static Function *host_pf(const Card *card) { return pf_of(card->ports[HOST_SIDE]); }

static unsigned host_vfs(const Card *card)
{
    const PCIDevice *pci = &host_pf(card)->pci;
    const uint8_t *sriov = pci->config + pci->exp.sriov_cap;

    return pci_get_word(sriov + PCI_SRIOV_CTRL) & PCI_SRIOV_CTRL_VFE ? pci_get_word(sriov + PCI_SRIOV_NUM_VF) : 0;
}

/* The embedded CPU hears when the host turns its VFs on or off. */
static void write_host_config(PCIDevice *pci, uint32_t address, uint32_t value, int size)
{
    Card *card = ((Function *)pci)->port->card;
    unsigned before = host_vfs(card);

    PCI_DEVICE_GET_CLASS(pci)->config_write(pci, address, value, size);
    if (card->embedded && host_vfs(card) != before) {
        cx5_event(pf_of(card->ports[0]), EVENT_FUNCTIONS, 0, 0, 0);
    }
}

static uint64_t read_initializing(void *card, hwaddr address, unsigned size)
{
    return ((Card *)card)->embedded ? EMBEDDED_CPU : 0;
}

static void ignore_write(void *card, hwaddr address, uint64_t value, unsigned size) {}

static const MemoryRegionOps initializing_ops = {
    .read = read_initializing,
    .write = ignore_write,
    .endianness = DEVICE_BIG_ENDIAN,
    .valid = { .min_access_size = 4, .max_access_size = 4 },
};

void cx5_embed(Card *card, bool embedded, Error **errp)
{
    Function *first = pf_of(card->ports[0]);
    Port *host = card->ports[HOST_SIDE];

    if (embedded == card->embedded) {
        return;
    }
    if (!host || first->enabled || host_pf(card)->enabled) {
        error_setg(errp, "'embedded' needs a card with two PFs, and changes only while mlx5_core is bound to neither");
        return;
    }
    if (!memory_region_is_mapped(&card->initializing)) {
        memory_region_init_io(&card->initializing, OBJECT(first), &initializing_ops, card, "cx5-initializing", 4);
        memory_region_add_subregion(&first->bar, INITIALIZING, &card->initializing);
        host_pf(card)->pci.config_write = write_host_config;
    }
    card->embedded = embedded;
    for (unsigned number = 0; number <= host_pf(card)->total_vfs; number++) {
        host->vports[number].port = embedded ? first->port : host;
    }
}

static Status query_functions(Command *c)
{
    Card *card = c->function->port->card;

    if (!is_ecpf(c->function->vport)) {
        return BAD_OP;
    }
    SET(query_esw_functions_out, c->out, host_params_context.host_num_of_vfs, host_vfs(card));
    SET(query_esw_functions_out, c->out, host_params_context.host_total_vfs, host_pf(card)->total_vfs);
    return OK;
}

const Handler cx5_embedded_commands[] = { ON(QUERY_ESW_FUNCTIONS, query_functions), {} };
