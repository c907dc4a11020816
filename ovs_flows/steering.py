"""The OpenFlow rules that deliver a VM's frames to its tap, its representor, or both.

    the rest of the bridge --NORMAL-- front ==patch== back --our rules-- tap, representor

The bridge learns the VM on `front`, a patch port with the tap's VLAN settings, and never floods to either half.
So NORMAL alone decides which frames the VM may have, and a change of state only changes where they come out.
Patch ports leave no trace in datapath flows, so they cost no offload.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

COOKIE_MARK = 0x6877
OWNER_MASK = 0xFFFF_FFFF_FFFF_0000
REFUSE, ACCEPT, COUNT = 60000, 60001, 60002
UNICAST = "00:00:00:00:00:00/01:00:00:00:00:00"

_FLOW = re.compile(r"cookie=(0x\w+), duration=([\d.]+)s,.*? n_packets=(\d+),(.*?) ?actions=(.*)")


class Steering(str, Enum):
    TAP = "tap"
    BOTH = "both"
    VF = "vf"

    __str__ = str.__str__


@dataclass(frozen=True)
class Layout:
    """One pair's OpenFlow port numbers."""

    vf: str
    mac: str
    tap: int
    representor: int
    back: int
    # Changes whenever Open vSwitch may have forgotten that a port is not to be flooded to.
    epoch: str = ""

    @property
    def cookie(self) -> int:
        return owner_cookie(self.vf) | zlib.crc32(repr(self).encode()) & 0xFFFF

    def outputs(self, state: Steering) -> tuple[int, ...]:
        return {Steering.TAP: (self.tap,), Steering.VF: (self.representor,)}.get(state, (self.representor, self.tap))


@dataclass(frozen=True)
class Rule:
    """A rule as dumped."""

    cookie: int
    age: float
    packets: int
    priority: int
    in_port: int | None
    outputs: tuple[int, ...]

    @property
    def ours(self) -> bool:
        return self.cookie >> 48 == COOKIE_MARK


@dataclass(frozen=True)
class Installed:
    """A pair's state, and what the guest has sent since it was entered."""

    state: Steering
    age: float = 0
    from_vf: int = 0
    from_tap: int = 0  # unicast only: QEMU's announcements and the standby's own chatter prove nothing


def owner_cookie(vf: str) -> int:
    domain, bus, slot, function = (int(part, 16) for part in re.split(r"[:.]", vf))
    return COOKIE_MARK << 48 | (domain & 0xFFFF) << 32 | bus << 24 | slot << 19 | function << 16


def delivery_rules(layout: Layout, state: Steering) -> list[str]:
    outputs = ",".join(f"output:{port}" for port in layout.outputs(state))
    return [
        _add(layout, ACCEPT, f"in_port={layout.back}", outputs),
        _add(layout, COUNT, f"in_port={layout.back},dl_src={layout.mac}", "drop"),
    ]


def admission_rules(layout: Layout) -> list[str]:
    """Both halves may always send, but only as the VM: mlx5 has no spoof check in switchdev mode."""
    onward = f"output:{layout.back}"
    rules = [_add(layout, COUNT, f"in_port={layout.tap},dl_src={layout.mac},dl_dst={UNICAST}", onward)]
    for port in (layout.tap, layout.representor):
        rules.append(_add(layout, ACCEPT, f"in_port={port},dl_src={layout.mac}", onward))
        rules.append(_add(layout, REFUSE, f"in_port={port}", "drop"))
    return rules


def removal(cookie: int, in_port: int | None = None) -> str:
    return f"flow delete cookie={cookie & OWNER_MASK:#x}/{OWNER_MASK:#x}" + (f",in_port={in_port}" if in_port else "")


def packet(frame: bytes, port: int) -> str:
    return f"packet-out in_port=controller packet={frame.hex()} actions=output:{port}"


def packet_from(frame: bytes, port: int) -> str:
    """As if that port had sent it."""
    return f"packet-out in_port={port} packet={frame.hex()} actions=resubmit(,0)"


def _add(layout: Layout, priority: int, match: str, actions: str) -> str:
    return f"flow add cookie={layout.cookie:#x},priority={priority},reset_counts,{match},actions={actions}"


def parse_rules(dump: str) -> list[Rule]:
    rules = []
    for found in filter(None, map(_FLOW.search, dump.splitlines())):
        cookie, age, packets, match, actions = found.groups()
        priority, in_port = re.search(r"priority=(\d+)", match), re.search(r"\bin_port=(\d+)", match)
        rules.append(
            Rule(
                cookie=int(cookie, 16),
                age=float(age),
                packets=int(packets),
                priority=int(priority[1]) if priority else 32768,
                in_port=int(in_port[1]) if in_port else None,
                outputs=tuple(map(int, re.findall(r"\boutput:(\d+)", actions))),
            )
        )
    return rules


def read_state(layout: Layout, rules: Iterable[Rule]) -> Installed | None:
    """None unless all of the pair's rules are there, for these very ports."""
    own = {(rule.in_port, rule.priority): rule for rule in rules if rule.cookie == layout.cookie}
    if len(own) != len(delivery_rules(layout, Steering.TAP)) + len(admission_rules(layout)):
        return None
    delivery = own[layout.back, ACCEPT]
    state = next((state for state in Steering if layout.outputs(state) == delivery.outputs), None)
    from_vf, from_tap = own[layout.representor, ACCEPT].packets, own[layout.tap, COUNT].packets
    return Installed(state, delivery.age, from_vf, from_tap) if state else None
