"""devlink: the eswitch, its ports, the driver's parameters and its health reporters."""

from __future__ import annotations

import errno
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable

from light import record
from switchdev import netlink, sysfs
from switchdev.errors import HostError
from switchdev.model import Eswitch, HealthReporter, ParamValue
from switchdev.netlink import attribute, number

PORT_GET, ESWITCH_GET, ESWITCH_SET, PARAM_GET, PARAM_SET, HEALTH_REPORTER_GET = 5, 29, 30, 38, 39, 52
BUS_NAME, DEV_NAME, PORT_INDEX, PORT_IFINDEX, PORT_FLAVOUR, PORT_VF_NUMBER, PORT_EXTERNAL = 1, 2, 3, 6, 77, 128, 149
PARAM, PARAM_NAME, PARAM_TYPE, PARAM_VALUES, PARAM_VALUE, PARAM_DATA, PARAM_CMODE = 80, 81, 83, 84, 85, 86, 87
REPORTER, REPORTER_NAME, REPORTER_STATE, REPORTER_ERRORS, REPORTER_RECOVERIES = 114, 115, 116, 117, 118
FLAVOUR_PHYSICAL, FLAVOUR_PCI_VF = 0, 4
RUNTIME = b"\0"
# Each Eswitch field: its attribute, that attribute's size, and its values in the kernel's order.
ESWITCH_FIELDS = {
    "mode": (25, 2, ("legacy", "switchdev", "switchdev_inactive")),
    "inline_mode": (26, 1, ("none", "link", "network", "transport")),
    "encap_mode": (62, 1, ("none", "basic")),
}
STRING, FLAG = 5, 6
INTEGER_SIZES = {1: 1, 2: 2, 3: 4, 4: 8}
# The kernel has no devlink, the device has no instance, or its driver doesn't do what was asked.
NOT_OFFERED = (errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP)
NO_SUCH_SETTING = (*NOT_OFFERED, errno.EINVAL)


@record
class Ports:
    """One PF's devices, by ifindex."""

    uplink: int | None
    representors: dict[int, int]  # by VF number


def read_eswitch(pci: str) -> Eswitch | None:
    """None where the device has no eswitch, or leaves it to someone else."""
    values = {
        field: dict(enumerate(names)).get(number(reply[kind]), "unknown")
        for reply in _request(f"reading the eswitch of {pci}", ESWITCH_GET, pci, absent=NOT_OFFERED)
        for field, (kind, _, names) in ESWITCH_FIELDS.items()
        if kind in reply
    }
    return Eswitch(**values) if "mode" in values else None


def set_eswitch(pci: str, field: str, value: str) -> None:
    """One field a request: the kernel applies a combined one in its own order, and doesn't roll it back."""
    kind, size, names = ESWITCH_FIELDS[field]
    doing = f"setting eswitch {field.replace('_', ' ')} {value} on {pci}"
    if value not in names:
        raise HostError(f"{doing}: inhw knows no such value", errno.ERANGE)
    _request(doing, ESWITCH_SET, pci, attribute(kind, names.index(value).to_bytes(size, sys.byteorder)))


def read_ports() -> dict[str, Ports]:
    """By PF. mlx5's uplink belongs to an auxiliary device, so it is missing here."""
    uplinks = {}
    representors: dict[str, dict[int, int]] = defaultdict(dict)
    for pci, port in _dump("listing devlink ports", PORT_GET):
        if PORT_IFINDEX not in port or PORT_FLAVOUR not in port or number(port.get(PORT_EXTERNAL, b"")):
            continue
        if number(port[PORT_FLAVOUR]) == FLAVOUR_PHYSICAL:
            uplinks[pci] = number(port[PORT_IFINDEX])
        elif number(port[PORT_FLAVOUR]) == FLAVOUR_PCI_VF:
            representors[pci][number(port[PORT_VF_NUMBER])] = number(port[PORT_IFINDEX])
    return {pci: Ports(uplinks.get(pci), representors.get(pci, {})) for pci in {*uplinks, *representors}}


def read_params() -> dict[str, dict[str, ParamValue]]:
    """The parameters that can be set at run time, by PF and name. One that any driver can't read fails them all."""
    found: dict[str, dict[str, ParamValue]] = defaultdict(dict)
    for pci, reply in _dump("listing devlink parameters", PARAM_GET):
        found[pci].update(_runtime_value(reply))
    return dict(found)


def read_named_params(pci: str, names: Iterable[str]) -> dict[str, ParamValue]:
    """Those of them that the PF has. No other device is asked."""
    found = {}
    for name in names:
        for reply in _request(f"reading {name} of {pci}", PARAM_GET, pci, _string(PARAM_NAME, name), NO_SUCH_SETTING):
            found.update(_runtime_value(reply))
    return found


def _runtime_value(reply: dict[int, bytes]) -> dict[str, ParamValue]:
    param = netlink.attributes(reply[PARAM])
    return {
        netlink.text(param[PARAM_NAME]): _decode(number(param[PARAM_TYPE]), entry.get(PARAM_DATA))
        for entry in map(netlink.attributes, netlink.every(param[PARAM_VALUES], PARAM_VALUE))
        if entry[PARAM_CMODE] == RUNTIME
    }


def set_param(pci: str, name: str, value: ParamValue) -> None:
    doing, named = f"setting {name} to {value} on {pci}", _string(PARAM_NAME, name)
    (reply,) = _request(doing, PARAM_GET, pci, named)
    kind = number(netlink.attributes(reply[PARAM])[PARAM_TYPE])
    if kind == STRING:
        data = _string(PARAM_DATA, str(value))
    elif size := INTEGER_SIZES.get(kind):
        if not 0 <= int(value) < 256**size:
            raise HostError(f"{doing}: it takes 0 to {256**size - 1}", errno.ERANGE)
        data = attribute(PARAM_DATA, int(value).to_bytes(size, sys.byteorder))
    else:
        data = attribute(PARAM_DATA, b"") if value else b""
    _request(
        doing, PARAM_SET, pci, named + attribute(PARAM_TYPE, bytes([kind])) + data + attribute(PARAM_CMODE, RUNTIME)
    )


def read_health() -> dict[str, tuple[HealthReporter, ...]]:
    """By PCI function. mlx5 keeps the reporters of its queues on an auxiliary device, which is a child of the PF."""
    found = defaultdict(list)
    for reply in _request("listing devlink health reporters", HEALTH_REPORTER_GET, None, absent=NOT_OFFERED):
        bus, name = netlink.text(reply[BUS_NAME]), netlink.text(reply[DEV_NAME])
        function = name if bus == "pci" else (sysfs.ROOT / "bus" / bus / "devices" / name).resolve().parent.name
        port = f"/{number(reply[PORT_INDEX])}" if PORT_INDEX in reply else ""
        reporter = netlink.attributes(reply[REPORTER])
        found[function].append(
            HealthReporter(
                f"{bus}/{name}{port}",
                netlink.text(reporter[REPORTER_NAME]),
                failed=bool(number(reporter[REPORTER_STATE])),
                errors=number(reporter[REPORTER_ERRORS]),
                recoveries=number(reporter[REPORTER_RECOVERIES]),
            )
        )
    return {function: tuple(reporters) for function, reporters in found.items()}


def _request(
    doing: str, command: int, pci: str | None, payload: bytes = b"", absent: Collection[int] = ()
) -> list[dict[int, bytes]]:
    """A dump if `pci` is None. An error in `absent` gives no replies."""
    device = _string(BUS_NAME, "pci") + _string(DEV_NAME, pci) if pci else b""
    try:
        with netlink.explained(doing):
            return netlink.generic("devlink", command, device + payload, dump=pci is None)
    except HostError as error:
        if error.errno in absent:
            return []
        raise


def _dump(doing: str, command: int) -> list[tuple[str, dict[int, bytes]]]:
    """The replies of PCI devices, each with its address. A kernel without devlink has none."""
    replies = _request(doing, command, None, absent=[errno.ENOENT])
    return [(netlink.text(reply[DEV_NAME]), reply) for reply in replies if netlink.text(reply[BUS_NAME]) == "pci"]


def _string(kind: int, value: str) -> bytes:
    return attribute(kind, f"{value}\0".encode())


def _decode(kind: int, data: bytes | None) -> ParamValue:
    if kind == FLAG:
        return data is not None
    return netlink.text(data or b"") if kind == STRING else number(data or b"")
