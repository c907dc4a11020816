/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The commands that create, change and destroy queues. */
#include "queues.h"

#define ID_IN(c) GET(destroy_sq_in, (c)->in, sqn)

/* The list of a ring's pages ends the command that creates it. */
static bool open_ring(Ring *ring, const Command *c, size_t list, unsigned log_page, unsigned log_size,
                      unsigned log_stride)
{
    size_t pages = DIV_ROUND_UP(1ull << (log_size + log_stride), 4096ull << log_page);

    if (list + pages * 8 > c->in_size) {
        return false;
    }
    *ring = (Ring){ g_new(uint64_t, pages), 12 + log_page, log_size, log_stride };
    for (size_t page = 0; page < pages; page++) {
        ring->pages[page] = ldq_be_p(c->in + list + page * 8);
    }
    return true;
}

static Status create_eq(Command *c)
{
    const uint8_t *eqc = AT(create_eq_in, c->in, eq_context_entry);
    Eq eq = { .vector = GET(eqc, eqc, intr), .events = GET(create_eq_in, c->in, event_bitmask[0]) };
    unsigned number = 1;

    while (number < MAX_EQS && c->function->eqs[number]) {
        number++;
    }
    if (number == MAX_EQS || eq.vector >= VECTORS) {
        return LIMIT;
    }
    if (!open_ring(&eq.ring, c, OFFSET(create_eq_in, pas), GET(eqc, eqc, log_page_size), GET(eqc, eqc, log_eq_size),
                   LOG_ENTRY)) {
        return BAD_LENGTH;
    }
    c->function->eqs[number] = g_memdup2(&eq, sizeof(eq));
    SET(create_eq_out, c->out, eq_number, number);
    return OK;
}

void cx5_free_eq(Function *f, unsigned number)
{
    if (f->eqs[number]) {
        g_free(f->eqs[number]->ring.pages);
        g_clear_pointer(&f->eqs[number], g_free);
    }
}

static Status destroy_eq(Command *c)
{
    cx5_free_eq(c->function, GET(destroy_eq_in, c->in, eq_number) % MAX_EQS);
    return OK;
}

static Status create_cq(Command *c)
{
    const uint8_t *cqc = AT(create_cq_in, c->in, cq_context);
    Ring ring;

    if (GET(cqc, cqc, cqe_sz) || !open_ring(&ring, c, OFFSET(create_cq_in, pas), GET(cqc, cqc, log_page_size),
                                            GET(cqc, cqc, log_cq_size), LOG_ENTRY)) {
        return BAD_PARAM;
    }
    cx5_create(c, CQ)->ring = ring;
    return OK;
}

static Status create_work_queue(Command *c, Kind kind, size_t at)
{
    const uint8_t *wq = c->in + at;
    Ring ring;

    if (GET(wq, wq, wq_type) != MLX5_WQ_TYPE_CYCLIC ||
        !open_ring(&ring, c, at + OFFSET(wq, pas), GET(wq, wq, log_wq_pg_sz), GET(wq, wq, log_wq_sz),
                   GET(wq, wq, log_wq_stride))) {
        return BAD_PARAM;
    }
    cx5_create(c, kind)->ring = ring;
    return OK;
}

static Status modify_sq(Command *c)
{
    Resource *sq = cx5_own(c, SQ, ID_IN(c));

    if (!sq) {
        return BAD_RESOURCE;
    }
    SET(sqc, SQC(sq), state, GET(modify_sq_in, c->in, ctx.state));
    if (GET(sqc, SQC(sq), state) == MLX5_SQC_STATE_RST) {
        sq->ring.next = 0;
    }
    return OK;
}

static Status modify_rq(Command *c)
{
    Resource *rq = cx5_own(c, RQ, ID_IN(c));

    if (!rq) {
        return BAD_RESOURCE;
    }
    SET(rqc, RQC(rq), state, GET(modify_rq_in, c->in, ctx.state));
    if (GET(modify_rq_in, c->in, modify_bitmask) & MLX5_MODIFY_RQ_IN_MODIFY_BITMASK_VSD) {
        SET(rqc, RQC(rq), vsd, GET(modify_rq_in, c->in, ctx.vsd));
    }
    if (GET(rqc, RQC(rq), state) == MLX5_RQC_STATE_RST) {
        rq->ring.next = 0;
    }
    return OK;
}

/* The contexts are in the same place in the commands that create, modify and query. */
static Status query_work_queue(Command *c, Kind kind)
{
    Resource *r = cx5_own(c, kind, ID_IN(c));

    if (!r) {
        return BAD_RESOURCE;
    }
    memcpy(AT(query_sq_out, c->out, sq_context), SQC(r), BYTES(sqc));
    return OK;
}

static Status modify_rqt(Command *c)
{
    Resource *rqt = cx5_own(c, RQT, ID_IN(c));

    if (!rqt) {
        return BAD_RESOURCE;
    }
    g_free(rqt->in);
    rqt->in = g_memdup2(c->in, MAX(c->in_size, BYTES(create_rqt_in)));
    rqt->in_size = c->in_size;
    return OK;
}

static Status create_sq(Command *c) { return create_work_queue(c, SQ, OFFSET(create_sq_in, ctx.wq)); }
static Status create_rq(Command *c) { return create_work_queue(c, RQ, OFFSET(create_rq_in, ctx.wq)); }
static Status query_sq(Command *c) { return query_work_queue(c, SQ); }
static Status query_rq(Command *c) { return query_work_queue(c, RQ); }
static Status create_tir(Command *c) { cx5_create(c, TIR); return OK; }
static Status create_tis(Command *c) { cx5_create(c, TIS); return OK; }
static Status create_rqt(Command *c) { cx5_create(c, RQT); return OK; }
static Status destroy_cq(Command *c) { return cx5_destroy(c, CQ, ID_IN(c)); }
static Status destroy_sq(Command *c) { return cx5_destroy(c, SQ, ID_IN(c)); }
static Status destroy_rq(Command *c) { return cx5_destroy(c, RQ, ID_IN(c)); }
static Status destroy_tir(Command *c) { return cx5_destroy(c, TIR, ID_IN(c)); }
static Status destroy_tis(Command *c) { return cx5_destroy(c, TIS, ID_IN(c)); }
static Status destroy_rqt(Command *c) { return cx5_destroy(c, RQT, ID_IN(c)); }
static Status no_effect(Command *c) { return OK; }

const Handler cx5_queue_commands[] = {
    ON(CREATE_EQ, create_eq), ON(DESTROY_EQ, destroy_eq), ON(QUERY_EQ, no_effect),
    ON(CREATE_CQ, create_cq), ON(DESTROY_CQ, destroy_cq), ON(MODIFY_CQ, no_effect), ON(QUERY_CQ, no_effect),
    ON(CREATE_SQ, create_sq), ON(DESTROY_SQ, destroy_sq), ON(MODIFY_SQ, modify_sq), ON(QUERY_SQ, query_sq),
    ON(CREATE_RQ, create_rq), ON(DESTROY_RQ, destroy_rq), ON(MODIFY_RQ, modify_rq), ON(QUERY_RQ, query_rq),
    ON(CREATE_TIR, create_tir), ON(DESTROY_TIR, destroy_tir), ON(MODIFY_TIR, no_effect),
    ON(CREATE_TIS, create_tis), ON(DESTROY_TIS, destroy_tis), ON(MODIFY_TIS, no_effect),
    ON(CREATE_RQT, create_rqt), ON(DESTROY_RQT, destroy_rqt), ON(MODIFY_RQT, modify_rqt),
    {},
};
