"""Collects a bundle from this host."""

import os
import queue
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from offload_checks.analysis.assessment import assess
from offload_checks.bundle.contents import VERSION, Bundle, Manifest, Samples
from offload_checks.bundle.members import DMESG, OVS_LOG
from offload_checks.bundle.redaction import without_secrets
from offload_checks.check import take_samples
from offload_checks.collect.commands import Command, run_all
from offload_checks.collect.sources.cards import firmware_queries, with_firmware, with_health
from offload_checks.model.host import HostState
from offload_checks.model.sample import Sample, Source
from offload_checks.origins.tracer import Tracer
from ovs_flows.chassis import DISCOVER, Access
from store.journal import former_names
from switchdev.model import Inventory

OPENFLOW, OVS_DATABASE, LINK_DETAILS = "ovs/openflow.txt", "ovs/database.txt", "links.txt"
_LOG_LINES = "2000"
# OVS's requests have limits of their own. This one is for a kernel that holds a lock and never answers.
_SAMPLING_SECONDS = 180
_SOURCES = ("inventory", "ovsdb", "datapath", "counters", "cpus", "tc", "datapath_flows", "kernel", "routes")


def gather(
    interval: float, timeout: float, configured: Sequence[str], ask_firmware: bool = True, access: Access = DISCOVER
) -> Bundle:
    samples = _with_origins(_sample(interval, interval + max(_SAMPLING_SECONDS, timeout)), access)
    failures = (samples.before.host.failures if samples.before else {}) | samples.after.host.failures
    texts = defaultdict(list)
    queries = firmware_queries(samples.after.host.inventory) if ask_firmware else {}
    outputs = run_all([*commands_for(samples.after.host), *queries.values()], timeout)
    samples = Samples(samples.before, with_firmware(samples.after, queries, outputs))
    for command, output in outputs.items():
        # `inhw explain` takes a tc dump's device from the command above it.
        texts[command.member].append(f"# {command}\n{output.text}\n")
        if output.failure:
            failures[str(command)] = output.failure
    nics = (samples.after.host.inventory or Inventory()).addresses_of(configured, former_names())
    manifest = Manifest(VERSION, version("inhw"), socket.gethostname(), False, nics, failures)
    return without_secrets(Bundle(manifest, samples, {name: "".join(parts) for name, parts in texts.items()}))


def _with_origins(samples: Samples, access: Access) -> Samples:
    """Whoever reads the bundle can ask neither OVS nor OVN."""
    tracer = Tracer(access)
    return Samples(samples.before, tracer.surveyed(tracer.blamed(assess(samples.before, samples.after)).sample))


def _sample(interval: float, limit: float) -> Samples:
    answer: queue.SimpleQueue[Samples | Exception] = queue.SimpleQueue()

    def work() -> None:
        try:
            before, after = take_samples(interval, aggregate=False, tunnels=True)
            answer.put(Samples(before, with_health(after)))
        except Exception as error:
            answer.put(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        result = answer.get(timeout=limit)
    except queue.Empty:
        result = socket.timeout(f"the kernel did not answer in {limit:g} s")
    if isinstance(result, Samples):
        return result
    # A host on which inhw itself fails is the one whose raw text is wanted most.
    failures = dict.fromkeys(_SOURCES, f"sampling the host failed: {result!r}")
    sources = {name: Source(error=message) for name, message in failures.items()}
    return Samples(None, Sample(HostState(failures=failures), sources=sources, time=time.time()))


def commands_for(host: HostState) -> Iterator[Command]:
    """Within each program the slowest come last, since one that runs out of time ends that program's turn."""
    inventory = host.inventory or Inventory()
    for member, line in (
        ("ovs/datapath.txt", "ovs-appctl dpctl/show -s"),
        ("ovs/datapath.txt", "ovs-appctl upcall/show"),
        ("ovs/datapath.txt", "ovs-appctl coverage/show"),
        ("ovs/dump-flows.txt", "ovs-appctl dpctl/dump-flows -m"),
        (OVS_DATABASE, "ovs-vsctl list Open_vSwitch"),
        (OVS_DATABASE, "ovs-vsctl show"),
        ("tc/qdiscs.txt", "tc qdisc show"),
        ("devlink.txt", "devlink port show"),
        ("devlink.txt", "devlink dev param show"),
        ("devlink.txt", "devlink health show"),
        ("ip.txt", "ip -s address show"),
        ("ip.txt", "ip neighbour show"),
        (LINK_DETAILS, "ip -d link show"),
        ("ip.txt", "ip -4 route show table all"),
        ("ip.txt", "ip -6 route show table all"),
        (DMESG, "dmesg"),
    ):
        # A connection could start a database that was stopped.
        if member != OVS_DATABASE or host.switch:
            yield Command(member, tuple(line.split()))
    yield _ovs_log()
    for bridge in host.switch.bridges if host.switch else ():
        yield Command(OPENFLOW, ("ovs-ofctl", "-O", "OpenFlow10,OpenFlow13,OpenFlow15", "dump-flows", bridge.name))
    for nic in inventory.eswitch_nics:
        yield Command("devlink.txt", ("devlink", "dev", "eswitch", "show", f"pci/{nic.pci}"))
    for name, port in inventory.eswitch_ports.items():
        for option in ("-S",) if port.is_representor else ("-i", "-k", "-S"):
            yield Command("ethtool.txt", ("ethtool", option, name))
    for name in host.udp_tunnel_ports:
        yield Command("ethtool.txt", ("ethtool", "--show-tunnels", name))
    yield from _filter_dumps(host)


def _filter_dumps(host: HostState) -> Iterator[Command]:
    hooks: dict[tuple[str, ...], None] = {}
    for name, qdisc in (host.qdiscs or {}).items():
        hooks[("block", str(qdisc.ingress_block)) if qdisc.ingress_block else ("dev", name, "ingress")] = None
        if qdisc.kind == "clsact":
            hooks["dev", name, "egress"] = None
    return (Command("tc/filters.txt", ("tc", "-s", "filter", "show", *hook)) for hook in hooks)


def _ovs_log() -> Command:
    path = Path(os.environ.get("OVS_LOGDIR", "/var/log/openvswitch")) / "ovs-vswitchd.log"
    if os.path.isfile(path):
        return Command(OVS_LOG, ("tail", "-n", _LOG_LINES, str(path)))
    return Command(OVS_LOG, ("journalctl", "-q", "-n", _LOG_LINES, "-o", "short-iso", "-t", "ovs-vswitchd"))
