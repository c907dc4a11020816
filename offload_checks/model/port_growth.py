"""How much each port's counters grew between two readings."""

from __future__ import annotations

from dataclasses import replace

from offload_checks.model.sample import Counters, PortCounters


def port_growth(before: Counters | None, after: Counters) -> dict[str, PortCounters]:
    if before is None:
        return after.ports
    return {name: _since(before.ports.get(name), port) for name, port in after.ports.items()}


def _since(old: PortCounters | None, new: PortCounters) -> PortCounters:
    """Nothing, where there is no baseline: the port is new to us, was made again, or had its counters reset."""
    traits = {name: value for name, value in vars(new).items() if name in ("role", "index") or isinstance(value, bool)}
    nothing = PortCounters(**traits)
    if old is None or old.index != new.index:
        return nothing
    grown = {}
    for name, now in vars(new).items():
        then = getattr(old, name)
        if name in traits or (now is None and then is None):
            continue
        if now is None or then is None or now < then:
            return nothing
        grown[name] = now - then
    return replace(nothing, **grown)
