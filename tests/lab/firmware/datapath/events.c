/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Event queues, completion queues and doorbells. */
#include "queues.h"
#include "hw/pci/msix.h"

enum { CQ_ARM = 0x20, EQ_ARM = 0x40, SEND_DOORBELLS = 0x800, COUNTER_MASK = 0xffffff };
enum { EQE_TYPE = 1, EQE_SUBTYPE = 3, EQE_DATA = 32, EQE_CQN_WORD = 6 };

/* An entry's last bit flips with each lap. It hands the entry to the driver, so it is written last. */
static void produce(Function *f, Ring *ring, const uint8_t *entry)
{
    uint64_t address = ring_entry(ring, ring->next);

    pci_dma_write(&f->pci, address, entry, ENTRY - 1);
    smp_wmb();
    stb_pci_dma(&f->pci, address + ENTRY - 1, entry[ENTRY - 1] | (ring->next >> ring->log_size & 1),
                MEMTXATTRS_UNSPECIFIED);
    ring->next++;
}

static void interrupt(Function *f, Eq *eq)
{
    if (eq->ring.armed) {
        eq->ring.armed = false;
        msix_notify(&f->pci, eq->vector);
    }
}

static void post_event(Function *f, Eq *eq, Event event, uint8_t subtype, unsigned word, uint32_t value)
{
    uint8_t eqe[ENTRY] = { [EQE_TYPE] = event, [EQE_SUBTYPE] = subtype };

    if (eq) {
        stl_be_p(eqe + EQE_DATA + 4 * word, value);
        produce(f, &eq->ring, eqe);
        interrupt(f, eq);
    }
}

Eq *cx5_subscriber(Function *f, Event event)
{
    for (unsigned number = 0; number < MAX_EQS; number++) {
        if (f->eqs[number] && f->eqs[number]->events >> event & 1) {
            return f->eqs[number];
        }
    }
    return NULL;
}

void cx5_event(Function *f, Event event, uint8_t subtype, unsigned word, uint32_t value)
{
    post_event(f, cx5_subscriber(f, event), event, subtype, word, value);
}

static void announce(Resource *cq)
{
    unsigned eq = GET(create_cq_in, cq->in, cq_context.c_eqn_or_apu_element) % MAX_EQS;

    if (cq->ring.armed) {
        cq->ring.armed = false;
        post_event(cq->owner, cq->owner->eqs[eq], EVENT_COMPLETION, 0, EQE_CQN_WORD, cq->id);
    }
}

void cx5_complete(Card *card, uint32_t cqn, const uint8_t *cqe)
{
    Resource *cq = cx5_find(card, CQ, cqn);

    if (cq) {
        produce(cq->owner, &cq->ring, cqe);
        announce(cq);
    }
}

/* Arming a queue that has unread entries fires at once. */
void cx5_doorbell(Function *f, unsigned offset, uint64_t bytes)
{
    uint32_t first = bswap32(bytes), second = bswap32(bytes >> 32);
    Resource *r;
    Eq *eq;

    if (offset == EQ_ARM && (eq = f->eqs[(first >> 24) % MAX_EQS])) {
        eq->ring.armed = true;
        if ((eq->ring.next ^ first) & COUNTER_MASK) {
            interrupt(f, eq);
        }
    } else if (offset == CQ_ARM && (r = cx5_find(f->port->card, CQ, second)) && r->owner == f) {
        r->ring.armed = true;
        if ((r->ring.next ^ first) & COUNTER_MASK) {
            announce(r);
        }
    } else if (offset >= SEND_DOORBELLS && (r = cx5_find(f->port->card, SQ, second >> 8)) && r->owner == f) {
        cx5_send(r);
    }
}
