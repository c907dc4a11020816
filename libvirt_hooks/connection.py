"""libvirt-python, with its errors turned into ours. It is an extra, so it is imported on first use."""

from __future__ import annotations

import contextlib
import functools
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

from libvirt_hooks.domain import NAMESPACE, network_bridge, parse
from libvirt_hooks.editing import PREFIX
from libvirt_hooks.errors import LibvirtUnavailable, NoSuchDomain, VmError
from libvirt_hooks.interfaces import Domain, Job

LOCAL = "qemu:///system"
WAKING_EVENTS = ("LIFECYCLE", "DEVICE_ADDED", "DEVICE_REMOVED", "METADATA_CHANGE", "TUNABLE")
# libvirt has no events of its own for these. Listening to them does not taint a domain.
QEMU_EVENTS = "^(FAILOVER_NEGOTIATED|UNPLUG_PRIMARY|RESET|RESUME)$"
KEEPALIVE = (5, 12)  # seconds, count
ALL_CELLS = -1


class QemuEvent(NamedTuple):
    kind: str
    uuid: str
    name: str
    run: int
    device: str | None  # its alias


@functools.cache
def _binding() -> tuple[Any, Any]:
    try:
        import libvirt
        import libvirt_qemu
    except ImportError as error:
        raise LibvirtUnavailable(
            f"VMs need libvirt's Python binding ({error}). Install python3-libvirt, or inhw with its `libvirt` extra."
        ) from error
    libvirt.registerErrorHandler(lambda *_: None, None)  # it would print each error as well as raise it
    libvirt.virEventRegisterDefaultImpl()

    def dispatch() -> None:
        while True:
            libvirt.virEventRunDefaultImpl()

    threading.Thread(target=dispatch, name="libvirt", daemon=True).start()
    return libvirt, libvirt_qemu


class Connection(contextlib.AbstractContextManager["Connection"]):
    """Domains are named by UUID."""

    def __init__(self, uri: str = LOCAL) -> None:
        self.api, self._qemu = _binding()
        self._subscriptions = contextlib.ExitStack()
        self._arriving: set[int] = set()
        try:
            self.raw = self.api.open(uri)
        except self.api.libvirtError as error:
            raise LibvirtUnavailable(f"libvirt at {uri} can't be reached: {error}") from None
        with contextlib.suppress(self.api.libvirtError):
            self.raw.setKeepAlive(*KEEPALIVE)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for close in (self._subscriptions.close, self.raw.close):
            with contextlib.suppress(self.api.libvirtError):
                close()

    @property
    def alive(self) -> bool:
        return bool(self.raw.isAlive() == 1)

    @contextlib.contextmanager
    def explained(self, doing: str) -> Iterator[None]:
        try:
            yield
        except self.api.libvirtError as error:
            kind = NoSuchDomain if error.get_error_code() == self.api.VIR_ERR_NO_DOMAIN else VmError
            raise (kind if self.alive else LibvirtUnavailable)(f"{doing}: {error}") from None

    def find(self, name: str) -> str:
        """The UUID of the domain with this name or UUID."""
        with self.explained(f"looking for {name}"):
            for domain in self.raw.listAllDomains():
                if name == domain.name() or name.lower() == domain.UUIDString():
                    return str(domain.UUIDString())
        raise NoSuchDomain(f"libvirt has no domain named {name}. See: virsh list --all")

    def stopped_names(self) -> list[str]:
        with self.explained("listing the domains"):
            return sorted(each.name() for each in self.raw.listAllDomains(self.api.VIR_CONNECT_LIST_DOMAINS_INACTIVE))

    def host_uuid(self) -> str | None:
        with self.explained("reading the host's capabilities"):
            return ElementTree.fromstring(self.raw.getCapabilities()).findtext("host/uuid")

    def free_memory_kib(self, huge_page_kib: int) -> int:
        """In huge pages of that size or, for 0, in ordinary memory. The page cache counts as free."""
        with self.explained("reading the free memory"):
            if not huge_page_kib:
                memory = self.raw.getMemoryStats(ALL_CELLS)
                return sum(memory.get(part, 0) for part in ("free", "buffers", "cached"))
            cells = ElementTree.fromstring(self.raw.getCapabilities()).iterfind("host/topology/cells/cell")
            size = f"pages[@size='{huge_page_kib}']"
            numbers = [int(cell.get("id", 0)) for cell in cells if cell.find(size) is not None]
            pages = (self.raw.getFreePages([huge_page_kib], number, 1)[number][huge_page_kib] for number in numbers)
            return huge_page_kib * int(sum(pages))

    def uuids(self) -> list[str]:
        with self.explained("listing the domains"):
            return [domain.UUIDString() for domain in self.raw.listAllDomains()]

    def stored_xml(self, uuid: str) -> str | None:
        """With its secrets, so that defining it again loses none. None for a transient domain."""
        with self._domain(uuid, "reading the definition") as domain:
            flags = self.api.VIR_DOMAIN_XML_INACTIVE | self.api.VIR_DOMAIN_XML_SECURE
            return str(domain.XMLDesc(flags)) if domain.isPersistent() else None

    def define(self, xml: str) -> None:
        with self.explained("storing the definition"):
            self.raw.defineXML(xml)

    def set_live_metadata(self, uuid: str, xml: str | None) -> None:
        with self._domain(uuid, "changing the running domain") as domain:
            element, live = self.api.VIR_DOMAIN_METADATA_ELEMENT, self.api.VIR_DOMAIN_AFFECT_LIVE
            domain.setMetadata(element, xml, xml and PREFIX, NAMESPACE, live)

    def domain(self, uuid: str) -> Domain | None:
        """None unless it is active. It waits for the domain's QEMU."""
        with contextlib.suppress(NoSuchDomain), self._domain(uuid, "reading the domain") as domain:
            if domain.ID() < 0:
                return None
            # Asking for the job waits for any attach that a killed service left under way, so the XML comes after.
            job = self._job(domain)
            state = domain.state()[0]
            if state != self.api.VIR_DOMAIN_SHUTOFF:
                return Domain(parse(domain.XMLDesc()), domain.ID(), state == self.api.VIR_DOMAIN_RUNNING, job)
        return None

    def outline(self, uuid: str) -> Domain | None:
        """What libvirt knows of an active domain without asking its QEMU."""
        with contextlib.suppress(NoSuchDomain), self._domain(uuid, "reading the domain") as domain:
            if domain.ID() >= 0:
                return Domain(parse(domain.XMLDesc()), domain.ID(), job=Job(), answering=False)
        return None

    def outlines(self) -> dict[str, Domain]:
        return {uuid: domain for uuid in sorted(self.active_uuids()) if (domain := self.outline(uuid))}

    def active_uuids(self) -> frozenset[str]:
        with self.explained("listing the domains"):
            active = self.raw.listAllDomains(self.api.VIR_CONNECT_LIST_DOMAINS_ACTIVE)
        return frozenset(domain.UUIDString() for domain in active)

    def silent_seconds(self, uuid: str) -> float:
        """For how long the domain's QEMU has owed libvirt an answer."""
        try:
            state, _, milliseconds = self.raw.lookupByUUIDString(uuid).controlInfo()
        except self.api.libvirtError:  # it has stopped
            return 0
        return milliseconds / 1000 if state == self.api.VIR_DOMAIN_CONTROL_OCCUPIED else 0

    def _job(self, domain: Any) -> Job | None:
        # libvirt logs an error each time that it is asked about an arriving domain's job.
        waiting = (self.api.VIR_DOMAIN_PAUSED_STARTING_UP, self.api.VIR_DOMAIN_PAUSED_MIGRATION)
        if domain.ID() in self._arriving and domain.state() in ([self.api.VIR_DOMAIN_PAUSED, why] for why in waiting):
            return Job()
        self._arriving.discard(domain.ID())
        try:
            stats = domain.jobStats()
        except self.api.libvirtError as error:
            if not self.alive:
                raise
            if error.get_error_code() == self.api.VIR_ERR_OPERATION_UNSUPPORTED:
                self._arriving.add(domain.ID())
            return Job()  # it is arriving, stopping or not answering, and takes no hotplug in any case
        operation = stats.get("operation")
        if stats["type"] == self.api.VIR_DOMAIN_JOB_NONE or operation == self.api.VIR_DOMAIN_JOB_OPERATION_BACKUP:
            return None
        migration = operation == self.api.VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT
        return Job(
            outgoing=migration or operation == self.api.VIR_DOMAIN_JOB_OPERATION_SAVE,
            migration=migration,
            seconds=stats.get("time_elapsed", 0) / 1000,
            processed=stats.get("data_processed", 0),
            remaining=stats.get("data_remaining", 0),
        )

    def job(self, uuid: str) -> Job | None:
        with self._domain(uuid, "reading the job") as domain:
            return self._job(domain)

    def last_pause_seconds(self, uuid: str) -> float | None:
        """Of the migration that brought the domain here. libvirt takes its start and end from the two hosts' clocks."""
        with self._domain(uuid, "reading the last job") as domain:
            stats = domain.jobStats(self.api.VIR_DOMAIN_JOB_STATS_COMPLETED)
        return stats["downtime"] / 1000 if "downtime" in stats else None

    def attach(self, domain: str, device: str) -> None:
        with self._domain(domain, "plugging the VF") as found:
            found.attachDeviceFlags(device, self.api.VIR_DOMAIN_AFFECT_LIVE)

    def detach(self, domain: str, alias: str) -> None:
        with self._domain(domain, "unplugging the VF") as found:
            try:
                found.detachDeviceAlias(alias, self.api.VIR_DOMAIN_AFFECT_LIVE)
            except self.api.libvirtError:
                # An earlier request may have ended meanwhile, and libvirt has no error code for that.
                if f"<alias name='{alias}'/>" in found.XMLDesc(0):
                    raise

    def abort_job(self, domain: str) -> None:
        with self._domain(domain, "aborting the job") as found:
            found.abortJob()

    def save(self, uuid: str, path: str | None) -> None:
        with self._domain(uuid, "saving") as domain:
            domain.save(path) if path else domain.managedSave()

    def migrate(self, uuid: str, destination: Connection, flags: list[str], parameters: dict[str, Any]) -> None:
        """Flags and parameters go by the ends of their names in libvirt."""
        with self._domain(uuid, "migrating") as domain:
            domain.migrate3(
                destination.raw,
                {getattr(self.api, f"VIR_MIGRATE_PARAM_{name}"): value for name, value in parameters.items()},
                sum(getattr(self.api, f"VIR_MIGRATE_{name}") for name in flags),
            )

    def accepted_failover(self, uuid: str, standby: str) -> bool | None:
        """For an event that nobody was there to hear. None if QEMU can't say, as before 7.2.

        libvirt marks the domain as tainted by a monitor command.
        """
        query = {
            "execute": "x-query-virtio-status",
            "arguments": {"path": f"/machine/peripheral/{standby}/virtio-backend"},
        }
        with self._domain(uuid, "asking QEMU about failover") as domain:
            status = json.loads(self._qemu.qemuMonitorCommand(domain, json.dumps(query), 0)).get("return", {})
        return "VIRTIO_NET_F_STANDBY" in str(status["guest-features"]) if "guest-features" in status else None

    def subscribe(self, tell: Callable[[QemuEvent | None], None]) -> None:
        """`tell` is called on libvirt's thread, with None for any other news."""

        def on_qemu_event(_: Any, domain: Any, event: str, _s: int, _us: int, details: str | None, _o: Any) -> None:
            device = json.loads(details or "{}").get("device-id")
            tell(QemuEvent(event, domain.UUIDString(), domain.name(), domain.ID(), device))

        with self.explained("subscribing to events"):
            for name in WAKING_EVENTS:
                kind = getattr(self.api, f"VIR_DOMAIN_EVENT_ID_{name}")
                number = self.raw.domainEventRegisterAny(None, kind, lambda *_: tell(None), None)
                self._subscriptions.callback(self.raw.domainEventDeregisterAny, number)
            regex = self._qemu.VIR_CONNECT_DOMAIN_QEMU_MONITOR_EVENT_REGISTER_REGEX
            number = self._qemu.qemuMonitorEventRegister(self.raw, None, QEMU_EVENTS, on_qemu_event, None, regex)
            self._subscriptions.callback(self._qemu.qemuMonitorEventDeregister, self.raw, number)

    def network_xml(self, name: str) -> str | None:
        with self.explained("reading the networks"):
            return next((str(each.XMLDesc()) for each in self.raw.listAllNetworks() if each.name() == name), None)

    def networks(self) -> dict[str, str | None]:
        """The active ones, each with its bridge."""
        with contextlib.suppress(self.api.libvirtError):  # it may run without its network driver
            active = self.raw.listAllNetworks(self.api.VIR_CONNECT_LIST_NETWORKS_ACTIVE)
            return {network.name(): network_bridge(network.XMLDesc()) for network in active}
        return {}

    def define_network(self, xml: str) -> None:
        with self.explained("defining a network"):
            self.raw.networkDefineXML(xml)

    def undefine_network(self, name: str) -> None:
        with self.explained("removing a network"):
            self.raw.networkLookupByName(name).undefine()

    @contextlib.contextmanager
    def _domain(self, uuid: str, doing: str) -> Iterator[Any]:
        with self.explained(doing):
            yield self.raw.lookupByUUIDString(uuid)
