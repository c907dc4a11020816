"""Who an OVN object belongs to, from the external_ids that Neutron and ovn-kubernetes give it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from offload_checks.model.origins import OvnObject

Platform = Literal["Neutron", "Kubernetes"]

_NEUTRON = {
    "neutron:security_group_rule_id": "security group rule",
    "neutron:security_group_id": "security group",
    "neutron:fip_id": "floating IP",
    "neutron:vip": "load balancer VIP",
    "neutron:port_id": "port",
    "neutron:device_id": "device",
    "neutron:router_name": "router",
    "neutron:network_name": "network",
    "neutron:project_id": "project",
}
# What the id in a name "neutron-ID" is of.
_NAMED_BY_ID = {"Logical_Router": "router", "Logical_Switch": "network", "ACL": "network log"}
# Each pair of keys gives a kind and a name.
_KUBERNETES = (("k8s.ovn.org/owner-type", "k8s.ovn.org/name"), ("k8s.ovn.org/kind", "k8s.ovn.org/owner"))
_NETWORK = "k8s.ovn.org/network"
OWNER_KEYS = frozenset({*_NEUTRON, *(key for pair in _KUBERNETES for key in pair), _NETWORK, "namespace", "pod"})


class Owner(NamedTuple):
    platform: Platform
    things: tuple[str, ...]  # the narrowest first

    def __str__(self) -> str:
        return f"{self.platform} {', '.join(self.things)}"


def _neutron(each: OvnObject) -> Iterator[str]:
    ids = each.external_ids
    if each.table == "Logical_Switch_Port" and "neutron:device_id" in ids:
        yield f"port {each.name}"
    yield from (f"{kind} {ids[key]}" for key, kind in _NEUTRON.items() if ids.get(key) and not _is_id(key, each))
    named = ids.get("neutron:router_name") or ids.get("neutron:network_name")
    if each.name.startswith("neutron-") and each.table in _NAMED_BY_ID and not named:
        yield f"{_NAMED_BY_ID[each.table]} {each.name.removeprefix('neutron-')}"


def _is_id(key: str, each: OvnObject) -> bool:
    """On a port, these two keys hold the name that OVN knows the parent by."""
    return key.endswith("_name") and each.table.endswith("_Port") and each.parent is not None


def _kubernetes(each: OvnObject) -> Iterator[str]:
    ids = each.external_ids
    if ids.get("pod") == "true" and (namespace := ids.get("namespace")):
        yield f"pod {namespace}/{each.name.rpartition(f'{namespace}_')[2]}"
    yield from (f"{ids[kind]} {ids[name]}" for kind, name in _KUBERNETES if kind in ids and name in ids)
    if _NETWORK in ids:
        yield f"network {ids[_NETWORK]}"


def owner_of(each: OvnObject) -> Owner | None:
    family = [each, *filter(None, [each.parent])]
    if things := tuple(dict.fromkeys(thing for member in family for thing in _kubernetes(member))):
        return Owner("Kubernetes", things)
    things = tuple(dict.fromkeys(thing for member in family for thing in _neutron(member)))
    return Owner("Neutron", things) if things else None
