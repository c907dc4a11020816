"""Matches that tc takes and mlx5 refuses, in the order in which the driver reads them."""

from collections.abc import Iterator

from offload_checks.causes.subject import Subject
from offload_checks.causes.table import Clue
from switchdev.drivers import driver_of

_CONNTRACK_KEYS = frozenset({"ct_state", "ct_zone", "ct_mark", "ct_label"})
NEW_CONNECTIONS, _MORE_STATES = (6, 3, 0), (5, 13, 0)


def refusals(subject: Subject) -> Iterator[Clue]:
    shape = subject.shape
    if "arp" in shape.keys:
        yield Clue("nic-match", shape.quote("arp"))
    if shape.fragment in ("first", "later"):
        yield Clue("fragment-match", f"frag={shape.fragment}")
    if "sctp" in shape.keys:
        yield Clue("sctp-match", shape.quote("sctp"))
    for key in sorted(shape.keys & {"icmp", "icmpv6"}):
        yield Clue("nic-match", f"{shape.quote(key)} needs the firmware's flex parser for ICMP", "likely", "icmp")
    over_udp = any(port.tunnel == "bareudp" for port in (subject.source, *(port for _, port in subject.targets)))
    uses = [f"{name}(...)" for name in sorted(shape.names) if name.endswith("_mpls")]
    uses += [shape.quote("mpls")] * ("mpls" in shape.keys)
    uses += [str(rewrite.term) for rewrite in shape.rewrites if rewrite.header == "mpls"]
    if uses and not over_udp:
        yield Clue("mpls", uses[0], "likely" if "tunnel" in shape.traits else "certain")
    yield from _conntrack(subject)


def _conntrack(subject: Subject) -> Iterator[Clue]:
    shape, kernel = subject.shape, subject.host.kernel
    used = sorted(shape.keys & _CONNTRACK_KEYS | shape.names & {"ct", "ct_clear"})
    option = driver_of(subject.nic).conntrack_option
    if used and subject.nic and kernel.lacks(subject.nic, option):
        yield Clue("ct-unavailable", f"{used[0]}, and the kernel lacks CONFIG_{option}")
    if states := sorted(shape.ct_state & {"+rel", "+inv"}):
        yield Clue("ct-state", f"ct_state({''.join(states)})")
    if "+new" in shape.ct_state and (needed := subject.driver_may_predate(NEW_CONNECTIONS)):
        yield Clue("ct-state-new", f"ct_state(+new) needs {needed}", "likely")
    late = sorted(shape.ct_state & {"+rpl", "-rpl", "-rel", "-inv"})
    if late and subject.kernel and (needed := subject.driver_may_predate(_MORE_STATES)):
        yield Clue("ct-state", f"ct_state({''.join(late)}) needs {needed}", "likely", "old-driver")
    if shape.helper:
        yield Clue("ct-helper", shape.helper, "likely")
