"""Checks of OVN's settings. They read the rules that OVN has put on this chassis, so they need no database."""

from collections.abc import Callable
from shlex import quote

from offload_checks.causes.advice import Advice, advise, label
from offload_checks.causes.ovn_settings import MANAGEMENT_PORT
from offload_checks.causes.table import Clue
from offload_checks.doctor.facts import CannotCheck, Facts, Problem, Problems, problems
from offload_checks.model.origins import Origin, Origins
from ovs_flows import chassis
from switchdev.drivers import driver_of


def _survey(facts: Facts) -> Origins:
    """Empty where no survey was taken, as in a bundle from an older inhw."""
    if chassis.integration_bridge(facts.switch):
        facts.require("datapath")
        if facts.after.survey and "openflow" in facts.after.survey.gaps:
            raise CannotCheck(facts.after.survey.gaps["openflow"])
    return facts.after.survey or Origins()


def _problem(origin: Origin, survey: Origins) -> Problem:
    advice = advise(origin, survey)
    owners = "".join(f" Owner: {owner}." for owner in advice.owners[:3])
    fix = f"{advice.fix} {advice.lookup or ''}".rstrip()
    return Problem(_subject(origin, advice), f"{advice.subject}. {advice.effect}{owners}", fix)


def _subject(origin: Origin, advice: Advice) -> str:
    """It must tell the findings of one check apart. Neutron gives one name to all the ACLs that a log covers."""
    first = origin.objects[0] if origin.objects else None
    if first and first.name and first.table == "ACL" and first.uuid:
        return f"{label(first)}, {first.uuid[:8]}"
    if first and (first.name or first.uuid) and not advice.lookup:
        return label(first)
    return f"cookie {origin.rules[0].cookie:08x}" if origin.rules and (first or advice.lookup) else "ovn"


def setting(name: str) -> Callable[[Facts], Problems]:
    def check(facts: Facts) -> Problems:
        survey = _survey(facts)
        return (_problem(origin, survey) for origin in survey.found if origin.setting == name)

    return check


def setting_that_mlx5_takes(name: str) -> Callable[[Facts], Problems]:
    def check(facts: Facts) -> Problems:
        found = list(setting(name)(facts))
        if found and any(not driver_of(nic).follows_flow_rules for nic in facts.switchdev_nics):
            yield from found

    return check


def internal_port(facts: Facts) -> Problems:
    found = facts.switch.interface.get(MANAGEMENT_PORT)
    if found and found[2].type == "internal":
        yield _problem(Origin("ovn-internal-port"), Origins())._replace(subject=MANAGEMENT_PORT)


def skip_sw_policy(facts: Facts) -> Problems:
    if facts.switch.other_config.get("tc-policy") == "skip_sw" and chassis.integration_bridge(facts.switch):
        evidence = "other_config:tc-policy is skip_sw, and a connection enters the NIC only through tc's software path"
        yield from problems("ovs", Clue("tc-policy", evidence))


def sampling_bridges(facts: Facts) -> Problems:
    for bridge in facts.switch.bridges:
        if samplers := [each for each in bridge.samplers if each != "netflow"]:
            clue = Clue(
                "unsupported-action", f"it has {' and '.join(samplers)}, so each of its flows samples", case="sample"
            )
            yield Problem(bridge.name, clue.evidence, clue.cause().fix.replace("BRIDGE", quote(bridge.name)))


def unread_database(facts: Facts) -> Problems:
    """No warning rests on a database, but names, owners and two of the notes do."""
    gaps = _survey(facts).gaps
    for name in ("southbound", "northbound"):
        if name in gaps:
            lost = "objects go unnamed" if name == "southbound" else "ACL labels go unchecked, and some owners unnamed"
            yield Problem(
                name, f"it was not read, so {lost}: {gaps[name]}", "Say how to reach it under [ovn] in the config."
            )
