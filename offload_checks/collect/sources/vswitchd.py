"""What ovs-vswitchd says of the kernel datapath: its ports, its load and its flows."""

from __future__ import annotations

import re
from collections.abc import Iterator

from light import regex
from offload_checks.dumps.datapath import parse_flow
from offload_checks.model.flows import Flow
from offload_checks.model.host import DatapathPort, Upcalls
from ovs_flows import appctl
from ovs_flows.errors import OvsError, OvsUnavailable
from ovs_flows.upcalls import DUMP_MILLISECONDS, LOAD, TC_FLOWS

_DATAPATH = "system@ovs-system"
_PORT = regex(r"^\s+port (\d+): (\S+)(?: \(([\w-]+))?", re.M)
_SECONDS_PER_FLOW = 0.002  # OVS answers only once it has formatted the whole dump


def parse_ports(text: str) -> tuple[DatapathPort, ...]:
    return tuple(DatapathPort(int(number), name, kind) for number, name, kind in _PORT.findall(_section(text)))


def parse_upcalls(text: str) -> Upcalls | None:
    text = _section(text)
    load, tc_flows, duration = LOAD.search(text), TC_FLOWS.search(text), DUMP_MILLISECONDS.search(text)
    if load is None:
        return None
    flows, peak, limit = map(int, load.groups())
    return Upcalls(flows, limit, peak, int(tc_flows[1]) if tc_flows else None, int(duration[1]) if duration else 0)


def _section(text: str) -> str:
    """The kernel datapath's part. It is missing while no bridge uses that datapath."""
    found = re.search(rf"^{_DATAPATH}:\n((?:[ \t].*\n?|\n)*)", text, re.M)
    return found[1] if found else ""


class Vswitchd:
    """Every call raises OvsError."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.skipped_lines = 0

    def version(self) -> str:
        return appctl.call("version", timeout=self._timeout)

    def ports(self) -> tuple[DatapathPort, ...]:
        return parse_ports(appctl.call("dpctl/show", timeout=self._timeout))

    def upcalls(self) -> Upcalls | None:
        return parse_upcalls(appctl.call("upcall/show", timeout=self._timeout))

    def dump(self, types: str, expected: int) -> Iterator[Flow]:
        timeout = self._timeout + expected * _SECONDS_PER_FLOW
        for text in appctl.stream("dpctl/dump-flows", "-m", _DATAPATH, f"type={types}", timeout=timeout):
            for line in text.split("\n"):
                if flow := parse_flow(line):
                    yield flow
                elif line.strip() and not line.startswith("flow-dump from"):
                    self.skipped_lines += 1

    def openflow_rules(self, ufid: str) -> tuple[str, ...]:
        """The rules and groups behind a flow: none before OVS 3.4, or once the flow has expired."""
        try:
            answer = appctl.call("ofproto/detrace", f"ufid:{ufid}", timeout=self._timeout)
        except OvsUnavailable:
            raise
        except OvsError:
            return ()
        return tuple(line.strip() for line in answer.splitlines() if line.strip() and "was not found" not in line)
