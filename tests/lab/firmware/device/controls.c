/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What a test can change while the card runs. Each control is a text property of a PF, and "" resets it. */
#include "cx5.h"
#include "qapi/error.h"

static Controls *controls_of(Object *pf) { return &((Function *)pf)->port->controls; }

static bool parse_number(const char *text, uint64_t usual, uint64_t most, uint64_t *number, Error **errp)
{
    guint64 parsed = usual;

    if (*text && !g_ascii_string_to_unsigned(text, 10, 0, most, &parsed, NULL)) {
        error_setg(errp, "'%s' is not a number from 0 to %" PRIu64, text, most);
        return false;
    }
    *number = parsed;
    return true;
}

/* NAME=VALUE:NAME=VALUE, where a name alone has the value 0. */
static void parse_capabilities(GHashTable **table, const char *text, Error **errp)
{
    g_auto(GStrv) items = g_strsplit(text, ":", 0);
    g_autoptr(GHashTable) parsed = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);

    for (char **item = items; *item; item++) {
        g_auto(GStrv) parts = g_strsplit(*item, "=", 2);
        uint64_t value;

        if (!parts[0] || !cx5_is_capability(parts[0])) {
            error_setg(errp, "the model has no capability '%s'", *item);
            return;
        }
        if (!parse_number(parts[1] ?: "", 0, UINT32_MAX, &value, errp)) {
            return;
        }
        g_hash_table_insert(parsed, g_strdup(parts[0]), GSIZE_TO_POINTER(value));
    }
    g_clear_pointer(table, g_hash_table_unref);
    *table = g_steal_pointer(&parsed);
}

uint64_t cx5_capability(const Port *port, const char *name, uint64_t usual)
{
    GHashTable *tables[] = { port->controls.without, port->controls.capabilities };
    void *value;

    for (size_t table = 0; table < ARRAY_SIZE(tables); table++) {
        if (tables[table] && g_hash_table_lookup_extended(tables[table], name, NULL, &value)) {
            return GPOINTER_TO_SIZE(value);
        }
    }
    return usual;
}

/* NAME, NAME:PASSES or NAME:all */
static void set_fail(Object *pf, const char *text, Error **errp)
{
    Controls *controls = controls_of(pf);
    g_auto(GStrv) parts = g_strsplit(text, ":", 2);
    const char *name = parts[0], *when = name && parts[1] ? parts[1] : "";
    bool all = !strcmp(when, "all");

    if (name && !cx5_is_command(name) && !cx5_is_register(name)) {
        error_setg(errp, "the model has no command or register '%s' that could fail", name);
    } else if (parse_number(all ? "" : when, 0, UINT32_MAX, &controls->passes_before_failing, errp)) {
        g_free(controls->fail);
        controls->fail = g_strdup(name);
        controls->keep_failing = all;
    }
}

bool cx5_told_to_fail(Port *port, const char *name)
{
    Controls *controls = &port->controls;

    if (g_strcmp0(controls->fail, name)) {
        return false;
    }
    if (controls->passes_before_failing) {
        controls->passes_before_failing--;
        return false;
    }
    if (!controls->keep_failing) {
        g_clear_pointer(&controls->fail, g_free);
    }
    return true;
}

static void set_without(Object *pf, const char *text, Error **errp)
{
    parse_capabilities(&controls_of(pf)->without, text, errp);
}

static void set_capabilities(Object *pf, const char *text, Error **errp)
{
    parse_capabilities(&controls_of(pf)->capabilities, text, errp);
}

static void set_rate_limit(Object *pf, const char *text, Error **errp)
{
    parse_number(text, 0, UINT32_MAX, &controls_of(pf)->rate_limit_pps, errp);
}

static void set_slow_path(Object *pf, const char *text, Error **errp)
{
    parse_number(text, 100, 100, &controls_of(pf)->slow_path_keep_percent, errp);
}

static void set_trace(Object *pf, const char *text, Error **errp)
{
    uint64_t on;

    if (parse_number(text, 0, 1, &on, errp)) {
        controls_of(pf)->trace = on;
    }
}

static void set_embedded(Object *pf, const char *text, Error **errp)
{
    uint64_t on;

    if (parse_number(text, 0, 1, &on, errp)) {
        cx5_embed(((Function *)pf)->port->card, on, errp);
    }
}

void cx5_add_controls(ObjectClass *class)
{
    object_class_property_add_str(class, "without", NULL, set_without);
    object_class_property_add_str(class, "capabilities", NULL, set_capabilities);
    object_class_property_add_str(class, "fail", NULL, set_fail);
    object_class_property_add_str(class, "rate_limit_pps", NULL, set_rate_limit);
    object_class_property_add_str(class, "slow_path_keep_percent", NULL, set_slow_path);
    object_class_property_add_str(class, "trace", NULL, set_trace);
    object_class_property_add_str(class, "embedded", NULL, set_embedded);
}
