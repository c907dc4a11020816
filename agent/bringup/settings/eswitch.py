"""The eswitch's mode, encap mode and inline mode, and the NIC's devlink parameters."""

import errno
import time
from collections.abc import Iterator
from contextlib import ExitStack

from agent.bringup.mode_change import kept_across_mode, set_by_driver
from agent.bringup.observe import REPRESENTOR, UPLINK, Observed, needed, nic_of
from agent.bringup.resolve import Resolved, has_encap_mode
from agent.bringup.settings import Setting, Values, device_settings, from_nic
from agent.bringup.settings.vfs import lost_with_vfs
from agent.bringup.steps import ABSENT, Kind, State
from store.journal import Key
from switchdev import cards, eswitch, links
from switchdev.errors import HostError
from switchdev.model import MULTIPORT, STEERING

# Rules keep the eswitch busy until Open vSwitch has expired them, 10 s after their last packet by default.
BUSY_SECONDS = 20


def _wanted_params(config: Resolved) -> Values:
    for wanted, nic in config.nics:
        if (steering := nic.params.get(STEERING)) is not None:
            # Software steering adds and dumps rules much faster, but is not worth leaving switchdev mode for.
            default = "smfs" if steering == "dmfs" and not nic.switchdev else steering
            yield Key(Kind.PARAM, nic.pci, item=STEERING), wanted.steering_mode or default
        yield from ((Key(Kind.PARAM, nic.pci, item=name), value) for name, value in wanted.params.items())


def _wanted_inline_mode(config: Resolved) -> Values:
    for wanted, nic in config.nics:
        inlines = nic.eswitch is not None and nic.eswitch.inline_mode not in (None, "none")
        if wanted.inline_mode or inlines or cards.needs_inline_mode(nic):
            yield Key(Kind.INLINE_MODE, nic.pci), wanted.inline_mode or "transport"


def _set_when_idle(host: Observed, key: Key, field: str, value: str) -> None:
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            return eswitch.set_field(needed(nic_of(host, key)), field, value)
        except HostError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
        time.sleep(1)


def _set_encap_mode(host: Observed, key: Key, mode: str) -> None:
    """It is set in switchdev mode only on Linux 5.10, which forgets what was set in legacy mode.

    The driver then replaces its slow-path table. Each port that is up has rules in the old one, which stays in
    the packets' way for good. The ports are new, but a network manager may have raised them.
    """
    if not (nic := needed(nic_of(host, key))).switchdev:
        return _set_when_idle(host, key, "encap_mode", mode)
    names = nic.ports
    with ExitStack() as raised_again:
        for link in (link for link in host.inventory.links if link.name in names and link.up):
            raised_again.callback(links.set_up, link, True)
            links.set_up(link, False)
        return eswitch.set_field(nic, "encap_mode", mode)


def _lost_with_mode(host: Observed, key: Key, mode: State) -> Iterator[Key]:
    nic = needed(nic_of(host, key))
    if nic.params.get(MULTIPORT):
        yield Key(Kind.PARAM, nic.pci, item=MULTIPORT)
    if nic.mode_recreates_uplink:
        member = Key(Kind.BOND_MEMBER, nic.pci, role=UPLINK)
        yield from (member, *device_settings(host, member))
    for function in nic.functions:
        representor = Key(Kind.TC_OFFLOAD, nic.pci, role=REPRESENTOR, function=function.name)
        yield from (*device_settings(host, representor), representor)
    yield from (*kept_across_mode(nic), *dict(set_by_driver(nic)), *lost_with_vfs(host, key, mode))


PARAM = Setting(
    Kind.PARAM,
    describe=lambda step: f"set {'the steering mode' if step.key.item == STEERING else step.key.item} to {step.change}",
    read=lambda host, key: nic.params.get(key.item or "", ABSENT) if (nic := nic_of(host, key)) else ABSENT,
    write=lambda host, key, value: eswitch.set_param(needed(nic_of(host, key)), key.item or "", value),
    wanted=_wanted_params,
)
MODE = Setting(
    Kind.ESWITCH_MODE,
    describe=lambda step: f"set the eswitch mode to {step.change}",
    read=from_nic(lambda nic: nic.eswitch.mode if nic.eswitch else "legacy" if nic.eswitch_hidden else ABSENT),
    write=lambda host, key, mode: _set_when_idle(host, key, "mode", mode),
    wanted=lambda config: ((Key(Kind.ESWITCH_MODE, nic.pci), "switchdev") for _, nic in config.nics),
    destroys=_lost_with_mode,
    makes_devices=True,
)
ENCAP_MODE = Setting(
    Kind.ENCAP_MODE,
    describe=lambda step: f"set the encap mode {'back ' if step.keeps else ''}to {step.change}",
    read=from_nic(lambda nic: nic.eswitch.encap_mode if nic.eswitch else ABSENT),
    write=_set_encap_mode,
    wanted=lambda config: (
        (Key(Kind.ENCAP_MODE, nic.pci), want.encap_mode or "basic") for want, nic in config.nics if has_encap_mode(nic)
    ),
)
INLINE_MODE = Setting(
    Kind.INLINE_MODE,
    describe=lambda step: f"set the inline mode to {step.change}{' if the card needs one' if step.accepts else ''}",
    read=from_nic(lambda nic: nic.eswitch.inline_mode if nic.eswitch else ABSENT),
    write=lambda host, key, mode: _set_when_idle(host, key, "inline_mode", mode),
    wanted=_wanted_inline_mode,
)
