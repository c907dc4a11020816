"""Checks of the kernel's build, and of which Open vSwitch runs on it."""

from offload_checks.causes.table import Clue
from offload_checks.doctor.facts import CannotCheck, Facts, Problem, Problems, problems
from offload_checks.model.versions import Version, parse_version
from ovs_flows.version import parse_ovs_version

_TC_OPTIONS = ("NET_SCH_INGRESS", "NET_CLS_FLOWER", "NET_CLS_ACT", "NET_ACT_MIRRED", "NET_ACT_GACT")
# Each range runs from the first release that matches on tunnel flags to the one that stopped.
_TUNNEL_FLAG_RELEASES = (((3, 5, 0), (3, 5, 3)), ((3, 6, 0), (3, 6, 2)))


def missing_options(facts: Facts) -> Problems:
    needed = (*_TC_OPTIONS, *(["NET_ACT_TUNNEL_KEY"] if facts.may_tunnel else []))
    if absent := [f"CONFIG_{option}" for option in needed if option not in facts.kernel_options()]:
        yield Problem(
            "kernel",
            f"Linux {facts.host.kernel.release} was built without {', '.join(absent)}",
            "Boot a kernel that has them: OVS can't put its flows into tc without.",
        )


def no_skb_extension(facts: Facts) -> Problems:
    if "NET_TC_SKB_EXT" not in facts.kernel_options():
        evidence = f"Linux {facts.host.kernel.release} lacks CONFIG_NET_TC_SKB_EXT, so ct and NAT stay out of tc"
        yield from problems("kernel", Clue("recirc-unsupported", evidence))


def old_ovs(facts: Facts) -> Problems:
    if _ovs_version(facts) < (2, 13, 0):
        evidence = f"OVS {facts.switch.version} predates 2.13, the first to offload conntrack and recirculation"
        yield from problems("ovs", Clue("ovs-too-old", evidence))


def tunnel_flags(facts: Facts) -> Problems:
    if facts.tunnels and matches_tunnel_flags(facts):
        evidence = (
            f"OVS {facts.switch.version} on Linux {facts.host.kernel.release} matches the DF and checksum flags in "
            "every flow from a tunnel. mlx5 refuses that match, so with that driver no decap is offloaded"
        )
        yield from problems("ovs", Clue("tunnel-flags", evidence))


def matches_tunnel_flags(facts: Facts) -> bool:
    if not any(first <= _ovs_version(facts) < fixed for first, fixed in _TUNNEL_FLAG_RELEASES):
        return False
    return facts.known(parse_version(facts.host.kernel.release), "kernel") >= (6, 11, 0)


def _ovs_version(facts: Facts) -> Version:
    if (found := parse_ovs_version(facts.switch.version)) is None:
        raise CannotCheck("the OVS database does not give ovs_version")
    return found
