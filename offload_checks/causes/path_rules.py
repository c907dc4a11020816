"""Ports and tunnels that the NIC can't forward between. These follow mlx5, and most hold for any eswitch."""

from __future__ import annotations

import re
from collections.abc import Iterator

from offload_checks.causes.ports import Port
from offload_checks.causes.subject import Subject
from offload_checks.causes.table import Clue
from offload_checks.model.flows import Confidence
from offload_checks.model.shape import Output
from ovs_flows.datapath import mask, number
from switchdev.model import Nic

_OFF_ESWITCH = {"virtual": "", "vf": "vf", "foreign": "nic"}  # with the case of the fix
_SOFTWARE_TUNNELS = ("erspan", "ip6erspan", "stt", "lisp", "gtpu")
_GENEVE_PORT, _VXLAN_PORT = 6081, 4789
_ECN, _ECT_1, _CE = 3, 1, 3
_GENEVE_OPTION, _GENEVE_OPTION_BYTES = re.compile(r"len=([0-9]{1,3})"), 4
_VF_HAIRPIN_REFUSED = _ECN_CHECKED = (6, 1, 0)  # not yet in 5.10
_GBP, _OUTPUT_AGAIN_AFTER_CHANGE = (6, 4, 0), (6, 5, 0)
_OVS_MATCHES_FLAGS, _TC_MATCHES_FLAGS = (3, 5, 0), (6, 11, 0)


def _confidence(port: Port) -> Confidence:
    return "certain" if port.sure else "likely"


def off_eswitch_input(subject: Subject) -> Iterator[Clue]:
    source = subject.source
    if source.kind in _OFF_ESWITCH:
        yield Clue("port-off-eswitch", f"input {source}", _confidence(source), _OFF_ESWITCH[source.kind])


def from_host(subject: Subject) -> Iterator[Clue]:
    if subject.source.kind == "internal":
        yield Clue("internal-port", f"input {subject.source}", _confidence(subject.source))


def to_host(subject: Subject) -> Iterator[Clue]:
    for port in [port for _, port in subject.targets if port.kind == "internal"][:1]:
        if len(subject.targets) > 1:
            evidence = f"{len(subject.targets)} outputs, of which {port}"
            yield Clue("unicast-flood", evidence, _confidence(port))
        else:
            yield Clue("internal-port", f"output {port}", _confidence(port))


def _apart(subject: Subject, nic: Nic, other: Nic | None) -> Confidence | None:
    """How surely these are two PFs of one card, with nothing in hardware that joins their eswitches."""
    if other is None or other.pci == nic.pci or other.switch_id != nic.switch_id:
        return None
    if nic.lag_state == "active" or nic.params.get("esw_multiport"):
        return None
    if nic.lag_state is not None:
        return "certain"
    links = subject.host.inventory.link if subject.host.inventory else {}
    master = links[nic.uplink].master if nic.uplink in links else None
    bonded = master in links and links[master].kind in ("bond", "team")
    # A multipath route joins them too, and this driver doesn't tell.
    return None if bonded else "likely"


def outputs(subject: Subject) -> Iterator[Clue]:
    source, nic = subject.source, subject.nic
    for output, port in subject.targets:
        if port.kind in _OFF_ESWITCH:
            yield Clue("port-off-eswitch", f"output {port}", _confidence(port), _OFF_ESWITCH[port.kind])
        elif nic and port.nic and nic.switch_id != port.nic.switch_id:
            yield Clue("port-off-eswitch", f"output {port.name} is on another card than {nic.pci}", case="nic")
        elif nic and (apart := _apart(subject, nic, port.nic)):
            yield from _other_pf(source, nic, port, apart)
        elif port.name == source.name and (output.tunnel is None or port.nic) and source.kind != "internal":
            evidence = f"hairpin: output to {port.name[:32]}, which is also the in_port"
            refused = source.kind == "representor" and not subject.driver_may_predate(_VF_HAIRPIN_REFUSED)
            yield Clue("hairpin", evidence, _confidence(source) if refused else "likely", source.kind)
        elif port.kind == "uplink" and source.kind in ("tunnel", "uplink"):
            evidence = f"hairpin: {source.name[:32]} receives from the wire, and {port.name} is an uplink"
            yield Clue("hairpin", evidence, "likely", "uplink")
        elif port.kind == "tunnel" and source.kind == "uplink":
            evidence = (
                f"hairpin: {source.name[:32]} receives from the wire, and the tunnel {port.name} leads back to it"
            )
            yield Clue("hairpin", evidence, "likely", "uplink")


def _other_pf(source: Port, nic: Nic, port: Port, confidence: Confidence) -> Iterator[Clue]:
    """Only from one VF to another may a packet cross between the two eswitches."""
    if source.kind == "tunnel":
        yield Clue("other-uplink", f"a tunnel's packets go to ports of {nic.pci} and to {port.name}", confidence, "vf")
    elif port.kind == "uplink" and source.nic:
        yield Clue("other-uplink", f"{source.name} is on {nic.pci}, and {port.name} is another PF's uplink", confidence)
    elif source.kind == "uplink":
        evidence = f"{source.name} is the uplink of {nic.pci}, and {port.name} is another PF's VF"
        yield Clue("other-uplink", evidence, confidence, "vf")


def wrong_uplink(subject: Subject) -> Iterator[Clue]:
    """Every uplink is offered a tunnel's filter. It is in_hw if one takes it, whichever the packets arrive on."""
    nic, switch = subject.nic, subject.host.switch
    if subject.source.kind != "tunnel" or nic is None or not any(port.nic for _, port in subject.targets):
        return
    for route in subject.host.routes.values():
        bridge = switch.bridge.get(route.device or "") if switch else None
        ports = map(subject.ports.__getitem__, [port.name for port in bridge.ports] if bridge else [route.device])
        uplinks = [port for port in ports if port.kind == "uplink"]
        if wrong := [uplink for uplink in uplinks if _apart(subject, nic, uplink.nic)]:
            evidence = f"{route.destination} is reached through {wrong[0].name}, and the output belongs to {nic.pci}"
            yield Clue("other-uplink", evidence, "likely", "vf", rare=wrong != uplinks)
            return


def duplicates(subject: Subject) -> Iterator[Clue]:
    if "check_pkt_len" in subject.shape.names:
        return  # only one branch runs
    earlier: dict[str, Output] = {}
    headers = []
    for output, port in subject.targets:
        before, name = earlier.get(output.port), output.port[:32]
        earlier[output.port] = output
        if output.fresh_header:
            headers.append((output.port, output.tunnel))
            # OVS sets a header only when it differs from the last, and a shape has no ids or addresses.
            if headers[-1] in headers[:-2] and len(set(subject.peers)) < len(subject.peers):
                yield Clue("duplicate-output", f"several outputs to one peer through {name}", "likely")
        elif before and (port.kind == "tunnel" or before.changes == output.changes):
            yield Clue("duplicate-output", f"2 outputs to {name}")
        elif before and (needed := subject.driver_may_predate(_OUTPUT_AGAIN_AFTER_CHANGE)):
            yield Clue("duplicate-output", f"2 outputs to {name}, with a change between them, need {needed}", "likely")


def encapsulation(subject: Subject) -> Iterator[Clue]:
    for output, port in subject.targets:
        # Among numbered ports, GRE is the tunnel that has no UDP port.
        header = output.tunnel
        if header and "vxlan" in header and output.fresh_header and (needed := subject.driver_may_predate(_GBP)):
            yield Clue("nic-action", f"set(tunnel(vxlan(gbp(...)))) needs {needed}", "likely")
        if header is None or not (port.tunnel.endswith("gre") or (port.kind == "unknown" and "tp_dst" not in header)):
            continue
        for flag in sorted({"csum", "seq"}.intersection(output.tunnel_flags) | _gre_sequence(subject)):
            yield Clue("gre-checksum", f"{flag} on the GRE tunnel out of {port.name[:32]}")
    for route in subject.routes:
        if route.device is None or not route.unicast:
            yield Clue("tunnel-route", f"no unicast route to {route.destination}")
        elif subject.source.nic and (apart := _apart(subject, subject.source.nic, subject.ports[route.device].nic)):
            evidence = f"{route.destination} is routed through {route.device}, another PF's uplink"
            # mlx5 sends what is routed through a VLAN device out of its own uplink.
            yield Clue("tunnel-route", evidence, apart if route.device in _uplinks(subject) else "likely")


def _uplinks(subject: Subject) -> set[str | None]:
    return {nic.uplink for nic in subject.host.inventory.nics} if subject.host.inventory else set()


def _gre_sequence(subject: Subject) -> set[str]:
    """The datapath flow doesn't show this option."""
    interfaces = subject.host.switch.interface.values() if subject.host.switch else ()
    ours = (each for *_, each in interfaces if each.type == "gre" and each.options.get("remote_ip") in subject.peers)
    return {"seq" for each in ours if each.options.get("seq") == "true"}


def tunnel_devices(subject: Subject) -> Iterator[Clue]:
    uplink = subject.nic.uplink if subject.nic else None
    table = subject.host.udp_tunnel_ports.get(uplink or "")
    for port in (subject.source, *(port for _, port in subject.targets)):
        if port.tunnel in _SOFTWARE_TUNNELS:
            yield Clue("tunnel-type", f"{port.name} is a tunnel of type {port.tunnel}")
        elif port.tunnel == "gre" and port is subject.source:
            evidence = f"{port.name} is GRE, which a firmware may not decapsulate; the driver then says nothing"
            yield Clue("tunnel-type", evidence, "likely", rare=True)
        elif port.tunnel == "genev" and port is subject.source and port.udp_port not in (None, _GENEVE_PORT):
            yield Clue("tunnel-port-unregistered", f"Geneve on UDP port {port.udp_port}", "likely")
        elif port.tunnel == "vxlan" and table is not None and port.udp_port not in (None, *(row.port for row in table)):
            evidence = f"VXLAN port {port.udp_port} is not in the UDP tunnel table of {uplink}"
            # mlx5 knows the standard port without being told.
            yield Clue("tunnel-port-unregistered", evidence, "likely" if port.udp_port == _VXLAN_PORT else "certain")


def decapsulation(subject: Subject) -> Iterator[Clue]:
    fields = subject.shape.fields
    # A flow of the OVS datapath shows these flags in every release; only a filter's count.
    flags = fields.get("tunnel.flags", "")
    # Before these releases a dump may show flags that the filter does not match.
    matched = (subject.version or (0,)) >= _OVS_MATCHES_FLAGS and not subject.driver_may_predate(_TC_MATCHES_FLAGS)
    shown = any(flag in flags for flag in ("df", "csum", "oam"))
    if subject.layer == "tc" and (shown or (matched and subject.kernel and subject.shape.matches_every_tunnel_flag)):
        evidence = f"tunnel(flags({flags[:32]}))"
        yield Clue("tunnel-flags", evidence, "certain" if matched else "likely", rare=not matched)
    if "tunnel.vxlan" in fields:
        yield Clue("tunnel-match", "tunnel(vxlan(gbp(...))) needs the firmware's support", "likely")
    options = _GENEVE_OPTION.findall(fields.get("tunnel.geneve", ""))
    if len(options) > 1 or any(int(length) > _GENEVE_OPTION_BYTES for length in options):
        yield Clue("tunnel-match", "tunnel(geneve(...)) has more than the one 4-byte option that cards match", "likely")
    if subject.shape.decap:
        yield from _ecn(subject)


def _ecn(subject: Subject) -> Iterator[Clue]:
    """The NIC can't merge the outer ECN bits into the inner ones, so it refuses matches that would depend on it."""
    outer, inner = subject.shape.fields.get("tunnel.tos"), subject.shape.ip("tos", "tclass")
    outer_bits, inner_bits = (number(outer) or 0) & _ECN, (number(inner) or 0) & _ECN
    if not mask(inner, 0xFF) & _ECN:
        return
    confidence: Confidence = "likely" if subject.driver_may_predate(_ECN_CHECKED) else "certain"
    if outer_bits == _ECT_1:
        yield Clue("tunnel-match", f"tunnel(tos={outer}) is ECT(1), and the inner ECN bits are matched too", confidence)
    elif outer_bits == _CE and inner_bits != _CE:
        yield Clue("tunnel-match", f"tunnel(tos={outer}) is CE, and the inner ECN bits are not", confidence)
