"""For tests/bench/scan: what the service costs on a host that has its flows, and how soon it notices a change."""

from ovs_flows.upcalls import TC_FLOWS
from tests.lab.causes_rig import FLOWS
from tests.lab.load_rig import Service

QUIET_SECONDS = 40
INSTALLS = {"resting": ("cpu_share = 0.001\n", 40), "scanning": ("interval = 1\ncpu_share = 1.0\n", 16)}
SCAN_CPU, SCAN_INTERVAL = "inhw_scan_cpu_seconds_total", "inhw_scan_interval_seconds"
# Reading a field makes OVS match on it, so each source MAC gets a flow.
FLOW_FOR_EACH_SOURCE = "in_port=pf0vf0,actions=move:eth_src->xreg0[0..47],output:pf0vf1"


def watch(host, *, stop_ovs=True):
    """At the default settings and under link churn. The share is for the time from the first scan until the third.

    The second is the one that a new fallback brings forward. The third is minutes away, and is not waited for:
    until it is due, the service is taken to go on using what it has used between scans.
    """
    figures = {}
    with Service(host).running() as service, service.link_churn():
        first, start = service.scrape(), service.usage()
        host.sh(f"sleep {QUIET_SECONDS}")
        figures["named"] = service.seconds_to_name_a_fallback()
        last, end = service.scrape(), service.usage()
        seconds, cpu = end.clock - start.clock, end.cpu - start.cpu
        scans, scanning = (last.total(name) - first.total(name) for name in ("inhw_scans_total", SCAN_CPU))
        interval, took = last.total(SCAN_INTERVAL), last.total("inhw_source_duration_seconds", source="scan")
        between = (cpu - scanning) / seconds
        share = (first.total(SCAN_CPU) + cpu + between * (interval - took)) / (seconds + interval)
        figures |= {"scan": scanning / scans, "interval": interval, "between": between, "share": share}
        figures["duty"] = last.total("inhw_scans_total") * took / (seconds + interval)
        figures["megabytes"] = end.peak_megabytes
        if stop_ovs:
            figures["stopped"] = service.seconds_to_show_a_stopped_ovs()
    return figures


def installs(host):
    """With a service whose second scan is far off, and with one that scans without a pause."""
    figures = {}
    host.sh("ovs-appctl upcall/set-flow-limit 200000")
    for state, (settings, seconds) in INSTALLS.items():
        with Service(host).running(settings) as service:
            figures[state] = _slowdown(service, seconds)
    return figures


def stop_ovs(host):
    with Service(host).running() as service, service.link_churn():
        return {"stopped": service.seconds_to_show_a_stopped_ovs(), "megabytes": service.usage().peak_megabytes}


def _slowdown(service, seconds):
    """The flows a second that OVS installs while the service is frozen, and the part of them that it loses when not."""
    host = service.host
    host.sh(f"ovs-ofctl add-flow br0 '{FLOW_FOR_EACH_SOURCE}'")
    turns = host.json(f"{FLOWS} installs {seconds} a b {service.pid}")
    offloaded = int(TC_FLOWS.search(host.sh("ovs-appctl upcall/show").out)[1])
    assert offloaded >= sum(each["flows"] for each in turns.values()), (offloaded, turns)
    host.sh("ovs-ofctl del-flows br0; ovs-appctl revalidator/purge", timeout=600)
    alone, beside = (turns[state]["flows"] / turns[state]["seconds"] for state in ("stopped", "running"))
    return {"rate": alone, "loss": 1 - beside / alone}
