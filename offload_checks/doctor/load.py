"""The check for a CPU that the slow path has filled."""

from collections import Counter

from offload_checks.doctor.facts import CannotCheck, Facts, Problem, Problems
from offload_checks.model.rates import by_identity, growth
from offload_checks.model.sample import Sample

_FEWEST_TICKS = 20
_MOST_IDLE = 0.1
_LEAST_SOFTIRQ = 0.5
# The host's own traffic fills a CPU just as well, so OVS's flows must account for this much of what it received.
_LEAST_SWITCHED = 0.25
_SOFTNET_WRAP = 1 << 32


def saturated_cpu(facts: Facts) -> Problems:
    facts.require("cpus")
    if facts.before is None or not facts.before.host.cpus:
        raise CannotCheck("a load takes two samples, and there was one")
    earlier = {cpu.index: cpu for cpu in facts.before.host.cpus}
    seconds = facts.after.clock - facts.before.clock
    senders: Counter[str] | None = None
    for cpu in facts.host.cpus:
        old = earlier.get(cpu.index)
        ticks = cpu.total - old.total if old else 0
        if old is None or ticks < _FEWEST_TICKS:
            continue
        idle, softirq = (cpu.idle - old.idle) / ticks, (cpu.softirq - old.softirq) / ticks
        if idle > _MOST_IDLE or softirq < _LEAST_SOFTIRQ:
            continue
        senders = _software_packets(facts, facts.before) if senders is None else senders
        switched = sum(senders.values())
        if senders and switched >= _LEAST_SWITCHED * ((cpu.packets - old.packets) % _SOFTNET_WRAP):
            port, packets = senders.most_common(1)[0]
            yield Problem(
                f"cpu{cpu.index}",
                f"it is {1 - idle:.0%} busy, {softirq:.0%} in softirq, while OVS's flows handle "
                f"{switched / seconds:.0f} packets a second in software, {packets / seconds:.0f} from {port}",
                "Run `inhw check` and get the busiest software flow offloaded. Until then, spread the port's "
                "interrupts over more CPUs (`ethtool -L`, or RPS).",
            )


def _software_packets(facts: Facts, before: Sample) -> Counter[str]:
    for source in ("tc", "datapath_flows"):
        if source in before.host.failures:
            raise CannotCheck(before.host.failures[source])
    earlier = by_identity(facts.after.baseline(before))
    packets: Counter[str] = Counter()
    for flow in facts.flows:
        if not flow.chain:
            packets[flow.in_port or "?"] += growth(earlier.get((flow.ufid, flow.handle)), flow)[1]
    return +packets
