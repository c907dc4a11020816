"""The traffic of each VM, in both directions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from offload_checks.analysis.accounting import HOST_ROLES, Paths, PortTraffic
from ovs_flows.model import Switch
from ovs_flows.vm_names import vms_by_port


class VmTraffic(NamedTuple):
    sent: Paths = Paths()
    received: Paths = Paths()

    @property
    def packets(self) -> Paths:
        return self.sent + self.received

    def plus(self, port: PortTraffic) -> VmTraffic:
        return VmTraffic(self.sent + port.packets, self.received + (port.out or Paths()))


def by_vm(ports: Mapping[str, PortTraffic], switch: Switch | None) -> dict[str, VmTraffic]:
    totals: defaultdict[str, VmTraffic] = defaultdict(VmTraffic)
    for name, vm in vms_by_port(switch).items():
        if name in ports and ports[name].role in HOST_ROLES:
            totals[vm] = totals[vm].plus(ports[name])
    return dict(totals)
