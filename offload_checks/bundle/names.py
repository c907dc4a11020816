"""Stand-ins for the names that people chose."""

import re

from offload_checks.bundle.words import listed
from offload_checks.causes.ports import Ports

PCI = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
# What the kernel, udev, inhw, OVS, OVN and Neutron call things on every host.
WELL_KNOWN = re.compile(
    r"""(?: lo | localhost | ovs-system | ovs-netdev | br-(?:int|ex|tun|phy|provider) | patch-(?:int|tun)
          | (?:vxlan|genev|gre|ip6gre|erspan|ip6erspan|stt|lisp|gtpu|bareudp)_sys(?:_\d{1,5})?
          | (?:eth|p|br|breth|ovsbr|bond|team|tap|macvtap|vnet|veth|virbr|vlan|ovn-k8s-mp)\d{1,4}
          | (?:vx|vxlan|gre|gretap|erspan|geneve|ip6gre|ip6tnl|sit|tunl)\d{1,4}
          | r[0-9a-f]{5,9}v\d{1,4}
          | [0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]/c\d{1,2}pf\d{1,2}[vs]f\d{1,5}
          | (?:c\d{1,2})?pf\d{1,2}(?:[vs]f\d{1,5}|hpf)? | p\d{1,2}s\d{1,2}
          | en(?:P\d{1,5})?[ops]\d{1,5}(?:(?:np|npf|vf|[sfdvr_])\d{1,5}){0,6}
        )(?:\.\d{1,4}){0,2}""",
    re.VERBOSE,
)
# A port that the samples don't describe is judged by its name, so its stand-in must say the same.
_BY_KIND = {
    "a tap": "tap-anon{}",
    "a veth": "veth-anon{}",
    "an internal port": "br-anon{}",
    "a representor": "enanon_{}",
}
_NOT_PUNCTUATION = re.compile(r"[^,(){}=]+")


def is_common(name: str) -> bool:
    """Whether it identifies nobody. To replace a word of the flow syntax would also break the flows that use it."""
    return name in listed("flows") or WELL_KNOWN.fullmatch(name) is not None


class Names:
    def __init__(self) -> None:
        self._stand_ins: dict[str, str] = {}
        self._ports = Ports(None)
        self.chosen: set[str] = set()  # replaced wherever they stand, even if they are made of known words

    def choose(self, name: str) -> None:
        """A comma or a bracket in a port's name changes how its flows are parsed, so the stand-in has it too."""
        if name not in self.chosen:
            self.chosen.add(name)
            self._stand_ins[name] = _NOT_PUNCTUATION.sub(self.stand_in(name), name)

    def stand_in(self, name: str) -> str:
        if name not in self._stand_ins:
            form = "patch-anon{}" if name.startswith("patch") else _BY_KIND.get(self._ports[name].what, "anon{}")
            self._stand_ins[name] = form.format(len(self._stand_ins))
        return self._stand_ins[name]
