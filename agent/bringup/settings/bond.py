"""Bonds, their members, and the waits for another tool's bond and for the hardware LAG."""

from __future__ import annotations

import errno

from agent.bringup.observe import UPLINK, Observed, link_of, needed, nic_of
from agent.bringup.settings import Setting, device_settings, from_link, from_nic
from agent.bringup.steps import Kind
from store.config.values import OFFLOADED_BOND_MODES
from store.journal import Key
from switchdev import links
from switchdev.drivers import driver_of
from switchdev.errors import HostError
from switchdev.model import Link


def _set_bond(host: Observed, key: Key, mode: str | None) -> None:
    if mode:
        links.add_bond(needed(key.name), mode)
    else:
        links.delete(needed(link_of(host, key)))


def _bond_of(host: Observed, link: Link) -> str | None:
    master = host.inventory.link.get(link.master or "")
    return master.name if master and master.kind == "bond" else None


def _is_built(host: Observed, key: Key) -> bool:
    bond, uplink = link_of(host, key), link_of(host, Key(key.kind, key.pci, role=UPLINK))
    return bool(bond and uplink and uplink.master == bond.name and bond.bond_mode in OFFLOADED_BOND_MODES)


def _require_lag(host: Observed, key: Key, formed: bool) -> None:
    if (nic := needed(nic_of(host, key))).lag_state == "unsupported":
        raise HostError(driver_of(nic).no_lag.rstrip("."), errno.EOPNOTSUPP)


BOND = Setting(
    Kind.BOND,
    describe=lambda step: f"create the bond in mode {step.after}" if step.after else "delete the bond",
    read=lambda host, key: link.bond_mode if (link := link_of(host, key)) else None,
    write=_set_bond,
    wanted=lambda config: (
        (Key(Kind.BOND, name=bond.name), bond.mode) for bond, _ in config.bonds if not bond.external
    ),
    destroys=lambda host, key, mode: device_settings(host, key),
    makes_devices=True,
)
MEMBER = Setting(
    Kind.BOND_MEMBER,
    describe=lambda step: f"join bond {step.after}" if step.after else f"leave bond {step.before}",
    read=from_link(_bond_of),
    write=lambda host, key, bond: links.set_master(
        needed(link_of(host, key)), needed(host.inventory.link.get(bond)) if bond else None
    ),
    wanted=lambda config: (
        (key, bond.name) for bond, key in config.bond_members(Kind.BOND_MEMBER) if not bond.external
    ),
)
BOND_WAIT = Setting(
    Kind.BOND_WAIT,
    describe=lambda step: f"wait until another tool has built the bond with {step.key.pci}",
    read=_is_built,
    journaled=False,
    read_back_seconds=60,
)
LAG_WAIT = Setting(
    Kind.LAG_WAIT,
    describe=lambda step: "wait for the hardware LAG",
    read=from_nic(lambda nic: nic.lag_state in (None, "active")),
    write=_require_lag,
    journaled=False,
    read_back_seconds=20,
)
