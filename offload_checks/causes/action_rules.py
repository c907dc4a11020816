"""VLAN actions, and mixes of actions, that mlx5 refuses."""

from collections.abc import Iterator

from offload_checks.causes import card_rules
from offload_checks.causes.subject import Subject
from offload_checks.causes.table import Clue
from offload_checks.model.shape import Shape
from ovs_flows.datapath import Term, mask, number, terms

_MOST_TAGS, _SERVICE_TAG = 2, 0x88A8
_VERDICTS = frozenset({"drop", "recirc", "accept", "trap", "mirred"})
# Actions that we know to decide nothing about where the packet goes.
_NO_VERDICTS = frozenset({"set", "ct", "ct_clear", "push_vlan", "pop_vlan", "modify_vlan"})
_CT_AS_A_TABLE = (6, 4, 0)  # from here each ct leads to a hardware table of its own, in the order of the actions
_MIRROR_AND_GOTO, _NO_REWRITE_TO_BOTH = (6, 1, 0), (6, 6, 0)


def vlans(subject: Subject) -> Iterator[Clue]:
    """The driver turns a pop and a later push into a rewrite of the VLAN id."""
    for table, actions in enumerate(subject.shape.tables):
        tags, popped, rewritten = 0, False, False
        for term in actions:
            if term.name == "push_vlan" and popped:
                yield from _retagging(subject.shape, term, table, rewritten)
                popped, rewritten = False, True
            elif term.name in ("push_vlan", "pop_vlan"):
                popped = popped or (term.name == "pop_vlan" and not tags)
                tags += 1
        if tags > _MOST_TAGS:
            yield Clue("vlan-action", f"{tags} pushes and pops of VLAN tags, and mlx5 does {_MOST_TAGS}")
        if popped:
            yield from card_rules.vlan_pop(subject)


def _retagging(shape: Shape, push: Term, table: int, again: bool) -> Iterator[Clue]:
    matched = shape.fields.get("vlan.pcp")
    old, new = (number(matched) or 0) & mask(matched, 7), number(dict(terms(push.arguments)).get("pcp")) or 0
    if table:
        yield Clue("vlan-action", f"{push} replaces a tag after conntrack or policing", "likely", "retag")
    elif shape.outer_eth_type == _SERVICE_TAG:
        yield Clue("vlan-action", f"{push} replaces an 802.1ad tag", case="retag")
    elif old != new:
        yield Clue("vlan-action", f"{push} changes the tag's priority from {old}", case="retag")
    elif again:
        yield Clue("vlan-action", "the VLAN tag is replaced twice", case="retag")


def mixes(subject: Subject) -> Iterator[Clue]:
    shape = subject.shape
    if any(term.name == "check_pkt_len" and "check_pkt_len(" in (term.arguments or "") for term in shape.actions):
        yield Clue("nic-action", "one check_pkt_len inside another")
    if "check_pkt_len" not in shape.names and shape.actions:
        yield from _verdict(subject)
        yield from _stages(subject)
        yield from _rewrite_for_both_sides(subject)


def _verdict(subject: Subject) -> Iterator[Clue]:
    """Only the last hardware table decides where the packet goes."""
    shape, last = subject.shape, subject.shape.tables[-1]
    names, needed = {term.name for term in last}, subject.driver_may_predate(_CT_AS_A_TABLE)
    if any(map(shape.is_port, last)):
        if "drop" in names:
            yield Clue("nic-action", "an output and then drop", "likely")
    elif names & _VERDICTS == {"drop"}:
        if rewrite := next((each for each in shape.rewrites if each.table == len(shape.tables) - 1), None):
            yield Clue("nic-action", f"{rewrite.term} and then drop")
        elif "ct_clear" in names:
            yield Clue("nic-action", "ct_clear and then drop", "likely")
    elif last:
        if names <= _NO_VERDICTS:
            # A paste may have lost the last action.
            yield Clue("nic-action", f"no output or drop after {last[-1]}", "likely")
    elif shape.actions[-1].name == "ct" and not shape.outputs and needed:
        yield Clue("nic-action", f"ct(...) as the last action needs {needed}", "likely")


def _stages(subject: Subject) -> Iterator[Clue]:
    shape = subject.shape
    tracked = sum(term.name == "ct" for term in shape.actions)
    if subject.kernel and (needed := subject.driver_may_predate(_CT_AS_A_TABLE)):
        if tracked > 1:
            yield Clue("nic-action", f"{tracked} ct actions in one flow need {needed}", "likely")
        if tracked and any(map(shape.is_port, shape.tables[0])):
            yield Clue("mirror-limit", f"an output ahead of ct(...) needs {needed}, or newer firmware", "likely")
    ahead = (
        term.name for table in shape.tables[:-1] if table[-1].name == "ct" for term in table if shape.is_port(term)
    )
    for name in [name for name in ahead if subject.ports[name].kind == "tunnel"][:1]:
        yield Clue("mirror-limit", f"an output to the tunnel {name} ahead of ct(...)", "likely")
    if "recirc" not in shape.names:
        return
    if shape.outputs and subject.kernel and subject.driver_may_predate(_MIRROR_AND_GOTO):
        yield Clue("mirror-limit", "an output and recirc(...) in one flow, which older drivers refuse", "likely")
    if shape.decap and not shape.later_stage and not tracked:
        yield Clue("chain-limit", "recirc(...) straight after a tunnel needs the firmware's support", "likely")


def _rewrite_for_both_sides(subject: Subject) -> Iterator[Clue]:
    """One hardware rule can't rewrite a packet and send it both to the wire as it is, and to a VF or a tunnel."""
    if subject.kernel and subject.kernel < _NO_REWRITE_TO_BOTH:
        return
    shape = subject.shape
    for table, actions in enumerate(shape.tables):
        names = [term.name for term in actions]
        # The outputs ahead of a rewrite get a hardware rule of their own.
        first = next((actions.index(each.term) for each in shape.rewrites if each.table == table), 0)
        kinds = {subject.ports[term.name].kind for term in actions[first:] if shape.is_port(term)}
        retags = "pop_vlan" in names and "push_vlan" in names[names.index("pop_vlan") :]
        # The driver keeps conntrack's state, and its place among its tables, by rewriting registers.
        changes = retags or {"ct", "ct_clear"} & set(names) or any(each.table == table for each in shape.rewrites)
        if changes and "uplink" in kinds and kinds & {"representor", "tunnel"}:
            evidence = "a changed packet goes both to the uplink and to a VF or a tunnel"
            yield Clue("mirror-limit", evidence, "likely", "both-sides")
