"""Runs the rules on one shape of flow, and picks the cause from what they found."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from string import digits

from light import record
from offload_checks.causes import (
    action_rules,
    card_rules,
    host_rules,
    leak_rules,
    module_rules,
    ovs_rules,
    packet_rules,
    path_rules,
    rewrite_rules,
)
from offload_checks.causes.expected import expected
from offload_checks.causes.messages import Message
from offload_checks.causes.subject import Subject
from offload_checks.causes.table import Clue
from offload_checks.model.flows import Cause

_MOST_CLUES = 3
_SILENT = {
    "ovs": "OVS kept it out of tc, for no known reason",
    "tc": "the NIC did not take the filter, for no known reason",
    None: "the dump does not say whether OVS or the NIC refused it",
}
# What depends on the card, its firmware or the driver's age.
CARD_DEPENDENT = ("decap", "encap", "recirc", "ct", "meter", "check_pkt_len", "rewrite", "vlan-action", "mirror")
# Roughly as mlx5 goes through a filter, so that the cause is the one that the driver would name.
_DRIVER_RULES = (
    path_rules.off_eswitch_input,
    path_rules.from_host,
    path_rules.decapsulation,
    packet_rules.refusals,
    card_rules.policing,
    rewrite_rules.while_parsing,
    action_rules.vlans,
    path_rules.outputs,
    path_rules.to_host,
    path_rules.duplicates,
    rewrite_rules.after_parsing,
    path_rules.encapsulation,
    path_rules.tunnel_devices,
    action_rules.mixes,
)
_ON_ANY_NIC = ("port-off-eswitch", "internal-port", "unicast-flood")


@record
class Survey:
    """What the other flows and the log lines say about the host."""

    messages: Sequence[Message]
    any_in_tc: bool
    any_in_hardware: bool
    tc_recirculates: bool
    devices: Collection[str]  # the input ports

    def messages_about(self, subject: Subject) -> list[Message]:
        return [message for message in self.messages if message.fits(subject, self.devices)]


def surest_first(clues: Iterable[Clue]) -> list[Clue]:
    return sorted(clues, key=lambda clue: (clue.confidence != "certain", clue.rare))


def conclude(subject: Subject, clues: list[Clue]) -> Cause:
    """The first clue is the cause. The next few are named too, or fixing one would only reveal another."""
    if ordinary := expected(subject):
        clues = [ordinary, *(clue for clue in clues if clue.confidence != "unknown")]
    named = [clues[0], *(clue for clue in clues if not clue.rare)]
    evidence = list(dict.fromkeys(clue.evidence for clue in named))[:_MOST_CLUES]
    return clues[0]._replace(evidence="; also ".join(evidence)).cause()


def in_software(subject: Subject, survey: Survey) -> Cause:
    clues: list[Clue] = []
    if subject.layer != "tc":
        clues = [*tc_refusals(subject, survey)] or [*module_rules.not_loaded(subject)]
    if subject.layer != "ovs" or (subject.policy == "skip_sw" and not clues):
        clues += nic_refusals(subject)
    clues = _with_messages(surest_first(clues), survey.messages_about(subject)) or [*_meter(subject, survey)]
    if not clues and subject.layer == "ovs":
        # Why it missed tc is not shown, but the NIC would not have taken it either.
        lasting = filter(holds_anywhere, nic_refusals(subject))
        clues = [clue._replace(confidence="likely") for clue in lasting if subject.policy is None]
        clues = [*clues[:1], _unexplained(subject, survey)]
    return conclude(subject, clues or [_unexplained(subject, survey)])


def _meter(subject: Subject, survey: Survey) -> Iterator[Clue]:
    """For a flow that nothing else explains, where flows without a meter get further."""
    if "meter" not in subject.shape.names:
        return
    if subject.layer == "ovs" and (subject.host.switch or survey.any_in_tc):
        old = "" if subject.version else ", or OVS is older than 3.0"
        yield Clue("meter", f"meter(...) has no police action in tc{old}", "likely", "ovs")
    elif subject.layer != "ovs" and survey.any_in_hardware:
        yield Clue("meter", "meter(...) needs the support of the card, its firmware and its driver", "likely")


def unplaced(subject: Subject) -> Cause | None:
    """A flow without a marker gets a cause only if no release of OVS would put it in tc."""
    clues = [clue for clue in ovs_rules.refusals(subject.shape, subject.version, None) if clue.confidence == "certain"]
    return conclude(subject, clues) if clues and subject.layer != "tc" else None


def in_userspace(subject: Subject) -> Cause:
    return conclude(subject, [Clue("userspace-datapath", "the flow is in the userspace datapath")])


def in_hardware(subject: Subject, leaking: bool | None) -> Cause | None:
    if not leaking:
        clues = [clue._replace(confidence="likely") for clue in leak_rules.inevitable(subject)]
        return conclude(subject, clues) if clues else None
    clues = surest_first(leak_rules.reasons(subject))
    return conclude(subject, clues or [Clue("unknown", "in_hw, yet it counts packets in software", "unknown", "leak")])


def holds_anywhere(clue: Clue) -> bool:
    """Whether it holds whatever the card, its firmware and the kernel are."""
    return clue.confidence == "certain" or clue.id in _ON_ANY_NIC


def tc_refusals(subject: Subject, survey: Survey) -> Iterator[Clue]:
    yield from host_rules.before_tc(subject)
    yield from ovs_rules.refusals(subject.shape, subject.version, subject.kernel)
    yield from _recirculation(subject, survey)
    yield from module_rules.not_built(subject)


def nic_refusals(subject: Subject) -> Iterator[Clue]:
    yield from host_rules.before_driver(subject)
    for rule in _DRIVER_RULES:
        yield from rule(subject)


def _stage(subject: Subject) -> str:
    return "recirc(...)" if "recirc" in subject.shape.names else "a match on recirc_id"


def _recirculation(subject: Subject, survey: Survey) -> Iterator[Clue]:
    if not subject.shape.staged or survey.tc_recirculates:
        return
    options = subject.host.kernel.options
    if options is None and survey.any_in_tc and subject.layer == "ovs":
        yield Clue("recirc-unsupported", f"{_stage(subject)}, and no flow in tc recirculates", "likely")
    elif options is not None and "NET_TC_SKB_EXT" not in options:
        yield Clue("recirc-unsupported", f"{_stage(subject)}, and the kernel lacks CONFIG_NET_TC_SKB_EXT")


def _with_messages(clues: list[Clue], messages: list[Message]) -> list[Clue]:
    """A message confirms a likely clue, outranks one that it does not confirm, and yields to a certain one."""
    by_cause = {message.cause: message for message in reversed(messages)}
    for position, clue in enumerate(clues):
        if message := by_cause.get(clue.id):
            confirmed = Clue(clue.id, f'{clue.evidence}: "{message.text}"', "certain", clue.case)
            return surest_first([*clues[:position], confirmed, *clues[position + 1 :]])
    if clues and clues[0].confidence == "certain":
        return clues
    telling = [each for each in messages if each.cause != "unknown" and not (each.vague and clues)]
    telling.sort(key=lambda each: (each.vague, -len(each.needs)))
    return [each.clue() for each in telling[:1]] + clues


def _unexplained(subject: Subject, survey: Survey) -> Clue:
    shape = subject.shape
    notes = [_SILENT[subject.layer] if shape.actions else "its actions could not be read"]
    if subject.layer == "tc" and not survey.any_in_hardware:
        notes.append("no flow here is in hardware, so the NIC may not be set up")
    elif subject.layer == "ovs" and not survey.any_in_tc and subject.host.switch is None:
        notes.append("no flow here is in tc, so offload may be off")
    if subject.layer != "tc":
        if shape.staged and subject.host.kernel.options is None and not survey.tc_recirculates:
            notes.append(f"{_stage(subject)} needs a kernel with NET_TC_SKB_EXT")
        if subject.version is None and (doubts := list(ovs_rules.version_doubts(shape))):
            notes.append(f"{', '.join(doubts[:_MOST_CLUES])} (give --ovs-version)")
        notes += [f'OVS logged "{each.text}"' for each in survey.messages_about(subject) if each.port][:1]
    elif features := [trait for trait in CARD_DEPENDENT if trait in shape.traits]:
        notes.append(f"support for {', '.join(features)} varies by card")
    if subject.layer != "ovs":
        ports = (subject.source, *(port for _, port in subject.targets))
        names = dict.fromkeys(port.name[:32] for port in ports if port.kind == "unknown" and port.name.strip(digits))
        notes += [f"{' or '.join(list(names)[:_MOST_CLUES])} may be off the eswitch"] if names else []
    return Clue("unknown", "; ".join(notes), "unknown", subject.layer or "")
