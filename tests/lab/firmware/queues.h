/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The layout of the queues in the guest's memory. */
#ifndef CX5_QUEUES_H
#define CX5_QUEUES_H

#include "cx5.h"

enum { ENTRY = 64, LOG_ENTRY = 6, SEGMENT = 16, MAX_SEGMENTS = 64 };
enum {
    CQE_HASH = 12, CQE_HASH_TYPE = 16, CQE_SUM = 20, CQE_HAS_VLAN = 29, CQE_VLAN = 30, CQE_METADATA = 36,
    CQE_SIZE = 44, CQE_TAG = 56, CQE_INDEX = 60, CQE_OPCODE = 63, CQE_RECEIVED = 2 << 4, HASHED_IP_AND_PORTS = 0x44,
};

#define SQC(r) AT(create_sq_in, (r)->in, ctx)
#define RQC(r) AT(create_rq_in, (r)->in, ctx)

static inline uint64_t ring_entry(const Ring *ring, uint32_t index)
{
    uint64_t offset = (index & ((1ull << ring->log_size) - 1)) << ring->log_stride;

    return ring->pages[offset >> ring->log_page] + (offset & ((1ull << ring->log_page) - 1));
}

/* How far the driver has filled a queue: a receive queue's record is word 0, and a send queue's word 1. */
static inline uint16_t posted(Function *f, const uint8_t *wq, unsigned word)
{
    uint32_t counter = 0;

    ldl_be_pci_dma(&f->pci, GET(wq, wq, dbr_addr) + 4 * word, &counter, MEMTXATTRS_UNSPECIFIED);
    smp_rmb();
    return counter;
}

static inline uint32_t buffer_size(const uint8_t *segment) { return ldl_be_p(segment) & INT32_MAX; }
static inline uint64_t buffer_address(const uint8_t *segment) { return ldq_be_p(segment + 8); }

#endif
