/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Where packets are lost for being too many. */
#include "cx5.h"
#include "qemu/timer.h"

#define BURST_SECONDS 0.05

static bool take(Bucket *bucket, double rate, double cost)
{
    int64_t now = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);

    bucket->tokens = MIN(bucket->tokens + (now - bucket->filled_at) * rate / 1e9, MAX(rate * BURST_SECONDS, cost));
    bucket->filled_at = now;
    if (bucket->tokens < cost) {
        return false;
    }
    bucket->tokens -= cost;
    return true;
}

/* A card would hold the excess back in the VF's send queue. The model drops it. */
bool cx5_over_vport_rate(Vport *from, const Packet *p)
{
    return from->max_mbps && !take(&from->bytes, from->max_mbps * 1e6 / 8, p->size);
}

/* Only what bypasses the CPU counts: the eswitch's manager is at one end of every packet on the slow path. */
bool cx5_over_card_rate(const Vport *to, const Packet *p)
{
    Port *port = p->source->port;
    uint64_t pps = port->controls.rate_limit_pps;

    return pps && !is_manager(to) && !is_manager(p->source) && !take(&port->forwarded, pps, 1);
}

/* An overloaded CPU leaves the PF's receive queues, which are also the representors', without buffers. */
bool cx5_slow_path_drops(const Function *to)
{
    Port *port = to->port;

    if (!is_manager(to->vport)) {
        return false;
    }
    port->slow_path_credit += port->controls.slow_path_keep_percent;
    if (port->slow_path_credit < 100) {
        return true;
    }
    port->slow_path_credit -= 100;
    return false;
}
