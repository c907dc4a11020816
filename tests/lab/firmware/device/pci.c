/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The PCI functions: their configuration space, BAR 0 and cable. */
#include "cx5.h"
#include "hw/pci/msix.h"
#include "hw/pci/pci_bus.h"
#include "hw/qdev-properties.h"
#include "migration/vmstate.h"
#include "qapi/error.h"
#include "qemu/module.h"
#include "qemu/timer.h"

#define TYPE_PF "cx5"
#define TYPE_VF "cx5-vf"
#define BAR_TYPE (PCI_BASE_ADDRESS_MEM_TYPE_64 | PCI_BASE_ADDRESS_MEM_PREFETCH)

enum { VENDOR = 0x15b3, PF_DEVICE = 0x1017, VF_DEVICE = 0x1018, PAGE = 4096, BAR_BYTES = UAR_END * PAGE };
enum { CAP_EXPRESS = 0x60, CAP_MSIX = 0x9c, CAP_ARI = 0x100, CAP_SRIOV = 0x180, CAP_ACS = 0x230 };
enum { MSIX_TABLE = 0x2000, MSIX_PENDING = 0x3000 };
enum { /* the init segment */
    FW_REVISION = 0, INTERFACE_REVISION = 4, QUEUE_HIGH = 0x10, QUEUE_LOW = 0x14, COMMAND_DOORBELL = 0x18,
    TIMER_HIGH = 0x1000, TIMER_LOW = 0x1004, HEALTH_COUNTER = 0x1010,
};

static uint64_t ticks(void)
{
    return muldiv64(qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL), CLOCK_KHZ, 1000000);
}

static uint32_t init_segment(Function *f, hwaddr address)
{
    switch (address) {
    case FW_REVISION: return FW_MINOR << 16 | FW_MAJOR;
    case INTERFACE_REVISION: return 5 << 16 | FW_BUILD;
    case QUEUE_HIGH: return f->command_queue >> 32;
    case QUEUE_LOW: return f->command_queue | 5 << 4 | 6; /* 32 slots of 64 bytes */
    case TIMER_HIGH: return ticks() >> 32;
    case TIMER_LOW: return ticks();
    case HEALTH_COUNTER: return ++f->heartbeat & 0xffffff;
    default: return 0;
    }
}

static uint64_t bar_read(void *opaque, hwaddr address, unsigned size)
{
    return bswap32(init_segment(opaque, address & ~3)) >> address % 4 * 8;
}

static void bar_write(void *opaque, hwaddr address, uint64_t value, unsigned size)
{
    Function *f = opaque;

    if (address >= UAR_FIRST * PAGE) {
        cx5_doorbell(f, address % PAGE, value);
    } else if (address == QUEUE_HIGH) {
        f->command_queue = deposit64(f->command_queue, 32, 32, bswap32(value));
    } else if (address == QUEUE_LOW) {
        f->command_queue = deposit64(f->command_queue, 0, 32, bswap32(value) & -PAGE);
    } else if (address == COMMAND_DOORBELL) {
        cx5_run_commands(f, bswap32(value));
    }
}

static const MemoryRegionOps bar_ops = {
    .read = bar_read,
    .write = bar_write,
    .endianness = DEVICE_LITTLE_ENDIAN,
    .valid = { .min_access_size = 1, .max_access_size = 8 },
    .impl = { .min_access_size = 1, .max_access_size = 8 },
};

static ssize_t cable_receive(NetClientState *nc, const uint8_t *frame, size_t size)
{
    cx5_from_wire(qemu_get_nic_opaque(nc), frame, size);
    return size;
}

static void cable_changed(NetClientState *nc)
{
    cx5_report_links(qemu_get_nic_opaque(nc));
}

static NetClientInfo cable = {
    .type = NET_CLIENT_DRIVER_NIC,
    .size = sizeof(NICState),
    .receive = cable_receive,
    .link_status_changed = cable_changed,
};

static bool realize_function(Function *f, Port *port, unsigned vport, Error **errp)
{
    PCIDevice *pci = &f->pci;

    f->port = port;
    f->vport = &port->vports[vport];
    *f->vport = (Vport){ .port = port, .function = f, .number = vport };
    memory_region_init_io(&f->bar, OBJECT(f), &bar_ops, f, "cx5", BAR_BYTES);
    pci_register_bar(pci, 0, BAR_TYPE, &f->bar);
    if (msix_init(pci, VECTORS, &f->bar, 0, MSIX_TABLE, &f->bar, 0, MSIX_PENDING, CAP_MSIX, errp)) {
        return false;
    }
    for (unsigned vector = 0; vector < VECTORS; vector++) {
        msix_vector_use(pci, vector);
    }
    pcie_endpoint_cap_init(pci, CAP_EXPRESS);
    pcie_cap_fill_link_ep_usp(pci, QEMU_PCI_EXP_LNK_X8, QEMU_PCI_EXP_LNK_8GT);
    pcie_cap_flr_init(pci);
    pcie_ari_init(pci, CAP_ARI);
    return true;
}

static Card *new_card(const uint8_t *mac)
{
    Card *card = g_new0(Card, 1);
    const uint8_t guid[] = { mac[0], mac[1], mac[2], 3, 0, mac[3], mac[4], mac[5] };

    card->guid = ldq_be_p(guid);
    card->objects = g_hash_table_new_full(NULL, NULL, NULL, cx5_free_object);
    card->counters = g_array_new(false, true, sizeof(Traffic));
    return card;
}

/* Function 0 is a card's first port. Function 1 joins it, and its VFs follow the first port's. */
static void realize_pf(PCIDevice *pci, Error **errp)
{
    Function *f = (Function *)pci;
    Function *first = (Function *)object_dynamic_cast(OBJECT(pci_get_bus(pci)->devices[0]), TYPE_PF);
    Port *port;

    if (!first || pci->devfn >= PORTS || !f->total_vfs || f->total_vfs > MAX_VFS) {
        error_setg(errp, "a cx5 goes at addr=0.0 of a root port, then another at 0.1, each with 1 to %d VFs", MAX_VFS);
        return;
    }
    qemu_macaddr_default_if_unset(&f->conf.macaddr);
    port = g_new0(Port, 1);
    port->index = pci->devfn;
    port->controls.slow_path_keep_percent = 100;
    port->card = f == first ? new_card(f->conf.macaddr.a) : first->port->card;
    port->card->ports[port->index] = port;
    port->uplink = (Vport){ .port = port, .number = UPLINK };
    if (!realize_function(f, port, 0, errp) ||
        !pcie_sriov_pf_init(pci, CAP_SRIOV, TYPE_VF, VF_DEVICE, f->total_vfs, f->total_vfs,
                            f == first ? PORTS : 1 + first->total_vfs, 1, errp)) {
        return;
    }
    pcie_sriov_pf_init_vf_bar(pci, 0, BAR_TYPE, BAR_BYTES);
    pci->config[CAP_SRIOV + PCI_SRIOV_FUNC_LINK] = pci->devfn;
    pci->config[PCI_HEADER_TYPE] |= PCI_HEADER_TYPE_MULTI_FUNCTION; /* udev's names depend on it */
    pcie_acs_init(pci, CAP_ACS);
    /* Linux finds the second function through the first one's ARI capability. */
    pci_set_word(first->pci.config + CAP_ARI + PCI_ARI_CAP, port->index << 8);
    port->nic = qemu_new_nic(&cable, &f->conf, TYPE_PF, pci->qdev.id, &pci->qdev.mem_reentrancy_guard, port);
    qemu_format_nic_info_str(qemu_get_queue(port->nic), f->conf.macaddr.a);
}

static void realize_vf(PCIDevice *pci, Error **errp)
{
    Function *pf = (Function *)pcie_sriov_get_pf(pci);

    realize_function((Function *)pci, pf->port, 1 + pcie_sriov_vf_number(pci), errp);
}

/* A VF's reset keeps what its PF has configured for it. */
static void reset(Object *object, ResetType type)
{
    Function *f = (Function *)object;
    Port *port = f->port;

    cx5_forget(f);
    f->command_queue = 0;
    if (is_pf(f)) {
        for (unsigned number = 0; number <= f->total_vfs; number++) {
            cx5_reset_vport(&port->vports[number]);
        }
        cx5_reset_vport(&port->uplink);
        memset(port->vxlan_ports, 0, sizeof(port->vxlan_ports));
        port->mtu = 1522;
        port->card->lag = false;
    }
}

static void write_config(PCIDevice *pci, uint32_t address, uint32_t value, int size)
{
    pci_default_write_config(pci, address, value, size);
    pcie_cap_flr_write_config(pci, address, value, size);
}

static int refuse_if_driven(void *opaque)
{
    if (((Function *)opaque)->enabled) {
        error_report("cx5: the firmware's state can't be saved. Unbind mlx5_core first.");
        return -EBUSY;
    }
    return 0;
}

static const VMStateDescription saved_state = {
    .name = "cx5",
    .version_id = 1,
    .pre_save = refuse_if_driven,
    .fields = (const VMStateField[]){
        VMSTATE_PCI_DEVICE(pci, Function),
        VMSTATE_MSIX(pci, Function),
        VMSTATE_END_OF_LIST(),
    },
};

static const Property pf_properties[] = {
    DEFINE_NIC_PROPERTIES(Function, conf),
    DEFINE_PROP_UINT16("vfs", Function, total_vfs, 8),
};

static void init_class(ObjectClass *class, bool pf)
{
    PCIDeviceClass *pci = PCI_DEVICE_CLASS(class);
    DeviceClass *device = DEVICE_CLASS(class);

    pci->realize = pf ? realize_pf : realize_vf;
    pci->config_write = write_config;
    pci->vendor_id = pci->subsystem_vendor_id = VENDOR;
    pci->device_id = pf ? PF_DEVICE : VF_DEVICE;
    pci->subsystem_id = 0x20;
    pci->class_id = PCI_CLASS_NETWORK_ETHERNET;
    RESETTABLE_CLASS(class)->phases.hold = reset;
    device->desc = "Model of a ConnectX-5";
    device->vmsd = &saved_state;
    device->user_creatable = pf;
    device->hotpluggable = false;
    if (pf) {
        device_class_set_props(device, pf_properties);
        cx5_add_controls(class);
    }
}

static void init_pf_class(ObjectClass *class, void *data) { init_class(class, true); }
static void init_vf_class(ObjectClass *class, void *data) { init_class(class, false); }

static InterfaceInfo express[] = { { INTERFACE_PCIE_DEVICE }, {} };
static const TypeInfo types[] = {
    { .name = TYPE_PF, .parent = TYPE_PCI_DEVICE, .instance_size = sizeof(Function),
      .class_init = init_pf_class, .interfaces = express },
    { .name = TYPE_VF, .parent = TYPE_PCI_DEVICE, .instance_size = sizeof(Function),
      .class_init = init_vf_class, .interfaces = express },
};
DEFINE_TYPES(types)
