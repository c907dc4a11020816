/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The eswitch's scheduler. Only a vport's own maximum rate has an effect. */
#include "cx5.h"

#define CONTEXT(r) AT(create_scheduling_element_in, (r)->in, scheduling_context)

static void limit(const Resource *element, uint32_t mbps)
{
    const uint8_t *attributes = AT(scheduling_context, CONTEXT(element), element_attributes);
    Vport *v = cx5_vport(element->owner->port, GET(vport_element, attributes, vport_number));

    if (v && GET(scheduling_context, CONTEXT(element), element_type) == SCHEDULING_CONTEXT_ELEMENT_TYPE_VPORT) {
        v->max_mbps = mbps;
    }
}

static Status create(Command *c)
{
    Resource *element = cx5_create(c, SCHEDULER);

    SET(create_scheduling_element_out, c->out, scheduling_element_id, element->id);
    limit(element, GET(scheduling_context, CONTEXT(element), max_average_bw));
    return OK;
}

static Status modify(Command *c)
{
    Resource *element = cx5_own(c, SCHEDULER, GET(modify_scheduling_element_in, c->in, scheduling_element_id));
    uint32_t changes = GET(modify_scheduling_element_in, c->in, modify_bitmask);

    if (!element) {
        return BAD_RESOURCE;
    }
    if (changes & MODIFY_SCHEDULING_ELEMENT_IN_MODIFY_BITMASK_MAX_AVERAGE_BW) {
        limit(element, GET(modify_scheduling_element_in, c->in, scheduling_context.max_average_bw));
    }
    return OK;
}

static Status destroy(Command *c)
{
    Resource *element = cx5_own(c, SCHEDULER, GET(destroy_scheduling_element_in, c->in, scheduling_element_id));

    if (!element) {
        return BAD_RESOURCE;
    }
    limit(element, 0);
    return cx5_destroy(c, SCHEDULER, element->id);
}

const Handler cx5_rate_commands[] = {
    ON(CREATE_SCHEDULING_ELEMENT, create), ON(MODIFY_SCHEDULING_ELEMENT, modify),
    ON(DESTROY_SCHEDULING_ELEMENT, destroy),
    {},
};
