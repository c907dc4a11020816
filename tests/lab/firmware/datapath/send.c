/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Sending: the requests in a function's send queue become packets. */
#include "queues.h"

enum { MAX_SEND = 1 << 18, MIN_FRAME = 60 };
enum { /* a send request: a control segment, an Ethernet segment, then pointers to the data */
    WQE_OPCODE = 3, WQE_SEGMENTS = 7, WQE_FLAGS = 11, WQE_CHECKSUMS = 20, WQE_MSS = 22, WQE_METADATA = 24,
    WQE_INLINE_SIZE = 28, WQE_INLINE = 30,
    OP_SEND = 0x0a, OP_LSO = 0x0e, WANTS_COMPLETION = 8, INSERT_VLAN = 0x8000, INSERT_SVLAN = 1,
    SUM_INNER_L3 = 0x10, SUM_INNER_L4 = 0x20, SUM_L3 = 0x40, SUM_L4 = 0x80,
};
enum { TCP_FIN = 1, TCP_PSH = 8, TCP_CWR = 0x80 };

static void emit(Resource *sq, const uint8_t *wqe, Packet *p)
{
    Function *f = sq->owner;
    Resource *tis = cx5_find(f->port->card, TIS, GET(sqc, SQC(sq), tis_num_0));
    Parsed parsed = cx5_parse(f->port, p->data, p->size);
    unsigned sums = wqe[WQE_CHECKSUMS], vlan = lduw_be_p(wqe + WQE_INLINE_SIZE);

    if (sums & (SUM_INNER_L3 | SUM_INNER_L4)) {
        cx5_checksum(p->data, &parsed.inner, sums & SUM_INNER_L4);
    }
    if (sums & (SUM_L3 | SUM_L4)) {
        cx5_checksum(p->data, &parsed.outer, sums & SUM_L4);
    }
    if (vlan & INSERT_VLAN) {
        cx5_push_vlan(p, (vlan & INSERT_SVLAN ? 0x88a8u : 0x8100u) << 16 | lduw_be_p(wqe + WQE_INLINE));
    }
    if (p->size < MIN_FRAME) {
        memset(p->data + p->size, 0, MIN_FRAME - p->size);
        p->size = MIN_FRAME;
    }
    p->sqn = sq->id;
    p->reg_a = ldl_be_p(wqe + WQE_METADATA);
    p->keeps_port = tis && GET(create_tis_in, tis->in, ctx.strict_lag_tx_port_affinity);
    cx5_from_function(f, p);
}

/* Make a copy of the headers fit the piece of a large send that begins at `offset` of its payload. */
static void fit_piece(Packet *p, size_t offset, unsigned number, bool last)
{
    cx5_fit_lengths(p);
    Parsed parsed = cx5_parse(p->source->port, p->data, p->size);
    const Headers *h = parsed.inner.l4 ? &parsed.inner : &parsed.outer;
    uint8_t *ip = p->data + h->l3, *tcp = p->data + h->l4;

    if (h->version == 4) {
        stw_be_p(ip + 4, lduw_be_p(ip + 4) + number);
    }
    if (h->l4 && h->protocol == IPPROTO_TCP) {
        stl_be_p(tcp + 4, ldl_be_p(tcp + 4) + offset);
        tcp[13] &= ~((last ? 0 : TCP_FIN | TCP_PSH) | (number ? TCP_CWR : 0));
    }
}

static void send_request(Resource *sq, const uint8_t *wqe, size_t wqe_size)
{
    static uint8_t data[MAX_SEND]; /* QEMU's big lock is held, and sending never leads to another send request */
    size_t head = lduw_be_p(wqe + WQE_INLINE_SIZE);

    head = head & INSERT_VLAN ? 0 : head;
    if (WQE_INLINE + head > wqe_size) {
        return;
    }
    size_t size = head;
    memcpy(data, wqe + WQE_INLINE, head);
    for (size_t at = ROUND_UP(WQE_INLINE + head, SEGMENT); at < wqe_size; at += SEGMENT) {
        size_t part = MIN(buffer_size(wqe + at), MAX_SEND - size);

        pci_dma_read(&sq->owner->pci, buffer_address(wqe + at), data + size, part);
        size += part;
    }
    bool large = wqe[WQE_OPCODE] == OP_LSO;
    size_t headers = large ? head : 0, step = large ? lduw_be_p(wqe + WQE_MSS) : size;
    Packet p;

    for (size_t at = headers, number = 0; step && headers + step <= MAX_FRAME && at < size; at += step, number++) {
        memset(&p, 0, offsetof(Packet, data));
        p.source = sq->owner->vport;
        p.size = headers + MIN(step, size - at);
        memcpy(p.data, data, headers);
        memcpy(p.data + headers, data + at, p.size - headers);
        if (large) {
            fit_piece(&p, at - headers, number, at + step >= size);
        }
        emit(sq, wqe, &p);
    }
}

void cx5_send(Resource *sq)
{
    Function *f = sq->owner;
    uint16_t end = posted(f, AT(sqc, SQC(sq), wq), 1);

    while ((int16_t)(end - sq->ring.next) > 0) {
        uint8_t wqe[MAX_SEGMENTS * SEGMENT], cqe[ENTRY] = {};
        size_t size = ENTRY;

        stw_be_p(cqe + CQE_INDEX, sq->ring.next);
        for (size_t at = 0; at < size; at += ENTRY) {
            pci_dma_read(&f->pci, ring_entry(&sq->ring, sq->ring.next++), wqe + at, ENTRY);
            size = wqe[WQE_SEGMENTS] % MAX_SEGMENTS * SEGMENT;
        }
        if (wqe[WQE_OPCODE] == OP_SEND || wqe[WQE_OPCODE] == OP_LSO) {
            send_request(sq, wqe, size);
        }
        if (wqe[WQE_FLAGS] & WANTS_COMPLETION) {
            stl_be_p(cqe + CQE_TAG, wqe[WQE_OPCODE] << 24 | sq->id);
            cx5_complete(f->port->card, GET(sqc, SQC(sq), cqn), cqe);
        }
    }
}
