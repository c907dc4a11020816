/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The LAG of the card's two ports. */
#include "cx5.h"

/* The driver's advice when the firmware refuses is to unbind all VFs "prior to VF LAG activation or deactivation". */
static bool any_vf_driven(const Card *card)
{
    for (unsigned index = 0; index < PORTS && card->ports[index]; index++) {
        const Port *port = card->ports[index];

        for (unsigned number = 1; number <= pf_of(port)->total_vfs; number++) {
            if (port->vports[number].function->enabled) {
                return true;
            }
        }
    }
    return false;
}

static Status create_lag(Command *c)
{
    Card *card = c->function->port->card;

    if (card->lag || !card->ports[1]) {
        return BAD_PARAM;
    }
    if (any_vf_driven(card)) {
        return BAD_STATE;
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
    if (any_vf_driven(c->function->port->card)) {
        return BAD_STATE;
    }
    c->function->port->card->lag = false;
    return OK;
}

const Handler cx5_lag_commands[] = {
    ON(CREATE_LAG, create_lag), ON(MODIFY_LAG, modify_lag), ON(QUERY_LAG, query_lag), ON(DESTROY_LAG, destroy_lag),
    {},
};
