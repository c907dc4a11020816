/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Receiving: a packet goes into a function's receive queue. */
#include "queues.h"

static Resource *choose_rq(Card *card, const Resource *tir, uint32_t hash)
{
    if (GET(create_tir_in, tir->in, ctx.disp_type) == MLX5_TIRC_DISP_TYPE_DIRECT) {
        return cx5_find(card, RQ, GET(create_tir_in, tir->in, ctx.inline_rqn));
    }
    Resource *rqt = cx5_find(card, RQT, GET(create_tir_in, tir->in, ctx.indirect_table));
    size_t size = rqt ? GET(create_rqt_in, rqt->in, rqt_context.rqt_actual_size) : 0;

    if (!size || BYTES(create_rqt_in) + 4 * size > rqt->in_size) {
        return NULL;
    }
    return cx5_find(card, RQ, ldl_be_p(rqt->in + BYTES(create_rqt_in) + hash % size * 4));
}

static bool scatter(Resource *rq, const Packet *p)
{
    uint8_t wqe[MAX_SEGMENTS * SEGMENT];
    size_t stride = MIN(1u << rq->ring.log_stride, sizeof(wqe)), done = 0;

    pci_dma_read(&rq->owner->pci, ring_entry(&rq->ring, rq->ring.next), wqe, stride);
    for (const uint8_t *segment = wqe; segment + SEGMENT <= wqe + stride && done < p->size; segment += SEGMENT) {
        size_t size = MIN(buffer_size(segment), p->size - done);

        pci_dma_write(&rq->owner->pci, buffer_address(segment), p->data + done, size);
        done += size;
    }
    return done == p->size;
}

void cx5_receive(Card *card, uint32_t tirn, Packet *p)
{
    uint32_t hash = cx5_flow_hash(p);
    Resource *tir = cx5_find(card, TIR, tirn), *rq = tir ? choose_rq(card, tir, hash) : NULL;
    uint8_t cqe[ENTRY] = { [CQE_OPCODE] = CQE_RECEIVED, [CQE_HASH_TYPE] = HASHED_IP_AND_PORTS };

    if (!rq || GET(rqc, RQC(rq), state) != MLX5_RQC_STATE_RDY) {
        return;
    }
    if (posted(rq->owner, AT(rqc, RQC(rq), wq), 0) == (uint16_t)rq->ring.next || cx5_slow_path_drops(rq->owner)) {
        rq->owner->out_of_buffer[GET(rqc, RQC(rq), counter_set_id) % 32]++;
        return;
    }
    if (!GET(rqc, RQC(rq), vsd) && lduw_be_p(p->data + 12) == 0x8100) {
        memcpy(cqe + CQE_VLAN, p->data + 14, 2);
        cqe[CQE_HAS_VLAN] = cx5_pop_vlan(p);
    }
    if (scatter(rq, p)) {
        stl_be_p(cqe + CQE_HASH, hash);
        stw_be_p(cqe + CQE_SUM, cx5_sum(p->data + 14, p->size - 14, 0));
        stl_be_p(cqe + CQE_METADATA, p->reg_b);
        stl_be_p(cqe + CQE_SIZE, p->size);
        stl_be_p(cqe + CQE_TAG, p->tag);
        stw_be_p(cqe + CQE_INDEX, rq->ring.next++);
        cx5_complete(card, GET(rqc, RQC(rq), cqn), cqe);
    }
}
