/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A model of a ConnectX-5's firmware interface, for Linux's own mlx5_core to drive. */
#ifndef CX5_H
#define CX5_H

#include "qemu/osdep.h"
#include "hw/pci/pci_device.h"
#include "net/net.h"
#include "qemu/error-report.h"

/* Linux's mlx5_ifc.h declares each field as an array with one element for each bit. */
typedef uint8_t u8;
#define DECLARE_FLEX_ARRAY(type, name) type name[0]
#include "mlx5_ifc.h"

#define LAYOUT(name) struct mlx5_ifc_##name##_bits
#define BYTES(name) (sizeof(LAYOUT(name)) / 8)
#define WIDTH(name, field) sizeof(((LAYOUT(name) *)0)->field)
#define OFFSET(name, field) (offsetof(LAYOUT(name), field) / 8)
#define AT(name, p, field) ((p) + OFFSET(name, field))
#define GET(name, p, field) bits_get(p, offsetof(LAYOUT(name), field), WIDTH(name, field))
#define SET(name, p, field, value) bits_set(p, offsetof(LAYOUT(name), field), WIDTH(name, field), value)

/* A field is 64 bits wide, or lies within one big-endian 32-bit word. */
static inline uint64_t bits_get(const uint8_t *p, size_t at, unsigned width)
{
    p += at / 32 * 4;
    return width == 64 ? ldq_be_p(p) : extract32(ldl_be_p(p), 32 - at % 32 - width, width);
}

static inline void bits_set(uint8_t *p, size_t at, unsigned width, uint64_t value)
{
    p += at / 32 * 4;
    if (width == 64) {
        stq_be_p(p, value);
    } else {
        stl_be_p(p, deposit32(ldl_be_p(p), 32 - at % 32 - width, width, value));
    }
}

enum {
    FW_MAJOR = 16, FW_MINOR = 35, FW_BUILD = 4030,
    CLOCK_KHZ = 156250,
    PORTS = 2,
    MAX_VFS = 127,
    VECTORS = 16,
    MAX_EQS = 32,
    MAX_VXLAN_PORTS = 4,
    UAR_FIRST = 4, UAR_END = 16, /* pages of BAR 0, after the init segment and MSI-X */
    ECPF = 0xfffe, UPLINK = 0xffff, /* vport numbers */
    HOST_SIDE = 1,                  /* the port whose functions are the host's, on an embedded card */
    MAX_FRAME = 10240,
    FCS_BYTES = 4,
    KEY_BYTES = BYTES(fte_match_param),
};

typedef enum { OK, INTERNAL_ERROR, BAD_OP, BAD_PARAM, BAD_STATE, BAD_RESOURCE, BUSY, LIMIT = 8, BAD_LENGTH = 0x50 } Status;
typedef enum { NIC_RX, NIC_TX, EGRESS_ACL, INGRESS_ACL, FDB, TABLE_TYPES } TableType;
typedef enum { ADMIN_DOWN, ADMIN_UP, ADMIN_AUTO } AdminState;
typedef enum { EVENT_COMPLETION, EVENT_PORT = 9, EVENT_COMMAND = 0xa, EVENT_VPORT = 0xd, EVENT_FUNCTIONS } Event;
typedef enum { UNICAST, MULTICAST, BROADCAST, CASTS } Cast;
typedef enum { PLAIN, CQ, SQ, RQ, TIR, TIS, RQT, TABLE, REFORMAT, REWRITE, GENERAL, SCHEDULER } Kind;

typedef struct Function Function;
typedef struct Port Port;
typedef struct Card Card;

typedef struct { uint64_t packets, bytes; } Traffic;

/* A token bucket. */
typedef struct {
    double tokens;
    int64_t filled_at;
} Bucket;

/* How a test has set a port up. README.md describes each control. */
typedef struct {
    GHashTable *without, *capabilities; /* values by name, or NULL */
    char *fail;
    uint64_t passes_before_failing, rate_limit_pps, slow_path_keep_percent;
    bool keep_failing, trace;
} Controls;

/* A queue in the guest's memory. */
typedef struct {
    uint64_t *pages;
    unsigned log_page, log_size, log_stride;
    uint32_t next; /* the entry that the device will use next */
    bool armed;
} Ring;

typedef struct {
    Ring ring;
    unsigned vector;
    uint64_t events;
} Eq;

/* What the driver creates by command. Objects refer to each other by id, which is unique on the card. */
typedef struct {
    Kind kind;
    uint32_t id;
    Function *owner;
    uint8_t *in; /* the command that created it, with later changes */
    size_t in_size;
    Ring ring;           /* of a CQ, SQ or RQ */
    GPtrArray *groups;   /* of a table, by rising index */
    GHashTable *entries; /* of a table, by index */
} Resource;

/* A port of the eswitch: the PF (0), a VF (1 and up) or the uplink. */
typedef struct {
    Port *port; /* whose eswitch it is on */
    Function *function;
    uint16_t number;
    AdminState admin;
    bool reported_up;
    uint8_t nic[BYTES(nic_vport_context)], esw[BYTES(esw_vport_context)];
    GBytes *lists[3]; /* unicast addresses, multicast addresses, VLANs */
    uint32_t roots[TABLE_TYPES];
    Traffic sent[CASTS], received[CASTS];
    uint64_t sent_while_down, received_while_down, steering_misses;
    uint32_t max_mbps; /* of what it sends; 0 for no limit */
    Bucket bytes;
} Vport;

struct Port {
    Card *card;
    unsigned index;
    NICState *nic;
    Vport uplink, vports[1 + MAX_VFS];
    uint16_t mtu, vxlan_ports[MAX_VXLAN_PORTS];
    uint32_t geneve_option; /* a GENERAL object */
    uint64_t too_long;
    Controls controls;
    Bucket forwarded;
    unsigned slow_path_credit;
};

struct Card {
    Port *ports[PORTS];
    uint64_t guid;
    GHashTable *objects;
    uint32_t last_id;
    GArray *counters; /* of Traffic, by flow counter id */
    bool lag;
    uint8_t lag_context[BYTES(lagc)];
    bool embedded; /* see device/embedded.c */
    MemoryRegion initializing;
};

struct Function {
    PCIDevice pci;
    MemoryRegion bar;
    Port *port;
    Vport *vport;
    bool enabled;
    uint64_t command_queue; /* its page, and in the low bits the state of the interface */
    uint32_t heartbeat, uars, q_counters, out_of_buffer[32];
    Eq *eqs[MAX_EQS];
    uint8_t *general_caps; /* as the driver has set them, or NULL */
    /* Properties of a PF. */
    NICConf conf;
    uint16_t total_vfs;
};

/* Both buffers are followed by enough zeros to hold any fixed layout. */
typedef struct {
    Function *function;
    const uint8_t *in;
    uint8_t *out;
    size_t in_size, out_size;
} Command;

typedef struct {
    uint16_t opcode;
    const char *name;
    Status (*run)(Command *);
} Handler;
#define ON(name, run) { MLX5_CMD_OP_##name, #name, run }

/* A frame on its way through the card, with the metadata that rules can match and set. */
typedef struct {
    Vport *source;
    uint32_t sqn, tag, reg_a, reg_b, reg_c[8];
    bool keeps_port; /* whatever the LAG says */
    unsigned hops;
    size_t size;
    uint8_t data[MAX_FRAME + 64]; /* a header that is cut short can be read */
} Packet;

/* Offsets into a frame; 0 for a header that is not there. */
typedef struct {
    size_t l2, l3, l4, end;
    unsigned vlans, ethertype, version, protocol;
    bool fragment;
} Headers;

typedef struct {
    Headers outer, inner;
    enum { NO_TUNNEL, VXLAN, GENEVE, GRE } tunnel;
    size_t tunnel_at;
} Parsed;

static inline Function *pf_of(const Port *port) { return port->vports[0].function; }
static inline bool is_pf(const Function *f) { return f->vport->number == 0; }
static inline bool is_manager(const Vport *v) { return v == v->port->vports; }
static inline bool is_ecpf(const Vport *v) { return is_manager(v) && v->port->card->embedded; }
static inline uint16_t number_on_eswitch(const Vport *v) { return is_ecpf(v) ? ECPF : v->number; }
static inline uint16_t vhca_id(const Vport *v) { return v->function->port->index + PORTS * v->number; }
static inline void count(Traffic *traffic, size_t bytes) { traffic->packets++; traffic->bytes += bytes; }

/* device/controls.c */
void cx5_add_controls(ObjectClass *class);
uint64_t cx5_capability(const Port *port, const char *name, uint64_t usual);
bool cx5_told_to_fail(Port *port, const char *name);

/* device/embedded.c */
extern const Handler cx5_embedded_commands[];
void cx5_embed(Card *card, bool embedded, Error **errp);

/* commands/ */
extern const Handler cx5_cap_commands[], cx5_function_commands[], cx5_lag_commands[], cx5_queue_commands[],
    cx5_rate_commands[], cx5_register_commands[], cx5_table_commands[], cx5_vport_commands[];
void cx5_run_commands(Function *f, uint32_t slots);
bool cx5_is_command(const char *name);
bool cx5_is_register(const char *name);
bool cx5_is_capability(const char *name);
void cx5_free_eq(Function *f, unsigned number);

/* commands/objects.c */
void cx5_free_object(void *object);
void cx5_forget(Function *f);
Resource *cx5_create(Command *c, Kind kind);
Resource *cx5_find(Card *card, Kind kind, uint32_t id);
Resource *cx5_own(Command *c, Kind kind, uint32_t id);
Status cx5_destroy(Command *c, Kind kind, uint32_t id);

/* commands/vports.c */
Vport *cx5_vport(Port *port, unsigned number);
Vport *cx5_addressed_vport(Command *c);
void cx5_reset_vport(Vport *v);
bool cx5_cable_up(const Port *port);
bool cx5_vport_up(const Vport *v);
void cx5_report_links(Port *port);

/* commands/tables.c */
const uint8_t *cx5_lookup(const Resource *table, const uint8_t *key);
Traffic *cx5_counter(Card *card, uint32_t id);

/* datapath/events.c */
void cx5_doorbell(Function *f, unsigned offset, uint64_t bytes);
Eq *cx5_subscriber(Function *f, Event event);
void cx5_event(Function *f, Event event, uint8_t subtype, unsigned word, uint32_t value);
void cx5_complete(Card *card, uint32_t cqn, const uint8_t *cqe);

/* datapath/send.c and receive.c */
void cx5_send(Resource *sq);
void cx5_receive(Card *card, uint32_t tir, Packet *p);

/* datapath/limits.c */
bool cx5_over_vport_rate(Vport *from, const Packet *p);
bool cx5_over_card_rate(const Vport *to, const Packet *p);
bool cx5_slow_path_drops(const Function *to);

/* datapath/steering.c */
void cx5_from_function(Function *f, Packet *p);
void cx5_from_wire(Port *port, const uint8_t *frame, size_t size);

/* datapath/parse.c */
Parsed cx5_parse(const Port *port, const uint8_t *frame, size_t size);
void cx5_key(const Packet *p, uint8_t *key);
uint32_t cx5_flow_hash(const Packet *p);

/* datapath/edit.c */
uint16_t cx5_sum(const uint8_t *data, size_t size, uint32_t sum);
void cx5_checksum(uint8_t *frame, const Headers *h, bool l4);
void cx5_fit_lengths(Packet *p);
void cx5_push_vlan(Packet *p, uint32_t tag);
bool cx5_pop_vlan(Packet *p);
void cx5_encapsulate(Packet *p, const Resource *reformat);
void cx5_decapsulate(Packet *p);
void cx5_rewrite(Packet *p, const Resource *rewrite);

#endif
