"""The commented config that `inhw init` prints."""

from collections.abc import Iterator

from store.config.values import NAME
from switchdev import cards
from switchdev.model import Inventory, Nic

USUAL_VFS = 4
TAIL = """\
# [[tunnel]]
# name = "vx0"
# bridge = "{bridge}"
# type = "vxlan"                 # or "gre", "geneve"
# remote_ip = "198.51.100.2"
# key = 5001

[metrics]
listen = "127.0.0.1:9947"
interval = 10                    # seconds between scans"""


def usable(inventory: Inventory) -> list[Nic]:
    return [nic for nic in inventory.nics if not _obstacle(nic)]


def unusable(inventory: Inventory) -> list[str]:
    return [f"{nic.pci}: {why}" for nic in inventory.nics if (why := _obstacle(nic))]


def _obstacle(nic: Nic) -> str | None:
    return nic.eswitch_error or cards.obstacle(nic)


def config_lines(inventory: Inventory) -> Iterator[str]:
    yield "# inhw's config. Edit it, see the effect with `inhw plan`, then run `inhw apply`."
    yield "version = 1"
    # One bridge for each eswitch: the NIC can't forward between two ports unless they are bonded.
    groups: dict[str, list[Nic]] = {}
    for nic in usable(inventory):
        groups.setdefault(_bond_of(nic, inventory) or nic.pci, []).append(nic)
    for number, (group, nics) in enumerate(groups.items()):
        bonded = len(nics) > 1
        yield from ("", "[[bridge]]", f'name = "br{number}"')
        for nic in nics:
            yield from _nic_lines(nic, f"br{number}", bonded)
        if bonded:
            members = ", ".join(f'"{nic.pci}"' for nic in nics)
            yield from ("", "[[bond]]", f'name = "{group}"', f"members = [{members}]")
            yield "external = true                  # another tool builds it"
    for nic in inventory.nics:
        if (nic.total_vfs or cards.model(nic)) and (why := _obstacle(nic)):
            yield from ("", f"# Left out {nic.pci}: {why}")
    yield ""
    yield from TAIL.format(bridge="br0").splitlines()


def _bond_of(nic: Nic, inventory: Inventory) -> str | None:
    uplink = inventory.link.get(nic.uplink or "")
    master = inventory.link.get(uplink.master or "") if uplink else None
    return master.name if master and master.kind == "bond" and NAME.fullmatch(master.name) else None


def _nic_lines(nic: Nic, bridge: str, bonded: bool) -> Iterator[str]:
    mode = nic.eswitch.mode if nic.eswitch else "legacy"  # a usable port's eswitch is missing only until it has VFs
    count = len(nic.vfs) or min(USUAL_VFS, nic.total_vfs)
    yield from ("", f"# {nic.uplink}: {cards.model(nic) or nic.driver}, now in {mode} mode with {len(nic.vfs)} VFs")
    yield from ("[[nic]]", f'device = "{nic.pci}"')
    yield f"{f'vfs = {count}':<32} # the firmware allows {nic.total_vfs}"
    yield f'bridge = "{bridge}"'.ljust(32) + " # representors join it; leave out to attach none"
    if not bonded:
        yield '# address = "198.51.100.1/24"    # the tunnel endpoint'
        yield "# mtu = 1600                     # the uplink's: leave room for tunnel headers"
    yield f"{f'# vm_pool = [{count - 1}]':<32} # VFs kept for VMs, off the bridge until leased"
