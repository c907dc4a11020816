"""An origin in words: what it is, whose it is, and what to do about it."""

from __future__ import annotations

import re
from shlex import quote

from light import record, regex
from offload_checks.causes.ovn_settings import BY_HINT, PURGE, SETTINGS, Setting
from offload_checks.model.features import FEATURES
from offload_checks.model.origins import STALE, Origin, Origins, OvnObject
from offload_checks.model.owners import owner_of
from offload_checks.model.versions import parse_version

_KINDS = {
    "Logical_Switch": "switch",
    "Logical_Router": "router",
    "Logical_Switch_Port": "port",
    "Logical_Router_Port": "router port",
    "Logical_Router_Policy": "router policy",
    "Logical_Router_Static_Route": "route",
    "Load_Balancer": "load balancer",
    "Port_Group": "port group",
    "QoS": "QoS rule",
    "NAT": "NAT rule",
}
_NAMED, _LONGEST_DETAIL = 3, 80
_PLAIN_NAME = regex(r"\w[\w.:/-]*", re.ASCII)


@record
class Advice:
    subject: str
    effect: str
    fix: str
    owners: tuple[str, ...] = ()
    lookup: str | None = None  # how to name an object that the databases did not


def label(each: OvnObject) -> str:
    return f"{_KINDS.get(each.table, each.table)} {each.name or each.uuid[:8] or each.detail}".rstrip()


def _described(each: OvnObject) -> str:
    detail = each.detail if each.uuid and not each.name else ""
    detail = detail if len(detail) <= _LONGEST_DETAIL else f"{detail[:_LONGEST_DETAIL]}..."
    return label(each) + f" ({detail})" * bool(detail) + (f" of {label(each.parent)}" if each.parent else "")


def _listed(origin: Origin, objects: list[OvnObject]) -> str:
    names = [(_described if len(objects) == 1 else label)(each) for each in objects[:_NAMED]]
    names += ["others"] * (origin.more or len(objects) > _NAMED)
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _record(each: OvnObject) -> str | None:
    """How ovn-nbctl is told the row. Only the names of ports are sure to be unique."""
    if each.table.endswith("_Port") and _PLAIN_NAME.fullmatch(each.name):
        return each.name
    if each.uuid:
        return quote(each.uuid)
    return each.name if each.table != "ACL" and _PLAIN_NAME.fullmatch(each.name) else None


def _command(setting: Setting, objects: list[OvnObject]) -> str:
    parts = [
        setting.commands[each.table].format(_record(each) or "UUID")
        for each in objects
        if each.table in setting.commands
    ]
    unnamed = (command.format("UUID") for command in setting.commands.values())
    return f"`ovn-nbctl {' -- '.join(parts)}`" if parts else " or ".join(f"`ovn-nbctl {each}`" for each in unnamed)


def _upgrade(fixed_in: tuple[str, ...], running: str | None) -> str:
    version = parse_version(running)
    if version is None:
        return " or ".join(filter(None, [", ".join(fixed_in[:-1]), *fixed_in[-1:]]))
    later = (each for each in fixed_in if (parse_version(each) or version) > version)
    # A fixed ovn-northd writes the old rule for as long as any chassis needs it.
    return next(later, f"{running} on every chassis")


def _lookup(origin: Origin, how: str) -> str | None:
    cookies = " ".join(dict.fromkeys(f"{rule.cookie:08x}" for rule in origin.rules[:_NAMED] if rule.cookie))
    return f"Where OVN's databases can be reached, {how.format(cookies=cookies)}" if cookies else None


def advise(origin: Origin, origins: Origins, usual_fix: str = "") -> Advice:
    """`usual_fix` is that of the flows' cause."""
    features = " and ".join(origin.features)
    if origin.setting == STALE:
        return Advice(
            f"the stale match on {features}",
            "No rule asks for it any more, but OVS never widens a flow that still carries traffic.",
            f"Renew the flows with {PURGE}. OVS then installs every flow again, and connections stay open.",
        )
    owners = [owner for each in origin.objects if (owner := owner_of(each))]
    names = tuple(dict.fromkeys(map(str, owners)))
    setting = SETTINGS.get(origin.setting)
    if setting is None:
        lookup = _lookup(origin, BY_HINT) if "southbound" in origins.gaps else None
        return Advice(*_of_a_rule(origin, features, usual_fix), names, lookup)
    tables = [table for table in setting.commands if table]
    objects = [each for each in origin.objects if not tables or each.table in tables] or list(origin.objects)
    if objects and (not tables or objects[0].table in tables):
        named = _listed(origin, objects)
    else:
        kind = " or ".join(_KINDS.get(table, table) for table in tables) or "router"
        named = f"{'an' if kind == 'ACL' else 'a'} {kind}" + (f" of {label(objects[0])}" if objects else "")
    fix = setting.fix.format(command=_command(setting, objects), upgrade=_upgrade(setting.fixed_in, origins.version))
    if origin.more and tables:
        fix += " Check again for the others."
    for platform in dict.fromkeys(owner.platform for owner in owners):
        fix += f" {setting.owners.get(platform, f'{platform} may undo a change that is made in OVN alone.')}"
    unknown = "{}" in setting.subject and (not objects or " UUID " in fix)
    lookup = _lookup(origin, setting.lookup) if unknown else None
    return Advice(setting.subject.format(named), setting.effect, fix, names, lookup)


def _of_a_rule(origin: Origin, features: str, usual_fix: str) -> tuple[str, str, str]:
    """A rule that comes from none of the known settings."""
    if origin.objects:
        subject = f"the rule for {_listed(origin, list(origin.objects))}"
    elif origin.rules:
        first, others = origin.rules[0], origin.more or len(origin.rules) > 1
        subject = (
            f"the rule in table {first.table} of {first.bridge} at priority {first.priority}"
            + ", with others," * others
        )
    else:
        subject = "a rule"
    in_mask = any(FEATURES[name].is_match for name in origin.features if name in FEATURES)
    if not in_mask:
        return subject, f"Its actions include {features}.", usual_fix
    effect = f"It matches on {features}."
    if not origin.hit:
        effect += " These packets never hit it, but OVS matches on the fields of every rule that it examines."
    elsewhere = "" if origin.objects else ", or move it to a table that bulk traffic does not visit"
    return (
        subject,
        effect,
        f"Take {features} out of {subject.removesuffix(',')}{elsewhere}. Then renew the flows with {PURGE}.",
    )
