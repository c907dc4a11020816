"""The tc modules that a flow's filter needs. Without one the kernel refuses it, and OVS keeps the flow."""

from collections.abc import Iterator

from offload_checks.causes.subject import Subject
from offload_checks.causes.table import Clue

_BY_ACTION = {
    "drop": "act_gact",
    "recirc": "act_gact",
    "ct": "act_ct",
    "ct_clear": "act_ct",
    "push_vlan": "act_vlan",
    "pop_vlan": "act_vlan",
    "push_mpls": "act_mpls",
    "pop_mpls": "act_mpls",
    "meter": "act_police",
    "check_pkt_len": "act_police",
}


def _needs(subject: Subject) -> Iterator[tuple[str, str]]:
    """Each module, with what in the flow needs it."""
    shape = subject.shape
    yield "cls_flower", "every filter"
    yield from ((_BY_ACTION[name], name) for name in sorted(shape.names & _BY_ACTION.keys()))
    for rewrite in shape.rewrites:
        yield "act_mpls" if rewrite.header == "mpls" else "act_pedit", str(rewrite.term)
        if rewrite.header in ("ipv4", "tcp", "udp"):
            yield "act_csum", str(rewrite.term)
    if shape.encap or (shape.decap and shape.outputs):
        yield "act_tunnel_key", "a tunnel"
    for _, port in subject.targets:
        yield "act_mirred", "an output"
        if port.kind == "internal":
            yield "act_skbedit", "an output to an internal port"


def _option(module: str) -> str:
    return f"NET_{module.upper()}"


def not_built(subject: Subject) -> Iterator[Clue]:
    kernel = subject.host.kernel
    if kernel.options is None:
        return
    for module, user in dict(_needs(subject)).items():
        # NVIDIA's driver package brings some of these modules along.
        if _option(module) not in kernel.options and module not in (kernel.tc_modules or ()):
            yield Clue("kernel-module", f"{user} needs {module}, and the kernel lacks CONFIG_{_option(module)}")


def not_loaded(subject: Subject) -> Iterator[Clue]:
    """For a flow that OVS did offer to the kernel, which loads what a filter needs if it can."""
    kernel = subject.host.kernel
    if kernel.options is None or kernel.tc_modules is None:
        return
    for module, user in dict(_needs(subject)).items():
        if kernel.options.get(_option(module)) == "m" and module not in kernel.tc_modules:
            yield Clue("kernel-module", f"{user} needs {module}, which did not load", "likely", "not-loaded")
