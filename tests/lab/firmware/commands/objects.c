/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The store of what the driver creates by command. */
#include "cx5.h"

void cx5_free_object(void *object)
{
    Resource *r = object;

    g_clear_pointer(&r->groups, g_ptr_array_unref);
    g_clear_pointer(&r->entries, g_hash_table_unref);
    g_free(r->ring.pages);
    g_free(r->in);
    g_free(r);
}

Resource *cx5_create(Command *c, Kind kind)
{
    Card *card = c->function->port->card;
    Resource *r = g_new(Resource, 1);

    do {
        card->last_id = card->last_id % 0xffffff + 1;
    } while (g_hash_table_contains(card->objects, GUINT_TO_POINTER(card->last_id)));
    *r = (Resource){ .kind = kind, .id = card->last_id, .owner = c->function, .in_size = c->in_size };
    r->in = g_memdup2(c->in, MAX(c->in_size, BYTES(create_sq_in)));
    g_hash_table_insert(card->objects, GUINT_TO_POINTER(r->id), r);
    SET(alloc_pd_out, c->out, pd, r->id);
    return r;
}

Resource *cx5_find(Card *card, Kind kind, uint32_t id)
{
    Resource *r = g_hash_table_lookup(card->objects, GUINT_TO_POINTER(id));

    return r && r->kind == kind ? r : NULL;
}

Resource *cx5_own(Command *c, Kind kind, uint32_t id)
{
    Resource *r = cx5_find(c->function->port->card, kind, id);

    return r && r->owner == c->function ? r : NULL;
}

Status cx5_destroy(Command *c, Kind kind, uint32_t id)
{
    if (!cx5_own(c, kind, id)) {
        return BAD_RESOURCE;
    }
    g_hash_table_remove(c->function->port->card->objects, GUINT_TO_POINTER(id));
    return OK;
}

static gboolean owned_by(void *id, void *object, void *function)
{
    return ((Resource *)object)->owner == function;
}

/* Drop all that a function's driver has made. */
void cx5_forget(Function *f)
{
    g_hash_table_foreach_remove(f->port->card->objects, owned_by, f);
    for (unsigned number = 0; number < MAX_EQS; number++) {
        cx5_free_eq(f, number);
    }
    g_clear_pointer(&f->general_caps, g_free);
    f->uars = f->q_counters = 0;
    f->enabled = false;
}
