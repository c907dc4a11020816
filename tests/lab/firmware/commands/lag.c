/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The LAG of the card's two ports. */
#include "cx5.h"

static Status create_lag(Command *c)
{
    Card *card = c->function->port->card;

    if (card->lag || !card->ports[1]) {
        return BAD_PARAM;
    }
    card->lag = true;
    memcpy(card->lag_context, AT(create_lag_in, c->in, ctx), sizeof(card->lag_context));
    return OK;
}

static Status modify_lag(Command *c)
{
    uint8_t *lag = c->function->port->card->lag_context;

    SET(lagc, lag, tx_remap_affinity_1, GET(modify_lag_in, c->in, ctx.tx_remap_affinity_1));
    SET(lagc, lag, tx_remap_affinity_2, GET(modify_lag_in, c->in, ctx.tx_remap_affinity_2));
    return OK;
}

static Status query_lag(Command *c)
{
    memcpy(AT(query_lag_out, c->out, ctx), c->function->port->card->lag_context, BYTES(lagc));
    return OK;
}

static Status destroy_lag(Command *c)
{
    c->function->port->card->lag = false;
    return OK;
}

const Handler cx5_lag_commands[] = {
    ON(CREATE_LAG, create_lag), ON(MODIFY_LAG, modify_lag), ON(QUERY_LAG, query_lag), ON(DESTROY_LAG, destroy_lag),
    {},
};
