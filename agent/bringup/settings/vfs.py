"""The number of VFs, their MACs, their rates and their drivers."""

from collections.abc import Iterator
from dataclasses import replace

from agent.bringup.observe import REPRESENTOR, UPLINK, VF_NETDEV, Observed, link_of, needed, nic_of, vf_of
from agent.bringup.resolve import Resolved
from agent.bringup.settings import Setting, Stage, Values, device_settings, from_nic
from agent.bringup.steps import ABSENT, Kind, State, Step
from store.journal import Key
from switchdev import eswitch, inventory, links, pci, vf_rates
from switchdev.model import Inventory
from switchdev.vf_rates import Rates


def _set_count(host: Observed, key: Key, count: int) -> None:
    before = needed(nic_of(host, key))
    pci.set_vf_count(before.pci, count)
    # Some drivers fall back to legacy mode on the way through zero VFs. The plan allows for those that are known to.
    if before.switchdev and count:
        now = next((nic for nic in inventory.observe().nics if nic.pci == before.pci), None)
        if now and now.eswitch and not now.switchdev:
            eswitch.set_field(now, "mode", "switchdev")


def _set_mac(host: Observed, key: Key, mac: str) -> None:
    links.set_vf_mac(needed(link_of(host, replace(key, role=UPLINK))), needed(key.vf), mac)


def _observe_rates(found: Inventory) -> dict[str, str]:
    uplinks = ((nic, found.link.get(nic.uplink or "")) for nic in found.nics if nic.vfs and nic.may_have_eswitch)
    return {
        f"{nic.pci}/{index}": str(rates)
        for nic, uplink in uplinks
        if uplink
        for index, rates in vf_rates.read(uplink).items()
    }


def _wanted_rates(config: Resolved) -> Values:
    for _, vf, key in config.host_vfs(Kind.VF_RATE):
        if (vf.min_tx_rate, vf.max_tx_rate) != (None, None):
            yield key, str(Rates(vf.min_tx_rate or 0, vf.max_tx_rate or 0))


def _describe_rates(step: Step) -> str:
    least, most = Rates.parse(str(step.after))
    bounds = " and ".join([f"at least {least}"] * bool(least) + [f"at most {most}"] * bool(most))
    return f"set the transmit rate to {bounds} Mbit/s" if bounds else "lift the bounds on the transmit rate"


def _set_rates(host: Observed, key: Key, rates: str) -> None:
    vf_rates.write(needed(link_of(host, replace(key, role=UPLINK))), needed(key.vf), Rates.parse(rates))


def lost_with_vfs(host: Observed, key: Key, value: State) -> Iterator[Key]:
    for vf in needed(nic_of(host, key)).vfs:
        representor = Key(Kind.TC_OFFLOAD, key.pci, vf.index, REPRESENTOR)
        yield from (*device_settings(host, representor), representor)
        yield from (Key(kind, key.pci, vf.index) for kind in (Kind.VF_RATE, Kind.VF_MAC))


def _lost_with_autoprobe(host: Observed, key: Key, on: State) -> list[Key]:
    """A rollback must wait for the LAG to form again before it lets drivers bind."""
    return [Key(Kind.LAG_WAIT, key.pci)] if not on and needed(nic_of(host, key)).lag_state == "active" else []


COUNT = Setting(
    Kind.VF_COUNT,
    describe=lambda step: f"set the number of VFs to {step.change}",
    read=from_nic(lambda nic: len(nic.vfs)),
    write=_set_count,
    wanted=lambda config: (
        (Key(Kind.VF_COUNT, nic.pci), want.vfs) for want, nic in config.nics if want.vfs or not want.external_vfs
    ),
    destroys=lost_with_vfs,
    makes_devices=True,
    read_back_seconds=120,
)
AUTOPROBE = Setting(
    Kind.AUTOPROBE,
    describe=lambda step: "let drivers bind to its VFs" if step.after else "keep drivers off its VFs",
    read=from_nic(lambda nic: nic.autoprobe),
    write=lambda host, key, on: pci.set_autoprobe(needed(key.pci), on),
    wanted=lambda config: ((Key(Kind.AUTOPROBE, nic.pci), wanted.bind_vfs) for wanted, nic in config.nics),
    destroys=_lost_with_autoprobe,
)
DRIVER = Setting(
    Kind.VF_DRIVER,
    describe=lambda step: "bind the driver" if step.after else "unbind the driver",
    read=lambda host, key: vf.driver is not None if (vf := vf_of(host, key)) else ABSENT,
    write=lambda host, key, bound: (pci.bind if bound else pci.unbind)(needed(vf_of(host, key)).pci),
    destroys=lambda host, key, bound: device_settings(host, replace(key, role=VF_NETDEV)),
    journaled=False,  # it follows from other settings
    makes_devices=True,
    read_back_seconds=30,
)
NETDEV = Setting(
    Kind.VF_NETDEV,
    describe=lambda step: "have the driver make the netdev, which it failed to",
    read=lambda host, key: not vf.stalled if (vf := vf_of(host, key)) else ABSENT,
    write=lambda host, key, made: pci.finish_binding(needed(vf_of(host, key)).pci),
    journaled=False,
    makes_devices=True,
)
MAC = Setting(
    Kind.VF_MAC,
    describe=lambda step: f"set the MAC to {step.change}",
    read=lambda host, key: vf.mac if (vf := vf_of(host, key)) else ABSENT,
    write=_set_mac,
    wanted=lambda config: ((key, vf.mac) for _, vf, key in config.host_vfs(Kind.VF_MAC) if vf.mac),
    stage=Stage.ESWITCH,
    order=20,
)
RATE = Setting(
    Kind.VF_RATE,
    describe=_describe_rates,
    observe=_observe_rates,
    read=lambda host, key: host.readings.get(Kind.VF_RATE, {}).get(f"{key.pci}/{key.vf}", ABSENT),
    write=_set_rates,
    wanted=_wanted_rates,
    stage=Stage.ESWITCH,
    order=30,
    repairable=True,
)
